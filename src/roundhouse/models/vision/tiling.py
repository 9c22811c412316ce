"""How each family resizes a picture and cuts it into tiles. These are pickled, to run where pictures are decoded."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]  # width and height, as Pillow has them
Pixels = NDArray[np.uint8]  # [row][column][colour]


@dataclass(frozen=True)
class Square:
    """One tile of a fixed size."""

    side: int
    resample: int

    def sizes(self, size: Size) -> list[Size]:
        return [(self.side, self.side)]

    def cut(self, picture: Any) -> list[Pixels]:
        return [np.asarray(picture.resize(self.sizes(picture.size)[0], self.resample))]


@dataclass(frozen=True)
class Bounded(Square):
    """Qwen's: about its own size, in multiples of the `side`, and within a range of such squares."""

    least: float
    most: float

    def sizes(self, size: Size) -> list[Size]:
        counts, area = [round(each / self.side) for each in size], math.prod(size)
        if math.prod(counts) > self.most:
            shrink = math.sqrt(area / (self.most * self.side**2))
            counts = [min(int(self.most), max(1, math.floor(each / shrink / self.side))) for each in size]
        elif math.prod(counts) < self.least:
            grow = math.sqrt(self.least * self.side**2 / area)
            counts = [math.ceil(each * grow / self.side) for each in size]
        return [(counts[0] * self.side, counts[1] * self.side)]


@dataclass(frozen=True)
class Filling(Square):
    """Gemma 4's: as large as so many squares of the `side` allow."""

    most: int

    def sizes(self, size: Size) -> list[Size]:
        scale = math.sqrt(self.most * self.side**2 / math.prod(size))
        counts = [math.floor(scale * each / self.side) for each in size]
        if not all(counts):
            counts = [min(each // min(size), self.most) for each in size]
        return [(counts[0] * self.side, counts[1] * self.side)]


@dataclass(frozen=True)
class Grid(Square):
    """Idefics 3's: squares, row by row, and then the whole picture as one more."""

    longest: int
    splits: bool

    def _scaled(self, size: Size) -> Size:
        return _with_longest(size, self.longest, 2)

    def counts(self, size: Size) -> Size:
        if not self.splits:
            return 1, 1
        width, height = _with_longest(self._scaled(size), -(-self.longest // self.side) * self.side, self.side)
        return width // self.side, height // self.side

    def sizes(self, size: Size) -> list[Size]:
        count = math.prod(self.counts(size))
        return [(self.side, self.side)] * (count + (count > 1))

    def cut(self, picture: Any) -> list[Pixels]:
        (across, down), side = self.counts(picture.size), self.side
        scaled = picture.resize(self._scaled(picture.size), self.resample)
        scaled = scaled.resize((across * side, down * side), self.resample)
        tiles = [tile for row in np.vsplit(np.asarray(scaled), down) for tile in np.hsplit(row, across)]
        return [*tiles, np.asarray(scaled.resize((side, side), self.resample))] if len(tiles) > 1 else tiles


def _with_longest(size: Size, longest: int, multiple: int) -> Size:
    """In proportion, with the shorter side rounded up. The division is the reference's, whose rounding counts."""
    aspect = size[0] / size[1]
    other = max(1, -(-int(longest / aspect if aspect >= 1 else longest * aspect) // multiple) * multiple)
    return (longest, other) if aspect >= 1 else (other, longest)
