"""The tensors of a GGUF file, and views that put their rows in another order without touching a value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import GgufHeader, gguf_names, read_gguf
from roundhouse.weights.bfloat16 import widen
from roundhouse.weights.gguf_types import GGUF_TYPES
from roundhouse.weights.quantize import Floats
from roundhouse.weights.stored import FLOATS, Stored


@dataclass(frozen=True, eq=False, slots=True)
class GgufTensor:
    path: Path
    type: str
    shape: tuple[int, ...]
    offset: int
    row_bytes: int  # for each step along the first axis
    order: NDArray[np.intp] | None = None  # the stored row that each one is
    tiling: tuple[int, int] | None = (
        None  # of so many heads of this size, the stored columns have each first, and so on
    )
    factor: float = 1  # a power of two, which the stored values are too small by
    within: tuple[int, int] | None = None  # of a stack: the rows that count in each matrix

    @property
    def is_quantized(self) -> bool:
        return self.type in GGUF_TYPES and len(self.shape) > 1

    @property
    def is_readable(self) -> bool:
        return self.is_quantized or self.type in FLOATS

    @property
    def dtype(self) -> str:
        """That holds its values exactly."""
        return "F32" if self.is_quantized else self.type

    def matrix(self, index: int) -> "GgufTensor":
        """Of a stack."""
        offset, row_bytes = self.offset + index * self.row_bytes, self.row_bytes // self.shape[1]
        whole = GgufTensor(self.path, self.type, self.shape[1:], offset, row_bytes)
        return whole.cut(*self.within) if self.within else whole

    def reshaped(self, *shape: int) -> "GgufTensor":
        """One size may be -1."""
        shape = np.broadcast_to(0, self.shape).reshape(shape).shape
        return replace(self, shape=shape, row_bytes=self.row_bytes * self.shape[0] // shape[0])

    def cut(self, start: int, stop: int) -> "GgufTensor":
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=self.offset + start * self.row_bytes)

    def reordered(self, order: NDArray[np.intp]) -> "GgufTensor":
        return replace(
            self, shape=(len(order), *self.shape[1:]), order=order if self.order is None else self.order[order]
        )

    def blocks(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """Those rows' bytes, whose columns keep their `tiling`."""
        chosen = range(self.shape[0])[start:stop] if self.order is None else self.order[start:stop]
        first, last = (chosen[0], chosen[-1]) if isinstance(chosen, range) else (chosen.min(), chosen.max())
        rows = Stored(self.path, "U8", (last + 1, self.row_bytes), self.offset).read(first)
        rows = rows if isinstance(chosen, range) else rows[chosen - first]
        if self.factor != 1 and self.is_quantized:
            GGUF_TYPES[self.type].multiply(rows, self.factor)
        return rows

    def read(self, start: int = 0, stop: int | None = None) -> Floats:
        return self._floats(self.blocks(start, stop))

    def gather(self, file: BinaryIO, indices: Sequence[int]) -> Floats:
        """An embedding's rows, from its open file."""
        rows = np.empty((len(indices), self.row_bytes), np.uint8)
        for row, index in zip(rows, indices, strict=True):
            file.seek(self.offset + index * self.row_bytes)
            file.readinto(row)  # type: ignore[attr-defined]
        return self._floats(rows)

    def _floats(self, rows: NDArray[np.uint8]) -> Floats:
        with np.errstate(all="ignore"):  # the checkpoint reports what is not finite
            if self.is_quantized:
                values: NDArray[Any] = GGUF_TYPES[self.type].floats(rows)
            else:
                values = widen(rows.view(FLOATS[self.type])) * np.float32(self.factor)
        if self.tiling:
            values = values.reshape(len(rows), self.tiling[0], -1, self.tiling[1]).swapaxes(1, 2)
        return values.reshape(len(rows), *self.shape[1:])


def read_parts(paths: Mapping[str, Path]) -> tuple[GgufHeader, dict[str, GgufTensor]]:
    """The first part's header, and the tensors of all."""
    headers, tensors = [read_gguf(paths[name], name) for name in gguf_names(paths)], {}
    if (count := headers[0].values.get("split.count") or 1) != len(headers):
        raise ModelError(
            f"{headers[0].name} says in split.count that it has {count!r:.20} parts, and there are {len(headers)}. "
            "Their names must end in -00001-of-0000N.gguf and so on."
        )
    for header in headers:
        for name, each in header.tensors.items():
            tensors[name] = GgufTensor(header.path, each.type, each.shape, each.offset, each.size // each.shape[0])
    return headers[0], tensors
