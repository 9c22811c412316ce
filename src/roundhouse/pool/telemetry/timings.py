"""Where pipelines spend their time: as metrics, a Chrome trace of the latest requests, and OpenTelemetry spans."""

import logging
import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from operator import add
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from roundhouse.core.errors import ModelError
from roundhouse.core.events import STAGES
from roundhouse.core.system.extras import require
from roundhouse.pool.telemetry.runs import Run

_KEPT = 200  # requests for each pipeline
_SPANS = 2000  # of one request; a mapped op has one for each item


class _Totals:
    def __init__(self) -> None:
        self.seconds, self.calls = [0.0] * len(STAGES), Counter[str]()  # by stage; by outcome

    def add(self, other: "_Totals") -> None:
        self.seconds = list(map(add, self.seconds, other.seconds))
        self.calls += other.calls


class Timings(Collector):
    """Plain sums: the library's own histograms would cost a trivial op more than running it does."""

    def __init__(self) -> None:
        self._totals: defaultdict[tuple[str, str, str], _Totals] = defaultdict(_Totals)  # by name, version and op
        self._latest: defaultdict[str, deque[Run]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self.stations: Mapping[str, Mapping[str, Mapping[str, int]]] = {}  # as the workers last reported
        self._spans = _exporter()

    def record(self, model: str, run: Run) -> None:
        for op, _, wait, preprocess, process, postprocess, handover, code in run.spans:
            sums = (totals := self._totals[model, run.version, op]).seconds
            sums[:] = sums[0] + wait, sums[1] + preprocess, sums[2] + process, sums[3] + postprocess, sums[4] + handover
            totals.calls[code or "ok"] += 1
        del run.spans[_SPANS:]
        self._latest[model].append(run)
        if self._spans:
            self._spans.export(model, run)

    def forget(self, model: str, version: str | None) -> None:
        """What one version counted stays in its name's metrics, which must never shrink."""
        if not version:
            self._latest.pop(model, None)
        for key in [key for key in self._totals if key[0] == model and version in (None, key[1])]:
            totals = self._totals.pop(key)
            if version:
                self._totals[model, "", key[2]].add(totals)

    def close(self) -> None:
        if self._spans:
            self._spans.close()

    def means(self, model: str, version: str, op: str) -> dict[str, Any]:
        totals = self._totals.get((model, version, op)) or _Totals()
        means = (each / max(1, totals.calls.total()) for each in totals.seconds)
        return {"calls": dict(totals.calls), "mean_seconds": dict(zip(STAGES, means, strict=True))}

    def runs(self, model: str) -> list[dict[str, Any]]:
        """The latest requests, newest first."""
        return [run.describe() for run in reversed(self._latest.get(model, ()))]

    def chrome_trace(self, model: str, request: str | None) -> dict[str, Any]:
        """A request is a process and each attempt a thread, so that no two slices of a row overlap."""
        events: list[dict[str, Any]] = []
        chosen = [run for run in self._latest.get(model, ()) if request in (None, run.id)]
        for pid, run in enumerate(chosen, 1):
            about = {"name": f"{model} {run.id}", "outcome": run.outcome, "error": run.failure}
            events.append({"ph": "M", "name": "process_name", "pid": pid, "args": about})
            for tid, (op, start, *seconds, code) in enumerate(run.spans, 1):
                events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": op}})
                for stage, each in zip(STAGES, seconds, strict=True):
                    place = {"pid": pid, "tid": tid, "ts": 1e6 * (run.began + start), "dur": 1e6 * each}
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
        by_op: defaultdict[tuple[str, str], _Totals] = defaultdict(_Totals)
        for (model, _, op), totals in self._totals.items():
            by_op[model, op].add(totals)
        for key, totals in by_op.items():
            for outcome, count in totals.calls.items():
                calls.add_metric([*key, outcome], count)
            for stage, total in zip(STAGES, totals.seconds, strict=True):
                seconds.add_metric([*key, stage], totals.calls.total(), total)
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
