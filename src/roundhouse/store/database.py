"""The home's SQLite file."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock

from roundhouse.core.errors import RoundhouseError
from roundhouse.store.home import Home
from roundhouse.store.migrations import MIGRATIONS, Migrations


class Database:
    """Shared by threads, each on its own connection, and by processes."""

    def __init__(self, home: Home, migrations: Migrations = MIGRATIONS) -> None:
        self.home, self._local = home, threading.local()
        self._path = home.database
        try:
            home.make_private()
            if self._version() != len(migrations):
                self._migrate(migrations)
        except (OSError, sqlite3.Error) as error:
            raise RoundhouseError(
                f"{self._path} cannot be opened: {error}. ROUNDHOUSE_HOME names another folder."
            ) from None

    def query(self, statement: str, *values: object) -> list[Any]:
        return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[None]:
        """Takes the write lock at once, so what is read inside stays true.

        What only matters while a server runs need not be `durable`, and then does not wait for the disk.
        """
        if not durable:
            self.query("PRAGMA synchronous = NORMAL")
        self.query("BEGIN IMMEDIATE")
        try:
            yield
            self.query("COMMIT")
        finally:
            self._connection.rollback()
            self.query("PRAGMA synchronous = FULL")

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            self._local.connection = sqlite3.connect(self._path, timeout=30, isolation_level=None)
            self.query("PRAGMA foreign_keys = ON")
        connection: sqlite3.Connection = self._local.connection
        return connection

    def _version(self) -> int:
        return int(self.query("PRAGMA user_version")[0][0])

    def _migrate(self, migrations: Migrations) -> None:
        # SQLite does not wait for the lock that this change needs.
        with FileLock(self.home.path / "run" / "migration.lock"):
            self.query("PRAGMA journal_mode = WAL")
        with self.transaction():
            if (version := self._version()) > len(migrations):
                raise RoundhouseError(
                    f"{self._path} was written by a newer Roundhouse (schema {version}; this one knows "
                    f"{len(migrations)}). Upgrade, or set ROUNDHOUSE_HOME to another folder."
                )
            for migration in migrations[version:]:
                for step in migration:
                    self.query(step) if isinstance(step, str) else step(self._connection, self.home)
            self.query(f"PRAGMA user_version = {len(migrations)}")
