"""A chat's question is in two keys: `input`, and the last user message. An op may rewrite only the one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from roundhouse.pipeline.context import Values


def last_question(messages: Any) -> tuple[int, str] | None:
    """The place and the text of the last user message."""
    for index in reversed(range(len(messages) if isinstance(messages, list | tuple) else 0)):
        if isinstance(message := messages[index], Mapping) and message.get("role") == "user":
            if isinstance(content := message.get("content"), list | tuple):
                content = "\n".join(str(part["text"]) for part in content if _is_text(part))
            return index, str(content)
    return None


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and "text" in part


@dataclass(frozen=True)
class Asked:
    """What an op was given, noted before it can change that."""

    message: str
    texts: Mapping[str, Any]

    @classmethod
    def find(cls, inputs: Iterable[Values | None]) -> "Asked | None":
        for values in inputs:
            if values and "messages" in values and (found := last_question(values["messages"])):
                return cls(found[1], {key: values.get(key) for key in ("prompt", "input")})
        return None

    def carry_over(self, made: Any) -> Any:
        """A new `prompt` or `input` becomes the last user message, unless the op has rewritten that too."""
        found = last_question(made.get("messages")) if isinstance(made, dict) else None
        if not found or found[1] != self.message:
            return made
        for key, old in self.texts.items():
            if isinstance(text := made.get(key), str) and text != old:
                if key == "input" and isinstance(old, str) and old and old in self.message:
                    text = self.message.replace(old, text)  # an earlier op may have written around it
                messages, message = list(made["messages"]), made["messages"][found[0]]
                parts = message["content"] if isinstance(message["content"], list | tuple) else ()
                others = [part for part in parts if not _is_text(part)]
                messages[found[0]] = {
                    **message,
                    "content": [*others, {"type": "text", "text": text}] if others else text,
                }
                return made | {"messages": messages}
        return made
