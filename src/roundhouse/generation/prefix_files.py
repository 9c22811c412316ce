"""The files of the prefix cache on disk: one for each block or state, within a limit for all together.

A file's time is that of its last use, so the processes that share a folder need no other books.
"""

import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

log = logging.getLogger(__name__)

_CHECKSUM = 8  # bytes at a file's start. Nothing is flushed, so a power cut can leave any part of one.
_SLACK = 32  # a full folder is cleared by one part in so many, and listed again once that much has been written
_WAIT_SECONDS = 0.1  # for another replica that is making room

Parts = Sequence[NDArray[Any]]


class PrefixFiles:
    def __init__(self, folder: Path, limit: int, fingerprint: bytes) -> None:
        """The `fingerprint` stands for all that a cache's bytes depend on, besides their key."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder, self._limit, self._fingerprint = folder, limit, fingerprint
        self._room, self._warned = 0, False
        with suppress(TimeoutError):
            self._make_room(0)

    def has(self, key: bytes) -> bool:
        return os.path.exists(self._path(key))

    def read(self, key: bytes, parts: Parts) -> bool:
        """Whether it was there, and whole."""
        path = self._path(key)
        try:
            content = memoryview(path.read_bytes())
            if content[:_CHECKSUM] != xxhash.xxh3_64_digest(content[_CHECKSUM:]):
                path.unlink()
                return False
        except OSError:
            return False
        offset = _CHECKSUM
        for part in parts:
            part[...] = np.frombuffer(content, part.dtype, part.size, offset).reshape(part.shape)
            offset += part.nbytes
        return True

    def touch(self, key: bytes, used: int) -> bool:
        """Note its use at that time, in nanoseconds, if it is there."""
        with suppress(OSError):
            os.utime(self._path(key), ns=(used, used))
            return True
        return False

    def write(self, key: bytes, parts: Parts, used: int) -> None:
        """No answer depends on it, so a full disk only costs time later."""
        content, path = b"".join(part.tobytes() for part in parts), self._path(key)
        size, draft = _CHECKSUM + len(content), path.with_suffix(f".{os.getpid()}")
        try:
            if self._room < size <= self._limit:
                self._make_room(size)
            if size <= self._room:
                with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.writelines([xxhash.xxh3_64_digest(content), content])
                os.utime(draft, ns=(used, used))
                draft.replace(path)
                self._room -= size
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            if not (self._warned or isinstance(error, TimeoutError)):
                self._warned = True
                log.warning("The prefix cache cannot be written to disk: %s", error)

    def _path(self, key: bytes) -> Path:
        return self._folder / hashlib.sha256(self._fingerprint + key).hexdigest()[:40]

    def _make_room(self, needed: int) -> None:
        from filelock import FileLock  # slow to import

        with FileLock(self._folder.with_suffix(".lock"), _WAIT_SECONDS):
            files = []
            for entry in os.scandir(self._folder):
                with suppress(FileNotFoundError):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
            self._room = max(needed, self._limit // _SLACK)
            excess = sum(size for _, size, _ in files) + self._room - self._limit
            for _, size, path in sorted(files) if excess > 0 else ():
                Path(path).unlink(missing_ok=True)
                if (excess := excess - size) <= 0:
                    break
