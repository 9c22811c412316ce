"""Frees the disk space that no name needs. It removes only what Roundhouse itself wrote or downloaded."""

import contextlib
import json
import secrets
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from roundhouse.core.spec import ModelSpec
from roundhouse.store import trees
from roundhouse.store.database import Database
from roundhouse.store.instance import running_instances
from roundhouse.store.layout import WEIGHTS

_ABANDONED_SECONDS = 3600
_NEEDED = "SELECT spec FROM versions UNION SELECT base FROM jobs WHERE status IN ('queued', 'running')"


def digests_of(specs: Iterable[ModelSpec]) -> set[str]:
    return {digest for spec in specs for files in (spec.files, spec.adapter or {}) for digest in files.values()}


def collect(database: Database, among: set[str] | None = None) -> int:
    """Remove the unused files, or only those `among` these, with all that was made from them. Returns the bytes."""
    home, query, trash = database.home, database.query, database.home.path / "trash"
    with database.transaction():  # so that no other server starts to use a file meanwhile
        holds = query("SELECT instance, digest FROM holds")
        running = running_instances(database, (instance for instance, _ in holds))
        used = digests_of(ModelSpec(**json.loads(spec)) for (spec,) in query(_NEEDED))
        used |= {digest for instance, digest in holds if instance in running}
        used |= {digest for (files,) in query("SELECT files FROM modules") for digest in json.loads(files).values()}

        def unused(digest: str) -> bool:
            return digest not in used and (among is None or digest in among)

        gone, kept = set[str | None](), set[str | None]()
        for source, files, revision in query("SELECT source, files, revision FROM pulls"):
            weights = [digest for name, digest in json.loads(files).items() if name.endswith((*WEIGHTS, ".bin"))]
            if all(map(unused, weights)):
                query("DELETE FROM pulls WHERE source = ?", source)
                gone.add(revision)
            else:
                used.update(json.loads(files).values())
                kept.add(revision)
        paths = [path for path in home.blobs.glob("sha256-*") if unused(path.name.removeprefix("sha256-"))]
        folders = [folder for folder in home.cache.glob("derived/*") if unused(folder.name) and not folder.is_symlink()]
        paths += [path for folder in folders for path in folder.iterdir()]
        paths += trees.outdated(home, unused)
        if among is None:
            paths += [
                path for path in home.blobs.glob("*.part") if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS
            ]
        # Deleting gigabytes is slow and this lock stops every writer, so under it files are only moved aside.
        trash.mkdir(exist_ok=True)
        for path in paths:
            with contextlib.suppress(OSError):
                path.replace(trash / secrets.token_hex(8))
        for folder in folders:
            with contextlib.suppress(OSError):
                folder.rmdir()
    freed = sum(map(_remove, sorted(trash.iterdir(), key=Path.is_file)))  # links before what they link to
    if revisions := [revision for revision in gone - kept if revision]:
        from roundhouse.store import hub  # slow to import

        freed += hub.forget(revisions, home.blobs)
    return freed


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
