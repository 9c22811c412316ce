"""Reads a LoRA adapter with PEFT's config and names, and holds it against the base's projections."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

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
    *("megatron_core", "target_parameters", "qalora_group_size", "eva_config", "ensure_weight_tying"),
)
_PREFIX = "base_model.model."

_Reader = Callable[..., NDArray[np.float32]]


@dataclass(frozen=True)
class Factors:
    """A projection gains `x @ down.T @ up.T`. Each is read when it is packed, while it still fits the cache."""

    rank: int
    down: Callable[[], NDArray[np.float32]]
    up: Callable[[], NDArray[np.float32]]


Lora = Mapping[str, Factors]


def read_lora(config: Config, tensors: Checkpoint, linears: Iterable[Linear]) -> Lora:
    config.only("peft_type", "LORA")
    config.only("task_type", "CAUSAL_LM")
    config.only("bias", "none")
    config.only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")  # the others alter the base too
    rank_of, alpha_of = _ByPattern(config, "r", "rank_pattern"), _ByPattern(config, "lora_alpha", "alpha_pattern")
    stabilized = config.flag("use_rslora")
    config.refuse_unread(
        [*_HARMLESS, *(key for key, value in config.values.items() if not value or key.startswith("unsloth_"))]
    )

    def sizes(name: str, target: str) -> tuple[int, float]:
        """The rank and the scale. Patterns are for the `target` as the adapter's file spells it."""
        spelled = tensors.spelling(_key(name, "A")).removeprefix(_PREFIX).removesuffix(".lora_A.weight")
        spelled = spelled.removesuffix(".base_layer") + target
        rank = tensors.shape(_key(name, "A"))[0] if tensors.gguf else int(rank_of(spelled))
        if not 1 <= rank <= limits.ADAPTER_RANK:
            raise ModelError(f"The adapter's rank is {rank}; the limit is {limits.ADAPTER_RANK}.")
        if tensors.gguf and not config.get("lora_alpha"):
            return rank, 1
        return rank, alpha_of(spelled) / (math.sqrt(rank) if stabilized else rank)

    lora, unused = dict[str, Factors](), set(tensors)
    for linear in linears:
        for name, outputs in linear.all_parts():
            if unused & {_key(name, "A"), _key(name, "B")}:
                rank, scale = sizes(name, "")
                down, up = _pair(tensors, unused, name, rank, linear.inputs, outputs)
                lora[name] = Factors(rank, down, partial(_scaled, up, scale))
        if linear.experts and (stacked := _stacked_name(tensors, unused, linear)):
            rank, scale = sizes(stacked, f".{linear.stack.rpartition('.')[2]}")
            pair = _pair(tensors, unused, stacked, rank * linear.experts, linear.inputs, linear.outputs)
            lora |= _unstacked(linear, rank, scale, *pair)
    if unused:
        raise ModelError(
            f"The adapter has the tensor {min(unused)}. Either it is for another base, or it changes more than the "
            "projections inside the layers, which is all that Roundhouse implements."
        )
    if not lora:
        raise ModelError("The adapter holds no tensors.")
    return lora


def _key(name: str, letter: str) -> str:
    return f"{_PREFIX}{name}.lora_{letter}.weight"


def _pair(tensors: Checkpoint, unused: set[str], name: str, rank: int, inputs: int, outputs: int) -> list[_Reader]:
    _check(tensors, _key(name, "A"), (rank, inputs))
    _check(tensors, _key(name, "B"), (outputs, rank))
    unused -= {_key(name, letter) for letter in "AB"}
    return [partial(tensors.read, _key(name, letter)) for letter in "AB"]


def _scaled(read: _Reader, scale: float) -> NDArray[np.float32]:
    return read() * np.float32(scale)


def _stacked_name(tensors: Checkpoint, unused: set[str], linear: Linear) -> str | None:
    """PEFT wraps the module of the experts once for each stack that it adapts, so only sizes tell which is which."""
    module = linear.stack.rpartition(".")[0]
    for name in (f"{module}.base_layer", module):
        down, up = (tensors.shape(key) if (key := _key(name, letter)) in unused else () for letter in "AB")
        if (down[1:], up[:1]) == ((linear.inputs,), (linear.outputs,)):
            return name
    return None


def _unstacked(linear: Linear, rank: int, scale: float, down: _Reader, up: _Reader) -> Lora:
    """In `down` each expert's ranks are together; in `up` the experts alternate."""

    def ups(expert: int, rows: slice) -> NDArray[np.float32]:
        return _whole(up)[rows, expert :: linear.experts] * np.float32(scale)

    return {
        name: Factors(rank, partial(down, expert * rank, (expert + 1) * rank), partial(ups, expert, rows))
        for name, expert, rows in linear.stacked_parts()
    }


@lru_cache(1)
def _whole(read: _Reader) -> NDArray[np.float32]:
    """A stack's experts are packed one after another."""
    return read()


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
