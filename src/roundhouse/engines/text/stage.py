"""A stage runs a range of a model's slots on one back end, and owns their KV pages."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.strategy import Segment
from roundhouse.engines.text.batch import PAGE, Adapter, Batch
from roundhouse.engines.text.checkpoint import Checkpoint
from roundhouse.engines.text.lora import Lora
from roundhouse.engines.text.ops import Architecture, Attention, Linear, Weight


@dataclass(frozen=True)
class StagePlan:
    model: Architecture
    checkpoint: Checkpoint
    segment: Segment
    slots: range
    rows: int = 0  # the most tokens in one step
    pages: int = 0

    @property
    def first(self) -> bool:
        return self.slots.start == 0

    @property
    def last(self) -> bool:
        return self.slots.stop == self.model.slots

    @property
    def native(self) -> bool:
        """Whether it runs on the `cpu` back end rather than on `torch`."""
        return (self.segment.device, self.segment.dtype) == ("cpu", "fp32")

    @property
    def resource(self) -> str:
        device = self.segment.device
        return f"cuda:{int(device.partition(':')[2] or 0)}" if device.startswith("cuda") else "ram"

    @property
    def kv_element(self) -> int:
        """Bytes for each cached number. Only plain fp32 keeps all four."""
        return 4 if self.segment.dtype == "fp32" and not self.segment.quantization else 2

    @property
    def page_bytes(self) -> int:
        return sum(2 * PAGE * self.kv_element * each.kv_heads * each.head_width for each in self.attentions())

    def weights(self) -> list[Weight]:
        own = [weight for slot in self.slots for weight in self.model.weights(slot)]
        return [self.model.embedding, *own] if self.first else own

    def adaptable(self) -> list[Linear]:
        """The projections that an adapter may change: those of the layers, not the head."""
        layers = range(self.slots.start, min(self.slots.stop, self.model.slots - 1))
        return [weight for slot in layers for weight in self.model.weights(slot) if isinstance(weight, Linear)]

    def attentions(self) -> list[Attention]:
        return [attention for slot in self.slots if (attention := self.model.attention(slot))]


class Stage(Protocol):
    backend: str

    def attach(self, adapter: Adapter, lora: Lora) -> int:
        """Take this stage's share of an adapter's weights, and return the bytes that it needs."""

    def forward(self, batch: Batch, hidden: NDArray[np.float32] | None) -> NDArray[np.float32]:
        """Take the stage before's result; give hidden rows, or the picked rows' logits. Valid until the next call."""
