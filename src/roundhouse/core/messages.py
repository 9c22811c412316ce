"""A conversation's messages. Every dialect parses into these, and every engine reads them."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from roundhouse.core import limits
from roundhouse.core.checks import check_list, check_text, is_too_deep
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.text import whole_characters
from roundhouse.core.tools import is_json_object

ROLES = ("system", "user", "assistant", "tool")
_KEYS = ("role", "content", "tool_calls", "reasoning_content", "name", "tool_call_id")
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:(?: ?[\w.-]+=[^;\n]*;?)*\s*")


@dataclass(frozen=True, slots=True)
class Image:
    data: bytes  # its file

    def data_uri(self) -> str:
        kind = {b"\xff\xd8": "jpeg", b"GI": "gif", b"RI": "webp"}.get(self.data[:2], "png")
        return f"data:image/{kind};base64,{base64.b64encode(self.data).decode()}"


Part = str | Image


@dataclass(frozen=True, slots=True)
class FunctionCall:
    id: str
    name: str
    arguments: str  # a JSON object, unless the model that wrote it failed to

    def values(self) -> dict[str, Any]:
        """Templates need an object, and a model must see its mistake to mend it."""
        if not is_json_object(text := self.arguments.strip() or "{}") or is_too_deep(values := json.loads(text)):
            return {"invalid_json": self.arguments}
        return dict(whole_characters(values))


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: Sequence[Part] = ()
    tool_calls: Sequence[FunctionCall] = ()
    reasoning: str = ""
    name: str | None = None
    tool_call_id: str | None = None  # of the call that a tool's message answers
    extras: Mapping[str, str] = field(default_factory=dict)  # further keys from Python code, for the chat template

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    def as_dict(self) -> dict[str, Any]:
        """As users' Python code has it: see `read_messages`."""
        parts = [
            _text_part(each) if isinstance(each, str) else {"type": "image", "image": each.data} for each in self.parts
        ]
        return self._fields(parts, list(map(asdict, self.tool_calls)))

    def as_openai(self) -> dict[str, Any]:
        """As JSON data, for another server or for storing."""
        parts = [
            _text_part(each) if isinstance(each, str) else {"type": "image_url", "image_url": {"url": each.data_uri()}}
            for each in self.parts
        ]
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        return self._fields(parts, calls)

    def _fields(self, parts: list[dict[str, Any]], calls: list[dict[str, Any]]) -> dict[str, Any]:
        optional = {"name": self.name, "tool_call_id": self.tool_call_id}
        optional |= {"reasoning_content": self.reasoning or None}
        given = {key: value for key, value in optional.items() if value is not None}
        content = parts if self.images else self.text
        return {
            "role": self.role,
            "content": content,
            **given,
            **({"tool_calls": calls} if calls else {}),
            **self.extras,
        }


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def check_messages(messages: Sequence[Message]) -> None:
    check_list("messages", messages, 1, limits.MESSAGES)
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if message.role not in ROLES:
            raise InvalidRequest(f"{where}.role must be one of {', '.join(ROLES)}.", f"{where}.role")
        for part in message.parts:
            if not isinstance(part, Image):
                check_text(f"{where}.content", part)
        optional = {"reasoning_content": message.reasoning, "name": message.name, "tool_call_id": message.tool_call_id}
        for key, value in {**optional, **message.extras}.items():
            if value is not None:
                check_text(f"{where}.{key}", value)
        check_list(f"{where}.tool_calls", message.tool_calls, 0, limits.ITEMS)
        for call in message.tool_calls:
            for key in ("id", "name", "arguments"):
                check_text(f"{where}.tool_calls's {key}", getattr(call, key))
    if (count := sum(len(message.images) for message in messages)) > limits.PICTURES:
        raise InvalidRequest(f"A request may have {limits.PICTURES} pictures, not {count}.", "messages")


def without_billing_line(messages: Sequence[Message]) -> Sequence[Message]:
    """Claude Code begins its system prompt with a line that changes with each request, and spoils the cache."""
    first = messages[0]
    if first.role != "system" or first.images or not (line := _BILLING_LINE.match(first.text)):
        return messages
    rest = first.text[line.end() :]
    return [replace(first, parts=[rest]), *messages[1:]] if rest else messages[1:] or messages


def read_messages(given: Any) -> list[Message]:
    """From the dicts of users' Python code. A request checks the values.

    A `content` is text, or a list of `{"type": "text", "text": ...}` and `{"type": "image", "image": a file's bytes}`.
    Each of `tool_calls` has an `id`, a `name` and `arguments`.
    """
    check_list("messages", given, 1, limits.MESSAGES)
    return [_read_message(f"messages[{index}]", each) for index, each in enumerate(given)]


def _read_message(where: str, given: Any) -> Message:
    if not isinstance(given, Mapping):
        raise InvalidRequest(f"{where} must have a role and a content.", where)
    content, calls = given.get("content"), given.get("tool_calls", ())
    check_list(f"{where}.tool_calls", calls, 0, limits.ITEMS)
    parts: list[Any] = (
        [_read_part(f"{where}.content", each) for each in content] if isinstance(content, list) else [content]
    )
    fields: list[Any] = [each if isinstance(each, Mapping) else {} for each in calls]
    return Message(
        given.get("role", ""),
        parts,
        [FunctionCall(each.get("id"), each.get("name"), each.get("arguments")) for each in fields],
        given.get("reasoning_content", ""),
        given.get("name"),
        given.get("tool_call_id"),
        {key: value for key, value in given.items() if key not in _KEYS},
    )


def _read_part(where: str, part: object) -> Part:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "image": bytes(data)}:
            return Image(data)
    raise InvalidRequest(f"{where} must be text, or a list of texts and pictures.", where)
