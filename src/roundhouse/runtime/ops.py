"""The table of operations: `Ops`. Models are written against it, and each back end provides all of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from roundhouse.runtime.cache import KVCache
from roundhouse.runtime.rope import Rope
from roundhouse.weights.parameters import Embedding, LayerNorm, Linear, Norm, Vector

T = TypeVar("T")
Activation = Literal["gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "squared_relu", "decay6", "decay7"]

DECAY_7, HEAD_EPSILON = -0.606531, 64e-5  # RWKV's constants
SIGMOID_EPSILON = 1e-6  # added to the sum of a router's chosen sigmoids
LENGTH_EPSILON = 1e-6  # and to the squared lengths of the delta rule's queries and keys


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
    soft_cap: float | None = None  # of the scores
    sinks: Vector | None = None  # for each head, one more score, which has no value
    ahead: int | None = None  # the most later tokens that a row of such a span sees
    distances: Vector | None = (
        None  # for each head, what is added to a score by the key's place; the middle is the query's
    )

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.divisor or self.cache.head_dim)

    @property
    def queries_per_kv_head(self) -> int:
        return self.num_heads // self.cache.num_kv_heads


@dataclass(frozen=True)
class Convolution:
    """Of each channel by itself, over its latest tokens. The `kernel` is a row for each of those, then the bias."""

    kernel: Vector
    width: int

    @property
    def taps(self) -> int:
        return self.kernel.size // self.width - 1

    @property
    def state(self) -> dict[str, int]:
        return {self.kernel.name: (self.taps - 1) * self.width}


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule, which `torch/recurrent.py` spells out. Neighbouring value heads share a key head.

    Its `settings` are each value head's rate of decay, then each one's bias for the time step.
    """

    settings: Vector
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int

    @property
    def state(self) -> dict[str, int]:
        return {self.settings.name: self.value_heads * self.key_dim * self.value_dim}


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose and weigh a token's experts. Of equal scores, the first wins."""

    top_k: int
    normalized: bool = True  # the chosen ones' weights add up to 1
    sigmoid: bool = False  # in place of softmax
    bias: Vector | None = None  # added to the sigmoids for choosing, but not for weighing
    scales: Vector | None = None  # of each expert's final weight


class Ops(Protocol[T]):
    """Operations on matrices `T` with one row for each token of the step. None changes its inputs."""

    def rms_norm(self, x: T, norm: Norm) -> T: ...

    def linear(self, x: T, linear: Linear) -> Sequence[T]:
        """One result for each part."""

    def split(self, x: T, sizes: Sequence[int]) -> Sequence[T]: ...

    def split_heads(self, x: T, sizes: Sequence[int]) -> Sequence[T]:
        """A row repeats these sizes, once for each head. Each result is one of them, from all heads."""

    def lookup(self, table: Embedding) -> T:
        """The rows of the step's tokens."""

    def given(self, index: int, width: int) -> T:
        """Those rows of the chunks' `given`, and zeros for a chunk that has none."""

    def experts(self, x: T, logits: T, routing: Routing, mlp: Callable[[T], T]) -> T:
        """The weighted sum of `mlp` over each row's chosen experts. Within it, a `linear` is that expert's."""

    def scale(self, x: T, factor: float) -> T: ...

    def soft_cap(self, x: T, cap: float) -> T:
        """`cap * tanh(x / cap)`."""

    def clamp(self, x: T, low: float, high: float) -> T: ...

    def add(self, x: T, y: T) -> T: ...

    def swiglu(self, gate: T, up: T) -> T: ...

    def geglu(self, gate: T, up: T) -> T:
        """With GELU's tanh form."""

    def clamped_swiglu(self, gate: T, up: T, alpha: float, limit: float) -> T:
        """`gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` cut off at the limit, and `up` on both sides."""

    def rope(self, x: T, rope: Rope) -> T: ...

    def attend(self, query: T, key: T, value: T, attention: Attention) -> T:
        """Store the step's keys and values in their blocks, then attend. Storing the same again costs little."""

    def layer_norm(self, x: T, norm: LayerNorm) -> T: ...

    def constant(self, vector: Vector) -> T:
        """The same in every row. It cannot be an operation's first input."""

    def activate(self, x: T, function: Activation) -> T: ...

    def multiply(self, x: T, y: T) -> T:
        """If `y` is narrower, each of its values is for one head of `x`."""

    def mix(self, x: T, y: T, amount: T) -> T:
        """`x + (y - x) * amount`."""

    def shift(self, x: T, name: str) -> T:
        """Each token gets the row of the one before it, which for a chunk's first is in the state of this name."""

    def recur(self, recurrence: Recurrence, *inputs: T) -> T: ...

    def convolve(self, x: T, convolution: Convolution) -> T: ...

    def delta_rule(self, rule: DeltaRule, query: T, key: T, value: T, rate: T, time_step: T) -> T:
        """The last two have one value for each head, before its sigmoid or softplus."""

    def pick(self, x: T) -> T:
        """Keep the rows whose logits are wanted."""


def normalized(ops: Ops[T], x: T, norm: Norm) -> T:
    return ops.layer_norm(x, norm) if isinstance(norm, LayerNorm) else ops.rms_norm(x, norm)
