"""Tools as OpenAI's two APIs describe them. To the model, each is a function."""

import json
from collections.abc import Collection, Sequence
from typing import Any, Literal

from pydantic import Field
from pydantic_core import from_json

from roundhouse.api.http.body import Body
from roundhouse.api.http.ignored import ignore
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.messages import FunctionCall
from roundhouse.core.tools import Tool, Tools

_INPUT = "input"  # the one argument of a free-form tool


class Function(Body):
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False
    format: dict[str, Any] = Field(default_factory=dict)  # of a free-form tool's input

    def tool(self, kind: str = "function", prefix: str = "", about: str = "") -> Tool:
        """A tool of a namespace has a `prefix` to its name, and is `about` something."""
        description, parameters = f"{about}\n{self.description}" if about else self.description, self.parameters
        if kind == "custom":
            grammar = self.format.get("grammar", self.format)
            if isinstance(grammar, dict) and grammar.get("definition"):
                ignore("tools.format")  # it is shown, but not enforced
                description += f"\nThe {_INPUT} follows this grammar:\n{grammar['definition']}"
            text = {"type": "string", "description": "The raw text that the tool takes."}
            parameters = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}
        return Tool(prefix + self.name, description, json.dumps(parameters), self.strict)


def free_form_arguments(text: str) -> str:
    return json.dumps({_INPUT: text}, ensure_ascii=False)


def free_form_input(arguments: str) -> str:
    """As far as it has come. A model that misnames the argument is understood all the same."""
    try:
        values = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return ""
    return next((each for each in values.values() if isinstance(each, str)), "")


def chosen(
    offered: Sequence[Tool], mode: str, only: str | None, allowed: Collection[object] | None, parallel: bool
) -> Tools:
    kept = [tool for tool in offered if mode != "none" and (allowed is None or tool.name in allowed)]
    return Tools(kept, mode in ("required", "any"), only, parallel)


class Called(Body):
    name: str = ""
    arguments: Any = ""
    input: str | None = None  # of a free-form tool

    def read(self, identity: str) -> FunctionCall:
        arguments = (self.arguments or "{}") if isinstance(self.arguments, str) else json.dumps(self.arguments)
        return FunctionCall(identity, self.name, arguments if self.input is None else free_form_arguments(self.input))


class CallBody(Body):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: Called | None = None
    custom: Called | None = None

    def read(self, where: str) -> FunctionCall:
        if not (called := self.function or self.custom):
            raise InvalidRequest(f"Each of {where}.tool_calls needs a {self.type}.", f"{where}.tool_calls")
        return called.read(self.id)


class ToolBody(Body):
    type: str = "function"
    function: Function | None = None
    custom: Function | None = None


def read_tools(given: Sequence[ToolBody]) -> list[Tool]:
    """Other kinds, such as a web search, are for the server to run."""
    tools = []
    for each in given:
        if function := each.function or each.custom:
            tools.append(function.tool("function" if each.function else "custom"))
        elif each.type in ("function", "custom"):
            raise InvalidRequest(f"A tool of the type {each.type} needs the field {each.type}.", "tools")
        else:
            ignore(f"tools.{each.type}")
    return tools


class Chosen(Body):
    name: str


class ToolChoice(Body):
    type: Literal["function", "custom", "none", "auto", "required", "any"] = "auto"
    function: Chosen | None = None
    custom: Chosen | None = None

    @property
    def name(self) -> str | None:
        named = self.function or self.custom
        return named.name if named else "" if self.type in ("function", "custom") else None


class Allowed(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolChoice] = Field(fail_fast=True)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed
