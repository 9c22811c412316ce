"""Stored responses, each with its whole conversation, for `previous_response_id`. Each key sees only its own."""

import json
import time
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import NotFound
from roundhouse.store.database import Database

_FRESH = "id = ? AND owner = ? AND created > ?"
_DROP = "DELETE FROM responses WHERE rowid IN (SELECT rowid FROM responses {} LIMIT 64)"


def add(database: Database, owner: str, response: dict[str, Any], messages: list[Any]) -> None:
    texts, now = (json.dumps(response), json.dumps(messages)), int(time.time())
    with database.transaction(durable=False):
        [(before,)] = database.query("SELECT max(total) FROM responses WHERE owner = ?", owner)
        total = (before or 0) + sum(map(len, texts))  # of all that its owner ever stored, so that none need be added up
        database.query("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", response["id"], owner, now, total, *texts)
        database.query(_DROP.format("WHERE owner = ? AND total < ?"), owner, total - limits.RESPONSE_BYTES)
        database.query(_DROP.format("ORDER BY rowid") + " AND created <= ?", now - limits.RESPONSE_SECONDS)


def find(database: Database, owner: str, identity: str, field: str) -> tuple[dict[str, Any], list[Any]]:
    values = (identity.encode(errors="replace").decode(), owner, time.time() - limits.RESPONSE_SECONDS)
    for response, messages in database.query(f"SELECT response, messages FROM responses WHERE {_FRESH}", *values):
        return json.loads(response), json.loads(messages)
    raise NotFound(f"There is no stored response {identity!r:.80}.", field)


def remove(database: Database, identity: str) -> None:
    database.query("DELETE FROM responses WHERE id = ?", identity)
