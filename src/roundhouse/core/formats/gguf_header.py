"""A GGUF file's metadata, and where its tensors lie.

The `gguf` package takes seconds over a vocabulary, checks no size against the file, and needs NumPy, which the server
does not import.
"""

import math
import mmap
import struct
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from roundhouse.core import limits
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.file_names import DRAFT

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_SHORT = 4096  # the longest array that is read with the header, such as a value for each layer

TYPES = {  # by number: its name, and the weights and bytes in a block
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    39: ("MXFP4", 32, 17),
}
FILE_TYPES = {  # `general.file_type`
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    25: "IQ4_NL",
    30: "IQ4_XS",
    32: "BF16",
    38: "MXFP4",
}
OLLAMA_TOWERS = {  # the architectures whose towers are read from the model's own file, with their types of tower
    **{each: each for each in ("gemma3", "gemma4")},
    **dict.fromkeys(["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"], "qwen3_vl"),
}


class Tensor(NamedTuple):
    type: str
    shape: tuple[int, ...]  # with the outputs before the inputs, as PyTorch has them
    offset: int
    size: int  # 0 for a type that is not known here


class _LongArray(NamedTuple):
    offset: int
    length: int


@dataclass(frozen=True)
class GgufHeader:
    path: Path
    name: str
    values: Mapping[str, Any]  # a long array is read only by `array`
    tensors: Mapping[str, Tensor]

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture"))

    @property
    def is_adapter(self) -> bool:
        return self.values.get("general.type") == "adapter"

    @property
    def is_projector(self) -> bool:
        """The part of a model that sees or hears."""
        return self.architecture == "clip" or self.values.get("general.type") in ("mmproj", "projector")

    @property
    def has_tower(self) -> bool:
        """Ollama keeps the part that sees in the model's own file."""
        return any(name.startswith("v.") for name in self.tensors)

    @property
    def short_values(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if not isinstance(value, _LongArray)}

    def array(self, key: str, element: type | tuple[type, ...]) -> list[Any]:
        """Empty if there is none."""
        if isinstance(values := self.values.get(key, []), _LongArray):
            with _opened(self.path, self.name) as reader:
                reader.position = values.offset
                values = reader.value(_ARRAY, values.length)
        if not isinstance(values, list) or (values and not isinstance(values[0], element)):
            raise ModelError(f"{self.name} is damaged: the key {key} has the wrong type.")
        return values


def gguf_names(names: Collection[str]) -> list[str]:
    """A model's own parts, of which the first has the metadata."""
    return sorted(
        name for name in names if name.endswith(".gguf") and not (name.startswith(DRAFT) or is_named_projector(name))
    )


def is_named_projector(name: str) -> bool:
    return name.endswith(".gguf") and "mmproj" in name.rpartition("/")[2].lower()


def projector_name(names: Collection[str]) -> str | None:
    """Of the file with a model's vision tower."""
    return next((name for name in names if is_named_projector(name) and not name.startswith(DRAFT)), None)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_gguf(path: Path, name: str) -> GgufHeader:
    status = path.stat()
    return _read(path, name, status.st_size, status.st_mtime_ns)


@lru_cache(256)
def _read(path: Path, name: str, size: int, _: int) -> GgufHeader:
    with _opened(path, name) as reader:
        if reader.number("4s") != b"GGUF" or reader.number("I") not in (2, 3):
            raise ModelError(f"{name} is not a GGUF file of version 2 or 3.")
        tensor_count, key_count = reader.count(limits.GGUF_ENTRIES), reader.count(limits.GGUF_ENTRIES)
        values, listed = dict[str, Any](), dict[str, tuple[tuple[int, ...], int, int]]()
        for key in reader.names("key", key_count, values):
            values[key] = reader.value(reader.number("I"), _SHORT)
        for tensor in reader.names("tensor", tensor_count, listed):
            if not 1 <= (dimensions := reader.number("I")) <= 4:
                raise ValueError(f"it has {dimensions} dimensions")
            shape = tuple(reader.count(2**31) for _ in range(dimensions))[::-1]
            listed[tensor] = shape, reader.number("I"), reader.number("Q")
        reader.place, alignment = "the key general.alignment", values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError("it is not a positive number")
        start, tensors, total = reader.position + -reader.position % alignment, {}, 0
        for tensor, (shape, number, offset) in listed.items():
            reader.place = f"the tensor {tensor:.200}"
            kind, block, block_bytes = TYPES.get(number, (f"of type {number}", 1, 0))
            if shape[-1] % block or not all(shape):
                raise ValueError(f"{kind} cannot have the shape {shape}")
            tensors[tensor] = found = Tensor(kind, shape, start + offset, math.prod(shape) // block * block_bytes)
            if found.offset + found.size > size:
                raise ValueError(f"it ends at byte {found.offset + found.size}, and the file at {size}")
            if (total := total + found.size) > size or offset % alignment:
                raise ValueError("it is not where a tensor can begin")
    return GgufHeader(path, name, values, tensors)


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.position, self.place = data, 0, "its header"

    def number(self, code: str) -> Any:
        return self._numbers(code)[0]

    def _numbers(self, code: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{code}", self._data, self._skip(struct.calcsize(f"<{code}")))

    def count(self, most: int) -> int:
        if (count := int(self.number("Q"))) > most:
            raise ValueError(f"it has a size of {count}, and the limit is {most}")
        return count

    def names(self, kind: str, count: int, seen: Collection[str]) -> Iterator[str]:
        for _ in range(count):
            self.place = f"the {kind} after {self.place}" if seen else f"its first {kind}"
            name = self._text(limits.GGUF_NAME_BYTES)
            self.place = f"the {kind} {name:.200}"
            if name in seen:
                raise ValueError("it is there twice")
            yield name

    def value(self, kind: int, longest: int) -> Any:
        if kind == _STRING:
            return self._text(limits.GGUF_TEXT_BYTES)
        if kind != _ARRAY:
            return self.number(_code(kind))
        start, element, count = self.position, self.number("I"), self.count(limits.GGUF_ARRAY)
        if count <= longest and element == _STRING:
            return [self._text(limits.GGUF_TEXT_BYTES) for _ in range(count)]
        if count <= longest:
            return list(self._numbers(f"{count}{_code(element)}"))
        if element == _STRING:
            data, position, length_at = self._data, self.position, _LENGTH.unpack_from
            for _ in range(count):
                position += 8 + length_at(data, position)[0]
            self._skip(position - self.position)
        else:
            self._skip(count * struct.calcsize(f"<{_code(element)}"))
        return _LongArray(start, count)

    def _text(self, most: int) -> str:
        start = self.position + 8
        if (length := _LENGTH.unpack_from(self._data, self.position)[0]) > most:
            raise ValueError(f"it has a size of {length}, and the limit is {most}")
        self._skip(8 + length)
        return self._data[start : self.position].decode(errors="replace")

    def _skip(self, size: int) -> int:
        if (start := self.position) + size > len(self._data):
            raise EOFError
        self.position += size
        return start


def _code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ValueError(f"it has the unknown type {kind}")
    return _NUMBERS[kind]


@contextmanager
def _opened(path: Path, name: str) -> Iterator[_Reader]:
    if not path.stat().st_size:
        raise ModelError(f"{name} is not a GGUF file: it is empty.")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        reader = _Reader(data)
        try:
            yield reader
        except (EOFError, struct.error, OverflowError, ValueError) as error:
            cause = error if isinstance(error, ValueError) else "the file ends within it"
            raise ModelError(f"{name} is damaged or incomplete at {reader.place}: {cause}.") from None
