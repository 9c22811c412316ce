"""Keeps stored files from being collected while nothing in the database refers to them yet."""

import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from roundhouse.store import locks
from roundhouse.store.database import Database


class Hold:
    """It ends with its block, or with its process. Any process of the home may have some."""

    def __init__(self, database: Database) -> None:
        self.database, self.home, self._name = database, database.home, secrets.token_hex(8)
        self._lock = locks.take(_lock_of(database, self._name))
        self.digests = set[str]()

    def keep(self, digests: Iterable[str]) -> None:
        """A collection has either ended before this returns, or sees them. So look for the files only afterwards."""
        with self.database.transaction(durable=False):
            _forget_ended(self.database)
            for digest in (new := set(digests) - self.digests):
                self.database.query("INSERT INTO holds VALUES (?, ?)", self._name, digest)
        self.digests |= new

    def release(self) -> None:
        """It does not wait for the database. Its rows go with the next that are added."""
        if self._lock:
            self._lock.release()
            _lock_of(self.database, self._name).unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def held(database: Database) -> set[str]:
    """Call it inside a transaction."""
    _forget_ended(database)
    return {digest for (digest,) in database.query("SELECT digest FROM holds")}


def _forget_ended(database: Database) -> None:
    for (name,) in database.query("SELECT DISTINCT holder FROM holds"):
        if not locks.is_held(_lock_of(database, name)):
            database.query("DELETE FROM holds WHERE holder = ?", name)
            _lock_of(database, name).unlink(missing_ok=True)


def _lock_of(database: Database, name: str) -> Path:
    return database.home.path / "run" / f"hold-{name}.lock"
