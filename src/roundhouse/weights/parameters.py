"""The kinds of weights that a model names. Each says which tensors of a checkpoint it is made of."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Embedding:
    name: str
    num_embeddings: int
    hidden_size: int
    scale: float = 1

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield f"{self.name}.weight", (self.num_embeddings, self.hidden_size)


@dataclass(frozen=True)
class Norm:
    """RMS normalisation of every `size` values of a row: the whole row, or each head in it."""

    name: str
    size: int
    epsilon: float

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield f"{self.name}.weight", (self.size,)


@dataclass(frozen=True)
class LayerNorm(Norm):
    """Normalisation to mean 0 and variance 1, with a bias."""

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield f"{self.name}.weight", (self.size,)
        yield f"{self.name}.bias", (self.size,)


@dataclass(frozen=True)
class Linear:
    """Projections of one input, as (name, outputs), which a back end may fuse into one matrix product."""

    inputs: int
    parts: tuple[tuple[str, int], ...]
    bias: bool = False
    exact: bool = False  # small and sensitive: never quantised or adapted
    keeps_8_bits: bool = False  # where the others have 4
    outgrows_half: bool = False  # its results may exceed float16

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for name, outputs in self.parts:
            yield f"{name}.weight", (outputs, self.inputs)
            if self.bias:
                yield f"{name}.bias", (outputs,)


@dataclass(frozen=True)
class Vector:
    name: str
    size: int

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield self.name, (self.size,)


Weight = Embedding | Norm | Linear | Vector
