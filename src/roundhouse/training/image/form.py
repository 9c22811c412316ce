"""The JSON that kohya_ss's form saves, as the keys that the form would pass to kohya's trainer."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from roundhouse.core.errors import InvalidRequest

_MARKS = ("LoRA_type", "max_resolution", "optimizer")
_RENAMED = {"max_resolution": "resolution", "optimizer": "optimizer_type", "lora_network_weights": "network_weights"}
# The form saves every field, also those of other kinds of model and network, and those of its own launcher.
_UNUSED = re.compile(
    r"(LyCORIS_|dynamo_|sdxl_|t5xxl|sd3_|flux1_[^c]|clip_[lg]|logit_|lumina_|anima_|hunyuan_|train_\w+_indices|ggpo_).*"
    r"|model_list|factor|unit|use_cp|use_tucker|use_scalar|train_on_input|train_norm|decompose_both|rescaled|constrain"
    r"|bypass_mode|dora_wd|rank_dropout_scale|multi_gpu|main_process_port|discrete_flow_shift|guidance_scale|mode_scale"
    r"|model_prediction_type|timestep_sampling|weighting_scheme|train_blocks|apply_t5_attn_mask|apply_lg_attn_mask|ae"
    r"|split_mode|split_qkv|mem_eff_save|sigmoid_scale|model_type|training_shift|train_t5xxl"
    r"|lowvram|flux1_cache_.*|huggingface_repo_(type|visibility)|show_timesteps.*|save_as_bool|file_path"
)


def from_form(given: Mapping[str, Any]) -> dict[str, Any]:
    """Any other config is returned as it is. A key of the trainer's own, as `--set` gives, beats the form's."""
    if not any(key in given for key in _MARKS):
        return dict(given)
    values = {key: value for key, value in given.items() if not _UNUSED.fullmatch(key)}
    for theirs, ours in _RENAMED.items():
        if theirs in values:
            values.setdefault(ours, values.pop(theirs))
    for key in ("optimizer_args", "lr_scheduler_args", "network_args"):
        if isinstance(values.get(key), str):
            values[key] = _words(key, values[key])
    _network(values)
    _schedule(values)
    multires = str(values.pop("noise_offset_type", "")).lower()
    unused = {"multires": ("noise_offset", "adaptive_noise_scale"), "original": ("multires_noise_iterations",)}
    off = [key for key in ("seed", "max_timestep", "max_bucket_reso", "min_bucket_reso") if _is_zero(values.get(key))]
    for key in (*unused.get(multires, ()), *off):
        values.pop(key, None)
    if not (_number(values, "unet_lr") or _number(values, "text_encoder_lr")):
        values = {key: value for key, value in values.items() if key not in ("unet_lr", "text_encoder_lr")}
    for theirs, ours in (("num_processes", "processes"), ("num_machines", "nodes")):
        if (count := _number(values, theirs)) > 1:
            values.setdefault(ours, count)
        values.pop(theirs, None)
    if isinstance(values.get("gpu_ids"), str):
        values["gpu_ids"] = values["gpu_ids"].split(",")
    values.setdefault("enable_bucket", True)
    if 0 < _number(values, "bucket_reso_steps") < 8:  # a latent is 8 pixels wide
        values["bucket_reso_steps"] = 8
    if isinstance(sides := values.get("resolution"), str):
        values["resolution"] = re.sub(r"\d{1,5}", lambda side: str(int(side[0]) // 8 * 8), sides)
    more = _flags(values.pop("additional_parameters", ""))
    return values | more


def _network(values: dict[str, Any]) -> None:
    """Another LoRA_type is left in, and so refused."""
    if (kind := values.get("LoRA_type", "Standard")) in ("Standard", "Kohya LoCon"):
        values.pop("LoRA_type", None)
    arguments = list(values.get("network_args") or ())
    for key in ("conv_dim", "conv_alpha", "rank_dropout", "module_dropout", "loraplus_lr_ratio"):
        if _number(values, key) and (kind == "Kohya LoCon" or not key.startswith("conv")):
            arguments.append(f"{key}={values[key]}")
        values.pop(key, None)
    values["network_args"] = arguments
    if not values.get("network_weights"):
        values.pop("dim_from_weights", None)


def _schedule(values: dict[str, Any]) -> None:
    """`lr_warmup` is a percentage, and `epoch` counts only if no other length is given."""
    epochs, share = _number(values, "epoch"), _number(values, "lr_warmup") / 100
    for key in (
        "epoch",
        "lr_warmup",
        *(key for key in ("max_train_steps", "max_train_epochs") if _is_zero(values.get(key))),
    ):
        values.pop(key, None)
    if epochs and not values.keys() & {"max_train_steps", "max_train_epochs"}:
        values["max_train_epochs"] = epochs
    if values.setdefault("lr_scheduler", "cosine") in ("constant", "adafactor"):
        values.pop("lr_warmup_steps", None)
    elif share and not _number(values, "lr_warmup_steps"):
        values["lr_warmup_steps"] = min(share, 0.999)
    if epochs:
        values.setdefault("lr_scheduler_num_cycles", epochs)


def _number(values: Mapping[str, Any], key: str) -> float:
    try:
        return float(values.get(key) or 0)
    except (TypeError, ValueError):
        raise InvalidRequest(f"{key} must be a number, not {values[key]!r:.80}.", key) from None


def _is_zero(value: object) -> bool:
    return value in (0, "0", "0.0")


def _words(key: str, text: object) -> list[str]:
    try:
        return shlex.split(str(text).replace("\\", "\\\\"))
    except ValueError as error:
        raise InvalidRequest(f"{key} cannot be read: {error}.", key) from None


def _flags(text: object) -> dict[str, Any]:
    """From `--name value`, `--name=value` and `--name`."""
    flags: dict[str, list[str]] = {}
    for word in _words("additional_parameters", text):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags[name] = last = [value] * bool(equals)
        elif not flags:
            raise InvalidRequest("additional_parameters must begin with an option, as --name.", "additional_parameters")
        else:
            last.append(word)
    return {
        name: words if name.endswith("_args") or len(words) > 1 else words[0] if words else True
        for name, words in flags.items()
    }
