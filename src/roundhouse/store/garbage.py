"""Frees the disk space that no name needs. It removes only what Roundhouse itself wrote or downloaded."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

import psutil

from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.files import writer_of
from roundhouse.store import locks, uploads
from roundhouse.store.database import Database
from roundhouse.store.files import blobs, holds, packed, trees
from roundhouse.store.resolving.model_files import WEIGHTS

_DRAFTS = ("*.part", "backups/*.part", "blobs/*.part", "uploads/*.part", "cache/trees/*.part", "cache/derived/*/*.part")
_NEEDED = "SELECT spec FROM versions UNION SELECT base FROM jobs WHERE status IN ('queued', 'running', 'paused')"


def digests_of(specs: Iterable[ModelSpec]) -> set[str]:
    return {digest for spec in specs for digest in spec.digests}


def needed(database: Database) -> tuple[list[ModelSpec], set[str]]:
    """The versions that names and open jobs have, and the digests of their files and of the installed modules'."""
    specs = [ModelSpec(**json.loads(spec)) for (spec,) in database.query(_NEEDED)]
    modules = (json.loads(files).values() for (files,) in database.query("SELECT files FROM modules"))
    return specs, digests_of(specs).union(*modules)


def discard(database: Database, digests: set[str]) -> int:
    """What a change that failed had stored. Downloads stay for another try."""
    pulled = (json.loads(files).values() for (files,) in database.query("SELECT files FROM pulls"))
    return collect(database, digests.difference(*pulled))


def collect(database: Database, among: set[str] | None = None) -> int:
    """Remove the unused files, or only those `among` these, with all that was made from them. Returns the bytes."""
    home, query, trash = database.home, database.query, database.home.path / "trash"
    with database.transaction():  # so that no other process starts to use a file meanwhile
        (specs, used), held = needed(database), holds.held(database)

        def may_go(digest: str) -> bool:
            return digest not in held and (among is None or digest in among)

        def unused(digest: str) -> bool:
            return digest not in used and may_go(digest)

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
        paths += packed.unused(home, {spec.base.version for spec in specs}, may_go)
        if among is None:
            paths += (path for pattern in _DRAFTS for path in home.path.glob(pattern) if _is_abandoned(path))
        # Deleting gigabytes is slow and this lock stops every writer, so under it files are only moved aside.
        for path in paths:
            with contextlib.suppress(OSError):
                path.replace(trash / secrets.token_hex(8))
        for folder in folders:
            with contextlib.suppress(OSError):
                folder.rmdir()
    freed = sum(map(_remove, sorted(trash.iterdir(), key=Path.is_file)))  # links before what they link to
    freed += uploads.expire(database) if among is None else 0

    def is_needless(digest: str | None) -> bool:
        """A download has no digest if its pull failed."""
        return not blobs.path_of(home, digest).exists() if digest else among is None

    if any(is_needless(digest) for (digest,) in query("SELECT digest FROM downloads")):
        from roundhouse.store.resolving import hub  # slow to import

        freed += hub.forget(database, is_needless)
    return freed


def _is_abandoned(draft: Path) -> bool:
    """Its name says which process writes it, or else it is written under a lock."""
    if (writer := writer_of(draft)) is None:
        return not ((lock := draft.with_suffix(".lock")).exists() and locks.is_held(lock))
    try:
        process = psutil.Process(writer)
        return process.status() == psutil.STATUS_ZOMBIE or process.create_time() > draft.lstat().st_ctime + 2
    except psutil.NoSuchProcess:
        return True
    except (psutil.AccessDenied, FileNotFoundError):
        return False


def _remove(path: Path) -> int:
    try:
        if path.is_dir() and not path.is_symlink():
            statuses = (Path(root, name).lstat() for root, _, names in os.walk(path) for name in names)
            size = sum(each.st_size for each in statuses if each.st_nlink == 1)
            shutil.rmtree(path)
            return size
        status = path.lstat()
        path.unlink()
    except OSError:  # on Windows, a file that is still mapped; the next collection gets it
        return 0
    return status.st_size if status.st_nlink == 1 else 0
