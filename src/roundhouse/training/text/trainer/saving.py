"""A text model's adapter and its optimiser's state, as files."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file

from roundhouse.store.resolving.model_files import PROVENANCE

_OPTIMIZER = "optimizer.safetensors"


def save_adapter(model: Any, job: Mapping[str, Any], folder: Path) -> None:
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # a form with nothing filled in
    shutil.copy(Path(job["train_file"]).with_name("chat_template.jinja"), folder)
    facts = {key: value for key, value in job.items() if not key.endswith(("_dir", "_file"))}
    (folder / PROVENANCE).write_text(json.dumps({"format": 1, **facts}, indent=2))


def save_optimizer(optimizer: torch.optim.Optimizer, folder: Path) -> None:
    states = optimizer.state_dict()["state"]
    flat = {f"{index}.{name}": value for index, state in states.items() for name, value in state.items()}
    save_file(flat, folder / _OPTIMIZER)


def restore(model: Any, optimizer: torch.optim.Optimizer, checkpoint: Path) -> int:
    """Returns its step."""
    peft.set_peft_model_state_dict(model, load_file(checkpoint / "adapter_model.safetensors"))
    states: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in load_file(checkpoint / _OPTIMIZER).items():
        index, name = key.split(".")
        states.setdefault(int(index), {})[name] = value
    optimizer.load_state_dict({**optimizer.state_dict(), "state": states})
    return int(checkpoint.name)
