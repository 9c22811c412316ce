"""Messages between a pipeline's worker and an op's process: msgpack on a pipe, with large arrays in shared memory.

That memory is a file with no name, which both processes hold open. So the system frees it whenever and however they
end. The two sides take turns, so one such file serves both directions.
"""

import os
import sys
import tempfile
from typing import Any, BinaryIO

import msgpack

_ARRAY, _WHOLE_NUMBER = 1, 2
_LARGE = 2**16  # bytes; a pipe holds no more than this
_KEPT = 64 * 2**20  # of shared memory, between messages


def new_memory() -> int | None:
    """None on Windows, whose processes inherit no descriptors: there arrays go through the pipe."""
    if sys.platform == "linux":
        return os.memfd_create("roundhouse-arrays")
    if sys.platform == "win32":
        return None
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO, memory: int | None) -> None:
        self._incoming, self._outgoing, self._memory = incoming, outgoing, memory
        self._used = 0

    def send(self, *message: object) -> None:
        self._used = 0
        data = msgpack.packb(message, default=self._store, unicode_errors="surrogatepass")
        self._outgoing.write(len(data).to_bytes(8, "little"))
        self._outgoing.write(data)
        self._outgoing.flush()

    def receive(self) -> Any:
        """Raises `EOFError` once the other side is gone."""
        size = int.from_bytes(self._incoming.read(8), "little")
        if not size or len(data := self._incoming.read(size)) < size:
            raise EOFError
        self._used = 0
        message = msgpack.unpackb(data, ext_hook=self._fetch, strict_map_key=False, unicode_errors="surrogatepass")
        if self._memory is not None and self._used > _KEPT:
            os.ftruncate(self._memory, 0)
        return message

    def _store(self, value: Any) -> Any:
        if isinstance(value, int):
            return msgpack.ExtType(_WHOLE_NUMBER, hex(value).encode())
        data = value.reshape(-1).copy() if not value.flags.c_contiguous else value.reshape(-1)
        data, start = memoryview(data.view("u1") if data.size else b""), self._used
        if self._memory is None or len(data) < _LARGE:
            return msgpack.ExtType(_ARRAY, msgpack.packb([value.dtype.str, value.shape, data]))
        while self._used < start + len(data):
            self._used += os.pwrite(self._memory, data[self._used - start :], self._used)
        return msgpack.ExtType(_ARRAY, msgpack.packb([value.dtype.str, value.shape, start]))

    def _fetch(self, kind: int, packed: bytes) -> Any:
        if kind == _WHOLE_NUMBER:
            return int(packed, 16)
        import numpy as np

        dtype, shape, place = msgpack.unpackb(packed)
        if isinstance(place, bytes):
            return np.frombuffer(bytearray(place), dtype).reshape(shape)
        assert self._memory is not None
        array = np.empty(shape, dtype)
        unread = memoryview(array.reshape(-1).view("u1"))  # type: ignore[arg-type]
        while unread:
            if not (count := os.preadv(self._memory, [unread], place)):
                raise EOFError
            unread, place = unread[count:], place + count
        self._used = place
        return array
