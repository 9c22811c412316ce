"""What a built-in trainer's process is given, and how it reports.

It is started with a job's `job.toml` and a home, and finds the base there by the digests in `order.json`. Only the
first process writes to the job's folder; the others may have only a copy of it, as it was at the launch.
"""

import argparse
import json
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roundhouse.core.errors import RoundhouseError
from roundhouse.store.home import Home


@dataclass(frozen=True)
class Task:
    job: dict[str, Any]
    folder: Path
    home: Home
    files: dict[str, str]  # the base's

    @property
    def is_first(self) -> bool:
        return True

    def report(self, **facts: object) -> None:
        """An error goes to `progress.jsonl` from any process, since the first may never learn its cause."""
        if self.is_first or "error" in facts:
            with (self.folder / "progress.jsonl").open("a") as progress:
                progress.write(json.dumps(facts) + "\n")

    def report_start(self, done: int, how: str) -> None:
        self.report(start=done, message=f"{f'Resuming after step {done}' if done else 'Training'}, {how}.")

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(error=f"{'an error' if isinstance(error, RoundhouseError) else type(error).__name__}: {error}")
            raise


def read_task() -> Task:
    parser = argparse.ArgumentParser(description="Trains the job whose folder holds the config.")
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--home", type=Path, required=True)
    given = parser.parse_args()
    files = json.loads(given.config.with_name("order.json").read_bytes())["files"]
    return Task(tomllib.loads(given.config.read_text("utf-8")), given.config.parent, Home(given.home), files)


class Pace:
    """Reports each step of a run that begins now with some `done`, and the speed since."""

    def __init__(self, task: Task, done: int, total: int) -> None:
        self._task, self._done, self._total = task, done, total
        self._began, self._examples = time.monotonic(), 0

    def report(self, step: int, examples: int, **facts: object) -> None:
        self._examples, seconds = self._examples + examples, time.monotonic() - self._began
        left = seconds / (step - self._done) * (self._total - step)
        speed = {"examples_per_second": self._examples / seconds, "seconds_left": left}
        self._task.report(step=step, total_steps=self._total, **facts, **speed)
