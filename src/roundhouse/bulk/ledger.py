"""The output of `pipeline batch`, which is also all of its state: a JSON line for each item that is done."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from roundhouse.bulk.items import BulkItem
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system.files import flush, replacing
from roundhouse.store import locks


class Ledger:
    def __init__(self, path: Path, lock: Path, pipeline: str, *, retry_errors: bool = False) -> None:
        if not (held := locks.take(lock)):
            raise InvalidRequest(f"Another command is writing {path}.")
        self._lock, self.pipeline, self._synced = held, pipeline, time.monotonic()
        self._path = path
        self.done: dict[str | int, tuple[str, str | None]] = {}  # each item's fingerprint, and a file's SHA-256
        self.versions: dict[str, str] = {}  # by name: the last that gave a row
        self.errors = 0
        try:
            self._read(path, retry_errors)
            self._file = path.open("ab", buffering=0)
            flush(path.parent)
        except OSError as error:
            raise InvalidRequest(f"{path} cannot be written: {error.strerror}.") from None

    def _read(self, path: Path, retry_errors: bool) -> None:
        whole = 0
        with path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and b'{"id":'.startswith(line[:6]):
                    break  # the writer was killed in the middle of it
                try:
                    row = json.loads(line)
                    identity, fingerprint, maker, failed = (
                        row["id"],
                        row["fingerprint"],
                        row["pipeline"],
                        "error" in row,
                    )
                    if not (failed and retry_errors):
                        self.done[identity] = fingerprint, row.get("sha256")
                        self.versions |= row.get("versions", {})
                except (ValueError, KeyError, TypeError):
                    raise InvalidRequest(
                        f"Line {number} of {path} is not an earlier result. Choose another --output."
                    ) from None
                if maker != self.pipeline:
                    raise InvalidRequest(f"{path} has the results of {maker!s:.200}. Choose another --output.")
                whole, self.errors = whole + len(line), self.errors + failed
            file.truncate(whole)
        if retry_errors and self.errors:
            with replacing(path) as kept, path.open("rb") as file:
                kept.writelines(line for line in file if "error" not in json.loads(line))
            self.errors = 0

    def count(self, items: Iterable[BulkItem]) -> int:
        """How many items there are. Raises unless each row is still that of one of them."""
        total, gone = 0, set(self.done)
        for item in items:
            total += 1
            gone.discard(item.id)
            fingerprint, digest = self.done.get(item.id, (item.fingerprint, None))
            if fingerprint != item.fingerprint or (digest and digest != item.sha256()):
                raise InvalidRequest(
                    f"The item {item.id} has changed since its result went to {self._path}. Choose another --output."
                )
        if gone:
            raise InvalidRequest(
                f"{self._path} has a result for the item {min(gone, key=str)!s:.200}, which is no longer in the input. "
                "Choose another --output."
            )
        return total

    def add(self, item: BulkItem, digest: str | None, versions: Mapping[str, str], key: str, value: Any) -> None:
        row = {"id": item.id, key: value, "pipeline": self.pipeline, "fingerprint": item.fingerprint}
        row |= {"versions": versions, **({"sha256": digest} if digest else {})}
        unwritten = memoryview(f"{json.dumps(row)}\n".encode())
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]
        self.done[item.id], self.errors = (item.fingerprint, digest), self.errors + (key == "error")
        if time.monotonic() - self._synced > 1:  # what a power cut loses is simply done again
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())
        self._lock.release()
