"""One process of a built-in trainer: how it starts, reports, and adds up gradients with the others.

It is given a job's `job.toml` and a home, and finds the base there by the digests in `order.json`. Only the first
process writes to the job's folder; the others may have only a copy of it, as it was at the launch.
"""

import argparse
import json
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator, InitProcessGroupKwargs

from roundhouse.core.errors import RoundhouseError
from roundhouse.store.home import Home

_PATIENCE = timedelta(hours=2)  # of the others, while the first process saves or draws samples


@dataclass(frozen=True)
class Rank:
    job: dict[str, Any]
    folder: Path
    home: Home
    files: dict[str, str]  # the base's
    accelerator: Any

    def report(self, **facts: object) -> None:
        """An error goes to `progress.jsonl` from any process, since the first may never learn its cause."""
        if self.accelerator.is_main_process or "error" in facts:
            with (self.folder / "progress.jsonl").open("a") as progress:
                progress.write(json.dumps(facts) + "\n")

    def report_start(self, done: int, dtype: torch.dtype) -> None:
        doing = f"Resuming after step {done}" if done else "Training"
        self.report(start=done, message=f"{doing}, in {dtype} on {self.accelerator.device}.")


class Pace:
    """Reports each step of a run that begins now with some `done`, and the speed since."""

    def __init__(self, rank: Rank, done: int, total: int) -> None:
        self._rank, self._done, self._total = rank, done, total
        self._began, self._examples = time.monotonic(), 0

    def report(self, step: int, examples: int, **facts: object) -> None:
        self._examples, seconds = self._examples + examples, time.monotonic() - self._began
        left = seconds / (step - self._done) * (self._total - step)
        speed = {"examples_per_second": self._examples / seconds, "seconds_left": left}
        self._rank.report(step=step, total_steps=self._total, **facts, **speed)


def run_rank(train: Callable[[Rank], None]) -> None:
    parser = argparse.ArgumentParser(description="Trains the job whose folder holds the config.")
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--home", type=Path, required=True)
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    job = tomllib.loads(given.config.read_text("utf-8"))
    files = json.loads(given.config.with_name("order.json").read_bytes())["files"]
    patience = [InitProcessGroupKwargs(timeout=_PATIENCE)]
    accelerator = Accelerator(cpu=not job["gpu_ids"], kwargs_handlers=patience)
    rank = Rank(job, given.config.parent, Home(given.home), files, accelerator)
    try:
        train(rank)
    except Exception as error:
        rank.report(error=f"{'an error' if isinstance(error, RoundhouseError) else type(error).__name__}: {error}")
        raise
    accelerator.end_training()


def sum_across_processes(accelerator: Any, parameters: list[torch.Tensor], loss: torch.Tensor) -> torch.Tensor:
    """One exchange a step. Processes have different numbers of packs, which DistributedDataParallel cannot take."""
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    flat: torch.Tensor = accelerator.reduce(torch.cat([loss[None], *(each.flatten() for each in gradients)]), "sum")
    loss, *pieces = torch.split(flat, [1, *(each.numel() for each in parameters)])
    for parameter, piece in zip(parameters, pieces, strict=True):
        parameter.grad = piece.view_as(parameter)
    return loss
