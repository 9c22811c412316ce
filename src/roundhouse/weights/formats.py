"""The table of weight formats: how a matrix lies in the packed file, as panels of 16 columns.

The `cpu` back end multiplies by the format NAME with its kernel `linear_NAME`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundhouse.weights.bfloat16 import BFLOAT16, narrow
from roundhouse.weights.quantize import (
    COLUMNS,
    INT4_GROUP,
    INT4_GROUP_BYTES,
    INT8_GROUP,
    INT8_GROUP_BYTES,
    LANES,
    to_int4,
    to_int8,
)


@dataclass(frozen=True)
class Format:
    name: str
    group: int  # inputs that are stored together
    group_bytes: int  # that those take in one panel
    pack: Callable[[NDArray[np.float32]], NDArray[Any]]  # from [panel][16 columns][input]
    activations: str = "float32"  # what the other side of a product is rounded to

    def size(self, inputs: int, outputs: int) -> int:
        return -(-outputs // COLUMNS) * (COLUMNS // LANES) * -(-inputs // self.group) * self.group_bytes


def _float(name: str, dtype: np.dtype[Any]) -> Format:
    return Format(name, 1, LANES * dtype.itemsize, lambda panels: narrow(panels, dtype).transpose(0, 2, 1))


FORMATS = {
    each.name: each
    for each in (
        _float("float32", np.dtype(np.float32)),
        _float("float16", np.dtype(np.float16)),
        _float("bfloat16", BFLOAT16),
        Format("int8", INT8_GROUP, INT8_GROUP_BYTES, to_int8, activations="int16"),
        Format("int4", INT4_GROUP, INT4_GROUP_BYTES, to_int4, activations="int8"),
    )
}
