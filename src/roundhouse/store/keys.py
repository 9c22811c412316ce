"""API keys. Only their hashes are stored; they are random and long, so a fast hash is enough."""

import hashlib
import json
import re
import secrets
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from roundhouse.core.checks import check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system.files import flush, replacing
from roundhouse.store.database import Database

Role = Literal["inference", "admin"]

_COLUMNS = "name, hash, role, rate, created, models, tokens_per_day, expires"


@dataclass(frozen=True)
class Key:
    name: str
    hash: bytes = field(repr=False)
    role: Role
    rate: int | None = None  # requests a minute
    created: int = 0
    models: Sequence[str] | None = None  # the only names that it may ask
    tokens_per_day: int | None = None
    expires: int | None = None  # the first second in which it is refused

    @property
    def shown(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "hash"}


def fingerprint(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def create(
    database: Database,
    name: str,
    role: Role,
    rate: int | None,
    models: Sequence[str] | None = None,
    tokens_per_day: int | None = None,
    expires: int | None = None,
) -> str:
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
        raise InvalidRequest("A key's name has up to 64 letters, digits, dots, dashes and @.", "name")
    check_whole("rate", rate, 1, 10**7)
    check_whole("tokens_per_day", tokens_per_day, 1, 10**15)
    if models is not None and role == "admin":
        raise InvalidRequest("An admin key can point any name at any model, so it cannot be limited to some.", "models")
    secret = f"rh-{secrets.token_urlsafe(32)}"
    _close(database)
    try:
        row = (name, fingerprint(secret), role, rate, int(time.time()), models and json.dumps(models))
        database.query(f"INSERT INTO keys ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row, tokens_per_day, expires)
    except sqlite3.IntegrityError:
        raise InvalidRequest(f"There is a key named {name} already. Revoke it first.", "name") from None
    return secret


def read(database: Database) -> list[Key]:
    found = [Key(*row) for row in database.query(f"SELECT {_COLUMNS} FROM keys ORDER BY name")]
    return [replace(each, models=json.loads(str(each.models))) if each.models else each for each in found]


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
