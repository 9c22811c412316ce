"""Tools as OpenAI's two APIs describe them. To the model, each is a function."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from pydantic import Field
from pydantic_core import from_json

from roundhouse.api.http.body import Body
from roundhouse.api.http.ignored import ignore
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
