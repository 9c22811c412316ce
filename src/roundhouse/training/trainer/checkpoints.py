"""Adapters and optimiser states on disk. A folder has its final name only once it is whole."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file

from roundhouse.store.layout import PROVENANCE

_KEPT = 2


def save_adapter(
    model: Any, job: Mapping[str, Any], target: Path, optimizer: torch.optim.Optimizer | None = None
) -> None:
    draft = target.with_name(f"{target.name}.part")
    shutil.rmtree(draft, ignore_errors=True)
    model.save_pretrained(draft, save_embedding_layers=False)
    (draft / "README.md").unlink(missing_ok=True)  # a form with nothing filled in
    shutil.copy(Path(job["train_file"]).with_name("chat_template.jinja"), draft)
    facts = {key: value for key, value in job.items() if not key.endswith(("_dir", "_file"))}
    (draft / PROVENANCE).write_text(json.dumps({"format": 1, **facts}, indent=2))
    if optimizer:
        states = optimizer.state_dict()["state"]
        flat = {f"{index}.{name}": value for index, state in states.items() for name, value in state.items()}
        save_file(flat, draft / "optimizer.safetensors")
    for path in draft.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    shutil.rmtree(target, ignore_errors=True)
    draft.rename(target)


def save_checkpoint(
    model: Any, optimizer: torch.optim.Optimizer, job: Mapping[str, Any], folder: Path, step: int
) -> None:
    save_adapter(model, job, folder / str(step), optimizer)
    for old in _steps(folder)[:-_KEPT]:
        shutil.rmtree(folder / str(old))


def resume(model: Any, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Restore the last checkpoint, and return its step; 0 if there is none."""
    if not (steps := _steps(folder)):
        return 0
    last = folder / str(steps[-1])
    peft.set_peft_model_state_dict(model, load_file(last / "adapter_model.safetensors"))
    states: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in load_file(last / "optimizer.safetensors").items():
        index, name = key.split(".")
        states.setdefault(int(index), {})[name] = value
    optimizer.load_state_dict({**optimizer.state_dict(), "state": states})
    return steps[-1]


def _steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdigit())
