"""Requests and tokens by day, key and name. It holds no text of any request."""

from collections.abc import Mapping, Sequence

from roundhouse.store.database import Database

Label = tuple[str, str, str]  # a day in UTC, a key's name and a model's; the last two may be empty
COUNTS = ("requests", "prompt_tokens", "completion_tokens", "errors")

_ADD = "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET " + ", ".join(
    f"{each} = {each} + excluded.{each}" for each in COUNTS
)


def add(database: Database, rows: Mapping[Label, Sequence[int]]) -> None:
    with database.transaction(durable=False):
        for label, counts in rows.items():
            database.query(_ADD, *label, *counts)


def read(database: Database, since: str) -> dict[Label, list[int]]:
    return {row[:3]: list(row[3:]) for row in database.query("SELECT * FROM usage WHERE day >= ?", since)}


def tokens_by_key(database: Database, day: str) -> dict[str, int]:
    return dict(
        database.query("SELECT key, sum(prompt_tokens + completion_tokens) FROM usage WHERE day = ? GROUP BY key", day)
    )
