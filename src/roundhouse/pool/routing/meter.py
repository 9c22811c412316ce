"""Times and counts one request."""

import time
from types import TracebackType
from typing import Self

from roundhouse.core.engine import Events
from roundhouse.core.errors import Forbidden, InvalidRequest, Overloaded, RoundhouseError
from roundhouse.core.events import Delta, Trace, Usage
from roundhouse.core.system import logs
from roundhouse.pool.names.name import Name
from roundhouse.pool.telemetry.metrics import Metrics


class Meter:
    def __init__(self, metrics: Metrics, name: Name) -> None:
        self._metrics, self._model, self._failures = metrics, name.name, name.failures
        self._error: Exception | None = None
        self._arrived, self._outcome = time.monotonic(), "cancelled"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self._failed(error)
        self._metrics.requests.labels(self._model, self._outcome).inc()
        if self._outcome == "ok":
            self._metrics.request_seconds.labels(self._model).observe(time.monotonic() - self._arrived)

    async def watch(self, events: Events) -> Events:
        metrics, model, first = self._metrics, self._model, None
        metrics.queue_seconds.labels(model).observe(time.monotonic() - self._arrived)
        try:
            async for event in events:
                if isinstance(event, Trace):
                    metrics.timings.record(model, event)
                    continue
                if first is None and isinstance(event, Delta):
                    first = time.monotonic()
                    metrics.first_token.labels(model).observe(first - self._arrived)
                elif isinstance(event, Usage):
                    self._outcome = "ok"
                    metrics.prompt_tokens.labels(model).inc(event.prompt_tokens)
                    metrics.cached_tokens.labels(model).inc(event.cached_tokens)
                    metrics.completion_tokens.labels(model).inc(event.completion_tokens)
                    metrics.drafted_tokens.labels(model).inc(event.drafted_tokens)
                    metrics.accepted_tokens.labels(model).inc(event.accepted_tokens)
                    if first and event.completion_tokens > 1 and (seconds := time.monotonic() - first):
                        metrics.token_rate.labels(model).observe((event.completion_tokens - 1) / seconds)
                yield event
            self._outcome = "ok"
        except Exception as error:  # a dialect may put it in its stream instead of raising it
            self._failed(error)
            raise
        finally:
            await events.aclose()

    def _failed(self, error: Exception) -> None:
        self._outcome = error.code if isinstance(error, RoundhouseError) else RoundhouseError.code
        if error is not self._error and not isinstance(error, InvalidRequest | Overloaded | Forbidden):
            message = error.details.get("unexpected", error.message) if isinstance(error, RoundhouseError) else error
            failure = {"time": int(time.time()), "request_id": logs.request_id.get(), "code": self._outcome}
            self._failures.append(failure | {"message": f"{message!s:.2000}".encode(errors="replace").decode()})
        self._error = error
