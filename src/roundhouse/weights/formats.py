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
from roundhouse.weights.quantize import (
    COLUMNS,
    INT4_GROUP,
    INT4_GROUP_BYTES,
    INT8_GROUP,
    INT8_GROUP_BYTES,
    LANES,
    from_mxfp4,
    to_int4,
    to_int8,
)


@dataclass(frozen=True)
class Format:
    name: str
    group: int  # inputs that are stored together
    group_bytes: int  # that those take in one panel
    pack: Callable[[NDArray[Any]], NDArray[Any]]  # from [panel][16 columns][what `read` gives for one output]
    activations: str = "float32"  # what the other side of a product is rounded to
    read: Callable[[Checkpoint, str, int, int], NDArray[Any]] = Checkpoint.read

    def size(self, inputs: int, outputs: int) -> int:
        return -(-outputs // COLUMNS) * (COLUMNS // LANES) * -(-inputs // self.group) * self.group_bytes


def _float(name: str, dtype: np.dtype[Any]) -> Format:
    return Format(name, 1, LANES * dtype.itemsize, lambda panels: narrow(panels, dtype).transpose(0, 2, 1))


def _mxfp4_groups(checkpoint: Checkpoint, name: str, start: int, stop: int) -> NDArray[np.uint8]:
    stored = checkpoint.mxfp4(name)
    assert stored
    return stored.groups(start, stop)


FORMATS = {
    each.name: each
    for each in (
        _float("float32", np.dtype(np.float32)),
        _float("float16", np.dtype(np.float16)),
        _float("bfloat16", BFLOAT16),
        Format("int8", INT8_GROUP, INT8_GROUP_BYTES, to_int8, activations="int16"),
        Format("int4", INT4_GROUP, INT4_GROUP_BYTES, to_int4, activations="int8"),
        Format("mxfp4", INT4_GROUP, INT4_GROUP_BYTES, from_mxfp4, activations="int8", read=_mxfp4_groups),
    )
}
