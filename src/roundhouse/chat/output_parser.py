"""Splits a chat's answer, as it comes, into reasoning, text and tool calls. No split into tokens changes the result."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NoReturn

from roundhouse.chat.tool_formats import THINK, UNTHINK, CallFormat


@dataclass
class ParsedOutput:
    text: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)  # each one's name, and its arguments as JSON


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


_DECODER = json.JSONDecoder(strict=False, parse_constant=_not_json)


class OutputParser:
    """A call is given only once it is whole and valid. Markup that turns out to be no call is given as text."""

    def __init__(self, form: CallFormat | None, names: Collection[str], *, thinking: bool, may_think: bool) -> None:
        self._form, self._names = form, names
        self._state = self._thinking if thinking else self._maybe_thinking if may_think else self._starting
        self._held, self._marker, self._trims = "", "", thinking

    def feed(self, text: str) -> ParsedOutput:
        self._held, self._out = self._held + text, ParsedOutput()
        while self._state():
            pass
        return self._out

    def end(self, text: str, *, cut: bool) -> ParsedOutput:
        """What had begun as markup when the answer was `cut` short is left out."""
        out, held, state = self.feed(text), self._held, self._state
        if state == self._thinking:
            out.reasoning += "" if cut and held.strip() else held.rstrip()
        elif state == self._calling:
            looks_like_one = self._marker or '{"name"'.startswith("".join(held.split())[:7])
            out.text += "" if cut and looks_like_one else self._marker + held
        elif not (cut and held.strip()) and state != self._after_call:
            out.text += held
        return out

    # Each state takes what it can from `_held`, and says whether the next should be asked at once.

    def _maybe_thinking(self) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._state, self._trims = start[len(THINK) :], self._thinking, True
        elif not THINK.startswith(start):
            self._state = self._starting
        return self._state != self._maybe_thinking

    def _thinking(self) -> bool:
        reasoning, found = self._until(UNTHINK)
        self._out.reasoning += reasoning
        if found:
            self._state, self._trims = self._starting, True
        return found

    def _starting(self) -> bool:
        if self._form and self._form.bare:
            self._held = self._held.lstrip() if self._trims else self._held
            if not self._held.strip():
                return False
            if self._held.lstrip().startswith("{"):
                self._state, self._marker = self._calling, ""
                return True
        self._state = self._writing
        return True

    def _writing(self) -> bool:
        text, found = self._until(self._form.opening if self._form else None)
        self._out.text += text
        if found and self._form:
            self._state, self._marker = self._calling, self._space + self._form.opening
        return found

    def _calling(self) -> bool:
        body = self._held.lstrip()
        if body and body[0] in "{[":
            try:
                value, end = _DECODER.raw_decode(body)
            except (ValueError, RecursionError):
                return False
            calls = [self._call(each) for each in (value if isinstance(value, list) else [value])]
            if calls and all(calls):
                self._out.calls += filter(None, calls)
                self._held, self._state = body[end:], self._after_call
                return True
        elif not body:
            return False
        self._out.text += self._marker
        self._state, self._trims = self._writing, False
        return True

    def _after_call(self) -> bool:
        assert self._form
        self._held = self._held.lstrip(" \t\r\n;")
        if self._form.closing and self._held.startswith(self._form.closing):
            self._held = self._held[len(self._form.closing) :]
            return True
        if self._form.closing.startswith(self._held):
            return False
        self._state = self._starting
        return True

    def _call(self, value: Any) -> tuple[str, str] | None:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or name not in self._names:
            return None
        arguments = value.get("arguments", value.get("parameters", {}))
        try:
            arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
        except (ValueError, RecursionError):
            return None
        return (name, text) if isinstance(arguments, dict) else None

    def _until(self, marker: str | None) -> tuple[str, bool]:
        """The text before the marker, without the space just before it; or as much as cannot be the start of either."""
        if self._trims:
            self._held = self._held.lstrip()
            self._trims = not self._held
        if marker is None:
            text, self._held = self._held, ""
            return text, False
        before, found, after = self._held.partition(marker)
        if not found:
            begun = next(size for size in reversed(range(len(marker))) if before.endswith(marker[:size]))
            before = before[: len(before) - begun]
        text = before.rstrip()
        self._space, self._held = before[len(text) :], after if found else self._held[len(text) :]
        return text, bool(found)
