"""The work of one step, as the scheduler hands it to the runner. Plain lists, no tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

BLOCK_SIZE = 16  # tokens in a KV block
INITIAL = -1  # as a chunk's `source`: the state in which a sequence begins


@dataclass(frozen=True, eq=False)
class Adapter:
    """Stands for an attached adapter. Each stage keeps its share of the weights for as long as this lives."""

    digest: bytes


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence: a part of its prompt, or its latest token."""

    tokens: Sequence[int]
    start: int  # the position of the first
    blocks: Sequence[int]  # the sequence's blocks, through the last of these tokens
    logits: int  # for how many of the last tokens logits are wanted
    adapter: Adapter | None = None
    source: int | None = None  # for a recurrent model, whose one "block" is a slot of state: what to copy there first
    long: bool = False  # whether the sequence is longer than the model's `short`

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Batch:
    """Chunks laid end to end, one row for each token."""

    def __init__(self, chunks: Sequence[Chunk], *, paged: bool = True) -> None:
        self.chunks = chunks
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []  # where each row's key and value go: block * BLOCK_SIZE + offset
        self.picked: list[int] = []
        for chunk in chunks:
            positions = range(chunk.start, chunk.end)
            self.tokens += chunk.tokens
            self.positions += positions
            self.slots += (
                [chunk.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in positions] if paged else ()
            )
            self.picked += range(len(self.tokens) - chunk.logits, len(self.tokens))

    def copy_states(self, states: Any, initial: Mapping[Adapter, Any], usual: Any) -> None:
        """Make the copies that the chunks ask for, in their order. `states` has a back end's row for each slot."""
        for chunk in self.chunks:
            if chunk.source == INITIAL:
                states[chunk.blocks[0]] = initial[chunk.adapter] if chunk.adapter else usual
            elif chunk.source is not None:
                states[chunk.blocks[0]] = states[chunk.source]

    def adapted(self) -> list[tuple[Adapter, range]]:
        """Runs of neighbouring rows that have the same adapter."""
        runs, start = [], 0
        for adapter, chunks in groupby(self.chunks, lambda chunk: chunk.adapter):
            stop = start + sum(len(chunk.tokens) for chunk in chunks)
            if adapter:
                runs.append((adapter, range(start, stop)))
            start = stop
        return runs

    def adapter_runs(self, height: int, table: Callable[[Adapter], int]) -> list[int]:
        """Those runs cut for a kernel, as triples: the first row, how many, and the address of the adapter's table."""
        runs: list[int] = []
        for adapter, rows in self.adapted():
            address = table(adapter)
            for first in rows[::height]:
                runs += (first, min(height, rows.stop - first), address)
        return runs
