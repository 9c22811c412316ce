"""Recorded conversations and their feedback, in `traffic.db`. Every method may block."""

import json
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import DatabaseBusy
from roundhouse.store.database import Database
from roundhouse.store.home import Home
from roundhouse.store.migrations import Migrations

GOOD = 0.5  # a score above this approves of an answer
_RATED = "(score IS NOT NULL OR correction IS NOT NULL)"
_VERDICTS = {
    "rated": _RATED,
    "unrated": f"NOT {_RATED}",
    "good": f"{_RATED} AND correction IS NULL AND score > {GOOD}",
    "bad": f"{_RATED} AND correction IS NULL AND score <= {GOOD}",
    "corrected": f"{_RATED} AND correction IS NOT NULL",
}
VERDICTS = tuple(_VERDICTS)
_AT_ONCE = 2000  # records that are deleted, before others may write

# As for the home's own database: add to the end, and never edit one that was released.
MIGRATIONS: Migrations = [
    [
        # `time` never falls as `number` grows. The long columns come last, so that the others are quick to read.
        """CREATE TABLE records (
            number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, instance TEXT NOT NULL,
            name TEXT NOT NULL, version TEXT NOT NULL, owner TEXT NOT NULL, key TEXT, user TEXT, time REAL NOT NULL,
            is_completion INTEGER NOT NULL, score REAL, correction TEXT, comment TEXT,
            metadata TEXT NOT NULL, shadow TEXT, body TEXT NOT NULL)""",
        "CREATE INDEX records_by_name ON records (name)",
        "CREATE INDEX records_by_time ON records (time)",
        "CREATE INDEX records_by_owner ON records (owner) WHERE is_completion",
        "CREATE INDEX records_by_user ON records (user) WHERE user IS NOT NULL",
        "CREATE INDEX rated_records ON records (name) WHERE (score IS NOT NULL OR correction IS NOT NULL)",
        "CREATE INDEX shadowed_records ON records (name) WHERE shadow IS NOT NULL",
        """CREATE TABLE tags (
            key TEXT NOT NULL, value TEXT NOT NULL, number INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
            PRIMARY KEY (key, value, number)) WITHOUT ROWID""",
        "CREATE INDEX tags_by_record ON tags (number)",
        # The hashes of the prompts that a job on a name's traffic has held out.
        """CREATE TABLE held_out (
            instance TEXT NOT NULL, name TEXT NOT NULL, hash TEXT NOT NULL, PRIMARY KEY (instance, name, hash)
        ) WITHOUT ROWID""",
    ]
]


@dataclass
class Record:
    id: str
    name: str
    version: str
    owner: str
    key: str | None
    user: str | None
    time: float
    is_completion: bool  # of OpenAI's chats, whose routes list it
    metadata: dict[str, str]
    body: dict[str, Any]  # `messages`, `choices`, `usage`, `seconds`; perhaps `tools`, `template_options` and `raw`
    score: float | None = None
    correction: dict[str, Any] | None = None  # an assistant's turn
    comment: str | None = None
    shadow: dict[str, Any] | None = None  # a candidate's `version`, `message`, `tokens`, `seconds` and `error`
    number: int = 0


@dataclass(frozen=True)
class Filter:
    id: str | None = None
    name: str | None = None
    owner: str | None = None
    user: str | None = None
    version: str | None = None
    since: float | None = None
    until: float | None = None
    verdict: str | None = None
    min_score: float | None = None  # which a correction also meets
    metadata: Mapping[str, str] = field(default_factory=dict)
    only_completions: bool = False
    only_shadowed: bool = False


_COLUMNS = [each.name for each in fields(Record)]
_IN_JSON = ("metadata", "body", "correction", "shadow")


class Records:
    def __init__(self, home: Home, instance: str) -> None:
        self._home, self._instance = home, instance
        self._opened: Database | None = None
        self._lock = threading.Lock()

    @property
    def exists(self) -> bool:
        """The file is made for the first record."""
        return self._opened is not None or self._home.traffic.exists()

    @property
    def database(self) -> Database:
        with self._lock:
            self._opened = self._opened or Database(self._home, MIGRATIONS, self._home.traffic)
        return self._opened

    def close(self) -> None:
        if self._opened:
            self._opened.close()

    @contextmanager
    def _writing(self, *, durable: bool = True) -> Iterator[Database]:
        """What is deleted or replaced is overwritten with zeros."""
        self.database.query("PRAGMA secure_delete = ON")
        with self.database.transaction(durable=durable):
            yield self.database

    def add(self, records: Iterable[Record]) -> None:
        names = _COLUMNS[:-1]
        statement = (
            f"INSERT INTO records (instance, {', '.join(names)}) VALUES (?{', ?' * len(names)}) RETURNING number"
        )
        with self._writing(durable=False) as database:
            [(latest,)] = database.query("SELECT coalesce(max(time), 0) FROM records")
            for record in records:
                record.time = latest = max(latest, record.time)
                [(number,)] = database.query(
                    statement, self._instance, *(_stored(name, vars(record)[name]) for name in names)
                )
                self._tag(number, record.metadata)

    def _tag(self, number: int, metadata: Mapping[str, str]) -> None:
        for pair in metadata.items():
            self.database.query("INSERT INTO tags VALUES (?, ?, ?)", *pair, number)

    def update(self, identity: str, changes: Mapping[str, Any], *, durable: bool = True) -> bool:
        """Whether the record is still there."""
        setting = ", ".join(f"{name} = ?" for name in changes)
        with self._writing(durable=durable) as database:
            values = (*(_stored(*each) for each in changes.items()), identity)
            rows = database.query(f"UPDATE records SET {setting} WHERE id = ? RETURNING number", *values)
            if rows and "metadata" in changes:
                database.query("DELETE FROM tags WHERE number = ?", rows[0][0])
                self._tag(rows[0][0], changes["metadata"])
        return bool(rows)

    def page(
        self, wanted: Filter, limit: int, after: int | None = None, *, ascending: bool = False
    ) -> tuple[list[Record], bool]:
        """Those that follow the one whose number is `after`, and whether there are more."""
        if not self.exists:
            return [], False
        source, order, values = self._selected(wanted)
        past = "" if after is None else f"AND {order} {'>' if ascending else '<'} {int(after)}"
        ordered = f"ORDER BY {order} {'ASC' if ascending else 'DESC'}"
        listing = f"SELECT records.number, length(CAST(body AS BLOB)) {source} {past} {ordered} LIMIT ?"
        records, size = list[Record](), 0
        with self.database.snapshot():
            for number, length in (rows := self.database.query(listing, *values, limit + 1))[:limit]:
                if records and (size := size + length) > limits.TRAFFIC_PAGE_BYTES:
                    break
                [row] = self.database.query(f"SELECT {', '.join(_COLUMNS)} FROM records WHERE number = ?", number)
                records.append(
                    Record(
                        *(
                            json.loads(value) if value and name in _IN_JSON else value
                            for name, value in zip(_COLUMNS, row, strict=True)
                        )
                    )
                )
        return records, len(rows) > len(records)

    def each(self, wanted: Filter) -> Iterator[Record]:
        """The latest first, a page in memory at a time."""
        records, more = self.page(wanted, limits.TRAFFIC_PAGE)
        while records:
            yield from records
            records, more = self.page(wanted, limits.TRAFFIC_PAGE, records[-1].number) if more else ([], False)

    def _selected(self, wanted: Filter) -> tuple[str, str, list[object]]:
        """From FROM on, the column to order by, and the values. The planner cannot know the narrowest index."""
        equal = {
            name: value
            for name in ("id", "name", "owner", "user", "version")
            if (value := getattr(wanted, name)) is not None
        }
        terms = {"instance = ?": self._instance, "time > ?": time.time() - limits.TRAFFIC_SECONDS}
        terms |= {f"{name} = ?": value for name, value in equal.items()}
        rated = wanted.min_score is not None or wanted.verdict not in (None, "unrated")
        plain = [*["is_completion"] * wanted.only_completions, *["shadow IS NOT NULL"] * wanted.only_shadowed]
        plain += [*[_RATED] * rated, *([_VERDICTS[wanted.verdict]] if wanted.verdict else [])]
        if wanted.min_score is not None:
            terms["(score >= ? OR correction IS NOT NULL)"] = wanted.min_score
        indexes = {
            "sqlite_autoindex_records_1": "id" in equal,
            "records_by_user": "user" in equal,
            "rated_records": "name" in equal and rated,
            "shadowed_records": "name" in equal and wanted.only_shadowed,
            "": wanted.metadata,
            "records_by_owner": "owner" in equal and wanted.only_completions,
            "records_by_name": "name" in equal,
        }
        index, tags = next((name for name, fits in indexes.items() if fits), None), list(wanted.metadata.items())
        source, order = f"records INDEXED BY {index}" if index else "records NOT INDEXED", "records.number"
        values: list[object] = list(terms.values())
        if index == "":
            source, order = "tags CROSS JOIN records ON records.number = tags.number", "tags.number"
            plain.append("tags.key = ? AND tags.value = ?")
            values += tags.pop(0)
        for pair in tags:
            plain.append(
                "EXISTS (SELECT 1 FROM tags AS own WHERE own.key = ? AND own.value = ? AND own.number = records.number)"
            )
            values += pair
        first_at = f"coalesce((SELECT number FROM records WHERE time >= ? ORDER BY time, number LIMIT 1), {2**62})"
        for sign, moment in ((">=", wanted.since), ("<", wanted.until)):
            if moment is not None:
                plain.append(f"{order} {sign} {first_at}")
                values.append(moment)
        return f"FROM {source} WHERE {' AND '.join([*terms, *plain])}", order, values

    def delete(self, wanted: Filter) -> int:
        """Afterwards they are in none of the database's files."""
        if not self.exists:
            return 0
        source, _, values = self._selected(wanted)
        count = self._remove(f"SELECT records.number {source}", *values)
        self.expire()
        if wanted.name and wanted == Filter(name=wanted.name):
            with self._writing() as database:
                database.query("DELETE FROM held_out WHERE instance = ? AND name = ?", self._instance, wanted.name)
        if self.database.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            raise DatabaseBusy(
                "The records are deleted, but stay in a journal while another program reads it. Try again."
            )
        return count

    def _remove(self, selection: str, *values: object, most: float = float("inf")) -> int:
        count, removing = 0, f"DELETE FROM records WHERE number IN ({selection} LIMIT ?) RETURNING 1"
        while count < most:
            with self._writing() as database:
                if not (rows := database.query(removing, *values, min(most, _AT_ONCE))):
                    break
            count += len(rows)
        return count

    def expire(self) -> None:
        """Of all instances: those that are too old, and the oldest while the file is too large."""
        if not self.exists:
            return
        count = self._remove("SELECT number FROM records WHERE time <= ?", time.time() - limits.TRAFFIC_SECONDS)
        sizes = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        used = f"SELECT (page_count - freelist_count) * page_size FROM {sizes}"
        for kind in (f"NOT {_RATED}", "1"):
            oldest = f"SELECT number FROM records WHERE {kind} ORDER BY number"
            while self.database.query(used)[0][0] > limits.TRAFFIC_BYTES and (
                more := self._remove(oldest, most=_AT_ONCE // 20)
            ):
                count += more
        if count:
            self.database.query("PRAGMA wal_checkpoint(TRUNCATE)")

    def ratings(self, name: str, version: str, since: float) -> list[float]:
        """Of a user's, only the first, since they are not independent. A correction with no score counts as 0."""
        if not self.exists:
            return []
        source, _, values = self._selected(Filter(name=name, version=version, since=since, verdict="rated"))
        rows = self.database.query(
            f"SELECT coalesce(score, 0), min(number) {source} GROUP BY coalesce(owner || user, number)", *values
        )
        return [score for score, _ in rows]

    def held_out(self, name: str) -> list[str]:
        rows = self.database.query("SELECT hash FROM held_out WHERE instance = ? AND name = ?", self._instance, name)
        return [each for (each,) in rows]

    def hold_out(self, name: str, hashes: Sequence[str]) -> None:
        with self._writing() as database:
            for each in hashes:
                database.query("REPLACE INTO held_out VALUES (?, ?, ?)", self._instance, name, each)


def _stored(column: str, value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if column in _IN_JSON and value is not None else value
