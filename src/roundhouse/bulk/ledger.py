"""The output of `pipeline batch`, which is also all of its state: a JSON line for each item that is done."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from roundhouse.bulk.items import BulkItem, as_json
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system.files import flush, replacing
from roundhouse.store import locks


class Ledger:
    """Where each item's line begins is kept in a temporary database, so that memory does not grow with their number."""

    def __init__(self, path: Path, lock: Path, pipeline: str, *, retry_errors: bool = False) -> None:
        if not (held := locks.take(lock)):
            raise InvalidRequest(f"Another command is writing {path}.")
        self._lock, self.pipeline, self._synced = held, pipeline, time.monotonic()
        self._path, self._end = path, 0
        self._index = sqlite3.connect("")
        self._index.execute("CREATE TABLE done (id TEXT PRIMARY KEY, start INTEGER, seen INTEGER) WITHOUT ROWID")
        self.versions: dict[str, str] = {}  # by name: the last that gave a row
        self.rows = self.errors = 0
        try:
            self._read(path, retry_errors)
            self._file, self._reader = path.open("ab", buffering=0), path.open("rb")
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
                    identity, _, maker, failed = row["id"], row["fingerprint"], row["pipeline"], "error" in row
                    if not (failed and retry_errors):
                        self._note(identity, len(line))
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

    def _note(self, identity: str | int, size: int) -> None:
        self._index.execute("REPLACE INTO done VALUES (?, ?, 0)", (json.dumps(identity), self._end))
        self.rows, self._end = self.rows + 1, self._end + size

    def has(self, item: BulkItem) -> bool:
        return self._start_of(item) is not None

    def row_of(self, item: BulkItem) -> dict[str, Any]:
        """Empty if it is not done."""
        if (start := self._start_of(item)) is None:
            return {}
        self._reader.seek(start)
        return dict(json.loads(self._reader.readline()))

    def _start_of(self, item: BulkItem) -> int | None:
        found = self._index.execute("SELECT start FROM done WHERE id = ?", (json.dumps(item.id),)).fetchone()
        return int(found[0]) if found else None

    def count(self, items: Iterable[BulkItem]) -> int:
        """How many items there are. Raises unless each row is still that of one of them."""
        total = 0
        for item in items:
            total += 1
            if not (row := self.row_of(item)):
                continue
            self._index.execute("UPDATE done SET seen = 1 WHERE id = ?", (json.dumps(item.id),))
            fingerprint, digest = row["fingerprint"], row.get("sha256")
            if fingerprint != item.fingerprint or (digest and digest != item.sha256()):
                raise InvalidRequest(
                    f"The item {item.id} has changed since its result went to {self._path}. Choose another --output."
                )
        if gone := self._index.execute("SELECT min(id) FROM done WHERE NOT seen").fetchone()[0]:
            raise InvalidRequest(
                f"{self._path} has a result for the item {json.loads(gone)!s:.200}, which is no longer in the input. "
                "Choose another --output."
            )
        return total

    def add(self, item: BulkItem, digest: str | None, versions: Mapping[str, str], key: str, value: Any) -> None:
        row = {"id": item.id, key: value, "pipeline": self.pipeline, "fingerprint": item.fingerprint}
        row |= {"versions": versions, **({"sha256": digest} if digest else {})}
        if item.row is not None:
            row["input"] = json.loads(as_json(item.row), parse_constant=lambda _: None)
        unwritten = memoryview(line := f"{json.dumps(row)}\n".encode())
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]
        self._note(item.id, len(line))
        self.errors += key == "error"
        if time.monotonic() - self._synced > 1:  # what a power cut loses is simply done again
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._index.close()
        with self._file, self._reader:
            os.fsync(self._file.fileno())
        self._lock.release()
