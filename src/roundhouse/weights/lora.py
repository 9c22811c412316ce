"""Reads a LoRA adapter as PEFT saves it, and holds it against the base's projections."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from roundhouse.core import limits
from roundhouse.core.errors import ModelError
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Linear

# Keys that say how an adapter was trained or which tensors it has. Any other key must be switched off.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying", "unsloth_fixed"),
)
_FACTOR = re.compile(r"base_model\.model\.(?P<projection>.+)\.lora_[AB]\.weight")


@dataclass(frozen=True)
class Factors:
    """A projection gains `x @ down.T @ up.T`. Each is read when it is packed, while it still fits the cache."""

    tensors: Checkpoint
    name: str
    rank: int
    scale: float

    def key(self, letter: str) -> str:
        return f"base_model.model.{self.name}.lora_{letter}.weight"

    def down(self) -> NDArray[np.float32]:
        return self.tensors.read(self.key("A"))

    def up(self) -> NDArray[np.float32]:
        return self.tensors.read(self.key("B")) * np.float32(self.scale)


Lora = Mapping[str, Factors]


def read_lora(paths: Mapping[str, Path], tensors: Checkpoint, linears: Iterable[Linear]) -> Lora:
    config = Config.load(paths, "adapter_config.json", required=True)
    config.only("peft_type", "LORA")
    config.only("task_type", "CAUSAL_LM")
    config.only("bias", "none")
    config.only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")  # the others alter the base too
    rank_of, alpha_of = _ByPattern(config, "r", "rank_pattern"), _ByPattern(config, "lora_alpha", "alpha_pattern")
    stabilized = config.flag("use_rslora")
    config.refuse_unread([*_HARMLESS, *(key for key, value in config.values.items() if not value)])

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
            if not 1 <= rank <= limits.ADAPTER_RANK:
                raise ModelError(f"The adapter's rank is {rank}; the limit is {limits.ADAPTER_RANK}.")
            lora[name] = Factors(tensors, name, rank, alpha_of(name) / (math.sqrt(rank) if stabilized else rank))
            _check(tensors, lora[name].key("A"), (rank, inputs))
            _check(tensors, lora[name].key("B"), (outputs, rank))
    if not lora:
        raise ModelError("The adapter holds no tensors.")
    return lora


def _check(tensors: Checkpoint, key: str, shape: tuple[int, int]) -> None:
    if key not in tensors:
        raise ModelError(f"The adapter lacks the tensor {key}.")
    if (found := tensors.shape(key)) != shape:
        raise ModelError(f"The adapter is for another base: {key} has the shape {found}, and this one needs {shape}.")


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
