"""The GPUs that training can use. As a program, it prints them as JSON, since the server does not import PyTorch."""

import json
import os
from collections.abc import Sequence
from typing import Any

from roundhouse.runtime.devices import default_strategy, gpu_capacity
from roundhouse.training.processes.launch import NODE_GPUS


def choose_gpus(wanted: Sequence[int] | None, processes: int | None) -> tuple[list[int], dict[str, int]]:
    """Their numbers, and their bytes by resource. Unless told, it is one for each process, if there are any."""
    on_nodes = os.environ.get(NODE_GPUS)
    if wanted is None:
        wanted = range(processes or 1) if (on_nodes == "1" if on_nodes else _has_cuda()) else ()
    if not (gpus := list(wanted)) or on_nodes:  # there, Ray chooses the GPUs, and each is taken whole
        return gpus, {}
    return gpus, {f"cuda:{gpu}": gpu_capacity(f"cuda:{gpu}") for gpu in gpus}


def _has_cuda() -> bool:
    return default_strategy()[0].startswith("cuda")


def _cards() -> list[dict[str, Any]]:
    if not _has_cuda():
        return []
    import torch

    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [{"name": each.name, "bytes": each.total_memory} for each in found]


if __name__ == "__main__":
    print(json.dumps({"cards": _cards()}))
