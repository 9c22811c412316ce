"""Uploaded files. Requests name them by id, and the name that a client gave is only ever a label."""

import secrets
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from roundhouse.core.errors import NotFound
from roundhouse.core.system.files import replacing
from roundhouse.store.database import Database


@dataclass(frozen=True)
class Upload:
    id: str
    filename: str
    purpose: str
    bytes: int
    created: int
    expires: int | None = None


_LIVE = "(expires IS NULL OR expires > ?)"


def path_of(database: Database, upload: str) -> Path:
    return database.home.path / "uploads" / upload


def add(
    database: Database,
    content: BinaryIO,
    filename: str,
    purpose: str,
    identity: str | None = None,
    seconds: int | None = None,
) -> Upload:
    """A caller that gives the id can safely add the same file again after a crash."""
    identity = identity or f"file-{secrets.token_hex(12)}"
    with replacing(path_of(database, identity)) as file:
        shutil.copyfileobj(content, file)
        row = (identity, filename, purpose, file.tell(), now := int(time.time()), seconds and now + seconds)
    try:
        database.query("REPLACE INTO uploads VALUES (?, ?, ?, ?, ?, ?)", *row)
    except Exception:
        path_of(database, identity).unlink()
        raise
    return Upload(*row)


def read(database: Database) -> list[Upload]:
    return [
        Upload(*row) for row in database.query(f"SELECT * FROM uploads WHERE {_LIVE} ORDER BY rowid DESC", time.time())
    ]


def find(database: Database, upload: str, field: str = "id") -> Upload:
    for row in database.query(
        f"SELECT * FROM uploads WHERE id = ? AND {_LIVE}", upload.encode(errors="replace").decode(), time.time()
    ):
        return Upload(*row)
    raise NotFound(f"There is no file {upload!r:.80}.", field)


def remove(database: Database, upload: Upload) -> None:
    with database.transaction():
        database.query("DELETE FROM uploads WHERE id = ?", upload.id)
    path_of(database, upload.id).unlink(missing_ok=True)


def expire(database: Database) -> int:
    """Returns the bytes freed."""
    expired = [Upload(*row) for row in database.query(f"SELECT * FROM uploads WHERE NOT {_LIVE}", time.time())]
    for upload in expired:
        remove(database, upload)
    return sum(each.bytes for each in expired)
