"""Installed modules: users' code, found as `name` or `name==version`."""

import json
import re
import time
from dataclasses import dataclass
from pathlib import Path

from roundhouse.core.engine import Report
from roundhouse.core.environments import LOCK
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.store.database import Database
from roundhouse.store.files import blobs, trees
from roundhouse.store.files.holds import Hold
from roundhouse.store.home import Home
from roundhouse.store.resolving import requirements
from roundhouse.store.resolving.model_files import all_files

REFERENCE = re.compile(r"(?P<name>\w[\w.-]{0,99})(?:==(?P<version>\w[\w.+!-]{0,63}))?", re.ASCII)


@dataclass(frozen=True)
class Installed:
    name: str
    version: str
    summary: str
    files: dict[str, str]
    created: int

    def folder(self, home: Home) -> Path:
        return trees.folder_of(home, self.files) / next(iter(self.files)).partition("/")[0]


def store_folder(hold: Hold, folder: Path, report: Report, *, refresh: bool = False) -> dict[str, str]:
    """The files' names begin with the folder's own, since a module may import itself by it."""
    if not (folder / "module.py").is_file():
        raise ModelError(f"{folder} is not a folder with a module.py.")
    files = store_code(hold, folder / "module.py", all_files(folder), report, refresh=refresh)
    return {f"{folder.resolve().name}/{name}": digest for name, digest in files.items()}


def store_code(hold: Hold, script: Path, names: list[str], report: Report, *, refresh: bool) -> dict[str, str]:
    """These files beside a module's or a pipeline's script, and the resolved list of its packages."""
    lock = requirements.locked(hold.home, script, report, refresh=refresh)
    paths = {name: script.parent / name for name in names} | ({LOCK: lock} if lock else {})
    return {name: blobs.add(hold, path, report) for name, path in paths.items()}


def install(database: Database, name: str, version: str, summary: str, files: dict[str, str]) -> Installed:
    """A version never changes, so installing it again needs the same files."""
    if not REFERENCE.fullmatch(f"{name}=={version}"):
        raise InvalidRequest(
            f"{name!r:.110} and {version!r:.70} cannot be a module's name and version: use letters, digits, dots, "
            "dashes and underscores."
        )
    now = int(time.time())
    with database.transaction():
        for known in (each for each in read(database) if (each.name, each.version) == (name, version)):
            if differing := sorted(path for path, _ in _contents(known.files) ^ _contents(files)):
                raise InvalidRequest(
                    f"{name}=={version} is installed already, and differs from this folder in {differing[0]}. "
                    f"Give the module a new version, or first run: roundhouse uninstall {name}=={version}"
                )
            return known
        database.query("INSERT INTO modules VALUES (?, ?, ?, ?, ?)", name, version, summary, json.dumps(files), now)
    return Installed(name, version, summary, files, now)


def _contents(files: dict[str, str]) -> set[tuple[str, str]]:
    """Whatever the folder was called, and whatever its packages resolve to today."""
    return {(name.partition("/")[2], digest) for name, digest in files.items() if not name.endswith(LOCK)}


def read(database: Database) -> list[Installed]:
    """By name, and each name's newest version last."""
    rows = database.query("SELECT name, version, summary, files, created FROM modules")
    found = [Installed(*head, json.loads(files), created) for *head, files, created in rows]  # type: ignore
    return sorted(found, key=lambda each: (each.name, _order(each.version)))


def matching(database: Database, reference: str) -> list[Installed]:
    """Empty if no module has the name; an error if only the version is missing."""
    if not (match := REFERENCE.fullmatch(reference)):
        return []
    versions = [each for each in read(database) if each.name == match["name"]]
    found = [each for each in versions if match["version"] in (None, each.version)]
    if match["version"] and not found:
        there = f"There is {', '.join(each.version for each in versions)}." if versions else ""
        raise ModelError(f"The module {reference} is not installed. {there or 'Run: roundhouse install FOLDER'}")
    return found


def remove(database: Database, module: Installed) -> None:
    database.query("DELETE FROM modules WHERE name = ? AND version = ?", module.name, module.version)


def _order(version: str) -> tuple[int, object]:
    from packaging.version import InvalidVersion, Version

    try:
        return 1, Version(version)
    except InvalidVersion:
        return 0, version
