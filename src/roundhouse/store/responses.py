"""Stored responses, for `previous_response_id`. Each key sees only its own.

A row has only the items that its request added, and names the row before it. One that is removed while a later row
continues it is only hidden, and goes with the last of those.
"""

import json
import time
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import NotFound
from roundhouse.store.database import Database

Json = dict[str, Any]

_AT_ONCE = 64  # rows that make room for a new one
_CHAIN = """WITH RECURSIVE chain (previous, input, response, depth) AS (
    SELECT previous, input, '{"output": []}', 0 FROM responses WHERE id = ? UNION ALL
    SELECT earlier.previous, earlier.input, earlier.response, depth + 1
    FROM responses AS earlier JOIN chain ON earlier.id = chain.previous)
    SELECT input, response FROM chain ORDER BY depth DESC"""


def add(database: Database, owner: str, response: Json, items: list[Json], earlier: list[Json]) -> None:
    """`earlier` are the items of the response that it continues, in case that was removed meanwhile."""
    previous, now = response.get("previous_response_id"), int(time.time())
    with database.transaction(durable=False):
        if not database.query("SELECT 1 FROM responses WHERE id = ?", previous):
            previous, items = None, [*earlier, *items]
        texts = (json.dumps(response), json.dumps(items))
        row = (response["id"], owner, now, size := sum(map(len, texts)), *texts, previous)
        database.query("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?, 0)", *row)
        _count(database, owner, size)
        expired = "SELECT id FROM responses WHERE NOT hidden AND created <= ? LIMIT ?"
        for (identity,) in database.query(expired, now - limits.RESPONSE_SECONDS, _AT_ONCE):
            _remove(database, identity)
        oldest = "SELECT id FROM responses WHERE NOT hidden AND owner = ? ORDER BY rowid LIMIT ?"
        for (identity,) in database.query(oldest, owner, _AT_ONCE):
            if _count(database, owner, 0) <= limits.RESPONSE_BYTES:
                break
            _remove(database, identity)


def find(database: Database, owner: str, identity: str, field: str) -> Json:
    values = (identity.encode(errors="replace").decode(), owner, time.time() - limits.RESPONSE_SECONDS)
    fresh = "SELECT response FROM responses WHERE id = ? AND owner = ? AND created > ? AND NOT hidden"
    for (response,) in database.query(fresh, *values):
        return dict(json.loads(response))
    raise NotFound(f"There is no stored response {identity!r:.80}.", field)


def input_of(database: Database, identity: str) -> list[Json]:
    """All the items that a response answered."""
    rows = database.query(_CHAIN, identity)
    return [item for items, response in rows for item in (*json.loads(items), *json.loads(response)["output"])]


def remove(database: Database, identity: str) -> None:
    with database.transaction():
        _remove(database, identity)


def _remove(database: Database, identity: str | None) -> None:
    for (response,) in database.query("SELECT response FROM responses WHERE id = ?", identity):
        only_output = json.dumps({"output": json.loads(response).get("output", [])})
        database.query("UPDATE responses SET hidden = 1, response = ? WHERE id = ?", only_output, identity)
    needless = """DELETE FROM responses WHERE id = ? AND hidden
        AND NOT EXISTS (SELECT 1 FROM responses WHERE previous = ?) RETURNING previous, owner, bytes"""
    while rows := database.query(needless, identity, identity):
        [(identity, owner, size)] = rows
        _count(database, owner, -size)


def _count(database: Database, owner: str, more: int) -> int:
    """The bytes of all of an owner's rows."""
    adding = "INSERT INTO response_bytes VALUES (?, ?) ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes"
    [(size,)] = database.query(f"{adding} RETURNING bytes", owner, more)
    return int(size)
