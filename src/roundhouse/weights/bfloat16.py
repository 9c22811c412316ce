"""bfloat16 for NumPy, as the upper half of a float32's bits. A library for it would take longer to import than a
small model takes to load."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BFLOAT16 = np.dtype(np.uint16)


def widen(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == BFLOAT16:
        bits: NDArray[np.uint32] = np.left_shift(values, 16, dtype=np.uint32)
        return bits.view(np.float32)
    return values.astype(np.float32, copy=False)


def narrow(values: NDArray[np.float32], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Rounds to the nearest."""
    if dtype != BFLOAT16:
        return values.astype(dtype, copy=False)
    bits = values.view(np.uint32) + np.uint32(0x8000)
    bits >>= 16
    return bits.astype(dtype)
