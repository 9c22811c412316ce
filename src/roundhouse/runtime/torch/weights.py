"""A stage's weights as tensors: on the device, or in RAM and copied over at each use; whole, or in 8 bits."""

import torch
from torch import Tensor
from torch.nn import functional

from roundhouse.core.engine import Report
from roundhouse.core.events import Progress
from roundhouse.runtime.stage import StagePlan
from roundhouse.weights.parameters import Linear, Norm, Vector

_GROUP = 64  # inputs that share a scale


class Weights:
    def __init__(
        self, plan: StagePlan, device: torch.device, dtype: torch.dtype, report: Report, *, joined: bool
    ) -> None:
        """If they are `joined`, a product's parts are one tensor, under the name of the first."""
        self._device, self._dtype = device, dtype
        self._held: dict[str, tuple[Tensor, Tensor | None, int]] = {}  # the values, their scales, and a row's length
        home, wanted = torch.device("cpu") if plan.segment.streamed else device, plan.tensors()
        for done, (name, (weight, _)) in enumerate(wanted.items(), 1):
            names = [name]
            if joined and isinstance(weight, Linear):
                names = [f"{part}.{name.rpartition('.')[2]}" for part, _ in weight.parts]
            report(Progress("Loading weights", done, len(wanted)))
            if name != names[0]:
                continue
            values, scales = torch.cat([torch.from_numpy(plan.checkpoint.read(each)) for each in names]), None
            inputs = values.shape[-1]
            if plan.is_quantized(weight, name):
                groups = functional.pad(values, (0, -inputs % _GROUP)).view(len(values), -1, _GROUP)
                scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30)
                values, scales = (groups / scales).round().to(torch.int8), scales.to(home)
            elif not isinstance(weight, Norm | Vector):  # which are applied in float32
                values = values.to(dtype)
            values = values.to(home)
            self._held[name] = (
                values.pin_memory() if home != device and device.type == "cuda" else values,
                scales,
                inputs,
            )

    def __getitem__(self, name: str) -> Tensor:
        values, scales, inputs = self._held[name]
        values = values.to(self._device, non_blocking=True)
        return values if scales is None else (values * scales.to(self._device)).flatten(1)[:, :inputs].to(self._dtype)

    def stored(self, name: str) -> tuple[Tensor, Tensor | None]:
        """Its values, which with scales are [output][group][input]."""
        return self._held[name][:2]

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self._held else None
