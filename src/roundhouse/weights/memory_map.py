"""Memory for the kernels."""

import contextlib
import ctypes
import mmap
import os
import sys
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray


def reserve(count: int, dtype: DTypeLike, *, huge_pages: bool = False) -> NDArray[Any]:
    """Zeroed, page-aligned address space, which takes real memory only where it is written."""
    size = max(1, count) * np.dtype(dtype).itemsize
    space = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            # In a cache, one token would claim 2 MiB in every head of every layer.
            space.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(space, dtype, count)


def discard(array: NDArray[Any]) -> None:
    """Give back the real memory of what `reserve` gave. It stays usable, with any contents."""
    if sys.platform == "win32":
        mem_reset, read_write = 0x80000, 0x04
        where = ctypes.c_void_p(address(array)), ctypes.c_size_t(array.nbytes)
        ctypes.windll.kernel32.VirtualAlloc(*where, mem_reset, read_write)
    else:
        _give_up(address(array), array.nbytes)


def _give_up(start: int, size: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def map_file(file: BinaryIO, streamed: int) -> NDArray[np.uint8]:
    """What lies from `streamed` on is read whole at every step, which is faster from huge pages."""
    space = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            space.madvise(mmap.MADV_HUGEPAGE, streamed - streamed % mmap.PAGESIZE)
    return np.frombuffer(space, np.uint8)


def uncache(file: BinaryIO) -> None:
    """Linux caches a file in pages as small as the writes that made it, and in huge ones only if it reads it anew."""
    if sys.platform == "linux":
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def release_code(library: str) -> None:
    """Let go of a library's code, which comes back by itself if it is ever needed."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
            for span, rights, *_, path in map(bytes.split, maps.readlines()):
                if rights == b"r-xp" and library.encode() in path:
                    start, stop = (int(each, 16) for each in span.split(b"-"))
                    _give_up(start, stop - start)


def address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
