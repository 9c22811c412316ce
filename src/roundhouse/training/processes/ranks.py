"""One process of a trainer that runs under `accelerate`: how it starts, and adds up gradients with the others."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import transformers
from accelerate import Accelerator, InitProcessGroupKwargs

from roundhouse.training.processes.task import Task, read_task

_PATIENCE = timedelta(hours=2)  # of the others, while the first process saves or draws samples


@dataclass(frozen=True)
class Rank(Task):
    accelerator: Any

    @property
    def is_first(self) -> bool:
        return bool(self.accelerator.is_main_process)

    def running_in(self, dtype: torch.dtype) -> str:
        return f"in {dtype} on {self.accelerator.device}"


def run_rank(train: Callable[[Rank], None]) -> None:
    transformers.logging.disable_progress_bar()
    task, patience = read_task(), [InitProcessGroupKwargs(timeout=_PATIENCE)]
    rank = Rank(**vars(task), accelerator=Accelerator(cpu=not task.job["gpu_ids"], kwargs_handlers=patience))
    with rank.reporting_errors():
        train(rank)
    rank.accelerator.end_training()


def sum_across_processes(accelerator: Any, parameters: list[torch.Tensor], loss: torch.Tensor) -> torch.Tensor:
    """One exchange a step. Processes have different numbers of packs, which DistributedDataParallel cannot take."""
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    flat: torch.Tensor = accelerator.reduce(torch.cat([loss[None], *(each.flatten() for each in gradients)]), "sum")
    loss, *pieces = torch.split(flat, [1, *(each.numel() for each in parameters)])
    for parameter, piece in zip(parameters, pieces, strict=True):
        parameter.grad = piece.view_as(parameter)
    return loss
