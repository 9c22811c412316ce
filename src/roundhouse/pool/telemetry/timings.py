"""Where pipelines spend their time: as metrics, a Chrome trace of the latest requests, and OpenTelemetry spans."""

import logging
import os
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from roundhouse.core.errors import ModelError
from roundhouse.core.events import STAGES, Trace
from roundhouse.core.system import logs
from roundhouse.core.system.extras import require

_KEPT = 200  # requests for each pipeline
_SPANS = 2000  # of one request; a mapped op has one for each item


class Timings(Collector):
    """Plain sums: the library's own histograms would cost a trivial op more than running it does."""

    def __init__(self) -> None:
        self._sums: defaultdict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * len(STAGES))
        self._calls: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        self._latest: defaultdict[str, deque[tuple[str, Trace]]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self.stations: Mapping[str, Mapping[str, Mapping[str, int]]] = {}  # as the workers last reported
        self._spans = _exporter()

    def record(self, model: str, trace: Trace) -> None:
        for op, _, wait, preprocess, process, postprocess, handover, code in trace.spans:
            sums = self._sums[model, op]
            sums[:] = sums[0] + wait, sums[1] + preprocess, sums[2] + process, sums[3] + postprocess, sums[4] + handover
            self._calls[model, op, code or "ok"] += 1
        kept = trace if len(trace.spans) <= _SPANS else Trace(trace.began, trace.spans[:_SPANS])
        self._latest[model].append((logs.request_id.get() or "", kept))
        if self._spans:
            self._spans.export(model, kept)

    def forget(self, model: str) -> None:
        self._latest.pop(model, None)
        for table in (self._sums, self._calls):
            for key in [key for key in table if key[0] == model]:
                del table[key]  # type: ignore[arg-type]

    def close(self) -> None:
        if self._spans:
            self._spans.close()

    def means(self, model: str, op: str) -> dict[str, Any]:
        calls = {outcome: count for (*key, outcome), count in self._calls.items() if key == [model, op]}
        sums = self._sums.get((model, op), [0.0] * len(STAGES))
        return {
            "calls": calls,
            "mean_seconds": {
                stage: each / max(1, sum(calls.values())) for stage, each in zip(STAGES, sums, strict=True)
            },
        }

    def runs(self, model: str) -> list[dict[str, Any]]:
        """The latest requests, newest first. `failures` counts attempts, of which a later one may have succeeded."""
        return [
            {
                "id": request,
                "began": trace.began,
                "seconds": max((sum(span[1:-1]) for span in trace.spans), default=0.0),
                "failures": sum(span[-1] is not None for span in trace.spans),
            }
            for request, trace in reversed(self._latest.get(model, ()))
        ]

    def chrome_trace(self, model: str, request: str | None) -> dict[str, Any]:
        """A request is a process and each attempt a thread, so that no two slices of a row overlap."""
        events: list[dict[str, Any]] = []
        chosen = [(name, trace) for name, trace in self._latest.get(model, ()) if request in (None, name)]
        for pid, (name, trace) in enumerate(chosen, 1):
            events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"{model} {name}"}})
            for tid, (op, start, *seconds, code) in enumerate(trace.spans, 1):
                events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": op}})
                for stage, each in zip(STAGES, seconds, strict=True):
                    place = {"pid": pid, "tid": tid, "ts": 1e6 * (trace.began + start), "dur": 1e6 * each}
                    events.append({"ph": "X", "name": stage, "cat": op, **place, "args": {"outcome": code or "ok"}})
                    start += each
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def collect(self) -> Iterator[Metric]:
        seconds = SummaryMetricFamily(
            "roundhouse_op_seconds", "An op's time, by stage.", labels=["model", "op", "stage"]
        )
        calls = CounterMetricFamily(
            "roundhouse_op_calls", "Attempts: ok, or a code.", labels=["model", "op", "outcome"]
        )
        counts: defaultdict[tuple[str, ...], int] = defaultdict(int)
        for labels, count in self._calls.items():
            calls.add_metric(labels, count)
            counts[labels[:2]] += count
        for key, sums in self._sums.items():
            for stage, total in zip(STAGES, sums, strict=True):
                seconds.add_metric([*key, stage], counts[key], total)
        yield from (seconds, calls)
        for field, name, meaning in (
            ("waiting", "waiting", "Items in an op's queue."),
            ("stuck", "stuck_threads", "Threads that overran their timeout and have not returned."),
            ("restarts", "restarts", "Processes started again since the pipeline was loaded."),
        ):
            gauge = GaugeMetricFamily(f"roundhouse_op_{name}", meaning, labels=["model", "op"])
            for model, ops in self.stations.items():
                for op, status in ops.items():
                    gauge.add_metric([model, op], status[field])
            yield gauge


def _exporter() -> Any:
    if not (os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return None
    try:
        require("opentelemetry.exporter.otlp.proto.http", "telemetry", "Sending spans")
    except ModelError as error:
        logging.getLogger(__name__).warning("%s", error)
        return None
    from roundhouse.pool.telemetry.spans import Spans

    return Spans()
