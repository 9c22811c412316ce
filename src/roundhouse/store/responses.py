"""Stored responses, each with its whole conversation, for `previous_response_id`. Each key sees only its own."""

import json
import time
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import NotFound
from roundhouse.store.database import Database

_FRESH = "id = ? AND owner = ? AND created > ?"


def add(database: Database, owner: str, response: dict[str, Any], messages: list[Any]) -> None:
    texts, now = (json.dumps(response), json.dumps(messages)), int(time.time())
    with database.transaction(durable=False):
        [(last, total)] = database.query("SELECT max(rowid), total FROM responses")
        total = (total or 0) + sum(map(len, texts))  # of all that were ever stored, so that none need be added up
        database.query("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", response["id"], owner, now, total, *texts)
        for row, created, before in database.query(
            "SELECT rowid, created, total FROM responses ORDER BY rowid LIMIT 64"
        ):
            if row <= (last or 0) and (
                created <= now - limits.RESPONSE_SECONDS or before < total - limits.RESPONSE_BYTES
            ):
                database.query("DELETE FROM responses WHERE rowid = ?", row)


def find(database: Database, owner: str, identity: str, field: str) -> tuple[dict[str, Any], list[Any]]:
    values = (identity.encode(errors="replace").decode(), owner, time.time() - limits.RESPONSE_SECONDS)
    for response, messages in database.query(f"SELECT response, messages FROM responses WHERE {_FRESH}", *values):
        return json.loads(response), json.loads(messages)
    raise NotFound(f"There is no stored response {identity!r:.80}.", field)


def remove(database: Database, identity: str) -> None:
    database.query("DELETE FROM responses WHERE id = ?", identity)
