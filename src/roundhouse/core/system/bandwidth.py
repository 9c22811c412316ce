"""How fast this machine's cores read memory."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from roundhouse.core.system import machine

_BYTES = 2**28  # more than a processor caches
_ROUNDS = 5


@cache
def bandwidth() -> float:
    """Bytes a second. Each core searches its share of a buffer in C, where Python's lock does not hold it up."""
    search = ctypes.CDLL("msvcrt" if os.name == "nt" else None).memchr
    search.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    cores, size = machine.cores(), min(_BYTES, machine.memory() // 16)
    buffer, share, seconds = ctypes.create_string_buffer(size), size // cores, []
    ctypes.memset(buffer, 1, size)  # pages that were never written are all the same one
    with ThreadPoolExecutor(cores) as threads:
        for _ in range(_ROUNDS):
            began = time.perf_counter()
            list(threads.map(lambda core: search(ctypes.addressof(buffer) + core * share, 0, share), range(cores)))
            seconds.append(time.perf_counter() - began)
    return size / min(seconds)
