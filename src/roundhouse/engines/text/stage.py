"""A stage runs a range of a model's slots on one back end, and owns their KV pages."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.strategy import Segment
from roundhouse.engines.text.batch import PAGE, Batch
from roundhouse.engines.text.checkpoint import Checkpoint
from roundhouse.engines.text.ops import Architecture, Attention, Weight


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
    def kv_element(self) -> int:
        """Bytes for each cached number. Only plain fp32 keeps all four."""
        return 4 if self.segment.dtype == "fp32" and not self.segment.quantization else 2

    @property
    def page_bytes(self) -> int:
        return sum(2 * PAGE * self.kv_element * each.kv_heads * each.head_width for each in self.attentions())

    def weights(self) -> list[Weight]:
        own = [weight for slot in self.slots for weight in self.model.weights(slot)]
        return [self.model.embedding, *own] if self.first else own

    def attentions(self) -> list[Attention]:
        return [attention for slot in self.slots if (attention := self.model.attention(slot))]


class Stage(Protocol):
    backend: str

    def forward(self, batch: Batch, hidden: NDArray[np.float32] | None) -> NDArray[np.float32]:
        """Take the stage before's result; give hidden rows, or the picked rows' logits. Valid until the next call."""
