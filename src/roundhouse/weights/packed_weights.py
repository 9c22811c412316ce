"""Weights in the kernels' layouts (see `formats.py`), in one cached file that workers map and share."""

import hashlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from roundhouse.core.engine import Host
from roundhouse.core.events import Progress
from roundhouse.core.system.files import build_once
from roundhouse.weights.bfloat16 import BFLOAT16, narrow
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.formats import FORMATS, Format
from roundhouse.weights.memory_map import address, map_file, round_up, uncache
from roundhouse.weights.parameters import Embedding, Linear, Weight
from roundhouse.weights.quantize import (
    COLUMNS,
    LANES,
)

_FORMAT = 2  # of the packed file; raise it with any change to what is written
_SLAB = 512  # rows that are converted at a time
_ALIGNMENT = 64
_CHECKSUM = 8  # bytes of XXH3 at the file's end, which is checked at about the speed of memory


@dataclass(frozen=True)
class _Entry:
    offset: int
    size: int  # a linear's float32 bias follows its matrix
    format: Format | None  # of a matrix


def choose_format(checkpoint: Checkpoint, quantization: str | None, linear: Linear, part: str) -> Format:
    """Without `quantization`, a part keeps the checkpoint's own type: the kernels widen it to float32 exactly."""
    if quantization and not linear.exact:
        return FORMATS["int4" if quantization == "i4" and not linear.keeps_8_bits else "int8"]
    dtype = checkpoint.dtype(f"{part}.weight")
    return FORMATS["bfloat16" if dtype == BFLOAT16 else dtype.name]


class PackedWeights:
    def __init__(self, checkpoint: Checkpoint, weights: Sequence[Weight], quantization: str | None) -> None:
        self._checkpoint, self.size = checkpoint, 0
        self._entries: dict[Weight, _Entry] = {}
        self._matrices: dict[Linear, list[Linear]] = {}
        for weight in weights:
            if isinstance(weight, Linear):
                self._add_linear(weight, partial(choose_format, checkpoint, quantization, weight))
            else:
                values = sum(math.prod(shape) for _, shape in weight.tensors())
                self._add(weight, values * _dtype_of(weight, checkpoint).itemsize, None)
        layout = [
            (list(weight.tensors()), entry.format and entry.format.name, entry.offset)
            for weight, entry in self._entries.items()
        ]
        self.key = hashlib.sha256(repr((_FORMAT, checkpoint.digest, layout)).encode()).hexdigest()[:32]

    def _add_linear(self, linear: Linear, format_of: Callable[[str], Format]) -> None:
        self._matrices[linear] = []
        for chosen, parts in groupby(linear.parts, lambda part: format_of(part[0])):
            self._matrices[linear].append(matrix := replace(linear, parts=tuple(parts)))
            self._add(matrix, chosen.size(matrix.inputs, matrix.outputs), chosen)

    def _add(self, weight: Weight, size: int, chosen: Format | None) -> None:
        self._entries[weight] = _Entry(self.size, size, chosen)
        bias = 4 * round_up(weight.outputs, COLUMNS) if isinstance(weight, Linear) and weight.bias else 0
        self.size = round_up(self.size + size + bias, _ALIGNMENT)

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
                for piece in _pack(weight, checkpoint, entry.format):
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

    def matrices(self, linear: Linear) -> list[tuple[Linear, Format]]:
        """Each part has a format of its own. Neighbours that have the same are one matrix, and so one product."""
        return [(each, chosen) for each in self._matrices[linear] if (chosen := self._entries[each].format)]

    def rows(self, embedding: Embedding, tokens: Sequence[int]) -> NDArray[Any]:
        """Read from the file: through the mapping, each would bring dozens of its neighbours into memory."""
        rows = np.empty((len(tokens), embedding.hidden_size), _dtype_of(embedding, self._checkpoint))
        offset = self._entries[embedding].offset
        for row, token in zip(rows, tokens, strict=True):
            self._file.seek(offset + token * row.nbytes)
            self._file.readinto(row)
        return rows

    def table(self, embedding: Embedding) -> NDArray[Any]:
        entry, dtype = self._entries[embedding], _dtype_of(embedding, self._checkpoint)
        return self._bytes[entry.offset : entry.offset + entry.size].view(dtype).reshape(-1, embedding.hidden_size)


def _dtype_of(weight: Weight, checkpoint: Checkpoint) -> np.dtype[Any]:
    """Of all but a matrix."""
    return checkpoint.dtype(f"{weight.name}.weight") if isinstance(weight, Embedding) else np.dtype(np.float32)


def _pack(weight: Weight, checkpoint: Checkpoint, chosen: Format | None) -> Iterator[NDArray[Any]]:
    if isinstance(weight, Linear):
        assert chosen
        yield from (chosen.pack(slab.reshape(-1, LANES, weight.inputs)) for slab in _slabs(weight, checkpoint))
        if weight.bias:
            bias = np.concatenate([checkpoint.read(f"{name}.bias") for name, _ in weight.parts])
            yield np.pad(bias, (0, -len(bias) % COLUMNS))
    elif isinstance(weight, Embedding):
        for start in range(0, weight.num_embeddings, _SLAB):
            yield narrow(checkpoint.read(f"{weight.name}.weight", start, start + _SLAB), _dtype_of(weight, checkpoint))
    else:
        yield from (checkpoint.read(name) for name, _ in weight.tensors())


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
