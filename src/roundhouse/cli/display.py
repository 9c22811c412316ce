"""Progress bars and tables. Names and messages are shown as text, never as markup."""

import logging
import sys
import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from roundhouse.core.system.logs import printable

if TYPE_CHECKING:
    from roundhouse.core.events import Progress

_LINE_SECONDS = 15


class Bars:
    """One bar for each slow task, on stderr. Where that is no terminal, a line as each begins, and now and then."""

    def __init__(self) -> None:
        self._tasks: dict[str, Any] = {}
        self._live: Any = None

    @cached_property
    def _console(self) -> Any:
        from rich.console import Console

        return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def update(self, task: str, done: int, total: int) -> None:
        if not self._console.is_terminal:
            if task not in self._tasks or time.monotonic() > self._tasks[task]:
                share = f" {done / total:.0%}" if task in self._tasks and total else ""
                self._tasks[task] = time.monotonic() + _LINE_SECONDS
                self._console.print(f"{printable(task)}...{share}")
            return
        if self._live is None:
            from rich import progress

            label = progress.TextColumn("{task.description}", markup=False)
            columns = (label, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn())
            self._live = progress.Progress(*columns, console=self._console, transient=True)
            self._live.start()
        if task not in self._tasks:
            for earlier in self._live.tasks:  # its last report may have been skipped
                if earlier.description.partition(": ")[0] == task.partition(": ")[0] or ": " not in task:
                    self._live.update(earlier.id, completed=earlier.total or 1, total=earlier.total or 1)
            self._tasks[task] = self._live.add_task(printable(task), total=total or None)
        self._live.update(self._tasks[task], completed=done, total=total or None)

    def report(self, progress: "Progress") -> None:
        self.update(progress.task, progress.done, progress.total)

    def close(self) -> None:
        if self._live:
            self._live.stop()
        self._live, self._tasks = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class StderrHandler(logging.Handler):
    """Writes to whatever stderr is now: while bars are drawn, that is a proxy which prints above them."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except (OSError, ValueError):  # a closed terminal or pipe must not fail requests
            self.setLevel(logging.CRITICAL + 1)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [header, *([printable(str(cell)) if cell else "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def brief(text: str | None, width: int = 44) -> str:
    line = " ".join((text or "").split())
    return line if len(line) <= width else f"{line[: width - 3]}..."
