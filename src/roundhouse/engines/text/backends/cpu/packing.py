"""Weights in the kernels' layouts (drawn in `kernels/tiles.py`), in one cached file that workers map and share."""

import hashlib
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.engine import Report
from roundhouse.core.events import Progress
from roundhouse.core.files import build_once
from roundhouse.engines.text.backends.cpu import records
from roundhouse.engines.text.backends.cpu.memory import address, round_up
from roundhouse.engines.text.backends.cpu.records import COLUMNS, GROUP, GROUP_BYTES, LANES
from roundhouse.engines.text.checkpoint import Checkpoint
from roundhouse.engines.text.floats import BFLOAT16, narrow
from roundhouse.engines.text.ops import Embedding, Linear, Norm, Vector, Weight

_FORMAT = 1  # of the packed file; raise it with any change to what is written
_STORAGE = {
    "float32": records.FLOAT32,
    "float16": records.FLOAT16,
    BFLOAT16.name: records.BFLOAT16,
    "int8": records.INT8,
}
_SLAB = 512  # rows that are converted at a time
_ALIGNMENT = 64


@dataclass(frozen=True)
class _Entry:
    dtype: np.dtype[Any]
    offset: int
    size: int  # a linear's float32 bias follows its matrix


class PackedWeights:
    """Without `int8`, a matrix keeps the checkpoint's own type: the kernels widen it to float32 exactly."""

    def __init__(self, checkpoint: Checkpoint, weights: Sequence[Weight], int8: bool) -> None:
        self._checkpoint = checkpoint
        self._entries: dict[Weight, _Entry] = {}
        self.size = 0
        for weight in weights:
            dtype = _stored_as(weight, checkpoint, int8)
            self._entries[weight] = entry = _Entry(dtype, self.size, _size(weight, dtype))
            bias = 4 * round_up(weight.outputs, COLUMNS) if isinstance(weight, Linear) and weight.bias else 0
            self.size = round_up(self.size + entry.size + bias, _ALIGNMENT)
        layout = [(list(weight.tensors()), entry.dtype.name, entry.offset) for weight, entry in self._entries.items()]
        self.key = hashlib.sha256(
            repr((_FORMAT, LANES, GROUP, COLUMNS, checkpoint.digest, layout)).encode()
        ).hexdigest()[:32]

    def open(self, cache: Path, report: Report) -> None:
        checkpoint, total = self._checkpoint, self.size

        def write(file: BinaryIO) -> None:
            for weight, entry in self._entries.items():
                file.seek(entry.offset)
                for piece in _pack(weight, checkpoint, entry.dtype):
                    report(Progress("Packing weights", file.tell(), total))
                    file.write(piece.tobytes())
            file.truncate(total)
            report(Progress("Packing weights", total, total))

        path = cache / "derived" / checkpoint.anchor / f"packed-{self.key}.bin"
        with build_once(path, lambda path: path.stat().st_size == total, write).open("rb") as file:
            self._bytes = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def address(self, weight: Weight) -> int:
        return address(self._bytes) + self._entries[weight].offset

    def bias(self, linear: Linear) -> int:
        return self.address(linear) + self._entries[linear].size if linear.bias else 0

    def storage(self, linear: Linear) -> int:
        return _STORAGE[self._entries[linear].dtype.name]

    def table(self, embedding: Embedding) -> NDArray[Any]:
        entry = self._entries[embedding]
        return self._bytes[entry.offset : entry.offset + entry.size].view(entry.dtype).reshape(-1, embedding.width)


def _stored_as(weight: Weight, checkpoint: Checkpoint, int8: bool) -> np.dtype[Any]:
    if isinstance(weight, Linear) and int8 and not weight.exact:
        return np.dtype(np.int8)
    dtypes = {checkpoint.dtype(name) for name, _ in weight.tensors()}
    return np.dtype(np.float32) if isinstance(weight, Norm | Vector) or len(dtypes) > 1 else dtypes.pop()


def _size(weight: Weight, dtype: np.dtype[Any]) -> int:
    if isinstance(weight, Norm | Vector):
        return len(list(weight.tensors())) * weight.width * dtype.itemsize
    if isinstance(weight, Embedding):
        return weight.tokens * weight.width * dtype.itemsize
    columns = round_up(weight.outputs, COLUMNS)
    if dtype == np.int8:
        return columns // LANES * round_up(weight.inputs, GROUP) // GROUP * GROUP_BYTES
    return columns * weight.inputs * dtype.itemsize


def _pack(weight: Weight, checkpoint: Checkpoint, dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    if isinstance(weight, Norm | Vector):
        yield from (checkpoint.read(name) for name, _ in weight.tensors())
    elif isinstance(weight, Embedding):
        for start in range(0, weight.tokens, _SLAB):
            yield narrow(checkpoint.read(f"{weight.name}.weight", start, start + _SLAB), dtype)
    else:
        for slab in _slabs(weight, checkpoint):
            panels = slab.reshape(-1, LANES, weight.inputs)
            yield _quantize(panels) if dtype == np.int8 else narrow(panels, dtype).transpose(0, 2, 1)
        if weight.bias:
            bias = np.concatenate([checkpoint.read(f"{name}.bias") for name, _ in weight.parts])
            yield np.pad(bias, (0, -len(bias) % COLUMNS))


def _slabs(linear: Linear, checkpoint: Checkpoint) -> Iterator[NDArray[np.float32]]:
    """The rows of all parts in turn, as whole panels, and zero rows at the end."""
    rest = np.empty((0, linear.inputs), np.float32)
    for name, outputs in linear.parts:
        for start in range(0, outputs, _SLAB):
            rows = np.vstack([rest, checkpoint.read(f"{name}.weight", start, start + _SLAB)])
            slab, rest = np.split(rows, [len(rows) - len(rows) % COLUMNS])
            if len(slab):
                yield slab
    if len(rest):
        yield np.pad(rest, ((0, COLUMNS - len(rest)), (0, 0)))


def _quantize(panels: NDArray[np.float32]) -> NDArray[np.uint8]:
    count = len(panels)
    groups = np.pad(panels, ((0, 0), (0, 0), (0, -panels.shape[2] % GROUP))).reshape(count, LANES, -1, GROUP)
    exact = np.maximum(np.abs(groups).max(axis=3) / np.float32(127), np.float32(1e-30))
    scales = (exact.view(np.uint32) + 0xFFFF) >> 16  # rounded up to bfloat16, so that no weight exceeds 127
    values = np.rint(groups / (scales << 16).view(np.float32)[..., None]).astype(np.int8)
    pairs = values.view(np.uint16).transpose(0, 2, 3, 1).reshape(count, -1, GROUP // 2 * LANES)
    return np.ascontiguousarray(np.concatenate([pairs, scales.astype(np.uint16).transpose(0, 2, 1)], 2)).view(np.uint8)
