"""Brings a backup into an empty home: all of it or nothing, and then what has to be downloaded."""

import json
import re
import shutil
import zipfile
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any

from roundhouse.core.engine import Report
from roundhouse.core.errors import DiskFull, InvalidRequest, ModelError, RoundhouseError, is_full
from roundhouse.core.events import Progress
from roundhouse.core.system.files import draft_of, flush_tree, make_folder, rename, writing_to
from roundhouse.store import daemon, locks
from roundhouse.store.backups import FOLDERS, FORMAT, MANIFEST
from roundhouse.store.database import Database
from roundhouse.store.files import blobs
from roundhouse.store.files.holds import Hold
from roundhouse.store.home import Home
from roundhouse.store.resolving import sources

_MEMBER = re.compile(
    rf"(roundhouse|traffic)\.db|closed|[^/\\]+\.toml|blobs/(sha256-|aliases/)[0-9a-f]{{64}}|({'|'.join(FOLDERS)})(/(?!\.\.?(/|$))[^/\\]+)+"
)
_TABLES = ("names", "keys", "jobs", "uploads", "batches", "responses", "modules", "usage")
_PIECE = 2**20


def restore(home: Home, file: Path, report: Report) -> dict[str, str]:
    """Returns the sources that could not be downloaded, each with the cause."""
    _check_empty(home)
    stage = Home(draft_of(home.path / "backups" / "stage"))
    if not (lock := locks.take(home.instance_lock("default"))):
        raise RoundhouseError(f"Another command is at work in {home.path}. Try again when it has ended.")
    try:
        manifest = _unpack(file, stage, report)
        try:
            Database(stage).close()
        except RoundhouseError as error:
            raise InvalidRequest(f"{file} cannot be restored: {error}") from None
        for config in stage.path.glob("jobs/*/job.toml"):  # a script's has its folder
            old, new = (
                json.dumps(str(Path(each, "jobs")), ensure_ascii=False)[:-1] for each in (manifest["home"], home.path)
            )
            config.write_text(config.read_text("utf-8").replace(old, new), "utf-8")
        flush_tree(stage.path)
        _move_in(stage, home)
    finally:
        shutil.rmtree(stage.path, ignore_errors=True)
        lock.release()
    with closing(Database(home)) as database, Hold(database) as hold:
        causes = {source: _download(hold, source, digests, report) for source, digests in manifest["downloads"].items()}
    return {source: cause for source, cause in causes.items() if cause}


def _check_empty(home: Home) -> None:
    if ports := daemon.running_ports(home):
        raise InvalidRequest(f"A server runs in {home.path}, on port {ports[0]}. Stop it first.")
    with closing(Database(home)) as database:
        held = [table for table in _TABLES if database.query(f"SELECT 1 FROM {table} LIMIT 1")]
        if held := held + ["traffic"] * home.traffic.exists():
            raise InvalidRequest(
                f"{home.path} is not empty: it has {', '.join(held)}. Set ROUNDHOUSE_HOME to a new folder."
            )


def _unpack(file: Path, stage: Home, report: Report) -> dict[str, Any]:
    """The archive has a checksum of each file."""
    try:
        with writing_to(stage.path.parent), zipfile.ZipFile(file) as archive:
            manifest = dict(json.loads(archive.read(MANIFEST)))
            if manifest["format"] != FORMAT:
                raise InvalidRequest(f"{file} was written by a newer Roundhouse. Upgrade, and try again.")
            archive.getinfo(stage.database.name)
            entries = [each for each in archive.infolist() if each.filename != MANIFEST and not each.is_dir()]
            done, total = 0, sum(each.file_size for each in entries)
            if total > shutil.disk_usage(stage.path.parent).free:
                raise DiskFull.under(stage.path.parents[1])
            for entry in entries:
                if not _MEMBER.fullmatch(entry.filename):
                    raise InvalidRequest(f"{file} has {entry.filename!r:.200}, which no backup has.")
                (path := stage.path / entry.filename).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(entry) as member, path.open("wb") as copy:
                    while piece := member.read(_PIECE):
                        copy.write(piece)
                        report(Progress("Reading the backup", done := done + len(piece), total))
            return manifest
    except InvalidRequest:
        raise
    except OSError as error:
        if is_full(error):
            raise
        raise InvalidRequest(f"{file} cannot be read: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise InvalidRequest(f"{file} is damaged, or is no backup of Roundhouse: {error!s:.200}") from None


def _move_in(stage: Home, home: Home) -> None:
    """The database goes last. Until then the home is as good as empty, and restoring can begin again."""
    for path in [each for each in stage.path.rglob("*") if each.is_file()]:
        name = path.relative_to(stage.path)
        is_own_config = name.suffix == ".toml" and len(name.parts) == 1 and (home.path / name).exists()
        if _MEMBER.fullmatch(name.as_posix()) and path != stage.database and not is_own_config:
            make_folder((home.path / name).parent)
            rename(path, home.path / name)
    for journal in home.path.glob(f"{home.database.name}-*"):
        journal.unlink()
    rename(stage.database, home.database)


def _download(hold: Hold, source: str, digests: list[str], report: Report) -> str | None:
    try:
        sources.store_files(hold, source, report)
    except (ModelError, DiskFull) as error:
        return error.message
    whole = all(blobs.is_intact(hold.home, each) for each in digests)
    return None if whole else f"{source} now has other files than it had."
