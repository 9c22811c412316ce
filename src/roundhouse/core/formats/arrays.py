"""An array as it crosses a process that has no NumPy."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

CODES = {
    "bool": "?",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
}


@dataclass(frozen=True, slots=True)
class Array:
    dtype: str  # a key of `CODES`
    shape: Sequence[int]
    data: bytes  # little-endian, the last axis fastest

    def flat(self) -> list[Any]:
        code = CODES[self.dtype]
        return list(struct.unpack(f"<{len(self.data) // struct.calcsize(code)}{code}", self.data))

    def tolist(self) -> Any:
        return _nested(self.flat(), self.shape)


def _nested(values: list[Any], shape: Sequence[int]) -> Any:
    if len(shape) <= 1:
        return values if shape else values[0]
    size = len(values) // max(1, shape[0])
    return [_nested(values[index * size : (index + 1) * size], shape[1:]) for index in range(shape[0])]
