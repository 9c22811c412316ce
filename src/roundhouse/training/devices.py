"""The GPUs that training can use. As a program, it prints them as JSON, since the server does not import PyTorch."""

import json
from collections.abc import Sequence
from typing import Any

from roundhouse.engines.text.layout import default_strategy


def choose_gpus(wanted: Sequence[int] | None, processes: int | None) -> tuple[list[int], dict[str, int]]:
    """Their numbers, and their bytes by resource. Unless told, it is one for each process, if there are any."""
    gpus = list(range(processes or 1) if _has_cuda() else ()) if wanted is None else list(wanted)
    if not gpus:
        return [], {}
    from roundhouse.engines.text.backends.pytorch import gpu_capacity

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
