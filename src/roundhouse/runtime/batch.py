"""The work of one step, as the scheduler hands it to the model runner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundhouse.runtime.cache import BLOCK_SIZE, blocks_for

INITIAL = -1  # as a chunk's `state_source`: the state in which a sequence begins


@dataclass(frozen=True, eq=False)
class Adapter:
    """Stands for an attached adapter. Each stage keeps its share of the weights for as long as this lives."""

    digest: bytes


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence: a part of its prompt, or its latest token."""

    tokens: Sequence[int]
    start: int  # the position of the first
    blocks: Sequence[int]  # the sequence's block table, through the last of these tokens
    logits: int  # for how many of the last tokens logits, or hidden states, are wanted
    adapter: Adapter | None = None
    long: bool = False  # whether the sequence is longer than the model's `short_context`
    window_blocks: Sequence[int] | None = None  # the table for layers with a window, if it is another
    state: int = 0  # the sequence's entry in the state cache
    state_source: int | None = None  # the entry to copy there first
    embeddings: NDArray[np.float32] | None = None  # a row for each token, in place of the model's own
    given: NDArray[np.float32] | None = None  # [token][index][value], for the operation of that name
    places: Callable[[int, int], NDArray[np.intp]] | None = (
        None  # from a start to a stop, each token's on a rope's axes
    )
    bidirectional: Sequence[range] = ()  # the mask: positions in this chunk that all see each other, later ones too

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def copied_state(self) -> int | None:
        """The entry in the state cache that it goes on from, if that is not its own."""
        return None if self.state_source == INITIAL else self.state_source

    def table(self, windowed: bool) -> Sequence[int]:
        """Before a window's start, its entries mean nothing."""
        table = self.window_blocks if windowed and self.window_blocks is not None else self.blocks
        return table[: blocks_for(self.end)]


class Batch:
    """Chunks laid end to end, one row for each token."""

    def __init__(self, chunks: Sequence[Chunk], *, hidden_states: bool = False) -> None:
        """With `hidden_states`, the picked rows are given as they would enter the head's projection."""
        self.chunks, self.hidden_states = chunks, hidden_states
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.last_visible: list[int] = []  # the last position that each row attends to
        self.picked: list[int] = []
        for chunk in chunks:
            positions, offset = range(chunk.start, chunk.end), len(self.tokens) - chunk.start
            self.tokens += chunk.tokens
            self.positions += positions
            self.last_visible += positions
            for span in chunk.bidirectional:
                if not chunk.start <= span.start <= span.stop <= chunk.end:
                    raise ValueError("Tokens that see each other must be in one chunk.")
                self.last_visible[offset + span.start : offset + span.stop] = [span.stop - 1] * len(span)
            self.picked += range(len(self.tokens) - chunk.logits, len(self.tokens))

    def rows(self) -> Iterator[tuple[Chunk, slice]]:
        stop = 0
        for chunk in self.chunks:
            yield chunk, slice(stop, stop := stop + len(chunk.tokens))

    def given(self, index: int, width: int) -> NDArray[np.float32]:
        found = np.zeros((len(self.tokens), width), np.float32)
        for chunk, rows in self.rows():
            if chunk.given is not None:
                found[rows] = chunk.given[:, index]
        return found

    def slots(self, windowed: bool) -> list[int]:
        """Where each row's key and value go: block * BLOCK_SIZE + offset."""
        slots: list[int] = []
        for chunk in self.chunks:
            table = chunk.table(windowed)
            slots += [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(chunk.start, chunk.end)]
        return slots

    def tables(self, windowed: bool) -> list[int]:
        """The chunks' block tables, end to end."""
        tables: list[int] = []
        for chunk in self.chunks:
            tables += chunk.table(windowed)
        return tables

    def attention_tiles(self, queries_per_row: int, height: int) -> list[int]:
        """Each chunk's queries cut for a kernel, as triples: the first, how many, and where its table begins."""
        tiles, table = list[int](), 0
        for chunk, rows in self.rows():
            stop = rows.stop * queries_per_row
            for first in range(rows.start * queries_per_row, stop, height):
                tiles += (first, min(height, stop - first), table)
            table += blocks_for(chunk.end)
        return tiles

    def copy_states(self, states: Any, initial: Mapping[Adapter, Any], usual: Any) -> None:
        """Make the copies that the chunks ask for, in their order. `states` has a back end's row for each entry."""
        for chunk in self.chunks:
            if chunk.state_source == INITIAL:
                states[chunk.state] = initial[chunk.adapter] if chunk.adapter else usual
            elif chunk.state_source is not None:
                states[chunk.state] = states[chunk.state_source]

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
