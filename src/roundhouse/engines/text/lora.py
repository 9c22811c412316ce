"""Reads a LoRA adapter as PEFT saves it, and holds it against the base's projections."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from roundhouse.core import limits
from roundhouse.core.errors import ModelError
from roundhouse.engines.text.config import Config
from roundhouse.engines.text.ops import Linear

# Keys that say how an adapter was trained or which tensors it has. Any other key must be switched off.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying", "unsloth_fixed"),
)
_FACTOR = re.compile(r"base_model\.model\.(?P<projection>.+)\.lora_[AB]\.weight")


@dataclass(frozen=True)
class Factors:
    """A projection gains `x @ down.T @ up.T`. The adapter's scaling is part of `up`."""

    down: NDArray[np.float32]
    up: NDArray[np.float32]


Lora = Mapping[str, Factors]


def read_lora(paths: Mapping[str, Path], linears: Iterable[Linear]) -> Lora:
    config = Config.load(paths, "adapter_config.json", required=True)
    config.only("peft_type", "LORA")
    config.only("task_type", "CAUSAL_LM")
    config.only("bias", "none")
    config.only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")  # the others alter the base too
    rank_of, alpha_of = _ByPattern(config, "r", "rank_pattern"), _ByPattern(config, "lora_alpha", "alpha_pattern")
    stabilized = config.flag("use_rslora")
    config.refuse_unread([*_HARMLESS, *(key for key, value in config.values.items() if not value)])
    try:
        tensors = load_file(paths["adapter_model.safetensors"])
    except (SafetensorError, TypeError, AttributeError) as error:
        raise ModelError(f"adapter_model.safetensors is damaged or incomplete: {error}.") from None

    shapes = {name: (outputs, linear.inputs) for linear in linears for name, outputs in linear.parts}
    lora: dict[str, Factors] = {}
    for key in sorted(tensors):
        match = _FACTOR.fullmatch(key)
        if not match or (name := match["projection"]) not in shapes:
            raise ModelError(
                f"The adapter has the tensor {key}. Either it is for another base, or it changes more than the "
                "projections inside the layers, which is all that Roundhouse implements."
            )
        if name not in lora:
            rank, (outputs, inputs) = int(rank_of(name)), shapes[name]
            if rank > limits.ADAPTER_RANK:
                raise ModelError(f"The adapter's rank is {rank}; the limit is {limits.ADAPTER_RANK}.")
            down = _factor(tensors, f"base_model.model.{name}.lora_A.weight", (rank, inputs))
            up = _factor(tensors, f"base_model.model.{name}.lora_B.weight", (outputs, rank))
            lora[name] = Factors(down, up * np.float32(alpha_of(name) / (math.sqrt(rank) if stabilized else rank)))
    if not lora:
        raise ModelError("The adapter holds no tensors.")
    return lora


def _factor(tensors: Mapping[str, NDArray[Any]], key: str, shape: tuple[int, int]) -> NDArray[np.float32]:
    if key not in tensors:
        raise ModelError(f"The adapter lacks the tensor {key}.")
    if (found := tensors[key].shape) != shape:
        raise ModelError(f"The adapter is for another base: {key} has the shape {found}, and this one needs {shape}.")
    matrix = tensors[key].astype(np.float32, copy=False)
    if not np.isfinite(matrix).all():
        raise ModelError(f"The tensor {key} holds NaN or infinity.")
    return matrix


class _ByPattern:
    """A number that regular expressions, matched against the end of a projection's name, can override."""

    def __init__(self, config: Config, key: str, patterns: str) -> None:
        self._default = config.number(key, 8)
        overrides = Config(f"{config.name}: {patterns}", config.get(patterns, {}))
        try:
            self._overrides = [(re.compile(rf"(.*\.)?({each})"), overrides.number(each)) for each in overrides.values]
        except re.error as error:
            raise ModelError(f"{overrides.name} has a wrong regular expression: {error}.") from None

    def __call__(self, name: str) -> float:
        return next((value for pattern, value in self._overrides if pattern.fullmatch(name)), self._default)
