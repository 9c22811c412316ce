"""A SQLite file of the home's."""

import asyncio
import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from roundhouse.core import limits
from roundhouse.core.errors import DatabaseBusy, DiskFull, RoundhouseError, StorageError
from roundhouse.core.system.files import draft_of, has_no_room, rename
from roundhouse.store.home import Home
from roundhouse.store.migrations import MIGRATIONS, Migrations

T = TypeVar("T")

_RESERVE = 2**22  # bytes of the disk that are kept back, so that what frees a full one can still be recorded


class _Opened:
    """Closes a thread's connection as the thread ends. It is in a cycle, so it would wait for a collection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection, self._pid = connection, os.getpid()

    def __del__(self, pid: Callable[[], int] = os.getpid) -> None:
        if pid() == self._pid:  # a fork drops the other threads, and must not touch their connections
            self.connection.close()


class Database:
    """Shared by threads, each on its own connection, and by processes.

    Reading never waits. Writing may, so an event loop does that only through `write` and `insist`.
    """

    def __init__(self, home: Home, migrations: Migrations = MIGRATIONS, path: Path | None = None) -> None:
        self.home, self._local = home, threading.local()
        self._path, self._writer = path or home.database, ThreadPoolExecutor(1, "database")
        self.waiting = 0  # calls of `write`
        try:
            home.make_private()
            if not self._path.exists():
                self._path.touch(0o600)
            if self._version() != len(migrations):
                self._migrate(migrations)
        except (OSError, sqlite3.Error) as error:
            raise RoundhouseError(
                f"{self._path} cannot be opened: {error}. ROUNDHOUSE_HOME names another folder."
            ) from None

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._explained(self.home.path):
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[None]:
        """Takes the write lock at once, so what is read inside stays true.

        What only matters while a server runs need not be `durable`, and then does not wait for the disk.
        """
        if not durable:
            self.query("PRAGMA synchronous = NORMAL")
        try:
            self.query("BEGIN IMMEDIATE")
            with self._reserve_lent() if durable else nullcontext():
                yield
                self.query("COMMIT")
        finally:
            self._connection.rollback()
            self.query("PRAGMA synchronous = FULL")

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """What is read inside is of one moment."""
        self.query("BEGIN")
        try:
            yield
        finally:
            self._connection.rollback()

    async def write(self, work: Callable[..., T], *arguments: object) -> T:
        """In one thread, so in the order of the calls. The wait for that counts towards the wait for the lock."""
        deadline = time.monotonic() + limits.DATABASE_SECONDS

        def run() -> T:
            self.query(f"PRAGMA busy_timeout = {max(100, round(1000 * (deadline - time.monotonic())))}")
            return work(*arguments)

        self.waiting += 1
        try:
            return await asyncio.wrap_future(self._writer.submit(run))
        finally:
            self.waiting -= 1

    async def insist(self, work: Callable[..., T], *arguments: object) -> T:
        """For what has happened, and so must be written: it is tried until the lock is free and the disk has room."""
        while True:
            with suppress(StorageError):
                return await self.write(work, *arguments)
            await asyncio.sleep(1)

    def copy_to(self, path: Path) -> None:
        """As it is at one moment, in one file, while others go on writing."""
        draft = draft_of(path)
        try:
            draft.touch(0o600)
            with self._explained(path.parent), closing(sqlite3.connect(draft)) as copy:
                self._connection.backup(copy)
            rename(draft, path)
        finally:
            draft.unlink(missing_ok=True)

    def close(self) -> None:
        """Once the writes have ended, the file itself holds them all."""
        self._writer.shutdown()
        with suppress(StorageError):
            self.query("PRAGMA busy_timeout = 1000")
            self.query("PRAGMA wal_checkpoint(TRUNCATE)")
        self._connection.close()
        del self._local.opened

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "opened"):
            self._local.opened = _Opened(
                sqlite3.connect(self._path, limits.DATABASE_SECONDS, isolation_level=None, check_same_thread=False)
            )
            self.query("PRAGMA foreign_keys = ON")
        connection: sqlite3.Connection = self._local.opened.connection
        return connection

    @contextmanager
    def _explained(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            code = error.sqlite_errorcode & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                raise DatabaseBusy(
                    f"Another program has held the write lock of {self._path} for over "
                    f"{limits.DATABASE_SECONDS} seconds. End its transaction, and try again."
                ) from None
            if code == sqlite3.SQLITE_FULL or (code == sqlite3.SQLITE_IOERR and has_no_room(folder)):
                raise DiskFull.under(folder) from None
            raise

    @contextmanager
    def _reserve_lent(self) -> Iterator[None]:
        """On a full disk. What is left of it is taken back at once, or the next upload or download would have it."""
        path = self.home.path / "reserve"
        if has_no_room(self.home.path):
            with suppress(OSError):
                path.unlink()
        try:
            yield
        finally:
            with suppress(OSError), open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(random.randbytes(max(0, _RESERVE - file.tell())))  # which no file system compresses

    def _version(self) -> int:
        return int(self.query("PRAGMA user_version")[0][0])

    def _migrate(self, migrations: Migrations) -> None:
        # SQLite does not wait for the lock that a change of its journal needs.
        with FileLock(self.home.path / "run" / "migration.lock"):
            if (version := self._version()) > len(migrations):
                raise RoundhouseError(
                    f"{self._path} was written by a newer Roundhouse (schema {version}; this one knows "
                    f"{len(migrations)}). Upgrade, or set ROUNDHOUSE_HOME to another folder."
                )
            if 0 < version < len(migrations):
                prefix = "" if self._path == self.home.database else f"{self._path.stem}-"
                self.copy_to(self.home.path / "backups" / f"{prefix}schema-{version}.db")
            self.query("PRAGMA journal_mode = WAL")
            with self.transaction():
                for migration in migrations[version:]:
                    for step in migration:
                        self.query(step) if isinstance(step, str) else step(self._connection, self.home)
                self.query(f"PRAGMA user_version = {len(migrations)}")
