"""What a request can ask of an answer's form: tools to call, or a shape to keep to."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from roundhouse.core import limits
from roundhouse.core.checks import check_list, check_text
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.json_schema import drop_nulls


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: str = "{}"  # a JSON schema, as text: its numbers may be of any size
    strict: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.:-]{1,256}", self.name, re.ASCII):
            raise InvalidRequest("A tool's name has 1 to 256 letters, digits, dots, dashes and underscores.", "tools")
        check_text("tools", self.description)
        _check_size("tools", self.parameters)

    def schema(self) -> dict[str, Any]:
        drop_nulls(schema := json.loads(self.parameters))
        return {"type": "object", **schema} | ({} if schema.keys() - {"type"} else {"properties": {}})

    def definition(self) -> dict[str, Any]:
        """As OpenAI's API and chat templates have it."""
        schema = self.schema()
        parameters = {key: schema[key] for key in (*json.loads(self.parameters), *schema) if key in schema}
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
    strict: bool = False  # what cannot be enforced of a schema is refused, not relaxed

    def __post_init__(self) -> None:
        if self.kind == "choice":
            check_list(self.field, self.value, 1, limits.ITEMS)
        for text in self.value if self.kind == "choice" else [self.value]:
            _check_size(self.field, text)


def _check_size(field: str, text: Any) -> None:
    check_text(field, text)
    if len(text) > limits.SCHEMA_CHARACTERS:
        raise InvalidRequest(f"{field} has a schema or pattern of over {limits.SCHEMA_CHARACTERS} characters.", field)


def is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
