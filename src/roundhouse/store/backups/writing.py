"""Writes a backup of one moment, while servers go on changing the home."""

import json
import os
import shutil
import time
import zipfile
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from roundhouse.core.engine import Report
from roundhouse.core.errors import InvalidRequest, RoundhouseError, is_full
from roundhouse.core.events import Progress
from roundhouse.core.system.files import draft_of, replacing, writing_to
from roundhouse.core.system.release import VERSION
from roundhouse.store import garbage, uploads
from roundhouse.store.backups import FORMAT, MANIFEST
from roundhouse.store.database import Database
from roundhouse.store.files import blobs
from roundhouse.store.files.holds import Hold
from roundhouse.store.home import Home
from roundhouse.store.traffic import Records

_TRIES = 20
_PIECE = 2**20


@dataclass(frozen=True)
class _Moment:
    files: dict[str, Path]  # by their names in the backup
    downloads: dict[str, list[str]]  # the digests of each source that can be downloaded again
    lacking: set[str]  # files that the database names


def write(database: Database, target: Path, report: Report, *, with_downloads: bool = False) -> list[str]:
    """Returns the files that the home has lost or damaged, without which the rest is still worth keeping.

    The database is copied first. If a file that it names goes before it is linked or held, all begins anew.
    """
    if target.is_dir() or (target.exists() and not _is_backup(target)):
        raise InvalidRequest(f"{target} is there already, and is no earlier backup. Choose another name.")
    home, stage, lacking = database.home, Home(draft_of(database.home.path / "backups" / "stage")), set[str]()
    try:
        with Hold(database) as hold:
            for _ in range(_TRIES):
                moment = _freeze(hold, stage, report, with_downloads=with_downloads)
                if moment.lacking <= lacking:
                    break
                lacking = moment.lacking
            else:
                raise RoundhouseError("No backup was written: files kept being removed. Try again.")
            manifest = {"format": FORMAT, "roundhouse": VERSION, "time": int(time.time()), "home": str(home.path)}
            _archive(target, moment.files, manifest | {"downloads": moment.downloads}, report)
            return sorted(moment.lacking)
    except OSError as error:
        if is_full(error):
            raise
        raise RoundhouseError(f"No backup was written: {error.strerror}: {error.filename}.") from None
    finally:
        shutil.rmtree(stage.path, ignore_errors=True)


def _is_backup(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return MANIFEST in archive.namelist()
    return not path.stat().st_size


def _freeze(hold: Hold, stage: Home, report: Report, *, with_downloads: bool) -> _Moment:
    home = hold.home
    shutil.rmtree(stage.path, ignore_errors=True)
    stage.make_private()
    report(Progress("Copying the database", 0, 0))
    hold.database.copy_to(stage.database)
    with closing(Database(stage)) as copy, writing_to(stage.path):
        listed = _listed(copy, home)
        files = {name: stage.path / name for name in listed if _link(home.path / name, stage.path / name)}
        lacking = (listed | _listed(copy, home)) - files.keys()  # a checkpoint may have replaced another meanwhile
        digests = garbage.needed(copy)[1]
        downloads = {} if with_downloads else _downloads(copy, home, digests)
        hold.keep(kept := digests.difference(*downloads.values()))
        copy.query("DELETE FROM holds")
        copy.query("DELETE FROM downloads")  # which are of this machine's Hugging Face cache
    report(Progress("Checking the stored files", 0, 0))
    whole = {each for each in kept if blobs.is_intact(home, each)}
    lacking |= {f"blobs/sha256-{each}" for each in kept - whole}
    own = [*(blobs.path_of(home, each) for each in whole), *home.path.glob("*.toml"), *home.path.glob("closed")]
    own += (home.aliases / each for each in whole if blobs.sha256_of(home, each) != each)
    files |= {path.relative_to(home.path).as_posix(): path for path in own}
    if (traffic := Records(home, "")).exists:
        with closing(traffic.database) as records:
            records.copy_to(stage.traffic)
        files[stage.traffic.name] = stage.traffic
    return _Moment(files | {stage.database.name: stage.database}, downloads, lacking)


def _downloads(copy: Database, home: Home, needed: set[str]) -> dict[str, list[str]]:
    """Each by its commit. A blob with an alias would come back under another name."""
    pulls = {}
    for source, files, commit in copy.query("SELECT source, files, commit_hash FROM pulls WHERE commit_hash != ''"):
        if digests := sorted(
            each for each in needed & {*json.loads(files).values()} if blobs.sha256_of(home, each) == each
        ):
            pulls[f"{source.partition('@')[0]}@{commit}"] = digests
    return pulls


def _listed(copy: Database, home: Home) -> set[str]:
    """What uploads, batches and jobs have on disk: without drafts, and a job's base, which each run lays out again."""
    names = {f"uploads/{each.id}" for each in uploads.read(copy)}
    open_batches = "SELECT id FROM batches WHERE json_extract(record, '$.status') IN ('validating', 'in_progress')"
    names |= {f"batches/{batch}.jsonl" for (batch,) in copy.query(open_batches)}
    for (job,) in copy.query("SELECT id FROM jobs"):
        if not (top := home.path / "jobs" / job).exists():
            names.add(f"jobs/{job}")
        for parent, folders, files in os.walk(top):
            folders[:] = [each for each in folders if not each.endswith(".part") and Path(parent, each) != top / "base"]
            inside = Path(parent).relative_to(home.path).as_posix()
            names |= {f"{inside}/{each}" for each in files if not each.endswith(".part")}
    return names


def _link(path: Path, link: Path) -> bool:
    """A link keeps a file whatever then becomes of its name. False if that is gone."""
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        try:
            link.hardlink_to(path.resolve())
        except OSError:
            shutil.copyfile(path, link)
    return link.exists()


def _archive(target: Path, files: Mapping[str, Path], manifest: Mapping[str, object], report: Report) -> None:
    """Only the database is compressed: weights hardly can be."""
    done, total = 0, sum(path.stat().st_size for path in files.values())
    with replacing(target) as file, zipfile.ZipFile(file, "w") as archive:
        os.chmod(file.name, 0o600)
        archive.writestr(MANIFEST, json.dumps(manifest, indent=1))
        for name, path in files.items():
            entry = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
            entry.compress_type = zipfile.ZIP_DEFLATED if name.endswith(".db") else zipfile.ZIP_STORED
            with path.open("rb") as source, archive.open(entry, "w", force_zip64=True) as member:
                while piece := source.read(_PIECE):
                    member.write(piece)
                    report(Progress("Writing the backup", min(total, done := done + len(piece)), total))
