"""What a worker needs to know to load a model."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """An immutable model. Files are named by SHA-256, since another machine has other paths."""

    engine: str
    files: Mapping[str, str]
    strategy: str | None = None
    kv_cache: int | None = None  # bytes

    @property
    def version(self) -> str:
        """A short name for everything here, the same on every machine."""
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:12]
