"""What `train` sends for a job on pictures: a kohya config, or a base and a folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roundhouse.core.errors import InvalidRequest
from roundhouse.training.image.keys import MARKS, flatten

_FLAGS = {
    "base": "pretrained_model_name_or_path",
    "data": "train_data_dir",
    "epochs": "max_train_epochs",
    "batch_size": "train_batch_size",
    "rank": "network_dim",
    **{flag: flag for flag in ("name", "learning_rate", "seed", "gpu_ids")},
}
# For a folder without a config. kohya's own defaults would learn next to nothing.
_USUAL = {
    "learning_rate": 1e-4,
    "network_dim": 16,
    "network_alpha": 8,
    "max_train_epochs": 10,
    "enable_bucket": True,
    "cache_latents": True,
}


def is_kohya(document: Mapping[str, Any]) -> bool:
    tables = [document, *(each for each in document.values() if isinstance(each, dict))]
    return any(key in table for table in tables for key in MARKS)


def submission(
    config: Mapping[str, Any] | None, folder: Path, flags: Mapping[str, Any], pairs: Mapping[str, Any]
) -> dict[str, Any]:
    """Relative paths start at the working folder, as kohya's do; or at the config's, if only that has the data."""
    for flag in (flag for flag in flags if flag not in _FLAGS):
        raise InvalidRequest(f"--{flag.replace('_', '-')} is not for a job on pictures.")
    if config is None and "name" not in flags:
        raise InvalidRequest("The job has no name. Write: roundhouse train BASE FOLDER --name NAME")
    values = flatten(config) if config else _USUAL | {"output_name": flags["name"].replace("/", "-").replace(":", "-")}
    for overruled in (["unet_lr"] if "learning_rate" in flags else []) + (
        ["max_train_epochs"] if "max_train_steps" in pairs else []
    ):
        values.pop(overruled, None)
    values |= {_FLAGS[flag]: value for flag, value in flags.items()} | dict(pairs)
    data = str(values.get("dataset_config") or values.get("train_data_dir", "")).replace("\\", "/")
    root = next((each for each in (Path.cwd(), folder) if os.path.exists(each / data)), Path.cwd())
    return {"config": values, "folder": str(root)}
