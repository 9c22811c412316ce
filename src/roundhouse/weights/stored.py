"""Where a tensor lies in a file, and reading some of its rows as they are stored."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.weights.bfloat16 import BFLOAT16

FLOATS: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": BFLOAT16}
_BYTE = np.dtype(np.uint8)


class Stored(NamedTuple):
    path: Path
    dtype: str  # one of `FLOATS`, if it is to be read as more than bytes
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...] | None = None  # in elements, unless the rows simply follow each other

    def part(self, matrix: int, rows: slice, *, transposed: bool = False) -> "Stored":
        """Some rows of one matrix in a stack of them."""
        (step, *strides), shape = self.strides or _dense(self.shape), list(self.shape[1:])
        if transposed:
            strides, shape = strides[::-1], shape[::-1]
        chosen = range(shape[0])[rows]
        offset = self.offset + (matrix * step + chosen.start * strides[0]) * FLOATS.get(self.dtype, _BYTE).itemsize
        sizes, steps = (len(chosen), *shape[1:]), (strides[0] * chosen.step, *strides[1:])
        return Stored(self.path, self.dtype, sizes, offset, None if steps == _dense(sizes) else steps)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Nothing stays mapped, so loading holds only these rows in memory."""
        (height, *row), dtype = self.shape or (1,), FLOATS.get(self.dtype, _BYTE)
        if self.strides:
            strides, data = [dtype.itemsize * each for each in self.strides], np.memmap(self.path, mode="r")
            return np.ndarray(self.shape, dtype, data, self.offset, strides)[start:stop].copy()
        rows = np.empty((min(height, stop or height) - start, *row), dtype)
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.offset + start * rows.strides[0])
            unread = rows.data.cast("B")
            while unread and (count := file.readinto(unread)):
                unread = unread[count:]
        if unread:
            raise ModelError("A file of the weights is cut short.")
        return rows


def _dense(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
