"""The folder that holds everything Roundhouse keeps."""

import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from roundhouse.core.system.files import flush, make_folder

_FOLDERS = ("backups", "batches", "blobs", "cache", "guests", "jobs", "logs", "run", "trash", "uploads")
_FILES = (
    "closed",
    "identity",
    "reserve",
    *(f"{name}.db{end}" for name in ("roundhouse", "traffic") for end in ("", "-shm", "-wal")),
)


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def find(cls) -> "Home":
        named = os.environ.get("ROUNDHOUSE_HOME")
        return cls(Path(named).expanduser().absolute() if named else platformdirs.user_data_path("roundhouse", False))

    def make_private(self) -> None:
        """Create what is missing, and take all rights from other users. A folder that holds more than the home, as
        /tmp does, keeps its own."""
        for name in _FOLDERS:
            make_folder(self.path / name)
        if not self.database.exists():  # SQLite gives its other files the rights of this one
            self.database.touch(0o600)
            flush(self.path)
        own = [self.path / name for name in (*_FOLDERS, *_FILES)]
        alone = set(self.path.iterdir()) <= {*own, *self.path.glob("*.toml")}
        for path in (*own, *self.path.glob("logs/*"), *[self.path] * alone):
            with suppress(FileNotFoundError, PermissionError):  # only a file's owner can
                if (mode := path.stat().st_mode) & 0o077:
                    path.chmod(mode & 0o700)

    @property
    def database(self) -> Path:
        return self.path / "roundhouse.db"

    @property
    def traffic(self) -> Path:
        """Recorded conversations. They have a database of their own, so that writing them never holds up a change."""
        return self.path / "traffic.db"

    @property
    def closed(self) -> Path:
        """An empty file that says that every request needs a key. It outlasts the keys, and the database."""
        return self.path / "closed"

    @property
    def aliases(self) -> Path:
        """For a blob that may be named by another hash: a file of that name, with its SHA-256 once that is known."""
        return self.blobs / "aliases"

    @property
    def blobs(self) -> Path:
        """Models' files, each named by its SHA-256."""
        return self.path / "blobs"

    @property
    def cache(self) -> Path:
        """What can be made again: packed weights, compiled kernels, known digests."""
        return self.path / "cache"

    def identity(self) -> str:
        """A random name, by which a node of a cluster tells whether it sees this very folder."""
        path = self.path / "identity"
        if not (path.exists() and path.read_text()):
            self.path.mkdir(parents=True, exist_ok=True)
            path.write_text(secrets.token_hex(8))
        return path.read_text()

    def known_as(self, identity: str) -> bool:
        try:
            return (self.path / "identity").read_text() == identity
        except OSError:
            return False

    def instance_lock(self, name: str) -> Path:
        return self.path / "run" / f"instance-{name}.lock"

    def log(self, port: int) -> Path:
        return self.path / "logs" / f"{port}.log"
