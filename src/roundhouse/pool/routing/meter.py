"""Times and counts one request."""

import time
from types import TracebackType
from typing import Any, Self

from roundhouse.core.callers import Caller
from roundhouse.core.engine import Events
from roundhouse.core.errors import REFUSALS, Forbidden, InvalidRequest, Overloaded, RoundhouseError
from roundhouse.core.events import Accepted, Delta, ToolCall, Trace, Usage
from roundhouse.core.requests import Question
from roundhouse.core.system import logs
from roundhouse.pool.names.name import Name
from roundhouse.pool.replicas.tickets import Lease
from roundhouse.pool.telemetry.metrics import Metrics
from roundhouse.pool.telemetry.runs import Run
from roundhouse.pool.telemetry.usage import Accounts

_PARTS = ("queue_seconds", "load_seconds", "prompt_seconds", "decoding_seconds")
_UNUSED = Usage(0, 0, 0, 0)


class Meter:
    """`facts` are those of its line in the log."""

    def __init__(self, metrics: Metrics, accounts: Accounts, name: Name, caller: Caller, facts: dict[str, Any]) -> None:
        self._metrics, self._accounts, self._key, self._facts = metrics, accounts, caller.key, facts
        self._labels, self._failures = (name.name, ""), name.failures
        self._trial, self._is_fault = name.trial, False
        self._error: Exception | None = None
        self._arrived, self._outcome = time.monotonic(), "cancelled"
        self._leased = self._first = self._loading = 0.0
        self._usage: Usage | None = None
        self._prompt = self._pieces = 0  # which stand for the usage of a request that is broken off
        self._counts_tokens = False
        self._run: Run | None = None  # of a pipeline
        self._keeps_input = name.settings.trace_inputs and caller.stores

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self._failed(error)
        now, usage = time.monotonic(), self._usage or _UNUSED
        self._metrics.series(self._metrics.requests, *self._labels, self._outcome).inc()
        if self._outcome == "ok":
            self._metrics.series(self._metrics.request_seconds, *self._labels).observe(now - self._arrived)
        if self._trial and self._labels[1] and (self._outcome == "ok" or self._is_fault):
            side = self._trial.sides[self._labels[1]]
            side.requests, side.errors = side.requests + 1, side.errors + self._is_fault
            side.seconds += [now - self._arrived] * (not self._is_fault)
        if self._run:
            self._run.end(now - self._leased, self._error, is_cancelled=self._outcome == "cancelled")
            self._metrics.timings.record(self._labels[0], self._run)
        tokens = (usage.prompt_tokens, usage.completion_tokens) if self._usage else (self._prompt, self._pieces)
        tokens = tokens if self._counts_tokens else (0, 0)
        self._accounts.count(self._key, self._labels[0], *tokens, failed=self._outcome not in ("ok", "cancelled"))
        queue = (self._leased or now) - self._arrived - self._loading + usage.queue_seconds
        decoding = usage.decoding_seconds or (self._first and now - self._first)
        prompt = max(0, now - self._arrived - queue - self._loading - decoding)
        for part, seconds in zip(_PARTS, (queue, self._loading, prompt, decoding), strict=True):
            self._facts[part] = round(seconds, 3) if seconds > 0.0005 else 0

    def watch(self, lease: Lease, request: Question, events: Events) -> Events:
        """A pipeline's tokens are counted for the models that it calls."""
        self._labels, self._leased = (self._labels[0], lease.spec.version), time.monotonic()
        self._loading = max(0, (lease.replica.ready_at or 0) - max(self._arrived, lease.replica.began))
        self._counts_tokens = lease.spec.engine != "pipeline" and not getattr(request, "only_count", False)
        self._metrics.series(self._metrics.queue_seconds, *self._labels).observe(self._leased - self._arrived)
        if lease.spec.engine == "pipeline":
            self._run = Run(lease.spec.version, request if self._keeps_input else None)
        return self._watched(events)

    async def _watched(self, events: Events) -> Events:
        try:
            async for event in events:
                if isinstance(event, Trace):
                    assert self._run
                    self._run.add(event)
                    continue
                if isinstance(event, Delta | ToolCall):
                    self._pieces += 1
                    if not self._first:
                        self._first = time.monotonic()
                        self._metrics.first_token.labels(*self._labels).observe(self._first - self._arrived)
                elif isinstance(event, Accepted):
                    self._prompt = event.prompt_tokens
                elif isinstance(event, Usage):
                    self._used(event)
                yield event
            self._outcome = "ok"
        except Exception as error:  # a dialect may put it in its stream instead of raising it
            self._failed(error)
            raise
        finally:
            await events.aclose()

    def _used(self, usage: Usage) -> None:
        metrics, labels = self._metrics, self._labels
        self._usage, self._outcome = usage, "ok"
        metrics.prompt_tokens.labels(*labels).inc(usage.prompt_tokens)
        metrics.cached_tokens.labels(*labels).inc(usage.cached_tokens)
        metrics.completion_tokens.labels(*labels).inc(usage.completion_tokens)
        metrics.drafted_tokens.labels(*labels).inc(usage.drafted_tokens)
        metrics.accepted_tokens.labels(*labels).inc(usage.accepted_tokens)
        if self._first and usage.completion_tokens > 1 and (seconds := time.monotonic() - self._first):
            metrics.token_rate.labels(*labels).observe((usage.completion_tokens - 1) / seconds)

    def _failed(self, error: Exception) -> None:
        self._outcome = error.code if isinstance(error, RoundhouseError) else RoundhouseError.code
        details = error.details if isinstance(error, RoundhouseError) else {}
        refused = isinstance(error, InvalidRequest | Overloaded | Forbidden) or details.get("code") in REFUSALS
        if error is not self._error and not refused:
            message = details.get("unexpected", error)
            message = f"{details['place']}: {message}" if details.get("place") else message
            failure = {"time": int(time.time()), "request_id": logs.request_id.get(), "code": self._outcome}
            self._failures.append(failure | {"message": f"{message!s:.2000}".encode(errors="replace").decode()})
        self._error, self._is_fault = error, not refused
