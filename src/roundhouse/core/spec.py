"""What a worker needs to know to load a model."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from roundhouse.core.behaviour import BEHAVIOUR_KEYS, LOADED_KEYS, Behaviour

CODE_ENGINES = ("module", "pipeline")  # which run users' own code
LLAMA_SERVER_OPTIONS = ("context", "concurrency")  # which any GGUF file takes, whatever then runs it
_PER_REQUEST: dict[str, Any] = {key: None for key in BEHAVIOUR_KEYS if key not in LOADED_KEYS}


@dataclass(frozen=True)
class ModelSpec(Behaviour):
    """An immutable model. Files are named by SHA-256, since another machine has other paths."""

    engine: str
    files: Mapping[str, str]
    strategy: str | None = None
    kv_cache: int | None = None  # bytes
    adapter: Mapping[str, str] | None = None
    options: Mapping[str, Any] | None = None  # JSON data, which the engine reads
    url: str | None = None  # of a server that runs the model
    command: Sequence[str] | None = None  # that starts such a server; only the config file can give one
    origin: str | None = None  # where a pipeline's file was, beside which its data still is
    labels: Mapping[str, str] | None = None  # that a node of a cluster must have to run it
    gpus: float | None = None  # that each replica is given there
    revision: int | None = None  # tells apart loads of the same code, whose data may have changed between them

    @cached_property
    def base(self) -> "ModelSpec":
        """What a worker loads. Adapters on the same base share its workers."""
        return replace(self, adapter=None, **_PER_REQUEST)

    @cached_property
    def version(self) -> str:
        """A short name for everything here, the same on every machine."""
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:12]

    @property
    def digests(self) -> set[str]:
        return {*self.files.values(), *(self.adapter or {}).values()}

    def to_json(self) -> str:
        """Unset fields are left out, so that adding a field later renames no version."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return json.dumps({name: value for name, value in values.items() if value is not None}, sort_keys=True)
