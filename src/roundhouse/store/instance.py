"""An instance: the names that one server owns, and what it claims from a home that others share."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from filelock import BaseFileLock

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.spec import ModelSpec
from roundhouse.store import locks
from roundhouse.store.database import Database

Claims = Mapping[str, tuple[str, int]]
"""Resource and bytes, by a key. Claims with one key are for the same memory, and count once."""


@dataclass(frozen=True)
class Version:
    spec: ModelSpec
    source: str
    adapter: str | None
    created: int
    chosen_strategy: str | None = None  # what its first load chose, if its spec names none; no part of its id


@dataclass(frozen=True)
class NameRecord:
    versions: tuple[Version, ...]  # oldest first
    settings: Mapping[str, Any]
    split: float | None = None  # the share of traffic that the last version gets, while the one before has the rest
    declared: Mapping[str, Any] | None = None  # what the command line or the config file last said about this name
    undone: tuple[Version, ...] = ()  # rolled back, or dropped from a split; the latest last

    @property
    def serving(self) -> tuple[Version, ...]:
        """The versions that get traffic: one, or two during a split, the newer last."""
        return self.versions[-1 if self.split is None else -2 :]

    @property
    def kept(self) -> tuple[Version, ...]:
        return (*self.versions, *self.undone)


class Instance:
    def __init__(self, database: Database, name: str, lock: BaseFileLock) -> None:
        self.database, self.name, self._lock = database, name, lock
        self._forget_claims()

    @classmethod
    def take(cls, database: Database, name: str) -> "Instance | None":
        """None if another server holds it."""
        if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name):
            raise InvalidRequest("An instance's name has up to 64 small letters, digits, dots and dashes.", "instance")
        lock = locks.take(database.home.instance_lock(name))
        return cls(database, name, lock) if lock else None

    def release(self) -> None:
        self._forget_claims()
        self._lock.release()

    def read_names(self) -> dict[str, NameRecord]:
        return read_names(self.database, self.name)

    def write_name(self, name: str, record: NameRecord | None) -> None:
        query = self.database.query
        with self.database.transaction():
            query("DELETE FROM names WHERE instance = ? AND name = ?", self.name, name)
            if record:
                settings, declared = json.dumps(record.settings), record.declared and json.dumps(record.declared)
                query("INSERT INTO names VALUES (?, ?, ?, ?, ?)", self.name, name, settings, record.split, declared)
                for position, each in enumerate(record.kept):
                    undone = position >= len(record.versions)
                    row = (
                        position,
                        each.spec.to_json(),
                        each.source,
                        each.adapter,
                        each.created,
                        undone,
                        each.chosen_strategy,
                    )
                    query("INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", self.name, name, *row)

    def others_claims(self) -> Claims:
        rows = self.database.query("SELECT * FROM reservations WHERE instance != ?", self.name)
        running = running_instances(self.database, (row[0] for row in rows))
        return {key: (resource, size) for instance, key, resource, size in rows if instance in running}

    def reserve(self, claims: Claims) -> None:
        """Replace this instance's reservations. Call it inside a transaction."""
        self.database.query("DELETE FROM reservations WHERE instance = ?", self.name)
        for key, (resource, size) in claims.items():
            self.database.query("INSERT INTO reservations VALUES (?, ?, ?, ?)", self.name, key, resource, size)

    def _forget_claims(self) -> None:
        with self.database.transaction(durable=False):
            self.reserve({})


def read_names(database: Database, instance: str) -> dict[str, NameRecord]:
    """Also while a server holds the instance."""
    with database.transaction(durable=False):
        query, records = database.query, {}
        for name, settings, split, declared in query(
            "SELECT name, settings, split, declared FROM names WHERE instance = ? ORDER BY name", instance
        ):
            rows = query(
                "SELECT undone, spec, source, adapter, created, chosen_strategy FROM versions "
                "WHERE instance = ? AND name = ? ORDER BY position",
                *(instance, name),
            )
            versions, undone = (
                tuple(Version(ModelSpec(**json.loads(spec)), *rest) for mark, spec, *rest in rows if mark == wanted)
                for wanted in (False, True)
            )
            records[name] = NameRecord(versions, json.loads(settings), split, declared and json.loads(declared), undone)
        return records


def running_instances(database: Database, names: Iterable[str]) -> set[str]:
    return {name for name in set(names) if locks.is_held(database.home.instance_lock(name))}
