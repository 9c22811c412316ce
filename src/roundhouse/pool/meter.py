"""Times and counts one request."""

import time
from types import TracebackType
from typing import Self

from roundhouse.core.engine import Events
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.events import Delta, Trace, Usage
from roundhouse.pool.metrics import Metrics


class Meter:
    def __init__(self, metrics: Metrics, model: str) -> None:
        self._metrics, self._model = metrics, model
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
