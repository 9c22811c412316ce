"""Reads a call's arguments in any family's notation, and passes them on as JSON while they are written."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from roundhouse.chat.formats import GEMMA, Pairs
from roundhouse.chat.parsing.reader import Emit, Malformed, Reader, Reading, words_of
from roundhouse.core import limits
from roundhouse.core.formats.json_schema import Schema, is_plain_text, type_of, types_of

assert GEMMA.pairs and GEMMA.pairs.quote
_RAW_QUOTE = GEMMA.pairs.quote
_QUOTES = ('"', "'", _RAW_QUOTE)
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_WORD, _KEY = re.compile(r"[\w.+-]*"), re.compile(r"[^:=,{}()\[\]<\"'\n]*")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,999})(\.\d+)?([eE][+-]?\d{1,3})?", re.ASCII)
_UNICODE = re.compile(r"\\u[0-9a-fA-F]{4}")


def read_object(reader: Reader, emit: Emit, depth: int = 0) -> Reading[None]:
    """JSON's, Python's or Gemma's; or the keyword arguments of a call in Python."""
    if not (opening := (yield from reader.skip("{", "("))):
        raise Malformed
    emit("{")
    closing, separator = "}" if opening == "{" else ")", ""
    while not (yield from reader.skip(closing)):
        emit(f"{separator}{_json((yield from read_key(reader)))}: ")
        yield from read_value(reader, emit, depth + 1)
        yield from pass_comma(reader, closing)
        separator = ", "
    emit("}")


def read_key(reader: Reader) -> Reading[str]:
    yield from reader.space()
    parts: list[str] = []
    if quote := (yield from reader.skip(*_QUOTES)):
        yield from _read_string(reader, quote, parts.append)
    else:
        parts.append((yield from reader.run(_KEY)).rstrip())
    if not (quote or parts[0]) or not (yield from reader.skip(":", "=")):
        raise Malformed
    return "".join(parts)


def pass_comma(reader: Reader, closing: str) -> Reading[None]:
    if not (yield from reader.skip(",")) and not (yield from reader.peek(closing)):
        raise Malformed


def read_value(reader: Reader, emit: Emit, depth: int = 0) -> Reading[None]:
    yield from reader.space()
    if depth > limits.JSON_DEPTH:
        raise Malformed
    if (yield from reader.peek("{")):
        yield from read_object(reader, emit, depth)
    elif (yield from reader.skip("[")):
        emit("[")
        separator = ""
        while not (yield from reader.skip("]")):
            emit(separator)
            yield from read_value(reader, emit, depth + 1)
            yield from pass_comma(reader, "]")
            separator = ", "
        emit("]")
    elif quote := (yield from reader.skip(*_QUOTES)):
        emit('"')
        yield from _read_string(reader, quote, lambda text: emit(_json(text)[1:-1]))
        emit('"')
    elif (word := (yield from reader.run(_WORD))).lower() in _WORDS or _NUMBER.fullmatch(word):
        emit(_WORDS.get(word.lower(), word))
    else:
        raise Malformed


def _read_string(reader: Reader, quote: str, emit: Emit) -> Reading[None]:
    while found := (yield from reader.until((quote,) if quote == _RAW_QUOTE else (quote, "\\"), emit)):
        if found == quote:
            reader.take(len(quote))
            return
        escapes = ""
        while (yield from reader.peek("\\u")) and _UNICODE.fullmatch((yield from reader.next(6))):
            escapes += reader.take(6)
            if not "d800" <= escapes[-4:].lower() < "dc00":  # or the other half of a pair should follow
                break
        if escapes:
            emit(json.loads(f'"{escapes}"').encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        else:
            escape = reader.take(len((yield from reader.next(2))))
            emit(_ESCAPES.get(escape[1:], escape))  # as in a pattern's \d, where the backslash was meant
    raise Malformed


def read_tags(reader: Reader, pairs: Pairs, schema: Schema, emit: Emit) -> Reading[None]:
    """All but the last brace, which must wait until the call is known to be whole."""
    emit("{")
    separator, (after_key, *before_value) = "", words_of(pairs.before_value)
    ends = tuple(dict.fromkeys([pairs.after_value.rstrip(), pairs.after_value.strip()]))
    properties = schema.get("properties")
    while (yield from reader.skip(pairs.before_key)):
        key = (yield from reader.through(after_key)).strip()
        yield from reader.expect("".join(before_value))
        if pairs.before_value.endswith("\n") and (yield from reader.peek("\n")):
            reader.take(1)
        emit(f"{separator}{_json(key)}: ")
        described = properties.get(key) if isinstance(properties, Mapping) else None
        types, separator = types_of(described, schema), ", "
        nulls = [word + end for word in ("null", "None") for end in ends] if "null" in types else []
        if is_plain_text(described, schema) and not (yield from reader.peek(*nulls)):
            emit('"')
            yield from reader.until(ends, lambda text: emit(_json(text)[1:-1]))
            yield from reader.through(*ends)
            emit('"')
        else:
            emit(_typed((yield from reader.through(*ends)), types))


def _typed(text: str, types: frozenset[str]) -> str:
    """The value that it spells. It stays text if it spells none, or if the schema wants text and not that value."""
    with suppress(Malformed):
        kind = type_of(value := json.loads(spelt := as_json(text)))
        if kind == "integer" and "number" not in types and "integer" in types:
            return str(int(value))
        if "string" not in types or kind in types or (kind == "integer" and "number" in types):
            return spelt
    return _json(text)


def as_json(text: str) -> str:
    """Of a whole value, in any notation."""
    reader, parts = Reader(text, ended=True), list[str]()
    list(read_value(reader, parts.append))
    if reader.rest.strip():
        raise Malformed
    return "".join(parts)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
