"""Reading a model's JSON files, with errors that name the file and the key."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from roundhouse.core.checks import check_keys
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.spec import ModelSpec


class Config:
    """A JSON object that remembers which keys were read, so that none is ignored in silence."""

    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        if not isinstance(values, Mapping):
            raise ModelError(f"{name} must be a JSON object.")
        self.name = name
        self.values = values
        self._read: set[str] = set()

    @classmethod
    def load(cls, paths: Mapping[str, Path], name: str, *, required: bool = False) -> "Config":
        if name not in paths:
            if required:
                raise ModelError(f"The model has no {name}.")
            return cls(name, {})
        try:
            return cls(name, json.loads(paths[name].read_bytes()))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{name} is not valid JSON: {error}.") from None

    def changed(self, **changes: Any) -> "Config":
        return Config(self.name, {**self.values, **changes})

    def with_defaults(self, **defaults: Any) -> "Config":
        return Config(self.name, {**defaults, **self.values})

    def section(self, key: str) -> "Config":
        return Config(f"{self.name}: {key}", self.get(key, {}))

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**24) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least} to {most}")
        return value

    def counts(self, key: str, length: int | None = None, *, least: int = 1) -> list[int]:
        values = self.get(key, [])
        if not isinstance(values, list) or length not in (None, len(values)):
            raise self.wrong(key, f"a list of {length or 'whole'} numbers")
        return [Config(self.name, {key: value}).count(key, least=least) for value in values]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.wrong(key, "a positive number")
        return float(value)

    def optional_number(self, key: str, default: float | None = None) -> float | None:
        """Here null means none, and not the default."""
        return None if self.values.get(key, default) is None else self.number(key, default)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def only(self, key: str, *implemented: Any) -> None:
        """Refuse a key that is set to anything but the given values."""
        if self.get(key) is not None and self.get(key) not in implemented:
            raise self.unsupported(key)

    def refuse_unread(self, harmless: Iterable[str] = ()) -> None:
        for key in sorted(self.values.keys() - self._read - set(harmless)):
            self.only(key)

    def wrong(self, key: str, expected: str) -> ModelError:
        return ModelError(f"{self.name}: {key} must be {expected}, not {brief(self.values.get(key))}.")

    def unsupported(self, key: str) -> ModelError:
        return ModelError(f"{self.name} sets {key} to {brief(self.values[key])}, which Roundhouse does not implement.")


def read_options(spec: ModelSpec, *known: str) -> Config:
    if spec.options and not known:
        raise ModelError(f"The {spec.engine} engine has no options, but {next(iter(spec.options))!r:.80} was given.")
    try:
        check_keys("options", spec.options or {}, known)
    except InvalidRequest as error:
        raise ModelError(error.message) from None
    return Config("options", spec.options or {})
