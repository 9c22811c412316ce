"""A LoRA file, matched to a model's layers. It acts through hooks, so the shared weights never change."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from roundhouse.core import limits
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.diffusion import Header
from roundhouse.engines.image.layer_names import Layer

# kohya's, PEFT's, and three that diffusers has written over the years.
_KEY = re.compile(r"(.+?)(?:[._]lora(?:_linear_layer)?[._](down|up|A|B)\.weight|\.(alpha))")
_ROLES = {"A": "down", "B": "up"}


@dataclass(frozen=True)
class Change:
    """The layer's output gains up(down(input)) * scale."""

    layer: Layer
    down: Tensor
    up: Tensor
    scale: float


def read_lora(path: Path, layers: Iterable[Layer], dtype: torch.dtype) -> list[Change]:
    """Every tensor is used, or the file is refused."""
    metadata, known = Header.read(path, "The LoRA").metadata, {alias: each for each in layers for alias in each.aliases}
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise ModelError(f"The LoRA is damaged: {error}.") from None
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not (found := _KEY.fullmatch(key)):
            raise ModelError(
                f"The LoRA has the tensor {key:.200}. LoRA and LoCon are implemented; DoRA, LoHa and LoKr are not."
            )
        name = re.sub(r"to_out$", "to_out_0", found[1].replace(".processor", "")).replace(".", "_")
        if name not in known:
            raise ModelError(f"The LoRA is for another kind of model: this one has no layer for {key:.200}.")
        groups.setdefault(known[name].name, {})[found[3] or _ROLES.get(found[2], found[2])] = tensor
    if not groups:
        raise ModelError("The LoRA has no tensors.")
    alphas = _stated_alphas(metadata)
    return [_change(known[name], group, alphas.get(known[name].part), dtype) for name, group in groups.items()]


@contextmanager
def applied(changes: Iterable[Change], strength: float) -> Iterator[None]:
    with ExitStack() as hooks:
        for change in changes if strength else ():
            hooks.enter_context(change.layer.module.register_forward_hook(partial(_add, change, strength)))
        yield


def _add(change: Change, strength: float, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if change.down.ndim == 2:
        delta = functional.linear(functional.linear(inputs[0], change.down), change.up)
    else:
        delta = functional.conv2d(
            functional.conv2d(inputs[0], change.down, None, module.stride, module.padding), change.up
        )
    return output + delta * (change.scale * strength)


def _change(layer: Layer, tensors: Mapping[str, Tensor], alpha: float | None, dtype: torch.dtype) -> Change:
    if not {"down", "up"} <= tensors.keys():
        raise ModelError(f"The LoRA has only half of {layer.name}.")
    weight, down, up = layer.module.weight, tensors["down"], tensors["up"]
    rank = len(down) if down.ndim else 0
    if not 0 < rank <= limits.ADAPTER_RANK:
        raise ModelError(f"{layer.name} has the rank {rank}; it must be from 1 to {limits.ADAPTER_RANK}.")
    # A projection is a matrix in some models and a 1x1 convolution in others, and files mix the two.
    shapes = (rank, *weight.shape[1:]), (len(weight), rank, *[1] * (weight.ndim - 2))
    for tensor, shape in zip((down, up), shapes, strict=True):
        if tensor.shape[:2] != shape[:2] or tensor.numel() != torch.Size(shape).numel():
            raise ModelError(
                f"The LoRA is for another kind of model: {layer.name} has the shape {tuple(tensor.shape)}, not {shape}."
            )
    down, up = (
        each.reshape(shape).to(weight.device, dtype, copy=True) for each, shape in zip((down, up), shapes, strict=True)
    )
    stated = tensors.get("alpha", torch.tensor(rank if alpha is None else alpha)).float()
    if stated.numel() != 1 or not all(each.isfinite().all() for each in (down, up, stated)):
        raise ModelError(f"{layer.name} holds NaN or infinity, or more than one alpha.")
    return Change(layer, down, up, stated.item() / rank)


def _stated_alphas(metadata: Mapping[str, str]) -> dict[str, float]:
    """diffusers keeps each part's alpha in the metadata."""
    try:
        stated = dict(json.loads(metadata.get("lora_adapter_metadata", "{}")))
        alphas = {key.partition(".")[0]: float(value) for key, value in stated.items() if key.endswith(".lora_alpha")}
    except (ValueError, TypeError, RecursionError):
        raise ModelError("The LoRA's lora_adapter_metadata cannot be read.") from None
    for key in (key for key, value in stated.items() if value and key.endswith(("alpha_pattern", "use_rslora"))):
        raise ModelError(f"The LoRA sets {key:.80}, which is not implemented.")
    return alphas
