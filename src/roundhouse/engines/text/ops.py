"""The operations that architectures are written against, and that each back end provides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from roundhouse.engines.text.rope import Rope

T = TypeVar("T")


@dataclass(frozen=True)
class Embedding:
    name: str
    tokens: int
    width: int

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield f"{self.name}.weight", (self.tokens, self.width)


@dataclass(frozen=True)
class Norm:
    """RMS normalisation of every `width` values of a row: the whole row, or each head in it."""

    name: str
    width: int
    epsilon: float

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield f"{self.name}.weight", (self.width,)


@dataclass(frozen=True)
class LayerNorm(Norm):
    """Normalisation to mean 0 and variance 1, with a bias, in so many equal parts of a row of `width`."""

    groups: int = 1

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield f"{self.name}.weight", (self.width,)
        yield f"{self.name}.bias", (self.width,)


@dataclass(frozen=True)
class Linear:
    """Projections of one input, as (name, outputs), which a back end may fuse into one matrix product."""

    inputs: int
    parts: tuple[tuple[str, int], ...]
    bias: bool = False

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for name, outputs in self.parts:
            yield f"{name}.weight", (outputs, self.inputs)
            if self.bias:
                yield f"{name}.bias", (outputs,)


Weight = Embedding | Norm | Linear


@dataclass(frozen=True)
class Attention:
    """Causal, grouped-query attention over the pages of one layer."""

    layer: int
    heads: int
    kv_heads: int
    head_width: int
    window: int | None


class Ops(Protocol[T]):
    """Operations on matrices `T` with one row for each token of the step. None changes its inputs."""

    def embed(self, table: Embedding) -> T: ...

    def norm(self, x: T, norm: Norm) -> T: ...

    def linear(self, x: T, linear: Linear) -> Sequence[T]:
        """One result for each part."""

    def add(self, x: T, y: T) -> T: ...

    def swiglu(self, gate: T, up: T) -> T: ...

    def rope(self, x: T, rope: Rope) -> T: ...

    def attend(self, query: T, key: T, value: T, attention: Attention) -> T:
        """Store the step's keys and values in their pages, then attend."""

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

    def weights(self, slot: int) -> Sequence[Weight]: ...

    def attention(self, slot: int) -> Attention | None: ...

    def forward(self, ops: Ops[T], slot: int, x: T) -> T: ...
