"""A stream of values, for a reader that wants one."""

from collections.abc import Iterable
from typing import Any


def joined(pieces: Iterable[Any]) -> dict[str, Any]:
    """The pieces of `text` are joined, the last `finish_reason` is kept, and each other key's values are listed."""
    values: dict[str, Any] = {}
    for piece in pieces:
        for key, value in as_named(piece, streamed=True).items():
            values.setdefault(key, []).append(value)
    if "text" in values and all(isinstance(each, str) for each in values["text"]):
        values["text"] = "".join(values["text"])
    if "finish_reason" in values:
        values["finish_reason"] = values["finish_reason"][-1]
    return values


def as_named(value: Any, *, streamed: bool) -> dict[str, Any]:
    """A module may answer with anything."""
    if isinstance(value, dict):
        return value
    return {"text" if streamed and isinstance(value, str) else "results": value}
