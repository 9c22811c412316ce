"""Makes of a client's JSON schema one that llguidance can enforce."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import llguidance

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.json_schema import Schema, subschemas

LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# With free white space, a weak model can write nothing else until its tokens run out.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRUCTURE = {"properties", "additionalProperties", "items", "prefixItems", "anyOf", "allOf", "$ref", "$defs"}
_COUNTS = ("minProperties", "maxProperties")  # which it enforces only where no property is optional
_HARMLESS = {*_STRUCTURE, "definitions", "title", "description", "default", "examples"}


class Enforcer:
    def __init__(self) -> None:
        self.relaxed: dict[str, None] = {}  # the names of what was given up, in order
        self._faults: dict[str, str] = {}

    def enforced(self, schema: dict[str, Any], name: str, field: str, strict: bool) -> dict[str, Any]:
        """Unless it is `strict`, it loses the keywords that cannot be enforced."""
        for each in subschemas(schema):
            if each.pop("nullable", None) is True and isinstance(each.get("type"), str):  # OpenAPI's
                each["type"] = [each["type"], "null"]
        if self._fault(schema) and not strict:
            self.give_up(name, list(self._relax(schema)), field, strict)
        if fault := self._fault(schema):
            raise InvalidRequest(f"{name} cannot be enforced: {fault}", field)
        return schema

    def give_up(self, name: str, keywords: Sequence[str], field: str, strict: bool) -> None:
        if strict:
            raise InvalidRequest(f"{name} is strict, and this model's calls cannot be held to {keywords[0]}.", field)
        self.relaxed |= dict.fromkeys(f"{name}.{keyword}" for keyword in keywords)

    def _relax(self, schema: dict[str, Any]) -> Iterator[str]:
        """Each keyword is put to the library by itself, so no list of what that lacks can go out of date."""
        for each in subschemas(schema):
            if "oneOf" in each and "anyOf" not in each:
                each["anyOf"] = each.pop("oneOf")
                yield "oneOf"
            for key in [key for key in each if key not in _HARMLESS]:
                typed = {} if self._fault({"type": each.get("type")}) else {"type": each["type"]}
                beside: Schema = {
                    name: each[name] for name in ("properties", "required") if name in each and key in _COUNTS
                }
                if self._fault({**typed, **beside, key: each[key]}):
                    del each[key]
                    yield key
                    if key == "patternProperties":  # whose keys must still be allowed
                        each.pop("additionalProperties", None)

    def _fault(self, schema: Schema) -> str:
        if (rule := json_rule(schema)) not in self._faults:
            self._faults[rule] = cause_of(llguidance.LLMatcher.validate_grammar(f"start: {rule}", limits=LIMITS))
        return self._faults[rule]


def json_rule(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _STYLE})}"


def cause_of(error: str) -> str:
    """Without the grammar that the library quotes."""
    return " ".join(error.partition("\n   1 |")[0].split())[:400]
