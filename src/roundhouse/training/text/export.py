"""Writes a served version as a folder that other tools load."""

import shutil
import tempfile
from pathlib import Path

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.gguf_header import gguf_names
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.extras import require
from roundhouse.core.system.files import new_folder
from roundhouse.store.files import blobs
from roundhouse.store.home import Home
from roundhouse.store.resolving.kinds import is_rwkv
from roundhouse.store.resolving.model_files import ADAPTER_CONFIG
from roundhouse.store.resolving.sources import without_draft


def export(home: Home, spec: ModelSpec, target: Path, merged_dtype: str | None) -> None:
    """The adapter if there is one, else the model; or, given a type for them, the two merged."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InvalidRequest(f"{target} exists and is not an empty folder.")
    files = spec.adapter or without_draft(spec.files)
    try:
        with new_folder(target) as draft:
            if spec.adapter and merged_dtype:
                _merge(home, spec, draft, merged_dtype)
                files = {
                    name: digest
                    for name, digest in {**without_draft(spec.files), **spec.adapter}.items()
                    if ".safetensors" not in name and name not in ("config.json", ADAPTER_CONFIG)
                }
            for name, path in blobs.verified(home, files).items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, draft / name)
    except OSError as error:
        raise InvalidRequest(f"{target} cannot be written: {error.strerror}.") from None


def _merge(home: Home, spec: ModelSpec, target: Path, dtype: str) -> None:
    if spec.engine == "image":
        raise InvalidRequest("Merging is not implemented for diffusion models. Export the LoRA by itself.")
    if gguf_names(spec.files):
        raise InvalidRequest("Its base is a GGUF file, so name a .gguf file to merge it into.")
    if is_rwkv(blobs.locate(home, spec.files)):
        raise InvalidRequest("Merging is not implemented for RWKV. Export the adapter by itself.")
    require("peft", "train", "Merging an adapter")
    import peft
    import torch

    from roundhouse.training.text.base_model import open_base

    with tempfile.TemporaryDirectory(dir=home.path) as scratch:
        base, adapter = Path(scratch, "base"), Path(scratch, "adapter")
        blobs.link_into(home, spec.files, base)
        blobs.link_into(home, spec.adapter or {}, adapter)
        model = open_base(base, dtype=torch.float32)
        peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().to(getattr(torch, dtype)).save_pretrained(
            target
        )
