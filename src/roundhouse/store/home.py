"""The folder that holds everything Roundhouse keeps."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path

import platformdirs


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def find(cls) -> "Home":
        named = os.environ.get("ROUNDHOUSE_HOME")
        return cls(Path(named).expanduser().absolute() if named else platformdirs.user_data_path("roundhouse", False))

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
