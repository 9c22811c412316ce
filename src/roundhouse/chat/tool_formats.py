"""How model families write tool calls, and how a conversation with tools is put to a template."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from roundhouse.core.messages import FunctionCall, Message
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
    form: CallFormat, messages: Sequence[Message], tools: Sequence[Tool]
) -> tuple[list[Any], list[Any] | None]:
    """The template's `messages` and `tools`."""
    if form.native:
        turns = [each for message in messages for each in _native(form, message)]
        return turns, [tool.definition() for tool in tools] or None
    if tools or any(message.tool_calls for message in messages):
        messages = _calls_as_text(messages)
    if tools:
        listed = "\n".join(json.dumps(tool.definition()["function"], ensure_ascii=False) for tool in tools)
        lesson = (
            f"You can use these tools:\n{listed}\n\nTo use one, write:\n"
            f'{form.opening}\n{{"name": "its name", "arguments": {{...}}}}\n{form.closing}'
        )
        if messages[0].role == "system" and not messages[0].images:
            lesson, messages = f"{messages[0].text}\n\n{lesson}", messages[1:]
        messages = [Message("system", [lesson]), *messages]
    return [message.as_dict() for message in messages], None


def _native(form: CallFormat, message: Message) -> list[dict[str, Any]]:
    def short(identity: str) -> str:  # Mistral's templates refuse any other length
        return identity if len(identity) == 9 or not form.listed else hashlib.sha256(identity.encode()).hexdigest()[:9]

    answered = None if message.tool_call_id is None else short(message.tool_call_id)
    plain = replace(message, tool_calls=(), tool_call_id=answered).as_dict()
    calls = [
        {
            "id": short(call.id),
            "type": "function",
            "function": {"name": call.name, "arguments": json.loads(call.arguments)},
        }
        for call in message.tool_calls
    ]
    turns = [[call] for call in calls] if form.bare else [calls]  # Llama's take one call a turn
    return [{**plain, "tool_calls": each} for each in turns] if calls else [plain]


def _calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """For a template that knows no tools. Many insist that turns alternate, so a tool's answers join the user's."""
    written, follows_answer = list[Message](), False
    for message in messages:
        is_answer = message.role == "tool" and not message.images
        if is_answer:
            message = Message("user", [f"<tool_response>\n{message.text}\n</tool_response>"])
        elif message.tool_calls:
            message = Message(message.role, [*filter(None, message.parts), *map(_spelled, message.tool_calls)])
        if follows_answer and message.role == "user" and not message.images:
            written[-1] = Message("user", [written[-1].text, message.text])
        else:
            written.append(message)
            follows_answer = is_answer
    return written


def _spelled(call: FunctionCall) -> str:
    return f'{TAUGHT.opening}\n{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}\n{TAUGHT.closing}'
