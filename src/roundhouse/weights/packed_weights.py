"""Weights in the kernels' layouts (see `formats.py`), in one cached file that workers map and share.

A GGUF file's need no rounding. They are repacked so quickly that where the cache has no room for them, it is done at
each load, into memory. Its embeddings are read from the file itself.
"""

import hashlib
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from roundhouse.core.engine import Host
from roundhouse.core.events import Progress
from roundhouse.core.system.files import build_once
from roundhouse.weights import repacked_copies
from roundhouse.weights.bfloat16 import BFLOAT16, narrow
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.formats import FORMATS, Format
from roundhouse.weights.gguf_tensors import GgufTensor
from roundhouse.weights.memory_map import address, map_file, reserve, round_up, uncache
from roundhouse.weights.parameters import Embedding, Linear, Weight
from roundhouse.weights.quantize import (
    COLUMNS,
    LANES,
)

_FORMAT = 7  # of the packed file; raise it with any change to what is written
_SLAB = 2**18  # weights that a thread converts at a time, which stay in its cache
_REPACKED_SLAB = 2**20  # the same of those that are quantised already, which take far less work
_ALIGNMENT = 64
_CHECKSUM = 8  # bytes of XXH3 at the file's end, which is checked at about the speed of memory

_Slab = tuple[int, Callable[[], NDArray[Any]]]  # where it goes, and how to make it
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Entry:
    offset: int
    size: int  # a linear's float32 bias follows its matrix
    stride: int  # from there to the next expert's, or the next weight
    format: Format | None  # of a matrix


def choose_format(checkpoint: Checkpoint, quantization: str | None, linear: Linear, part: str) -> Format:
    """Without `quantization`, a part keeps the checkpoint's own type: the kernels widen it to float32 exactly."""
    if (quantization or checkpoint.gguf) and (stored := checkpoint.block_type(f"{part}.weight")):
        return FORMATS[stored.lower()]
    if quantization and not (linear.exact or checkpoint.is_quantized_gguf):
        return FORMATS["int8" if quantization != "i4" else "int6" if linear.keeps_6_bits else "int4"]
    dtype = checkpoint.dtype(f"{part}.weight")
    return FORMATS["bfloat16" if dtype == BFLOAT16 else dtype.name]


class PackedWeights:
    def __init__(self, checkpoint: Checkpoint, weights: Sequence[Weight], quantization: str | None) -> None:
        self._checkpoint, self.size = checkpoint, 0
        self._bytes: NDArray[np.uint8] = np.zeros(0, np.uint8)  # until it is opened
        self._entries: dict[Weight, _Entry] = {}
        self._matrices: dict[Linear, list[Linear]] = {}
        self._unpacked: dict[Embedding, GgufTensor] = {}
        self._only_repacks = bool(checkpoint.gguf) and (checkpoint.is_quantized_gguf or not quantization)
        for weight in weights:
            if isinstance(weight, Embedding) and (tensor := checkpoint.gguf_tensor(f"{weight.name}.weight")):
                self._unpacked[weight] = tensor
            elif isinstance(weight, Linear):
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

    def is_in_memory(self, host: Host) -> bool:
        return self._only_repacks and not repacked_copies.has_room(self._path(host), self.size)

    def _path(self, host: Host) -> Path:
        prefix = repacked_copies.PREFIX if self._only_repacks else "packed-"
        return host.cache / "derived" / self._checkpoint.anchor / f"{prefix}{_FORMAT}-{self.key}.bin"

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
        self._sources = {table: each.path.open("rb", buffering=0) for table, each in self._unpacked.items()}
        for file in self._sources.values():
            weakref.finalize(self, file.close)
        self._bytes = self._repacked(host) if self.is_in_memory(host) else self._mapped(host)

    def _each_slab(self, host: Host, work: Callable[[int, NDArray[Any]], _Result]) -> Iterator[tuple[int, _Result]]:
        """In their order. NumPy releases the GIL, and only a few slabs for each thread are in memory at once."""
        threads, running = max(host.threads(), host.cores), deque[tuple[int, Future[_Result]]]()
        with ThreadPoolExecutor(threads) as pool:
            for offset, make in (slab for each in self._entries.items() for slab in _slabs(*each, self._checkpoint)):
                running.append((offset, pool.submit(lambda offset, make: work(offset, make()), offset, make)))
                if len(running) > 4 * threads:
                    offset, oldest = running.popleft()
                    host.report(Progress("Packing weights", offset, self.size))
                    yield offset, oldest.result()
            yield from ((offset, each.result()) for offset, each in running)
        host.report(Progress("Packing weights", self.size, self.size))

    def _repacked(self, host: Host) -> NDArray[np.uint8]:
        memory = reserve(self.size, np.uint8, huge_pages=True)

        def store(offset: int, slab: NDArray[Any]) -> None:
            memory[offset : offset + slab.nbytes].view(slab.dtype).reshape(slab.shape)[:] = slab

        deque(self._each_slab(host, store), 0)
        return memory

    def _mapped(self, host: Host) -> NDArray[np.uint8]:
        checkpoint, total = self._checkpoint, self.size
        streamed = min((entry.offset for each, entry in self._entries.items() if isinstance(each, Linear)), default=0)

        def write(file: BinaryIO) -> None:
            for old in self._path(host).parent.glob("*packed-*.bin"):
                if f"packed-{_FORMAT}-" not in old.name:  # of another release, and as large as this one
                    with suppress(OSError):
                        old.unlink()
            host.reread(checkpoint.files)
            checksum = xxhash.xxh3_64()

            def append(data: bytes) -> None:
                checksum.update(data)
                file.write(data)

            for offset, data in self._each_slab(host, lambda _, slab: slab.tobytes()):
                append(bytes(offset - file.tell()))
                append(data)
            append(bytes(total - file.tell()))
            file.write(checksum.digest())
            uncache(file)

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

        path = build_once(self._path(host), is_whole, write)
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        return map_file(self._file, streamed)

    def address(self, weight: Weight) -> int:
        return address(self._bytes) + self._entries[weight].offset

    def bias(self, linear: Linear) -> int:
        return self.address(linear) + self._entries[linear].size if linear.bias else 0

    def expert_stride(self, linear: Linear) -> int:
        return self._entries[linear].stride

    def matrices(self, linear: Linear) -> list[tuple[Linear, Format]]:
        """Each part has a format of its own. Neighbours that have the same are one matrix, and so one product."""
        return [(each, chosen) for each in self._matrices[linear] if (chosen := self._entries[each].format)]

    def tiling(self, linear: Linear) -> tuple[int, int] | None:
        """Of the inputs of a matrix whose blocks are a GGUF file's."""
        name = f"{linear.parts[0][0].format(0)}.weight"
        return tensor.tiling if (tensor := self._checkpoint.gguf_tensor(name)) and tensor.is_quantized else None

    def rows(self, embedding: Embedding, tokens: Sequence[int]) -> NDArray[Any]:
        """Read from the file: through the mapping, each would bring dozens of its neighbours into memory."""
        if embedding in self._unpacked:
            return self._unpacked[embedding].gather(self._sources[embedding], tokens)
        rows = np.empty((len(tokens), embedding.hidden_size), _dtype_of(embedding, self._checkpoint))
        offset = self._entries[embedding].offset
        for row, token in zip(rows, tokens, strict=True):
            self._file.seek(offset + token * row.nbytes)
            self._file.readinto(row)
        return rows

    def mapped_rows(self, embedding: Embedding, tokens: Sequence[int]) -> NDArray[Any]:
        """The same, faster, for a table so small that it may all come into memory."""
        if embedding in self._unpacked:
            return self.rows(embedding, tokens)
        entry, dtype = self._entries[embedding], _dtype_of(embedding, self._checkpoint)
        table = self._bytes[entry.offset : entry.offset + entry.size].view(dtype).reshape(-1, embedding.hidden_size)
        return table[list(tokens)]


def _dtype_of(weight: Weight, checkpoint: Checkpoint) -> np.dtype[Any]:
    """Of all but a matrix."""
    return checkpoint.dtype(f"{weight.name}.weight") if isinstance(weight, Embedding) else np.dtype(np.float32)


def _slabs(weight: Weight, entry: _Entry, checkpoint: Checkpoint) -> Iterator[_Slab]:
    if isinstance(weight, Linear):
        chosen = entry.format
        assert chosen
        panel_bytes = chosen.size(weight.inputs, COLUMNS) // (COLUMNS // LANES)
        for number in range(weight.experts or 1):
            matrix, offset = weight.expert(number) if weight.experts else weight, entry.offset + number * entry.stride
            parts = list(zip(matrix.parts, accumulate((size for _, size in matrix.parts), initial=0), strict=False))
            for (name, outputs), first in parts:
                slab = _REPACKED_SLAB if chosen.read is Checkpoint.blocks else _SLAB
                for start, stop in _ranges(outputs, slab // weight.inputs):
                    place = offset + (first + start) // LANES * panel_bytes
                    yield place, partial(_panels, checkpoint, f"{name}.weight", start, stop, chosen)
            for (name, _), first in parts if weight.bias else ():
                yield offset + entry.size + 4 * first, partial(checkpoint.read, f"{name}.bias")
        return
    offset, dtype = entry.offset, _dtype_of(weight, checkpoint)
    for name, shape in weight.tensors():
        row_bytes = (width := math.prod(shape[1:])) * dtype.itemsize
        for start, stop in _ranges(shape[0], _SLAB // width):
            yield offset + start * row_bytes, partial(_rows, checkpoint, name, start, stop, dtype)
        offset += shape[0] * row_bytes


def _ranges(rows: int, about: int) -> Iterator[tuple[int, int]]:
    height = round_up(max(1, about), LANES)
    return ((start, start + height) for start in range(0, rows, height))


def _rows(checkpoint: Checkpoint, name: str, start: int, stop: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    return narrow(checkpoint.read(name, start, stop), dtype)


def _panels(checkpoint: Checkpoint, name: str, start: int, stop: int, chosen: Format) -> NDArray[Any]:
    rows = chosen.read(checkpoint, name, start, stop)
    if padding := -len(rows) % LANES:
        rows = np.concatenate([rows, np.zeros((padding, *rows.shape[1:]), rows.dtype)])
    return chosen.pack(rows.reshape(-1, LANES, *rows.shape[1:]))
