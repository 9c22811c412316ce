"""The table of operations: `Ops`. Models are written against it, and each back end provides all of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from roundhouse.runtime.cache import KVCache
from roundhouse.runtime.rope import Rope
from roundhouse.weights.parameters import LayerNorm, Linear, Norm, Vector

T = TypeVar("T")
Activation = Literal["gelu", "sigmoid", "tanh", "squared_relu", "decay6", "decay7"]

DECAY_7, HEAD_EPSILON = -0.606531, 64e-5  # RWKV's constants


@dataclass(frozen=True)
class Recurrence:
    """RWKV's mixing over time, in one layer, with each head's normalisation. `torch/rwkv.py` spells it out.

    Version 4 takes keys and values, and its `settings` are the decay and the bonus. The others take r, k, v and the
    decay, and 7 its learning rate; their `settings` are the bonus, the norm's weight and bias, and 7's k_k and k_a.
    """

    name: str
    version: int
    num_heads: int
    head_dim: int
    settings: Vector

    @property
    def width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def size(self) -> int:
        """Of its state."""
        return self.width * (3 if self.version == 4 else self.head_dim)


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention over one layer's cache. It is causal, but for a chunk's `bidirectional` spans."""

    num_heads: int
    cache: KVCache
    divisor: float | None = None  # whose root divides the scores, if not `head_dim`

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.divisor or self.cache.head_dim)

    @property
    def queries_per_kv_head(self) -> int:
        return self.num_heads // self.cache.num_kv_heads


class Ops(Protocol[T]):
    """Operations on matrices `T` with one row for each token of the step. None changes its inputs."""

    def rms_norm(self, x: T, norm: Norm) -> T: ...

    def linear(self, x: T, linear: Linear) -> Sequence[T]:
        """One result for each part."""

    def split(self, x: T, sizes: Sequence[int]) -> Sequence[T]: ...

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

    def activate(self, x: T, function: Activation) -> T: ...

    def multiply(self, x: T, y: T) -> T: ...

    def mix(self, x: T, y: T, amount: T) -> T:
        """`x + (y - x) * amount`."""

    def shift(self, x: T, name: str) -> T:
        """Each token gets the row of the one before it, which for a chunk's first is in the state of this name."""

    def recur(self, recurrence: Recurrence, *inputs: T) -> T: ...

    def pick(self, x: T) -> T:
        """Keep the rows whose logits are wanted."""
