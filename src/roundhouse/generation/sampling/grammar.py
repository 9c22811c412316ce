"""Holds an answer to a schema, a pattern or a tool call, with llguidance."""

import json
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.chat.tool_formats import THINK, UNTHINK, CallFormat
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.tools import Shape, Tool, Tools

# With free white space, a weak model can write nothing else until its tokens run out.
_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = r"/(.|\n)*/"
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammar:
    """Compiled once for a request. Each choice follows its own copy."""

    def __init__(self, matcher: llguidance.LLMatcher, field: str) -> None:
        self._matcher, self._field = matcher, field

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._field)

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(mask, bitorder="little").view(np.bool_)

    def take(self, token: int) -> bool:
        """Whether nothing can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().partition("\n   1 |")[0].split())
            raise InvalidRequest(f"{self._field} cannot be enforced: {cause:.400}", self._field)


def compile_grammar(
    tokenizer: Tokenizer,
    size: int,
    ends: Sequence[int],
    shape: Shape | None,
    tools: Tools,
    form: CallFormat,
    think: str | None,
) -> Grammar:
    """`think` is "begun" if the prompt has opened the reasoning, and "may" if the answer can."""
    table, rules = _table(tokenizer, size, tuple(ends)), dict[str, str]()

    def marker(text: str) -> str:
        return f"<[{tokenizer.special[text]}]>" if text in tokenizer.special else json.dumps(text)

    def up_to(name: str, text: str) -> str:
        if text in tokenizer.special:
            rules[name] = f"{_ANY} {marker(text)}"
        else:
            rules[f"{name}[lazy]"] = f"{_ANY} {marker(text)}"
        return name

    def schema(name: str, text: str, field: str) -> str:
        rules[name] = f"%json {json.dumps({**json.loads(text), 'x-guidance': _JSON})}"
        Grammar(llguidance.LLMatcher(table, f"start: {rules[name]}", log_level=0, limits=_LIMITS), field)._check()
        return name

    answers = []
    if tools.offered:
        forced = tools.required or tools.only
        chosen = [tool for tool in tools.offered if tools.only in (None, tool.name)]
        heads = [json.dumps(f'{{"name": "{tool.name}", "{form.arguments}": ') for tool in chosen]
        bodies = [schema(f"tool{index}", _arguments(tool), "tools") for index, tool in enumerate(chosen)]
        rules["call"] = " | ".join(f'{head} {body} "}}"' for head, body in zip(heads, bodies, strict=True))
        opening = "" if form.bare else marker(form.opening)
        if form.listed:
            first, later, last = '" "? "[" call', '", " call', '"]"'
        elif form.bare:
            first, later, last = "call", '"; " call', ""
        else:
            first = f'"\\n" call "\\n" {marker(form.closing)}'
            later, last = f'"\\n" {opening} {first}', ""
        rules["calls"] = f"{first} {f'({later})*' if tools.parallel and not tools.only else ''} {last}"
        if forced or shape:
            answers.append(f"{opening} calls")
        else:
            answers += [r"/[^{](.|\n)*/", "calls"] if form.bare else [_ANY, f"{up_to('lead', form.opening)} calls"]
        shape = None if forced else shape
    if shape and shape.kind == "json":
        answers.append(schema("shaped", str(shape.value), shape.field))
    elif shape and shape.kind == "regex":
        answers.append(f"/{llguidance.regex_to_lark(str(shape.value), '')}/")
    elif shape:
        answers += map(json.dumps, shape.value)
    rules["answer"], rules["start"] = " | ".join(answers), "answer"
    if think and _ANY not in answers:
        thought = f'{up_to("thought", UNTHINK)} "\\n\\n"?'
        rules["start"] = f"{thought} answer" if think == "begun" else f"({marker(THINK)} {thought})? answer"
    lark = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
    grammar = Grammar(llguidance.LLMatcher(table, lark, log_level=0, limits=_LIMITS), shape.field if shape else "tools")
    grammar.allowed()  # some faults show only now
    return grammar


def _arguments(tool: Tool) -> str:
    """A property that the tool does not name is of no use to it, unless its schema says so."""
    schema = {"type": "object", **json.loads(tool.parameters)}
    closed = not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    return json.dumps({"additionalProperties": False, **schema} if closed else schema)


class _Vocabulary:
    """The tokenizer, as llguidance wants it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Collection[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, next(iter(ends), 0)
        self.tokens = [tokenizer.piece(token) for token in range(size)]
        self.special_token_ids = sorted(token for token in {*tokenizer.special.values(), *ends} if token < size)
        self._by_piece = {piece: token for token, piece in enumerate(self.tokens) if tokenizer.visible_piece(token)}

    def __call__(self, text: Any) -> list[int]:
        """Tokens for text that the grammar forces. A tokenizer that would add a space gets the longest matches."""
        data = text if isinstance(text, bytes) else text.encode()
        tokens = self._tokenizer.encode_literally(data.decode(errors="replace"))
        if b"".join(map(self._tokenizer.visible_piece, tokens)) == data:
            return tokens
        tokens = []
        while size := next((size for size in range(min(len(data), 32), 0, -1) if data[:size] in self._by_piece), 0):
            tokens.append(self._by_piece[data[:size]])
            data = data[size:]
        return tokens


@lru_cache(4)
def _table(tokenizer: Tokenizer, size: int, ends: tuple[int, ...]) -> llguidance.LLTokenizer:
    known = [token for token in dict.fromkeys(ends) if token < size]
    wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, size, known))
    return llguidance.LLTokenizer(wrapper, eos_token=known or None, slices=llguidance.LLTokenizer.json_slices())
