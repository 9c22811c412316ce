"""The grammar of an answer, in llguidance's Lark: its reasoning, then its shape or its tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import llguidance

from roundhouse.chat.formats import THINK, CallFormat, Pairs, ReasoningFormat
from roundhouse.chat.parsing.output_parser import Start
from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.json_schema import (
    Schema,
    alternatives,
    drop_nulls,
    is_plain_text,
    listed_values,
    types_of,
)
from roundhouse.core.tools import Shape, Tool, Tools
from roundhouse.generation.sampling.schemas import LIMITS, Enforcer, json_rule

_ANY = r"/(.|\n)*/"
_BEYOND_PAIRS = {"allOf", "anyOf", "oneOf", "patternProperties", "minProperties", "maxProperties", "enum", "const"}


class Lark:
    def __init__(self, special: Mapping[str, int], calls: CallFormat, reasoning: ReasoningFormat | None) -> None:
        self._special, self._form, self._reasoning = special, calls, reasoning
        self._rules: list[str] = []
        self._size, self.enforcer = 0, Enforcer()

    def write(self, shape: Shape | None, tools: Tools, start: Start) -> str:
        form, forced = self._form, tools.required or tools.only
        free = not (forced or shape)
        reasoning = self._reasoning or (THINK if free else None)  # as the parser reads it
        channel = reasoning.answer if reasoning else ""
        opened = self._literal("" if start == "answer" else channel)
        answers = [f"{opened} {each}" for each in self._shaped(shape)] if shape and not forced else []
        text, opening = _ANY, self._literal(reasoning.opening) if reasoning else ""
        if free and reasoning and start == "open" and not self._split(reasoning.opening)[1:]:
            opening = rf"/\s*{re.escape(reasoning.opening)}/"
            text = f"({_ANY} & ~({opening} {_ANY}))"
        if tools.offered:
            calls = self._calls(tools)
            if channel and reasoning:
                closed = self._literal(reasoning.closing if start == "answer" else "")
                answers += [f"{closed} {self._literal(form.opening)} {calls('')}", *[f"{opened} {_ANY}"] * free]
            elif free:
                answers += self._text_or_calls(text, calls)
            else:
                answers.append(f"{self._literal(form.opening)} {calls('')}")
        answer = self._rule(" | ".join(answers))
        if reasoning and start in ("open", "reasoning"):
            gap = r' ("\n" | "\n\n")?' if reasoning.padding[2] and not free else ""
            thought = self._up_to(_ANY, reasoning.closing) + gap
            answer = f"{thought} {answer}" if start == "reasoning" else f"({opening} {thought})? {answer}"
        return "\n".join([f"start: {answer}", *self._rules])

    def _shaped(self, shape: Shape) -> list[str]:
        if shape.kind == "json":
            drop_nulls(schema := json.loads(str(shape.value)))
            return [self._rule(json_rule(self.enforcer.enforced(schema, shape.field, shape.field, shape.strict)))]
        if shape.kind == "regex":
            return [f"/{llguidance.regex_to_lark(str(shape.value), '')}/"]
        return list(map(json.dumps, shape.value))

    def _text_or_calls(self, text: str, calls: Callable[[str], str]) -> list[str]:
        """Whatever the parser would take for the start of a call must go on as one."""
        form, answers = self._form, list[str]()
        if form.bare:
            begun = r"\s*".join(map(re.escape, f"{form.start}{{"))
            text, answers = rf"{text} & ~(/\s*{begun}/ {_ANY})", [calls("")]
        text = self._terminal(text)
        openings = filter(None, (form.opening, *form.other_openings))
        return [*answers, text, *(f"{self._up_to(text, each)} {calls(each)}" for each in openings)]

    def _calls(self, tools: Tools) -> Callable[[str], str]:
        """All that follows an opening, which may be a part of the first call."""
        form = self._form
        arguments = {tool.name: self._arguments(tool) for tool in tools.offered if tools.only in (None, tool.name)}

        def call(before_name: str) -> str:
            named = (
                f"{self._literal(before_name + name + form.after_name)} {rule}" for name, rule in arguments.items()
            )
            return f"{self._rule(' | '.join(named))} {self._literal(form.after_arguments)}"

        def after(opening: str) -> str:
            first = call(
                form.before_name.partition(opening)[2] if opening and opening in form.before_name else form.before_name
            )
            return self._rule(f"{self._literal(form.start)} {first} {more} {self._literal(form.closing)}")

        several = form.separator and tools.parallel and not tools.only
        more = f"({self._literal(form.separator or '')} {call(form.before_name)})*" if several else ""
        return after

    def _arguments(self, tool: Tool) -> str:
        """A property that the tool does not name is of no use to it, unless its schema says so."""
        schema, name = tool.schema(), f"tools.{tool.name}"
        if not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            schema = {"additionalProperties": False, **schema}
        try:
            schema = self.enforcer.enforced(schema, name, "tools", tool.strict)
            return self._pairs(self._form.pairs, schema, tool) if self._form.pairs else self._rule(json_rule(schema))
        except InvalidRequest:
            if tool.strict:
                raise
        self.enforcer.relaxed[f"{name}.parameters"] = None
        anything = {"type": "object"}
        return self._pairs(self._form.pairs, anything, tool) if self._form.pairs else self._rule(json_rule(anything))

    def _pairs(self, pairs: Pairs, root: Schema, tool: Tool) -> str:
        parts = alternatives({key: value for key, value in root.items() if key != "type"}, root)
        if beyond := sorted({key for each in parts for key in each.keys() & _BEYOND_PAIRS} | (root.keys() & {"allOf"})):
            self.enforcer.give_up(f"tools.{tool.name}", beyond, "tools", tool.strict)
        either = " | ".join(self._listed_pairs(pairs, each, root) for each in parts)
        optional = "" if all(each.get("required") for each in parts) else "?"
        return self._rule(f"{self._literal(pairs.brackets[0])} ({either}){optional} {self._literal(pairs.brackets[1])}")

    def _listed_pairs(self, pairs: Pairs, schema: Schema, root: Schema) -> str:
        """At least one pair. Each optional one may be the first."""
        required, separator = schema.get("required", ()), self._literal(pairs.separator)
        properties = dict(schema.get("properties", {}))
        properties |= {key: True for key in required if key not in properties}
        keys = [key for key in (sorted(properties) if pairs.sorted else properties) if properties[key] is not False]
        firsts, rest = list[str](), ""
        if not keys and (others := schema.get("additionalProperties", True)) is not False:
            key = f"{self._literal(pairs.before_key)} /[A-Za-z_][A-Za-z0-9_.-]*/ {self._literal(pairs.before_value)}"
            pair = self._rule(f"{key} {self._value(pairs, others, root)}")
            return f"{pair} ({separator} {pair})*"
        for key in reversed(keys):
            head = self._literal(pairs.before_key + key + pairs.before_value)
            pair = self._rule(f"{head} {self._value(pairs, properties[key], root)}")
            firsts = [f"{pair} {rest}", *([] if key in required else firsts)]
            rest = self._rule(f"({separator} {pair}){'' if key in required else '?'} {rest}")
        return " | ".join(firsts) or '""'

    def _value(self, pairs: Pairs, schema: Any, root: Schema) -> str:
        """With what follows it."""
        after = self._literal(pairs.after_value)
        if pairs.quote is None or not is_plain_text(schema, root):
            return f"{self._rule(json_rule(_within(schema, root)))} {after}"
        options = [f'"null" {after}'] * ("null" in types_of(schema, root))
        end = pairs.quote or pairs.after_value
        for each in alternatives(schema, root):
            if (values := listed_values(each)) is not None:
                options += [self._literal(pairs.quote + value + end) for value in values if isinstance(value, str)]
            elif "string" in types_of(each, root):
                least, most = int(each.get("minLength", 0)), int(each["maxLength"]) if "maxLength" in each else ""
                text = f"/(?s:.){{{least},{most}}}/"
                # The parser also takes a closing tag that has no line break before it.
                gap = "" if end == end.lstrip() else r' "\n"' if least else r' "\n"?'
                options.append(f"{self._literal(pairs.quote)} {self._up_to(text + gap, end.lstrip())}")
        return self._rule(" | ".join(options))

    def _up_to(self, terminal: str, text: str) -> str:
        """Ends with the first `text` that comes."""
        first = self._split(text)[0].rstrip()
        if not first:
            return f"{terminal} {self._literal(text)}"
        return f"{self._rule(f'{terminal} {json.dumps(first)}', '[lazy]')} {self._literal(text[len(first) :])}"

    def _literal(self, text: str) -> str:
        parts = enumerate(self._split(text))
        return " ".join(
            f"<[{self._special[each]}]>" if index % 2 else json.dumps(each) for index, each in parts if each
        )

    def _split(self, text: str) -> list[str]:
        """Every second part is a special token."""
        found = sorted((each for each in self._special if each in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]

    def _terminal(self, body: str) -> str:
        self._rules.append(f"TEXT{len(self._rules)}: {body}")
        return f"TEXT{len(self._rules) - 1}"

    def _rule(self, body: str, options: str = "") -> str:
        if (size := self._size + len(body)) > limits.PROMPT_CHARACTERS:
            raise InvalidRequest(f"The grammar for these tools is over {limits.PROMPT_CHARACTERS} characters.", "tools")
        self._size = size
        self._rules.append(f"rule{len(self._rules)}{options}: {body}")
        return f"rule{len(self._rules) - 1}"


def _within(schema: Any, root: Schema) -> Schema:
    """A part of a schema by itself, with its references still good."""
    if '"$ref"' not in json.dumps(schema):
        return schema if isinstance(schema, dict) else {}
    own = {key: value for key, value in root.items() if key != "$id"}
    text = json.dumps({"allOf": [schema], "$defs": {"root": own}})
    return dict(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')))


def tried(lark: Lark, shape: Shape | None, tools: Tools, start: Start) -> tuple[str, list[str]]:
    """The grammar, and what it does not enforce. A deep schema can overflow llguidance's stack, and a small one can
    unfold without end, so this runs in a sandbox before a worker compiles the result."""
    text = lark.write(shape, tools, start)
    llguidance.LLMatcher.validate_grammar(text, limits=LIMITS)
    return text, list(lark.enforcer.relaxed)
