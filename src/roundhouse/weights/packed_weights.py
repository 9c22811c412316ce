"""Weights in the kernels' layouts (see `formats.py`), in one cached file that workers map and share."""

import hashlib
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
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

_FORMAT = 5  # of the packed file; raise it with any change to what is written
_SLAB = 2**18  # weights that a thread converts at a time, which stay in its cache
_ALIGNMENT = 64
_CHECKSUM = 8  # bytes of XXH3 at the file's end, which is checked at about the speed of memory

_Slab = tuple[int | None, Callable[[], NDArray[Any]]]  # where it goes, unless right after the last; how to make it


@dataclass(frozen=True)
class _Entry:
    offset: int
    size: int  # a linear's float32 bias follows its matrix
    stride: int  # from there to the next expert's, or the next weight
    format: Format | None  # of a matrix


def choose_format(checkpoint: Checkpoint, quantization: str | None, linear: Linear, part: str) -> Format:
    """Without `quantization`, a part keeps the checkpoint's own type: the kernels widen it to float32 exactly."""
    if quantization and checkpoint.mxfp4(f"{part}.weight"):
        return FORMATS["mxfp4"]
    if quantization and not linear.exact:
        return FORMATS["int8" if quantization != "i4" else "int6" if linear.keeps_6_bits else "int4"]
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

    @property
    def resident(self) -> int:
        """The bytes that decoding keeps in memory. An embedding's `rows` are read from the file."""
        return self.size - sum(entry.size for each, entry in self._entries.items() if isinstance(each, Embedding))

    def _add_linear(self, linear: Linear, format_of: Callable[[str], Format]) -> None:
        """A part that ends within a panel ends its matrix, so that each begins with a panel of its own."""
        runs: list[tuple[Format, list[tuple[str, int]]]] = []
        for name, outputs in linear.parts:
            chosen = format_of(name.format(0))
            if not runs or runs[-1][0] != chosen or runs[-1][1][-1][1] % LANES:
                runs.append((chosen, []))
            runs[-1][1].append((name, outputs))
        self._matrices[linear] = [replace(linear, parts=tuple(parts)) for _, parts in runs]
        for matrix, (chosen, _) in zip(self._matrices[linear], runs, strict=True):
            bias = 4 * round_up(matrix.outputs, COLUMNS) * matrix.bias
            self._add(matrix, chosen.size(matrix.inputs, matrix.outputs), chosen, bias, matrix.experts or 1)

    def _add(self, weight: Weight, size: int, chosen: Format | None, bias: int = 0, count: int = 1) -> None:
        self._entries[weight] = entry = _Entry(self.size, size, round_up(size + bias, _ALIGNMENT), chosen)
        self.size += count * entry.stride

    def open(self, host: Host) -> None:
        checkpoint, total, report = self._checkpoint, self.size, host.report
        folder, prefix = host.cache / "derived" / checkpoint.anchor, f"packed-{_FORMAT}-"
        streamed = min((entry.offset for each, entry in self._entries.items() if isinstance(each, Linear)), default=0)

        def write(file: BinaryIO) -> None:
            for old in folder.glob("packed-*.bin"):
                if not old.name.startswith(prefix):  # of another release, and as large as this one
                    with suppress(OSError):
                        old.unlink()
            host.reread(checkpoint.files)
            checksum = xxhash.xxh3_64()

            def append(data: bytes) -> None:
                checksum.update(data)
                file.write(data)

            slabs = (slab for each in self._entries.items() for slab in _slabs(*each, checkpoint))
            for offset, data in _in_parallel(slabs, max(host.threads(), host.cores)):
                report(Progress("Packing weights", file.tell(), total))
                append(bytes(offset - file.tell()) if offset else b"")
                append(data)
            append(bytes(total - file.tell()))
            file.write(checksum.digest())
            uncache(file)
            report(Progress("Packing weights", total, total))

        def is_whole(path: Path) -> bool:
            """The embeddings, which come first, are read and not mapped, so that they never count as this process's."""
            if path.stat().st_size != total + _CHECKSUM:
                return False
            with path.open("rb", buffering=0) as file:
                checksum, content = xxhash.xxh3_64(), map_file(file, streamed).data
                while piece := file.read(min(_SLAB, streamed - file.tell())):
                    checksum.update(piece)
            checksum.update(content[streamed:total])
            return content[total:] == checksum.digest()

        path = build_once(folder / f"{prefix}{self.key}.bin", is_whole, write)
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._bytes = map_file(self._file, streamed)

    def address(self, weight: Weight) -> int:
        return address(self._bytes) + self._entries[weight].offset

    def bias(self, linear: Linear) -> int:
        return self.address(linear) + self._entries[linear].size if linear.bias else 0

    def expert_stride(self, linear: Linear) -> int:
        return self._entries[linear].stride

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


def _slabs(weight: Weight, entry: _Entry, checkpoint: Checkpoint) -> Iterator[_Slab]:
    if isinstance(weight, Linear):
        for number in range(weight.experts or 1):
            matrix, offset = weight.expert(number) if weight.experts else weight, entry.offset + number * entry.stride
            yield offset, partial(np.zeros, 0)
            for name, outputs in matrix.parts:
                for start, stop in _ranges(outputs, weight.inputs):
                    yield None, partial(_panels, checkpoint, f"{name}.weight", start, stop, entry.format)
            for index, (name, _) in enumerate(matrix.parts if weight.bias else ()):
                yield None if index else offset + entry.size, partial(checkpoint.read, f"{name}.bias")
        return
    yield entry.offset, partial(np.zeros, 0)
    for name, shape in weight.tensors():
        for start, stop in _ranges(shape[0], math.prod(shape[1:])):
            yield None, partial(_rows, checkpoint, name, start, stop, _dtype_of(weight, checkpoint))


def _ranges(rows: int, width: int) -> Iterator[tuple[int, int]]:
    height = round_up(_SLAB // width + 1, LANES)
    return ((start, start + height) for start in range(0, rows, height))


def _rows(checkpoint: Checkpoint, name: str, start: int, stop: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    return narrow(checkpoint.read(name, start, stop), dtype)


def _panels(checkpoint: Checkpoint, name: str, start: int, stop: int, chosen: Format | None) -> NDArray[Any]:
    assert chosen
    rows = chosen.read(checkpoint, name, start, stop)
    if padding := -len(rows) % LANES:
        rows = np.concatenate([rows, np.zeros((padding, *rows.shape[1:]), rows.dtype)])
    return chosen.pack(rows.reshape(-1, LANES, *rows.shape[1:]))


def _in_parallel(slabs: Iterable[_Slab], threads: int) -> Iterator[tuple[int | None, bytes]]:
    """In their order. NumPy releases the GIL, and only a few slabs for each thread are in memory at once."""
    with ThreadPoolExecutor(threads) as pool:
        running = deque[tuple[int | None, Future[bytes]]]()
        for offset, make in slabs:
            running.append((offset, pool.submit(lambda make: make().tobytes(), make)))
            if len(running) > 4 * threads:
                offset, oldest = running.popleft()
                yield offset, oldest.result()
        yield from ((offset, each.result()) for offset, each in running)
