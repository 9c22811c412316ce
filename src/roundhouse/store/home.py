"""The folder that holds everything Roundhouse keeps."""

import os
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

    def instance_lock(self, name: str) -> Path:
        return self.path / "run" / f"instance-{name}.lock"

    def log(self, port: int) -> Path:
        return self.path / "logs" / f"{port}.log"
