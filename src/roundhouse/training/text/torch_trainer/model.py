"""The base with a fresh adapter, and its log-probabilities for a pack."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

from roundhouse.runtime.cpu import isa
from roundhouse.training.text.base_model import open_base
from roundhouse.training.text.job_files import base_of
from roundhouse.training.text.packing import Pack
from roundhouse.training.text.torch_trainer.rwkv import Trainable, open_rwkv


def choose_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    if precision:
        return torch.bfloat16 if precision == "bf16" else torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if isa.multiplies_bfloat16() else torch.float32


def load_model(job: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    if opened := open_rwkv(Path(job["model_dir"])):
        base: Any = Trainable(*opened, device, dtype)
        return _adapted(base, job, target_modules=base.targets)
    extra: dict[str, Any] = {}
    if job["load_in_4bit"]:
        extra["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    base = open_base(job["model_dir"], dtype=dtype, device_map={"": device}, **extra)
    if job["gradient_checkpointing"]:
        base.activation_checkpointing_enable({"use_reentrant": False})
    return _adapted(base, job, target_modules=_projections(base), task_type="CAUSAL_LM")


def _projections(base: Any) -> str | list[str]:
    """Those in the language model's layers. Routers and routed experts stay as they are."""
    layers = base.get_decoder().layers
    if not hasattr(base.config, "vision_config") and not any(
        ".experts." in name for name, _ in layers.named_parameters()
    ):
        return "all-linear"
    prefix = next(name for name, module in base.named_modules() if module is layers)
    linears = (name for name, each in layers.named_modules(prefix=prefix) if isinstance(each, torch.nn.Linear))
    return [name for name in linears if not name.endswith(("router.proj", "shared_expert_gate"))]


def _adapted(base: Any, job: Mapping[str, Any], **settings: Any) -> Any:
    torch.manual_seed(job["seed"])
    if start := job.get("start_dir"):
        model = peft.PeftModel.from_pretrained(base, start, is_trainable=True)
    else:
        model = peft.get_peft_model(base, peft.LoraConfig(r=job["rank"], lora_alpha=job["alpha"], **settings))
    saved = model.peft_config["default"]
    saved.base_model_name_or_path, saved.revision = base_of(job)
    model.train()
    for each in model.modules():  # a continued adapter may ask for dropout, with which a resumed run would differ
        each.training &= not isinstance(each, torch.nn.Dropout)
    return model


def is_recurrent(model: Any) -> bool:
    if isinstance(base := model.get_base_model(), Trainable):
        return True
    types = getattr(base.config.get_text_config(), "layer_types", None) or ()
    return any(each not in ("full_attention", "sliding_attention") for each in types)


def log_probabilities(model: Any, pack: Pack, dtype: torch.dtype) -> Tensor:
    logits = _logits(model, pack, dtype).float()
    return -torch.nn.functional.cross_entropy(
        logits, torch.tensor(pack.targets, device=logits.device), reduction="none"
    )


def _logits(model: Any, pack: Pack, dtype: torch.dtype) -> Tensor:
    base = model.get_base_model()
    if isinstance(base, Trainable):
        return base.logits(pack)
    config, device = base.config.get_text_config(), base.device
    if is_recurrent(model):  # no mask hides anything from a recurrent layer
        inputs, (examples, rows) = {"input_ids": torch.tensor(pack.padded(), device=device)}, pack.places
    else:
        inputs, examples, rows = _packed_inputs(pack, config, device, dtype), [0] * len(pack.rows), pack.rows
    kept, columns = torch.unique(torch.tensor(rows, device=device), return_inverse=True)
    # The model's own head, since a family may scale or cap its logits.
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        logits: Tensor = base(**inputs, logits_to_keep=kept, use_cache=False).logits[examples, columns]
    return logits


def _packed_inputs(pack: Pack, config: Any, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    tokens, positions, owners = (
        torch.tensor(each, device=device) for each in (pack.tokens, pack.positions, pack.owners)
    )
    distance = positions[:, None] - positions
    visible = (distance >= 0) & ((owners[:, None] == owners) | (owners == -1))
    window = getattr(config, "sliding_window", None) or len(tokens)
    masks: Any = {
        kind: torch.where(each, 0, torch.finfo(dtype).min).to(dtype)[None, None]
        for kind, each in (("full_attention", visible), ("sliding_attention", visible & (distance < window)))
    }
    masks = masks if getattr(config, "layer_types", None) else masks["sliding_attention"]
    return {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": masks}
