"""Another server's tool calls, which come in pieces, as events."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from roundhouse.core.events import Event, ToolCall
from roundhouse.core.tools import is_json_object


class RelayedCalls:
    """Their pieces may come mixed, and go out one call after the other."""

    def __init__(self, choice: int, streams: bool, emit: Callable[[Event], None]) -> None:
        self._choice, self._streams, self._emit = choice, streams, emit
        self._calls: dict[object, ToolCall] = {}  # by that server's index
        self._current = self._sent = 0  # the one that is going out, and how much of its arguments has
        self.given = False

    def add(self, piece: dict[str, Any]) -> None:
        index, function = piece.get("index", 0), piece.get("function") or {}
        call = self._calls.get(index) or ToolCall(self._choice, len(self._calls), secrets.token_hex(8), "", "")
        name, arguments = (function.get(key) or "" for key in ("name", "arguments"))
        self._calls[index] = replace(call, name=call.name + name, arguments=call.arguments + arguments)
        if self._streams:
            self._send(ended=False)

    def end(self) -> bool:
        """Whether none was left out. Unless they stream, those that are not whole are."""
        calls = [replace(each, arguments=each.arguments or "{}") for each in self._calls.values()]
        kept = [each for each in calls if self._streams or is_json_object(each.arguments)]
        self._calls = {index: replace(each, index=index) for index, each in enumerate(kept)}
        self._send(ended=True)
        return len(kept) == len(calls)

    def _send(self, *, ended: bool) -> None:
        calls = list(self._calls.values())
        for call in calls[self._current :]:
            if more := call.arguments[self._sent :]:
                self._emit(replace(call, arguments=more))
                self._sent, self.given = len(call.arguments), True
            if not (ended or (call is not calls[-1] and is_json_object(call.arguments))):
                return
            self._current, self._sent = self._current + 1, 0
