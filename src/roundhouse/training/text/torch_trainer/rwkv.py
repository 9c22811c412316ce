"""An RWKV model that PEFT can adapt. It runs the architecture that serves, on operations that have gradients."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from roundhouse.models.registry import load_architecture
from roundhouse.runtime.architecture import Architecture
from roundhouse.runtime.ops import Activation, Recurrence
from roundhouse.runtime.torch.rwkv import ACTIVATIONS, recur
from roundhouse.store.resolving.kinds import is_rwkv
from roundhouse.training.text.packing import Pack
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.parameters import LayerNorm, Linear, Vector


def open_rwkv(folder: Path) -> tuple[Architecture, Checkpoint] | None:
    paths = {path.name: path for path in folder.iterdir()}
    return load_architecture(paths, dict.fromkeys(paths, "")) if is_rwkv(paths) else None


class Trainable(torch.nn.Module):
    """Its matrices are [sequence][token][channel], padded at the end, which no earlier token can see."""

    def __init__(self, model: Architecture, weights: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._model, self._device, self._fixed = model, device, dict[str, Tensor]()
        self.targets: list[str] = []
        self._initial = {name: torch.from_numpy(state).to(device) for name, state in model.initial_states.items()}
        for weight in model.weights():
            for name, _ in weight.tensors():
                kind = dtype if isinstance(weight, Linear) else None
                self._fixed[name] = torch.from_numpy(weights.read(name)).to(device, kind)
            if isinstance(weight, Linear) and not weight.exact and weight is not model.head.projection:
                self._add_projection(weight.parts[0][0])

    def _add_projection(self, name: str) -> None:
        *path, last = name.split(".")
        parent: torch.nn.Module = self
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        matrix = self._fixed.pop(f"{name}.weight")
        parent.add_module(last, projection := torch.nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta"))
        projection.weight = torch.nn.Parameter(matrix, requires_grad=False)
        self.targets.append(name)

    def logits(self, pack: Pack) -> Tensor:
        """Layers are always recomputed: the recurrence keeps a whole state for every token."""
        tokens = torch.tensor(pack.padded(), device=self._device)
        ops: Any = _Ops(self, self._fixed, self._initial, pack.places)
        xs: Sequence[Tensor] = [self._fixed["emb.weight"][tokens]]
        for layer in self._model.layers:
            xs = checkpoint(lambda *xs, layer=layer: tuple(layer.forward(ops, xs)), *xs, use_reentrant=False)
        logits: Tensor = self._model.head.logits(ops, self._model.head.hidden_states(ops, xs[0]))
        return logits


class _Ops:
    add, multiply, scale, mix = torch.add, torch.mul, torch.mul, torch.lerp

    def __init__(
        self, projections: torch.nn.Module, fixed: dict[str, Tensor], initial: dict[str, Tensor], picked: Any
    ) -> None:
        self._projections, self._fixed, self._initial, self._picked = projections, fixed, initial, picked

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        weight, bias = (self._fixed[name] for name, _ in norm.tensors())
        return functional.layer_norm(x, [norm.size], weight, bias, norm.epsilon)

    def linear(self, x: Tensor, linear: Linear) -> Sequence[Tensor]:
        name = linear.parts[0][0]
        if (matrix := self._fixed.get(f"{name}.weight")) is not None:
            return [functional.linear(x.to(matrix.dtype), matrix, self._fixed.get(f"{name}.bias")).float()]
        projection: Any = self._projections.get_submodule(name)
        return [projection(x.to(projection.weight.dtype)).float()]

    def constant(self, vector: Vector) -> Tensor:
        return self._fixed[vector.name]

    def activate(self, x: Tensor, function: Activation) -> Tensor:
        return ACTIVATIONS[function](x)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def shift(self, x: Tensor, name: str) -> Tensor:
        return functional.pad(x, (0, 0, 1, -1))

    def recur(self, each: Recurrence, *inputs: Tensor) -> Tensor:
        state = self._initial.get(each.name, inputs[0].new_zeros(each.size)).repeat(len(inputs[0]), 1)
        return recur(each, self.constant(each.settings), [x.expand_as(inputs[0]) for x in inputs], state)[0]

    def pick(self, x: Tensor) -> Tensor:
        return x[self._picked]
