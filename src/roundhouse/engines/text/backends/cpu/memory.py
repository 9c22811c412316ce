"""Memory for the kernels."""

import contextlib
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def reserve(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Zeroed, page-aligned address space, which takes real memory only where it is written."""
    size = max(1, count) * np.dtype(dtype).itemsize
    space = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            space.madvise(mmap.MADV_NOHUGEPAGE)  # or one token would claim 2 MiB in every head of every layer
    return np.frombuffer(space, dtype, count)


def address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
