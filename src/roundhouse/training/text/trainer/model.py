"""The base with a fresh adapter, and its loss on a pack."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

from roundhouse.runtime.cpu import isa
from roundhouse.training.text.trainer.packing import Pack
from roundhouse.training.text.trainer.rwkv import Trainable, open_rwkv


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
    extra = {}
    if job["load_in_4bit"]:
        extra["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        job["model_dir"], dtype=dtype, device_map={"": device}, **extra
    )
    if job["gradient_checkpointing"]:
        base.activation_checkpointing_enable({"use_reentrant": False})
    sees = hasattr(base.config, "vision_config")  # of such a model, only the language model is served
    targets = r".*language_model\..*_proj" if sees else "all-linear"
    return _adapted(base, job, target_modules=targets, task_type="CAUSAL_LM")


def _adapted(base: Any, job: Mapping[str, Any], **settings: Any) -> Any:
    torch.manual_seed(job["seed"])
    config = peft.LoraConfig(r=job["rank"], lora_alpha=job["alpha"], **settings)
    model = peft.get_peft_model(base, config)
    saved = model.peft_config["default"]
    saved.base_model_name_or_path, saved.revision = (
        job["base"].partition("@")[0] if job.get("base_revision") else job["base"],
        job.get("base_revision"),
    )
    return model.train()


def summed_loss(model: Any, pack: Pack, dtype: torch.dtype) -> Tensor:
    base = model.get_base_model()
    if isinstance(base, Trainable):
        return base.summed_loss(pack)
    lists = (pack.tokens, pack.positions, pack.owners, pack.rows, pack.targets)
    tokens, positions, owners, rows, targets = (torch.tensor(each, device=base.device) for each in lists)
    distance = positions[:, None] - positions
    visible = (distance >= 0) & ((owners[:, None] == owners) | (owners == -1))
    config = base.config.get_text_config()
    window = getattr(config, "sliding_window", None) or len(tokens)
    masks: Any = {
        "full_attention": visible[None, None],
        "sliding_attention": (visible & (distance < window))[None, None],
    }
    if not getattr(config, "layer_types", None):
        masks = masks["sliding_attention"]
    with torch.autocast(base.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        outputs = base.model(tokens[None], attention_mask=masks, position_ids=positions[None], use_cache=False)
        logits = base.lm_head(outputs.last_hidden_state[0, rows])
    return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum")
