"""Weights in the kernels' layouts (drawn in `kernels/`), in one cached file that workers map and share."""

import hashlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from roundhouse.core.engine import Host
from roundhouse.core.events import Progress
from roundhouse.core.system.files import build_once
from roundhouse.weights import formats
from roundhouse.weights.bfloat16 import BFLOAT16, narrow
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.formats import COLUMNS, INT4_GROUP, INT4_GROUP_BYTES, INT8_GROUP, INT8_GROUP_BYTES, LANES
from roundhouse.weights.memory_map import address, map_file, round_up, uncache
from roundhouse.weights.parameters import Embedding, Linear, Norm, Vector, Weight
from roundhouse.weights.quantize import to_int4, to_int8

_FORMAT = 2  # of the packed file; raise it with any change to what is written
_STORAGE = {
    "float32": formats.FLOAT32,
    "float16": formats.FLOAT16,
    BFLOAT16.name: formats.BFLOAT16,
    "int8": formats.INT8,
    "uint8": formats.INT4,
}
_INT8, _INT4 = np.dtype(np.int8), np.dtype(np.uint8)  # the second holds two weights
_SLAB = 512  # rows that are converted at a time
_ALIGNMENT = 64
_CHECKSUM = 8  # bytes of XXH3 at the file's end, which is checked at about the speed of memory


@dataclass(frozen=True)
class _Entry:
    dtype: np.dtype[Any]
    offset: int
    size: int  # a linear's float32 bias follows its matrix


class PackedWeights:
    """Without `quantization`, a matrix keeps the checkpoint's own type: the kernels widen it to float32 exactly."""

    def __init__(self, checkpoint: Checkpoint, weights: Sequence[Weight], quantization: str | None) -> None:
        self._checkpoint = checkpoint
        self._entries: dict[Weight, _Entry] = {}
        self.size = 0
        for weight in weights:
            dtype = _stored_as(weight, checkpoint, quantization)
            self._entries[weight] = entry = _Entry(dtype, self.size, _size(weight, dtype))
            bias = 4 * round_up(weight.outputs, COLUMNS) if isinstance(weight, Linear) and weight.bias else 0
            self.size = round_up(self.size + entry.size + bias, _ALIGNMENT)
        layout = [(list(weight.tensors()), entry.dtype.name, entry.offset) for weight, entry in self._entries.items()]
        self.key = hashlib.sha256(
            repr((_FORMAT, LANES, INT8_GROUP, COLUMNS, checkpoint.digest, layout)).encode()
        ).hexdigest()[:32]

    def open(self, host: Host) -> None:
        checkpoint, total, report = self._checkpoint, self.size, host.report
        streamed = min((entry.offset for each, entry in self._entries.items() if isinstance(each, Linear)), default=0)

        def write(file: BinaryIO) -> None:
            host.reread(checkpoint.files)
            checksum = xxhash.xxh3_64()

            def append(data: bytes) -> None:
                checksum.update(data)
                file.write(data)

            for weight, entry in self._entries.items():
                append(bytes(entry.offset - file.tell()))
                for piece in _pack(weight, checkpoint, entry.dtype):
                    report(Progress("Packing weights", file.tell(), total))
                    append(piece.tobytes())
            append(bytes(total - file.tell()))
            file.write(checksum.digest())
            uncache(file)
            report(Progress("Packing weights", total, total))

        def is_whole(path: Path) -> bool:
            """Through a mapping of its own, so that the rows of an embedding do not stay in this process's memory."""
            if path.stat().st_size != total + _CHECKSUM:
                return False
            with path.open("rb") as file:
                content = map_file(file, streamed).data
            return content[total:] == xxhash.xxh3_64_digest(content[:total])

        path = build_once(host.cache / "derived" / checkpoint.anchor / f"packed-{self.key}.bin", is_whole, write)
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._bytes = map_file(self._file, streamed)

    def address(self, weight: Weight) -> int:
        return address(self._bytes) + self._entries[weight].offset

    def bias(self, linear: Linear) -> int:
        return self.address(linear) + self._entries[linear].size if linear.bias else 0

    def storage(self, linear: Linear) -> int:
        return _STORAGE[self._entries[linear].dtype.name]

    def rows(self, embedding: Embedding, tokens: Sequence[int]) -> NDArray[Any]:
        """Read from the file: through the mapping, each would bring dozens of its neighbours into memory."""
        entry = self._entries[embedding]
        rows = np.empty((len(tokens), embedding.hidden_size), entry.dtype)
        for row, token in zip(rows, tokens, strict=True):
            self._file.seek(entry.offset + token * row.nbytes)
            self._file.readinto(row)
        return rows

    def table(self, embedding: Embedding) -> NDArray[Any]:
        entry = self._entries[embedding]
        return (
            self._bytes[entry.offset : entry.offset + entry.size].view(entry.dtype).reshape(-1, embedding.hidden_size)
        )


def _stored_as(weight: Weight, checkpoint: Checkpoint, quantization: str | None) -> np.dtype[Any]:
    if isinstance(weight, Linear) and quantization and not weight.exact:
        return _INT4 if quantization == "i4" and not weight.keeps_8_bits else _INT8
    dtypes = {checkpoint.dtype(name) for name, _ in weight.tensors()}
    return np.dtype(np.float32) if isinstance(weight, Norm | Vector) or len(dtypes) > 1 else dtypes.pop()


def _size(weight: Weight, dtype: np.dtype[Any]) -> int:
    if isinstance(weight, Norm | Vector):
        return len(list(weight.tensors())) * weight.size * dtype.itemsize
    if isinstance(weight, Embedding):
        return weight.num_embeddings * weight.hidden_size * dtype.itemsize
    columns = round_up(weight.outputs, COLUMNS)
    if dtype == _INT4:
        return columns // LANES * round_up(weight.inputs, INT4_GROUP) // INT4_GROUP * INT4_GROUP_BYTES
    if dtype == _INT8:
        return columns // LANES * round_up(weight.inputs, INT8_GROUP) // INT8_GROUP * INT8_GROUP_BYTES
    return columns * weight.inputs * dtype.itemsize


def _pack(weight: Weight, checkpoint: Checkpoint, dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    if isinstance(weight, Norm | Vector):
        yield from (checkpoint.read(name) for name, _ in weight.tensors())
    elif isinstance(weight, Embedding):
        for start in range(0, weight.num_embeddings, _SLAB):
            yield narrow(checkpoint.read(f"{weight.name}.weight", start, start + _SLAB), dtype)
    else:
        for slab in _slabs(weight, checkpoint):
            panels = slab.reshape(-1, LANES, weight.inputs)
            if dtype in (_INT8, _INT4):
                yield (to_int8 if dtype == _INT8 else to_int4)(panels)
            else:
                yield narrow(panels, dtype).transpose(0, 2, 1)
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
