"""Writes a served version as a folder that other tools load."""

import secrets
import shutil
import tempfile
from pathlib import Path

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.extras import require
from roundhouse.core.spec import ModelSpec
from roundhouse.store import blobs
from roundhouse.store.home import Home
from roundhouse.store.kinds import is_rwkv
from roundhouse.store.sources import without_draft


def export(home: Home, spec: ModelSpec, target: Path, merged_dtype: str | None) -> None:
    """The adapter if there is one, else the model; or, given a type for them, the two merged."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InvalidRequest(f"{target} exists and is not an empty folder.")
    draft = target.with_name(f"{target.name}.{secrets.token_hex(4)}.part")
    try:
        draft.mkdir(parents=True)
        files = spec.adapter or without_draft(spec.files)
        if spec.adapter and merged_dtype:
            if spec.engine == "image":
                raise InvalidRequest("Merging is not implemented for diffusion models. Export the LoRA by itself.")
            if is_rwkv(blobs.locate(home, spec.files)):
                raise InvalidRequest("Merging is not implemented for RWKV. Export the adapter by itself.")
            _merge(home, spec, draft, merged_dtype)
            both = {**without_draft(spec.files), **spec.adapter}
            files = {
                name: both[name]
                for name in both
                if ".safetensors" not in name and name not in ("config.json", "adapter_config.json")
            }
        for name, path in blobs.locate(home, files).items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft / name)
        if target.exists():
            target.rmdir()
        draft.rename(target)
    except OSError as error:
        raise InvalidRequest(f"{target} cannot be written: {error.strerror}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _merge(home: Home, spec: ModelSpec, target: Path, dtype: str) -> None:
    require("peft", "train", "Merging an adapter")
    import peft
    import torch
    import transformers

    with tempfile.TemporaryDirectory(dir=home.path) as scratch:
        base, adapter = Path(scratch, "base"), Path(scratch, "adapter")
        blobs.link_into(home, spec.files, base)
        blobs.link_into(home, spec.adapter or {}, adapter)
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().to(getattr(torch, dtype)).save_pretrained(
            target
        )
