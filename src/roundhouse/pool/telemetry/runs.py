"""One request to a pipeline: its attempts, and how it ended."""

import json
import time
from collections.abc import Sequence
from typing import Any

from roundhouse.core.errors import OpFailed, RoundhouseError
from roundhouse.core.events import Trace
from roundhouse.core.requests import Generate, Question
from roundhouse.core.system import logs
from roundhouse.core.tasks import Call

_CHARACTERS = 2000  # of a failure's message, and of its input


class Run:
    """Given the `request`, a failure keeps its input."""

    __slots__ = ("_request", "began", "failure", "id", "outcome", "seconds", "spans", "version")

    def __init__(self, version: str, request: Question | None) -> None:
        self.id, self.version, self._request = logs.request_id.get() or "", version, request
        self.began, self.seconds, self.outcome = time.time(), 0.0, "ok"
        self.spans: list[Sequence[Any]] = []
        self.failure: dict[str, Any] | None = None

    def add(self, trace: Trace) -> None:
        """Paddle's pipelines may take a request through the graph again, and the last time counts."""
        if not self.spans:
            self.began, self.spans = trace.began, list(trace.spans)
        else:
            self.spans += [(op, start + trace.began - self.began, *rest) for op, start, *rest in trace.spans]
        self.failure = dict(trace.failure) if trace.failure else None

    def end(self, seconds: float, error: Exception | None, *, is_cancelled: bool) -> None:
        if isinstance(error, OpFailed):
            self.failure = dict(error.details)
        elif error:
            self.failure = {"code": getattr(error, "code", RoundhouseError.code), "cause": str(error)}
        if found := self.failure:
            self.failure = {key: found.get(key) for key in ("op", "code", "place")}
            self.failure |= {"message": _clipped(found["cause"]), "input": self._request and _input(self._request)}
        self.seconds, self._request = seconds, None
        self.outcome = "failed" if found else "cancelled" if is_cancelled else "ok"

    def describe(self) -> dict[str, Any]:
        """`failures` counts attempts, of which a later one may have succeeded."""
        facts = {key: getattr(self, key) for key in ("id", "version", "began", "seconds", "outcome")}
        return facts | {"error": self.failure, "failures": sum(span[-1] is not None for span in self.spans)}


def _input(request: Question) -> str:
    given: Any = request.arguments if isinstance(request, Call) else None
    if isinstance(request, Generate):
        given = {"input": request.messages[-1].text if request.messages else request.prompts[0]}
    encoder, text = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=_named), ""
    for piece in encoder.iterencode(given):
        if len(text := text + piece[: _CHARACTERS + 1]) > _CHARACTERS:
            break
    return _clipped(text)


def _named(value: object) -> str:
    return f"({len(value)} bytes)" if isinstance(value, bytes | bytearray) else f"({type(value).__name__})"


def _clipped(text: str) -> str:
    return text[:_CHARACTERS].encode(errors="replace").decode() + "…" * (len(text) > _CHARACTERS)
