"""The kinds of weights that a model names. Each says which tensors of a checkpoint it is made of."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace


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
    exact: bool = False  # small and sensitive: never quantised
    keeps_6_bits: bool = False  # where the others have 4
    outgrows_half: bool = False  # its results may exceed float16
    experts: int = 0  # it stands for so many, whose parts have `{}` in their names for the expert's number
    by_columns: bool = False  # stacked, each expert is [input][output], and the outputs of its parts alternate

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)

    @property
    def stack(self) -> str:
        """The tensor in which a checkpoint may keep all experts: `experts.gate_up_proj`, say."""
        prefix = self.parts[0][0].partition("{}.")[0]
        return f"{prefix}{'_'.join(name.rpartition('.')[2].removesuffix('_proj') for name, _ in self.parts)}_proj"

    def expert(self, number: int) -> "Linear":
        parts = tuple((name.format(number), outputs) for name, outputs in self.parts)
        return replace(self, parts=parts, experts=0)

    def all_parts(self) -> Sequence[tuple[str, int]]:
        """Of each expert in turn."""
        return [part for number in range(self.experts) for part in self.expert(number).parts] or self.parts

    def stacked_parts(self) -> Iterator[tuple[str, int, slice]]:
        """Each with its expert, and its outputs among that expert's in the stack."""
        for index, (name, outputs) in enumerate(self.all_parts()):
            expert, part = divmod(index, len(self.parts))
            alternating = slice(part, None, len(self.parts))
            yield name, expert, alternating if self.by_columns else slice(part * outputs, (part + 1) * outputs)

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for name, outputs in self.all_parts():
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
