"""The home's SQLite file, and the migrations that bring any earlier one up to date."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from roundhouse.core.errors import RoundhouseError
from roundhouse.store.home import Home

# The schema's version is the number of migrations applied. Add to the end; never edit one that was released.
MIGRATIONS: Sequence[Sequence[str]] = [
    [
        """CREATE TABLE names (
            instance TEXT NOT NULL, name TEXT NOT NULL, settings TEXT NOT NULL, split REAL, declared TEXT,
            PRIMARY KEY (instance, name))""",
        # A name's versions, oldest first. The last serves, beside the one before it if there is a split.
        """CREATE TABLE versions (
            instance TEXT NOT NULL, name TEXT NOT NULL, position INTEGER NOT NULL,
            spec TEXT NOT NULL, source TEXT NOT NULL, adapter TEXT, created INTEGER NOT NULL,
            PRIMARY KEY (instance, name, position), FOREIGN KEY (instance, name) REFERENCES names ON DELETE CASCADE)""",
        # `revision` is set if Roundhouse downloaded it into the Hugging Face cache, and so may remove it.
        "CREATE TABLE pulls (source TEXT PRIMARY KEY, files TEXT NOT NULL, revision TEXT)",
        """CREATE TABLE keys (
            name TEXT PRIMARY KEY, hash BLOB NOT NULL, role TEXT NOT NULL, rate INTEGER, created INTEGER NOT NULL)""",
        # These two hold only while their instance runs.
        "CREATE TABLE holds (instance TEXT NOT NULL, digest TEXT NOT NULL)",
        "CREATE TABLE reservations (instance TEXT NOT NULL, key TEXT NOT NULL, resource TEXT NOT NULL, bytes INTEGER)",
    ],
    [
        "ALTER TABLE pulls ADD COLUMN commit_hash TEXT",
        """CREATE TABLE uploads (
            id TEXT PRIMARY KEY, filename TEXT NOT NULL, purpose TEXT NOT NULL, bytes INTEGER, created INTEGER)""",
        # `base` is a ModelSpec and `record` a Job, both as JSON.
        """CREATE TABLE jobs (
            id TEXT PRIMARY KEY, instance TEXT NOT NULL, status TEXT NOT NULL,
            base TEXT NOT NULL, record TEXT NOT NULL)""",
        """CREATE TABLE job_events (
            id INTEGER PRIMARY KEY AUTOINCREMENT, job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
            created INTEGER NOT NULL, message TEXT NOT NULL, step INTEGER, data TEXT)""",
        "CREATE INDEX job_events_by_job ON job_events (job, id)",
    ],
    [
        """CREATE TABLE modules (
            name TEXT NOT NULL, version TEXT NOT NULL, summary TEXT NOT NULL, files TEXT NOT NULL,
            created INTEGER NOT NULL, PRIMARY KEY (name, version))""",
        # `record` is OpenAI's batch object, and `row` a line of its output. The rows go once that is written.
        "CREATE TABLE batches (id TEXT PRIMARY KEY, instance TEXT NOT NULL, record TEXT NOT NULL)",
        """CREATE TABLE batch_rows (
            batch TEXT NOT NULL, line INTEGER NOT NULL, ok INTEGER NOT NULL, row TEXT NOT NULL,
            PRIMARY KEY (batch, line))""",
        # `response` is OpenAI's object, and `messages` the conversation through it, as a chat's.
        """CREATE TABLE responses (
            id TEXT PRIMARY KEY, owner TEXT NOT NULL, created INTEGER NOT NULL, total INTEGER NOT NULL,
            response TEXT NOT NULL, messages TEXT NOT NULL)""",
    ],
]


class Database:
    """Shared by threads, each on its own connection, and by processes."""

    def __init__(self, home: Home, migrations: Sequence[Sequence[str]] = MIGRATIONS) -> None:
        self.home, self._local = home, threading.local()
        self._path = home.path / "roundhouse.db"
        try:
            home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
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

    def _migrate(self, migrations: Sequence[Sequence[str]]) -> None:
        for attempts_left in reversed(range(100)):  # SQLite does not wait for the lock that this change needs
            try:
                self.query("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not attempts_left:
                    raise
                time.sleep(0.05)
        with self.transaction():
            if (version := self._version()) > len(migrations):
                raise RoundhouseError(
                    f"{self._path} was written by a newer Roundhouse (schema {version}; this one knows "
                    f"{len(migrations)}). Upgrade, or set ROUNDHOUSE_HOME to another folder."
                )
            for migration in migrations[version:]:
                for statement in migration:
                    self.query(statement)
            self.query(f"PRAGMA user_version = {len(migrations)}")
