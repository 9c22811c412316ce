"""Frees the disk space that no name needs. It removes only what Roundhouse itself wrote or downloaded."""

import contextlib
import json
import secrets
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from roundhouse.core.spec import ModelSpec
from roundhouse.store.database import Database
from roundhouse.store.files import blobs, holds, trees
from roundhouse.store.resolving.model_files import WEIGHTS

_ABANDONED_SECONDS = 3600
_NEEDED = "SELECT spec FROM versions UNION SELECT base FROM jobs WHERE status IN ('queued', 'running', 'paused')"


def digests_of(specs: Iterable[ModelSpec]) -> set[str]:
    return {digest for spec in specs for digest in spec.digests}


def collect(database: Database, among: set[str] | None = None) -> int:
    """Remove the unused files, or only those `among` these, with all that was made from them. Returns the bytes."""
    home, query, trash = database.home, database.query, database.home.path / "trash"
    with database.transaction():  # so that no other process starts to use a file meanwhile
        used = holds.held(database) | digests_of(ModelSpec(**json.loads(spec)) for (spec,) in query(_NEEDED))
        used |= {digest for (files,) in query("SELECT files FROM modules") for digest in json.loads(files).values()}

        def unused(digest: str) -> bool:
            return digest not in used and (among is None or digest in among)

        for source, files in query("SELECT source, files FROM pulls"):
            weights = [digest for name, digest in json.loads(files).items() if name.endswith((*WEIGHTS, ".bin"))]
            if all(map(unused, weights)):
                query("DELETE FROM pulls WHERE source = ?", source)
            else:
                used.update(json.loads(files).values())
        paths = [path for path in home.blobs.glob("sha256-*") if unused(path.name.removeprefix("sha256-"))]
        paths += [path for path in home.aliases.glob("*") if unused(path.name)]
        folders = [folder for folder in home.cache.glob("derived/*") if unused(folder.name) and not folder.is_symlink()]
        paths += [path for folder in folders for path in folder.iterdir()]
        paths += trees.outdated(home, unused)
        if among is None:
            paths += filter(_is_abandoned, home.blobs.glob("*.part"))
        # Deleting gigabytes is slow and this lock stops every writer, so under it files are only moved aside.
        for path in paths:
            with contextlib.suppress(OSError):
                path.replace(trash / secrets.token_hex(8))
        for folder in folders:
            with contextlib.suppress(OSError):
                folder.rmdir()
    freed = sum(map(_remove, sorted(trash.iterdir(), key=Path.is_file)))  # links before what they link to

    def is_needless(digest: str | None) -> bool:
        """A download has no digest if its pull failed."""
        return not blobs.path_of(home, digest).exists() if digest else among is None

    if any(is_needless(digest) for (digest,) in query("SELECT digest FROM downloads")):
        from roundhouse.store.resolving import hub  # slow to import

        freed += hub.forget(database, is_needless)
    return freed


def _is_abandoned(part: Path) -> bool:
    try:
        return time.time() - part.lstat().st_ctime > _ABANDONED_SECONDS
    except FileNotFoundError:  # it has just become a blob
        return False


def _remove(path: Path) -> int:
    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
            return 0
        status = path.lstat()
        path.unlink()
    except OSError:  # on Windows, a file that is still mapped; the next collection gets it
        return 0
    return status.st_size if status.st_nlink == 1 else 0
