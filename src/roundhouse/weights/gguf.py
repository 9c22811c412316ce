"""The metadata of a GGUF file. The `gguf` package takes seconds over the vocabulary, which is not needed here."""

import mmap
import struct
from pathlib import Path
from typing import Any

from roundhouse.core.errors import ModelError

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


def read_metadata(path: Path, name: str) -> dict[str, Any]:
    """An array is given as None."""
    position = 0

    def take(code: str) -> Any:
        nonlocal position
        [value] = struct.unpack_from(f"<{code}", data, position)
        position += struct.calcsize(f"<{code}")
        return value

    def skip(size: int) -> int:
        nonlocal position
        position += size
        return position - size

    def value(kind: int) -> Any:
        if kind == _STRING:
            start = skip(take("Q"))
            return data[start : min(position, start + 256)].decode(errors="replace")
        if kind != _ARRAY:
            return take(_NUMBERS[kind])
        element, count = take("I"), take("Q")
        if element != _STRING:
            skip(count * struct.calcsize(f"<{_NUMBERS[element]}"))
        for _ in range(count if element == _STRING else 0):
            skip(take("Q"))
        return None

    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if take("4s") != b"GGUF" or take("I") not in (2, 3):
                raise ModelError(f"{name} is not a GGUF file of version 2 or 3.")
            take("Q")  # the number of tensors
            return {value(_STRING): value(take("I")) for _ in range(take("Q"))}
    except (struct.error, KeyError, ValueError, OverflowError):
        raise ModelError(f"{name} is damaged or incomplete: its header cannot be read.") from None
