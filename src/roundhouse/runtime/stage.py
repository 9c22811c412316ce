"""A stage runs a range of a model's slots on one back end, and owns their KV blocks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.strategy import Segment
from roundhouse.runtime.batch import BLOCK_SIZE, Adapter, Batch
from roundhouse.runtime.ops import Architecture, Attention
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.lora import Lora
from roundhouse.weights.parameters import Linear, Weight

States = Mapping[str, NDArray[np.float32]]
Logits = NDArray[np.float32]


class Draw(NamedTuple):
    """All that picking one token takes besides its logits, so that a GPU can do it."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


@dataclass(frozen=True)
class StagePlan:
    model: Architecture
    checkpoint: Checkpoint
    segment: Segment
    slots: range
    rows: int = 0  # the most tokens in one step
    sequences: int = 0  # and the most chunks
    blocks: int = 0  # or slots of state
    triton: bool = False

    @property
    def first(self) -> bool:
        return self.slots.start == 0

    @property
    def last(self) -> bool:
        return self.slots.stop == self.model.slots

    @property
    def resource(self) -> str:
        return self.segment.resource

    @property
    def suits_triton(self) -> bool:
        """Triton's interpreter runs its kernels on the CPU, for tests."""
        interpreted = self.segment.device == "torch-cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        return (self.resource != "ram" or interpreted) and (not self.segment.streamed or bool(self.model.states(0)))

    @property
    def kv_element(self) -> int:
        """Bytes for each cached number. Only fp32 keeps all four, unless the `cpu` back end quantises it."""
        return 2 if self.segment.quantization and self.segment.native else self.segment.element

    @property
    def block_bytes(self) -> int:
        cached = sum(2 * BLOCK_SIZE * self.kv_element * each.num_kv_heads * each.head_dim for each in self.attentions())
        return cached + 4 * self.state_size

    @cached_property
    def states(self) -> dict[str, slice]:
        """Where each lies in a slot."""
        sizes = {name: size for slot in self.slots for name, size in self.model.states(slot).items()}
        return dict(zip(sizes, starmap(slice, pairwise(accumulate(sizes.values(), initial=0))), strict=True))

    @property
    def state_size(self) -> int:
        return max((each.stop for each in self.states.values()), default=0)

    def initial_state(self, tuned: States) -> NDArray[np.float32]:
        state = np.zeros(self.state_size, np.float32)
        for name, values in {**self.model.initial, **tuned}.items():
            if name in self.states:
                state[self.states[name]] = values
        return state

    def tensors(self) -> dict[str, tuple[Weight, tuple[int, ...]]]:
        """A tied matrix is listed as the embedding, which is never quantised."""
        return {name: (weight, shape) for weight in reversed(self.weights()) for name, shape in weight.tensors()}

    def is_quantized(self, weight: Weight, name: str) -> bool:
        matrix = isinstance(weight, Linear) and not weight.exact and name.endswith(".weight")
        return matrix and bool(self.segment.quantization)

    def weights(self) -> list[Weight]:
        own = [weight for slot in self.slots for weight in self.model.weights(slot)]
        return [self.model.embedding, *own] if self.first else own

    def adaptable(self) -> list[Linear]:
        """The projections that an adapter may change: those of the layers, not the head."""
        layers = range(self.slots.start, min(self.slots.stop, self.model.slots - 1))
        weights = (weight for slot in layers for weight in self.model.weights(slot))
        return [weight for weight in weights if isinstance(weight, Linear) and not weight.exact]

    def attentions(self) -> list[Attention]:
        return [attention for slot in self.slots if (attention := self.model.attention(slot))]


class Stage(Protocol):
    backend: str

    def attach(self, adapter: Adapter, lora: Lora, tuned: States) -> int:
        """Take this stage's share of an adapter's weights, and return the bytes that it needs."""

    def state(self, slot: int, name: str) -> NDArray[np.float32] | None:
        """A copy of that part of a slot, if this stage has it."""

    def forward(self, batch: Batch, hidden: NDArray[np.float32] | None) -> NDArray[np.float32]:
        """Take the stage before's result; give hidden rows, or the picked rows' logits. Valid until the next call."""


class Sampling(Protocol):
    """A last stage that can pick tokens where its logits are."""

    def sample(
        self, batch: Batch, hidden: NDArray[np.float32] | None, draws: Sequence[Draw | None]
    ) -> list[Logits | int]: ...
