"""The operations that architectures are written against, and that each back end provides."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from roundhouse.runtime.rope import Rope
from roundhouse.weights.parameters import Embedding, LayerNorm, Linear, Norm, Vector, Weight

T = TypeVar("T")
Function = Literal["sigmoid", "tanh", "squared_relu", "decay6", "decay7"]

DECAY_7, HEAD_EPSILON = -0.606531, 64e-5  # RWKV's constants


@dataclass(frozen=True)
class Recurrence:
    """RWKV's mixing over time, in one layer, with each head's normalisation. `backends/recurrent.py` spells it out.

    Version 4 takes keys and values, and its `settings` are the decay and the bonus. The others take r, k, v and the
    decay, and 7 its learning rate; their `settings` are the bonus, the norm's weight and bias, and 7's k_k and k_a.
    """

    name: str
    version: int
    heads: int
    head_dim: int
    settings: Vector

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def size(self) -> int:
        """Of its state."""
        return self.width * (3 if self.version == 4 else self.head_dim)


@dataclass(frozen=True)
class Attention:
    """Causal, grouped-query attention over the blocks of one layer."""

    layer: int
    heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None
    divisor: float | None = None  # whose root divides the scores, if not the head's width

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.divisor or self.head_dim)


class Ops(Protocol[T]):
    """Operations on matrices `T` with one row for each token of the step. None changes its inputs."""

    def norm(self, x: T, norm: Norm) -> T: ...

    def linear(self, x: T, linear: Linear) -> Sequence[T]:
        """One result for each part."""

    def split(self, x: T, widths: Sequence[int]) -> Sequence[T]: ...

    def add(self, x: T, y: T) -> T: ...

    def swiglu(self, gate: T, up: T) -> T: ...

    def geglu(self, gate: T, up: T) -> T:
        """With GELU's tanh form."""

    def rope(self, x: T, rope: Rope) -> T: ...

    def attend(self, query: T, key: T, value: T, attention: Attention) -> T:
        """Store the step's keys and values in their blocks, then attend."""

    def layer_norm(self, x: T, norm: LayerNorm) -> T: ...

    def constant(self, vector: Vector) -> T:
        """The same in every row. It cannot be an operation's first input."""

    def apply(self, x: T, function: Function) -> T: ...

    def multiply(self, x: T, y: T) -> T: ...

    def mix(self, x: T, y: T, amount: T) -> T:
        """`x + (y - x) * amount`."""

    def shift(self, x: T, name: str) -> T:
        """Each token gets the row of the one before it, which for a chunk's first is in the state of this name."""

    def recur(self, recurrence: Recurrence, *inputs: T) -> T: ...

    def pick(self, x: T) -> T:
        """Keep the rows whose logits are wanted."""


class Architecture(Protocol):
    """A model as a row of slots: its layers, then its head. The embedding goes with the first."""

    @property
    def embedding(self) -> Embedding: ...

    @property
    def slots(self) -> int: ...

    @property
    def context(self) -> int: ...

    @property
    def short(self) -> int:
        """A sequence of more tokens than this is rotated by other angles, from its start."""

    @property
    def ropes(self) -> Collection[Rope]: ...

    @property
    def carried(self) -> int:
        """How many matrices, each as wide as the embedding, one layer hands to the next."""

    @property
    def initial(self) -> Mapping[str, NDArray[np.float32]]:
        """The states that do not begin as zeros."""

    @property
    def outgrows_half(self) -> bool:
        """Whether its activations are known to exceed float16."""

    def plain_name(self, name: str) -> str:
        """Its own name for a tensor of the model or of an adapter, however a file spells it."""

    def states(self, slot: int) -> Mapping[str, int]:
        """The names and sizes of a recurrent layer's states. A model has these or attention, not both."""

    def weights(self, slot: int) -> Sequence[Weight]: ...

    def attention(self, slot: int) -> Attention | None: ...

    def forward(self, ops: Ops[T], slot: int, xs: Sequence[T]) -> Sequence[T]: ...
