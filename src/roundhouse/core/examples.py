"""An example to learn from or to judge by, as JSON data.

It is `{"text": ...}`, or `{"messages": [...]}` in OpenAI's form, perhaps with `tools`, `template_options`, and the
turns that are `rejected` in place of its answer. An assistant's turn may have a `weight`, which is 0 if it is only
context. One that is `unfinished` was cut short, so its end is not learned.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from roundhouse.core.messages import FunctionCall, Message
from roundhouse.core.tools import Tool

Example = dict[str, Any]

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


def is_learned(turn: Mapping[str, Any]) -> bool:
    return bool(turn["role"] == "assistant" and turn.get("weight", 1))


def rejected_of(pair: Example) -> Example:
    """With its rejected answer in place of the chosen one."""
    turns = pair["messages"]
    first = next(index for index, turn in enumerate(turns) if is_learned(turn))
    weight = {key: turns[first][key] for key in ("weight",) if key in turns[first]}
    return pair | {"messages": [*turns[:first], *(weight | turn for turn in pair["rejected"])]}


def conversation_of(turns: Sequence[Mapping[str, Any]]) -> list[Message]:
    return [
        Message(
            turn["role"],
            [turn["content"]],
            [FunctionCall(each["id"], **each["function"]) for each in turn.get("tool_calls", ())],
            turn.get("reasoning_content", ""),
            turn.get("name"),
            turn.get("tool_call_id"),
        )
        for turn in turns
    ]


def with_reasoning_apart(answer: Message) -> Message:
    """Datasets often have it in the text, in the usual tags."""
    found = None if answer.reasoning else _THOUGHT.fullmatch(answer.text)
    return replace(answer, parts=[found[2]], reasoning=found[1].strip()) if found else answer


def tools_of(example: Mapping[str, Any]) -> list[Tool]:
    functions = (each["function"] for each in example.get("tools", ()))
    return [Tool(each["name"], each["description"], json.dumps(each["parameters"])) for each in functions]


def written(turn: Mapping[str, Any]) -> str:
    """For people: its reasoning, its text and its calls."""
    thought = turn.get("reasoning_content") and f"(reasoning: {turn['reasoning_content']})"
    calls = ("{name}({arguments})".format(**each["function"]) for each in turn.get("tool_calls", ()))
    return "\n".join(filter(None, [thought, turn["content"], *calls]))
