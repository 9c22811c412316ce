"""The LoRA that is trained: PEFT's layers, in the places and under the names that kohya's trainer gives them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn

from roundhouse.core.errors import InvalidRequest
from roundhouse.engines.image.layer_names import Layer, layers_of
from roundhouse.engines.image.loading import Parts
from roundhouse.engines.image.lora import read_lora
from roundhouse.training.image.recipe import Recipe


class Network:
    """Its weights are float32, whatever the base's are."""

    def __init__(self, parts: Parts, recipe: Recipe) -> None:
        self._recipe, self.rates = recipe, recipe.rates(parts.model.parts)
        self._base = list(layers_of(parts.networks))
        self._layers: dict[str, tuple[str, Any]] = {}  # by kohya's name: its part, and PEFT's layer
        torch.manual_seed(recipe.seed or 0)
        for part in self.rates:
            network = parts.networks[part]
            sizes = {each.path: size for each in self._base if each.part == part and (size := size_of(each, recipe))}
            usual = recipe.network_dim, recipe.alpha
            config = peft.LoraConfig(
                r=usual[0],
                lora_alpha=usual[1],
                target_modules=list(sizes),
                rank_pattern={path: size[0] for path, size in sizes.items() if size != usual},
                alpha_pattern={path: size[1] for path, size in sizes.items() if size != usual},
            )
            peft.inject_adapter_in_model(config, network)
            for each in (each for each in self._base if each.part == part and each.path in sizes):
                self._layers[each.name] = part, (layer := network.get_submodule(each.path))
                layer.lora_A.float(), layer.lora_B.float()
                layer.lora_A.default.register_forward_hook(partial(_drop, recipe))
        self.weights = {
            f"{name}.lora_{role}.weight": tensor
            for name, (_, layer) in self._layers.items()
            for role, tensor in zip(("down", "up"), _halves(layer), strict=True)
        }

    def groups(self) -> Iterator[dict[str, Any]]:
        """For the optimiser. With LoRA+, the up halves learn faster."""
        ratio = self._recipe.network_args.get("loraplus_lr_ratio", 1)
        for part, rate in self.rates.items():
            downs, ups = zip(*(_halves(layer) for owner, layer in self._layers.values() if owner == part), strict=True)
            yield {"params": list(downs), "lr": rate}
            yield {"params": list(ups), "lr": rate * ratio}

    def tensors(self, dtype: torch.dtype) -> dict[str, Tensor]:
        alphas = {f"{name}.alpha": layer.lora_alpha["default"] for name, (_, layer) in self._layers.items()}
        tensors = self.weights | {name: torch.tensor(float(alpha)) for name, alpha in alphas.items()}
        return {name: each.detach().to("cpu", dtype).contiguous() for name, each in tensors.items()}

    @torch.no_grad()
    def start_from(self, path: Path) -> int:
        """Take on a file's effect, whatever its alpha. Returns how many of its layers are not trained, and so lost."""
        changes = read_lora(path, self._base, torch.float32)
        for change in (each for each in changes if each.layer.name in self._layers):
            down, up = _halves(layer := self._layers[change.layer.name][1])
            if len(change.down) != len(down):
                raise InvalidRequest(
                    f"network_weights has the rank {len(change.down)} in {change.layer.name}, and the job {len(down)}."
                )
            down.copy_(change.down)
            up.copy_(change.up * (change.scale / layer.scaling["default"]))
        return sum(each.layer.name not in self._layers for each in changes)

    @torch.no_grad()
    def limit_norms(self, most: float) -> None:
        for _, layer in self._layers.values():
            down, up = (each.flatten(1) for each in _halves(layer))
            norm = ((up.T @ up) * (down @ down.T)).sum().clamp(min=0).sqrt() * layer.scaling["default"]  # of up @ down
            for half in _halves(layer):
                half.mul_((most / norm).clamp(max=1).sqrt())


def _halves(layer: Any) -> tuple[nn.Parameter, nn.Parameter]:
    return layer.lora_A.default.weight, layer.lora_B.default.weight


def size_of(layer: Layer, recipe: Recipe) -> tuple[int, float] | None:
    """The rank and alpha, if the layer is trained. `conv_dim` adds the UNet's residual and resampling blocks."""
    usual = recipe.network_dim, recipe.alpha
    if any(name in layer.path for name in (".attentions.", ".self_attn.", ".mlp.")):
        return usual
    rank = recipe.network_args.get("conv_dim")
    if not rank or not any(name in layer.path for name in (".resnets.", "samplers.")):
        return None
    wide = getattr(layer.module, "kernel_size", (1, 1)) != (1, 1)
    return (rank, recipe.network_args.get("conv_alpha", 1) or rank) if wide else usual


def _drop(recipe: Recipe, module: nn.Module, _: object, inner: Tensor) -> Tensor:
    """Between the halves: single numbers, whole ranks of a picture, or the whole layer."""
    if not module.training:
        return inner
    inner = nn.functional.dropout(inner, recipe.network_dropout)
    if share := recipe.network_args.get("rank_dropout"):
        ranks = 1 if isinstance(module, nn.Conv2d) else inner.ndim - 1
        shape = [size if axis in (0, ranks) else 1 for axis, size in enumerate(inner.shape)]
        inner = inner * nn.functional.dropout(inner.new_ones(shape), share)
    if share := recipe.network_args.get("module_dropout"):
        inner = inner * (torch.rand(()) >= share)
    return inner
