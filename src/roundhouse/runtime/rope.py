"""Rotary position embeddings, and the table of their angles."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from roundhouse.runtime.batch import Batch, Chunk

_GROWTH = 512  # the table grows in fixed pieces, so a position's values never depend on what was asked before


@dataclass(frozen=True)
class Rope:
    """Rotates value `i` of a head with value `i + rotary_dim / 2`. Those from `rotary_dim` on stay as they are."""

    frequencies: tuple[float, ...]
    magnitude: float
    context: int
    head_dim: int
    short: int  # the longest sequence that has these frequencies
    long_frequencies: tuple[float, ...] = ()
    growth: tuple[float, int] = (0, 1)  # the magnitude gains this share of log(1 + how many such spans have passed)
    axes: tuple[int, ...] = ()  # where a chunk has `places`: the one by which each frequency turns

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)

    @cached_property
    def without_growth(self) -> "Rope":
        return replace(self, growth=(0, 1))


class RopeTable:
    """For each position, a row of cosines and then sines."""

    def __init__(self, rope: Rope) -> None:
        self._rope = rope
        self._tables = {long: np.empty((0, rope.rotary_dim), np.float32) for long in (False, True)}

    def rows(self, batch: Batch) -> NDArray[np.float32]:
        return np.vstack(list(map(self._rows_of, batch.chunks)))

    def _rows_of(self, chunk: Chunk) -> NDArray[np.float32]:
        table = self._table(chunk.long, chunk.end)
        if not (self._rope.axes and chunk.places):
            return table[chunk.start : chunk.end]
        return np.take_along_axis(table, chunk.places(chunk.start, chunk.end)[:, 2 * self._rope.axes], 0)

    def at(self, positions: NDArray[np.intp], *, long: bool) -> NDArray[np.float32]:
        return self._table(long, int(positions.max()) + 1)[positions]

    def _table(self, long: bool, length: int) -> NDArray[np.float32]:
        if length > len(table := self._tables[long]):
            frequencies = np.array(self._rope.long_frequencies if long else self._rope.frequencies, np.float32)
            pieces = [table]
            for first in range(len(table), length, _GROWTH):
                # Models are trained with angles rounded to 32 bits, so exact ones would be slightly wrong.
                angles = np.outer(np.arange(first, first + _GROWTH, dtype=np.float32), frequencies).astype(np.float64)
                (share, span), positions = self._rope.growth, np.arange(first, first + _GROWTH)[:, None]
                magnitudes = self._rope.magnitude * (1 + share * np.log1p(positions // span))
                pieces.append((np.hstack([np.cos(angles), np.sin(angles)]) * magnitudes).astype(np.float32))
            self._tables[long] = np.vstack(pieces)
        return self._tables[long]
