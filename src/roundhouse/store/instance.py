"""An instance: the names that one server owns, and what it claims from a home that others share."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from roundhouse.core import limits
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
    made_for: tuple[str, ...] = ()  # the pipelines that brought it, with the last of which it goes
    shadow: float | None = None  # the share of requests that the version on trial gets a copy of, at a split of 0
    auto: bool = False  # the split ends by itself once the difference is clear

    @property
    def serving(self) -> tuple[Version, ...]:
        """The versions that get traffic: one, or two during a split, the newer last."""
        return self.versions[-1 if self.split is None else -2 :]

    @property
    def kept(self) -> tuple[Version, ...]:
        return (*self.versions, *self.undone)


@dataclass(frozen=True)
class Entry:
    """Of a name's history: from then on the version served, or was on trial with a `split`."""

    time: int
    version: str
    split: float | None
    source: str
    adapter: str | None
    key: str | None
    reason: str | None


class Instance:
    def __init__(self, database: Database, name: str, lock: BaseFileLock) -> None:
        self.database, self.name, self._lock = database, name, lock
        self._claims_of(name).unlink(missing_ok=True)

    @classmethod
    def take(cls, database: Database, name: str) -> "Instance | None":
        """None if another server holds it."""
        if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name):
            raise InvalidRequest("An instance's name has up to 64 small letters, digits, dots and dashes.", "instance")
        lock = locks.take(database.home.instance_lock(name))
        return cls(database, name, lock) if lock else None

    def release(self) -> None:
        self._claims_of(self.name).unlink(missing_ok=True)
        self._lock.release()

    def read_names(self) -> dict[str, NameRecord]:
        return read_names(self.database, self.name)

    def write_name(self, name: str, record: NameRecord | None, entry: Entry | None = None) -> None:
        query, own = self.database.query, "instance = ? AND name = ?"
        with self.database.transaction():
            query(f"DELETE FROM names WHERE {own}", self.name, name)
            if not record:
                query(f"DELETE FROM kept_examples WHERE {own}", self.name, name)
            if entry:
                query("INSERT INTO history VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", self.name, name, *astuple(entry))
            older = f"SELECT rowid FROM history WHERE {own} ORDER BY rowid DESC LIMIT -1 OFFSET ?"
            query(f"DELETE FROM history WHERE rowid IN ({older})", self.name, name, limits.CHANGES if record else 0)
            if record:
                settings, declared = json.dumps(record.settings), record.declared and json.dumps(record.declared)
                values = (settings, record.split, declared, json.dumps(record.made_for), record.shadow, record.auto)
                query("INSERT INTO names VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self.name, name, *values)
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

    def kept_examples(self, name: str) -> list[Any]:
        rows = self.database.query(
            "SELECT examples FROM kept_examples WHERE instance = ? AND name = ?", self.name, name
        )
        return json.loads(rows[0][0]) if rows else []

    def keep_examples(self, name: str, examples: Sequence[Any]) -> None:
        with self.database.transaction():
            self.database.query("REPLACE INTO kept_examples VALUES (?, ?, ?)", self.name, name, json.dumps(examples))

    def read_traits(self) -> dict[str, Mapping[str, Any]]:
        rows = self.database.query("SELECT traits FROM traits WHERE instance = ?", self.name)
        return json.loads(rows[0][0]) if rows else {}

    def write_traits(self, traits: Mapping[str, Mapping[str, Any]]) -> None:
        with self.database.transaction(durable=False):
            self.database.query("REPLACE INTO traits VALUES (?, ?)", self.name, json.dumps(traits))

    def history(self, name: str) -> list[Entry]:
        """The latest first."""
        rows = self.database.query(
            "SELECT * FROM history WHERE instance = ? AND name = ? ORDER BY rowid DESC", self.name, name
        )
        return [Entry(*row[2:]) for row in rows]

    def others_claims(self) -> Claims:
        """They are files, so that loading a model never waits for the database."""
        claims, home = dict[str, Any](), self.database.home
        for other in {path.stem for path in self._claims_of(self.name).parent.glob("*.json")} - {self.name}:
            with suppress(FileNotFoundError):
                if locks.is_held(home.instance_lock(other)):
                    claims |= {
                        key: tuple(each) for key, each in json.loads(self._claims_of(other).read_bytes()).items()
                    }
        return claims

    @contextmanager
    def claiming(self) -> Iterator[bool]:
        """Whether the block has the home's memory to itself. Another server keeps it only for a moment."""
        lock = locks.take(self.database.home.path / "run" / "claims.lock")
        try:
            yield bool(lock)
        finally:
            if lock:
                lock.release()

    def reserve(self, claims: Claims) -> None:
        """Replace this instance's claims."""
        (path := self._claims_of(self.name)).parent.mkdir(exist_ok=True)
        (draft := path.with_suffix(".new")).write_text(json.dumps(claims))
        draft.replace(path)

    def _claims_of(self, instance: str) -> Path:
        return self.database.home.path / "run" / "claims" / f"{instance}.json"


def read_names(database: Database, instance: str) -> dict[str, NameRecord]:
    """Also while a server holds the instance."""
    with database.snapshot():
        query, records = database.query, {}
        for name, settings, split, declared, made_for, shadow, auto in query(
            "SELECT name, settings, split, declared, made_for, shadow, auto FROM names "
            "WHERE instance = ? ORDER BY name",
            instance,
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
            records[name] = NameRecord(
                versions,
                json.loads(settings),
                split,
                declared and json.loads(declared),
                undone,
                tuple(json.loads(made_for)),
                shadow,
                bool(auto),
            )
        return records
