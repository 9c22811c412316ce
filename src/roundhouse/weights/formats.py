"""The table of weight formats: how a matrix lies in the packed file, as panels of 16 columns.

The `cpu` back end multiplies by the format NAME with its kernel `linear_NAME`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundhouse.weights.bfloat16 import BFLOAT16, narrow
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.gguf_types import GGUF_TYPES
from roundhouse.weights.quantize import (
    COLUMNS,
    GROUP,
    INT4,
    INT6,
    INT8,
    LANES,
    Integers,
    to_int4,
    to_int6,
    to_int8,
)

Pack = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Format:
    name: str
    group: int  # inputs that are stored together
    group_bytes: int  # that those take in one panel
    pack: Pack  # from [panel][16 columns][what `read` gives for one output]
    integers: Integers | None = None  # which meet activations in 8 bits
    read: Callable[[Checkpoint, str, int, int], NDArray[Any]] = Checkpoint.read

    def size(self, inputs: int, outputs: int) -> int:
        return -(-outputs // COLUMNS) * (COLUMNS // LANES) * -(-inputs // self.group) * self.group_bytes


def _float(name: str, dtype: np.dtype[Any]) -> Format:
    return Format(name, 1, LANES * dtype.itemsize, lambda panels: narrow(panels, dtype).transpose(0, 2, 1))


def _integers(name: str, stored: Integers, pack: Pack, **more: Any) -> Format:
    return Format(name, GROUP, stored.group_bytes, pack, stored, **more)


FORMATS = {
    each.name: each
    for each in (
        _float("float32", np.dtype(np.float32)),
        _float("float16", np.dtype(np.float16)),
        _float("bfloat16", BFLOAT16),
        _integers("int8", INT8, to_int8),
        _integers("int6", INT6, to_int6),
        _integers("int4", INT4, to_int4),
        *(
            _integers(name.lower(), each.integers, each.pack, read=Checkpoint.blocks)
            for name, each in GGUF_TYPES.items()
        ),
    )
}
