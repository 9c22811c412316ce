"""How model families write tool calls, and how a conversation with tools is put to a template."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from roundhouse.core.tools import Tool

THINK, UNTHINK = "<think>", "</think>"


@dataclass(frozen=True)
class CallFormat:
    """A call is `{"name": ..., arguments: ...}` between these markers."""

    opening: str
    closing: str = ""
    arguments: str = "arguments"
    listed: bool = False  # all calls are one JSON list
    bare: bool = False  # an answer that begins with a call needs no marker
    native: bool = True  # whether the model's template knows tools


HERMES = CallFormat("<tool_call>", "</tool_call>")
MISTRAL = CallFormat("[TOOL_CALLS]", listed=True)
LLAMA = CallFormat("<|python_tag|>", arguments="parameters", bare=True)
TAUGHT = CallFormat(HERMES.opening, HERMES.closing, native=False)


def format_of(template: str) -> CallFormat:
    if "tools" not in template:
        return TAUGHT
    if HERMES.opening in template:
        return HERMES
    if MISTRAL.opening in template and "[ARGS]" not in template:
        return MISTRAL
    return LLAMA if "ipython" in template else TAUGHT


def for_template(
    form: CallFormat, messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool]
) -> tuple[list[Any], list[Any] | None]:
    """The template's `messages` and `tools`."""
    if form.native:
        messages = [each for message in messages for each in _native(form, message)]
        return list(messages), [tool.definition() for tool in tools] or None
    used = bool(tools) or any(message.get("tool_calls") for message in messages)
    taught: list[Any] = []
    for message in map(_as_text, messages) if used else messages:
        if (
            used
            and message["role"] == "user"
            and taught
            and taught[-1].get("answers")
            and isinstance(message["content"], str)
        ):
            taught[-1]["content"] += f"\n{message['content']}"  # many templates insist that turns alternate
        else:
            taught.append(dict(message))
    if tools:
        listed = "\n".join(json.dumps(tool.definition()["function"], ensure_ascii=False) for tool in tools)
        lesson = (
            f"You can use these tools:\n{listed}\n\nTo use one, write:\n"
            f'{form.opening}\n{{"name": "its name", "arguments": {{...}}}}\n{form.closing}'
        )
        if taught[0]["role"] == "system" and isinstance(taught[0]["content"], str):
            lesson = f"{taught.pop(0)['content']}\n\n{lesson}"
        taught.insert(0, {"role": "system", "content": lesson})
    return taught, None


def _native(form: CallFormat, message: Mapping[str, Any]) -> list[dict[str, Any]]:
    def short(identity: str) -> str:  # Mistral's templates refuse any other length
        return identity if len(identity) == 9 or not form.listed else hashlib.sha256(identity.encode()).hexdigest()[:9]

    plain = {
        key: short(value) if key == "tool_call_id" else value for key, value in message.items() if key != "tool_calls"
    }
    calls = [
        {
            "id": short(call["id"]),
            "type": "function",
            "function": {"name": call["name"], "arguments": json.loads(call["arguments"])},
        }
        for call in message.get("tool_calls", ())
    ]
    turns = [[call] for call in calls] if form.bare else [calls]  # Llama's take one call a turn
    return [{**plain, "tool_calls": each} for each in turns] if calls else [plain]


def _as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if message["role"] == "tool" and isinstance(message["content"], str):
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>", "answers": True}
    calls = [
        f'{TAUGHT.opening}\n{{"name": {json.dumps(call["name"])}, "arguments": {call["arguments"]}}}\n{TAUGHT.closing}'
        for call in message.get("tool_calls", ())
    ]
    return (
        {"role": message["role"], "content": "\n".join(filter(None, [str(message["content"]), *calls]))}
        if calls
        else message
    )
