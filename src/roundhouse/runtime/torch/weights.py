"""A stage's weights as tensors: on the device, or in RAM and copied over at each use; whole, in 8 bits, or in MXFP4."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from roundhouse.core.engine import Report
from roundhouse.core.events import Progress
from roundhouse.runtime.stage import StagePlan
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.low_bit_floats import FP4, MXFP4_GROUP
from roundhouse.weights.parameters import Linear, Norm, Vector

_GROUP = 64  # inputs that share a scale
_SLAB = 4096  # rows that are in float32 at a time


class Weights:
    def __init__(
        self, plan: StagePlan, device: torch.device, dtype: torch.dtype, report: Report, *, joined: bool
    ) -> None:
        """If they are `joined`, a product's parts are one tensor, under the name of the first."""
        self._device, self._dtype = device, dtype
        self._held: dict[str, tuple[Tensor, Tensor | None, int]] = {}  # the values, their scales, and a row's length
        self._mxfp4: dict[str, Tensor] = {}
        self._fp4 = torch.from_numpy(FP4).to(device, dtype)
        home, wanted = torch.device("cpu") if plan.segment.streamed else device, plan.tensors()
        for done, (name, (weight, _)) in enumerate(wanted.items(), 1):
            names = [name]
            if joined and isinstance(weight, Linear):
                names = [f"{part}.{name.rpartition('.')[2]}" for part, _ in weight.parts]
            report(Progress("Loading weights", done, len(wanted)))
            if name != names[0]:
                continue
            if stored := plan.checkpoint.mxfp4(name):
                self._mxfp4[name] = torch.from_numpy(stored.groups()).to(home)
                continue
            inputs, scales = wanted[name][1][-1], None
            slabs = _slabs(plan.checkpoint, names)
            if plan.is_quantized(weight, name):
                values, scales = (torch.cat(each).to(home) for each in zip(*map(_to_int8, slabs), strict=True))
            else:
                height, kept = sum(wanted[each][1][0] for each in names), isinstance(weight, Norm | Vector)
                values, at = torch.empty(height, *wanted[name][1][1:], dtype=torch.float32 if kept else dtype), 0
                for slab in slabs:
                    values[at : (at := at + len(slab))] = slab
            values = values.to(home)
            self._held[name] = (
                values.pin_memory() if home != device and device.type == "cuda" else values,
                scales,
                inputs,
            )

    def __getitem__(self, name: str) -> Tensor:
        if name in self._mxfp4:
            pairs, exponents = torch.split(self._mxfp4[name].to(self._device).int(), MXFP4_GROUP // 2, -1)
            codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(2)
            return (self._fp4[codes] * torch.exp2(exponents - 127)).flatten(1).to(self._dtype)
        values, scales, inputs = self._held[name]
        values = values.to(self._device, non_blocking=True)
        return values if scales is None else (values * scales.to(self._device)).flatten(1)[:, :inputs].to(self._dtype)

    def stored(self, name: str) -> tuple[Tensor, Tensor | None]:
        """Its values, which with scales are [output][group][input]."""
        return self._held[name][:2]

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self._held else None


def _slabs(checkpoint: Checkpoint, names: list[str]) -> Iterator[Tensor]:
    for name in names:
        for start in range(0, checkpoint.shape(name)[0], _SLAB):
            yield torch.from_numpy(checkpoint.read(name, start, start + _SLAB))


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    groups = functional.pad(rows, (0, -rows.shape[1] % _GROUP)).view(len(rows), -1, _GROUP)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30)
    return (groups / scales).round().to(torch.int8), scales
