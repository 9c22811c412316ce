"""The index of a safetensors file.

The `safetensors` library cannot stand in: it tells no tensor's offset, which reading bfloat16 or a few rows into NumPy
needs, and opening a file imports NumPy, which the server does without.
"""

import json
from pathlib import Path
from typing import NamedTuple

from roundhouse.core.errors import ModelError

_HEADER_BYTES = 100_000_000  # the format's own limit


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in the file


def read_header(path: Path, label: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the metadata."""
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            entries = json.loads(file.read(start - 8) if start <= _HEADER_BYTES else b"")
            metadata = dict(entries.pop("__metadata__", None) or {})
            tensors = {
                name: Tensor(each["dtype"], tuple(map(int, each["shape"])), start + each["data_offsets"][0])
                for name, each in entries.items()
            }
            size = start + max((each["data_offsets"][1] for each in entries.values()), default=0)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise ModelError(f"{label} is not a safetensors file. Was its download finished?") from None
    if path.stat().st_size != size:
        raise ModelError(f"{label} has {path.stat().st_size} bytes instead of {size}. Download it again.")
    return tensors, metadata
