"""The values in a dataset's cells and keys: text, and the JSON that may be written in text."""

import ast
import json
import re
from typing import Any

from roundhouse.core.errors import InvalidRequest

_SLACK = re.compile(r'("(?:[^"\\]|\\.)*+"?)|^[ \t]*//.*|,(?=\s*[]}])', re.MULTILINE)  # comments and last commas
_PLACEHOLDER = re.compile(r"^ ?<(image|video|audio)>|<(image|video|audio)> ?$", re.MULTILINE)
_FORMULA_ERROR = re.compile(  # as spreadsheets show them in English, German, French, Spanish, Polish and Russian
    r"#(N/[AD]|NV|\u041d/Д|GETTING_DATA)!?|Err:5\d\d|#[¡¿]?(REF|VALUE|DIV/0|NAME|NUM|NULL|SPILL|CALC|ERROR|BEZUG"
    r"|WERT|ZAHL|VALEUR|NOM|NOMBRE|VALOR|ADR|ARG|NAZWA|DZIEL/0|ССЫЛКА|ЗНАЧ|ИМЯ|ДЕЛ/0)[!?]"
)


class Number(str):
    """As it was written: an answer of 1.50 is not 1.5."""


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=Number, strict=False)


def parsed(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" or (tidy := _SLACK.sub(r"\1", text)) == text:
            raise
        return _DECODER.decode(tidy)


def with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return json.loads(value) if isinstance(value, Number) else value


def as_json(value: Any) -> str:
    return json.dumps(with_numbers(value), ensure_ascii=False, default=str)


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def unpacked(value: Any, where: str) -> Any:
    """A list or an object that may be written in a cell: as JSON, or as pandas does, in Python."""
    if not isinstance(value, str):
        return value
    try:
        return parsed(value) if value.strip() else None
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise InvalidRequest(f"its {where} is not valid JSON") from None


def is_blank(value: Any) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def text_of(value: Any, where: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InvalidRequest(f"its {where} is not text")
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    if not text.strip() or (isinstance(value, float | Number) and text.lower() == "nan"):
        raise InvalidRequest(f"its {where} is empty")
    if _FORMULA_ERROR.fullmatch(text.strip()):
        raise InvalidRequest(f"its {where} is {text.strip()}, a spreadsheet's error")
    if "<" in text and (found := _PLACEHOLDER.search(text)):
        raise InvalidRequest(f"its {where} has {found[0].strip()}, the place of a picture or a recording")
    if "\0" in text or text != text.encode(errors="replace").decode():
        raise InvalidRequest(f"its {where} holds a NUL or half of a surrogate pair")
    return text
