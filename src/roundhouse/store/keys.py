"""API keys. Only their hashes are stored; they are random and long, so a fast hash is enough."""

import hashlib
import re
import secrets
import sqlite3
import time
from dataclasses import dataclass, field
from typing import Literal

from roundhouse.core.checks import check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system.files import flush, replacing
from roundhouse.store.database import Database

Role = Literal["inference", "admin"]


@dataclass(frozen=True)
class Key:
    name: str
    hash: bytes = field(repr=False)
    role: Role
    rate: int | None = None  # requests a minute
    created: int = 0


def fingerprint(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def create(database: Database, name: str, role: Role, rate: int | None) -> str:
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
        raise InvalidRequest("A key's name has up to 64 letters, digits, dots, dashes and @.", "name")
    check_whole("rate", rate, 1, 10**7)
    secret = f"rh-{secrets.token_urlsafe(32)}"
    _close(database)
    try:
        database.query(
            "INSERT INTO keys VALUES (?, ?, ?, ?, ?)", name, fingerprint(secret), role, rate, int(time.time())
        )
    except sqlite3.IntegrityError:
        raise InvalidRequest(f"There is a key named {name} already. Revoke it first.", "name") from None
    return secret


def read(database: Database) -> list[Key]:
    return [Key(*row) for row in database.query("SELECT name, hash, role, rate, created FROM keys ORDER BY name")]


def revoke(database: Database, name: str) -> None:
    with database.transaction():
        if not database.query("DELETE FROM keys WHERE name = ? RETURNING name", name):
            raise InvalidRequest(f"There is no key named {name}.", "name")
        _close(database)


def open_home(database: Database) -> None:
    if left := read(database):
        raise InvalidRequest(f"Revoke every key first. There is: {', '.join(key.name for key in left[:20])}.")
    database.home.closed.unlink(missing_ok=True)
    flush(database.home.path)


def _close(database: Database) -> None:
    with replacing(database.home.closed):
        pass
