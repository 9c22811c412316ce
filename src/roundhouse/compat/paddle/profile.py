"""Paddle's two reports of where the time goes, from the runtime's traces."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from roundhouse.core.events import Trace

_QUANTILES = (50, 60, 70, 80, 90, 95, 99)


def profile_line(trace: Trace, number: int, ended: float) -> str:
    marks = [(f"call_{number}#DAG", trace.began, ended)]
    for op, start, wait, *seconds, _, _ in trace.spans:
        at = trace.began + start + wait
        for hook, each in zip(("prep", "midp", "postp"), seconds, strict=True):
            marks.append((f"{hook}#[{op}|0]", at, at := at + each))
    events = (f"{name}_{side}:{round(1e6 * when)}" for name, *ends in marks for side, when in enumerate(ends))
    return f"PROFILE\tpid:{os.getpid()}\t{' '.join(events)}\n"


class Tracer:
    """Appends a report to `PipelineServingLogs/pipeline.tracer` after each interval in which there were requests."""

    def __init__(self, interval: float, concurrency: Mapping[str, int]) -> None:
        self._interval, self._concurrency = interval, concurrency
        self._path = Path("PipelineServingLogs", "pipeline.tracer").absolute()
        self._path.parent.mkdir(exist_ok=True)
        self._seen: list[tuple[Trace, float, int | None]] = []
        threading.Thread(target=self._report, name="tracer", daemon=True).start()

    def add(self, trace: Trace, seconds: float, failed: int | None) -> None:
        self._seen.append((trace, seconds, failed))

    def _report(self) -> None:
        while True:
            time.sleep(self._interval)
            seen, self._seen = self._seen, []
            if seen:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write("".join(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n" for line in self._lines(seen)))

    def _lines(self, seen: list[tuple[Trace, float, int | None]]) -> list[str]:
        lines, spans = ["==================== TRACER ======================"], defaultdict[str, list[list[float]]](list)
        for op, _, *seconds, _ in (span for trace, _, _ in seen for span in trace.spans):
            spans[op].append(seconds)
        for op, rows in spans.items():
            sums = [sum(column) for column in zip(*rows, strict=True)]
            stages = zip(("in", "prep", "midp", "postp", "out"), sums, strict=True)
            lines += [f"Op({op}):", *(f"\t{stage}[{1000 * total / len(rows)} ms]" for stage, total in stages)]
            lines.append(f"\tidle[{max(0, 1 - sum(sums[1:4]) / self._interval / self._concurrency[op])}]")
        times, failed = (
            sorted(1000 * each for _, each, _ in seen),
            [str(each) for _, _, each in seen if each is not None],
        )
        lines += ["DAGExecutor:", f"\tQuery count[{len(seen)}]", f"\tQPS[{len(seen) / self._interval} q/s]"]
        lines += [f"\tSucc[{1 - len(failed) / len(seen)}]", f"\tError req[{', '.join(failed)}]", "\tLatency:"]
        lines.append(f"\t\tave[{sum(times) / len(times)} ms]")
        lines += [f"\t\t.{each}[{times[len(times) * each // 100]} ms]" for each in _QUANTILES]
        return [
            *lines,
            "Channel (mean requests waiting):",
            *(f"\t{op} size[{sum(row[0] for row in rows) / self._interval:.2f}]" for op, rows in spans.items()),
        ]
