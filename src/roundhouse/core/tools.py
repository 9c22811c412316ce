"""What a request can ask of an answer's form: tools to call, or a shape to keep to."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from roundhouse.core import limits
from roundhouse.core.checks import check_list, check_text
from roundhouse.core.errors import InvalidRequest


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: str = "{}"  # a JSON schema, as text: its numbers may be of any size
    strict: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.:-]{1,128}", self.name, re.ASCII):
            raise InvalidRequest("A tool's name has 1 to 128 letters, digits, dots, dashes and underscores.", "tools")
        check_text("tools", self.description)
        _check_size("tools", self.parameters)
        _check_escapes("tools", self.parameters)

    def definition(self) -> dict[str, Any]:
        """As OpenAI's API and chat templates have it."""
        parameters = {"type": "object", "properties": {}} if self.parameters == "{}" else json.loads(self.parameters)
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": parameters},
        }


@dataclass(frozen=True, slots=True)
class Tools:
    offered: Sequence[Tool] = field(default_factory=tuple)
    required: bool = False
    only: str | None = None  # the one that must be called
    parallel: bool = True

    def __post_init__(self) -> None:
        check_list("tools", self.offered, 0, limits.TOOLS)
        names = [tool.name for tool in self.offered]
        if len(set(names)) < len(names):
            raise InvalidRequest("Two tools have the same name.", "tools")
        if (self.only is not None and self.only not in names) or (self.required and not names):
            raise InvalidRequest("tool_choice asks for a tool that is not among the tools.", "tool_choice")


@dataclass(frozen=True, slots=True)
class Shape:
    kind: Literal["json", "regex", "choice"]
    value: str | Sequence[str]  # a schema as text, a pattern, or the choices
    field: str = "response_format"  # where the request gave it

    def __post_init__(self) -> None:
        if self.kind == "choice":
            check_list(self.field, self.value, 1, limits.ITEMS)
        for text in self.value if self.kind == "choice" else [self.value]:
            _check_size(self.field, text)
        if self.kind == "json":
            _check_escapes(self.field, str(self.value))


def _check_escapes(field: str, text: str) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer reads."""
    with contextlib.suppress(ValueError, RecursionError):  # whatever reads it says so
        text = json.dumps(json.loads(text), ensure_ascii=False)
    check_text(field, text)


def _check_size(field: str, text: Any) -> None:
    check_text(field, text)
    if len(text) > limits.SCHEMA_CHARACTERS:
        raise InvalidRequest(f"{field} has a schema or pattern of over {limits.SCHEMA_CHARACTERS} characters.", field)


def check_arguments(where: str, arguments: str) -> None:
    if not is_json_object(arguments):
        raise InvalidRequest(f"{where} has arguments that are not a JSON object.", where)
    _check_escapes(where, arguments)


def is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
