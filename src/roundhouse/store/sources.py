"""From a source, as a user writes it, to stored files."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from roundhouse.core.engine import Report
from roundhouse.core.errors import ModelError
from roundhouse.store import blobs
from roundhouse.store.database import Database
from roundhouse.store.layout import ADAPTER_CONFIG, model_files

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?", re.ASCII)

Files = dict[str, str]


@dataclass(frozen=True)
class Resolved:
    source: str
    files: Files
    adapter_source: str | None = None
    adapter: Files | None = None


def default_name(source: str) -> str:
    hub_id = _hub_id(source)
    return hub_id["repository"] if hub_id else os.path.basename(os.path.abspath(os.path.expanduser(source)))


def anchored(source: str, folder: Path | None = None) -> str:
    """A local source as an absolute path, so that it means the same to a process with another working folder."""
    path = os.path.join(folder or "", os.path.expanduser(source))
    return os.path.realpath(path) if source and os.path.exists(path) else source


def resolve(
    database: Database,
    source: str,
    adapter: str | None,
    report: Report,
    *,
    refresh: bool = False,
    known: Files | None = None,
) -> Resolved:
    """Once pulled, a hub model needs no network until `refresh`. An adapter alone brings the base that it names."""
    store = cache(partial(_store_whole, database, report=report, refresh=refresh))
    files = known or store(source)
    if ADAPTER_CONFIG in files:
        base = _named_base(database, files)
        if adapter or not base:
            raise ModelError(f"{source} is an adapter. Give its base as the source, and it as the adapter.")
        source, adapter, files = base, source, store(base)
    if ADAPTER_CONFIG in files:
        raise ModelError(f"The base of {adapter}, {source}, is an adapter itself.")
    if adapter is None:
        return Resolved(source, files)
    adapter_files = store(adapter)
    if ADAPTER_CONFIG not in adapter_files:
        raise ModelError(f"{adapter} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter.")
    if (base := _named_base(database, adapter_files)) and _is_another(database, base, source, files):
        raise ModelError(f"The adapter is for another base: its {ADAPTER_CONFIG} names {base}, not {source}.")
    return Resolved(source, files, adapter, adapter_files)


def commit_of(database: Database, files: Mapping[str, str]) -> str | None:
    """The hub's name for these files, if they came from there."""
    rows = database.query("SELECT files, commit_hash FROM pulls")
    return next((commit for pulled, commit in rows if json.loads(pulled) == files), None)


def _named_base(database: Database, files: Files) -> str | None:
    try:
        base = json.loads(blobs.locate(database.home, files)[ADAPTER_CONFIG].read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None  # the engine says what is wrong with the file
    return base if isinstance(base, str) else None


def _is_another(database: Database, named: str, source: str, files: Files) -> bool:
    """Whether it is certain that `named` is not this base. Otherwise only the tensors' shapes can tell."""
    if named == source:
        return False
    theirs, ours = _hub_id(named), _hub_id(source)
    if theirs and ours and theirs["repository"].split("/")[1].lower() == ours["repository"].split("/")[1].lower():
        return False  # the same model, perhaps from a mirror
    weights = {digest for name, digest in files.items() if name.endswith(".safetensors")}
    if _is_local(named):
        known = {blobs.digest(database.home, path) for path in Path(named).expanduser().glob("model*.safetensors")}
    else:
        known = set((_pulled(database, named) or {}).values())
    return not weights <= known if known else bool(theirs and ours)


def _store_whole(database: Database, source: str, report: Report, refresh: bool) -> Files:
    files = _store(database, source, report, refresh)
    if all(blobs.path_of(database.home, digest).exists() for digest in files.values()):
        return files
    return _store(database, source, report, False)  # a collection ran meanwhile, and nothing held the first files yet


def _store(database: Database, source: str, report: Report, refresh: bool) -> Files:
    try:
        if hub_id := _hub_id(source):
            return (not refresh and _pulled(database, source)) or _pull(database, hub_id, report)
        if not _is_local(source):
            raise ModelError(f"{source!r:.300} is neither a folder nor a Hugging Face id such as org/name[@revision].")
        folder = Path(source).expanduser()
        if not folder.is_dir():
            raise ModelError(f"{source} is a file. Name the folder that holds config.json and the safetensors files.")
        present = {path.name for path in folder.iterdir() if path.is_file()}
        names = model_files(source, present, folder.joinpath)
        wait = ADAPTER_CONFIG not in names
        return {name: blobs.add(database.home, folder / name, report, wait=wait) for name in names}
    except OSError as error:
        raise ModelError(f"{source} could not be stored: {error.strerror or error}.") from error


def _hub_id(source: str) -> re.Match[str] | None:
    return None if _is_local(source) else _HUB_ID.fullmatch(source)


def _is_local(source: str) -> bool:
    return os.path.exists(os.path.expanduser(source))


def _pull(database: Database, hub_id: re.Match[str], report: Report) -> Files:
    from roundhouse.store import hub  # slow to import

    paths, ours = hub.download(hub_id["repository"], hub_id["revision"], report)
    commit = next(iter(paths.values())).parent.name
    revision = commit if ours else None
    files = {name: blobs.add_from_hub(database.home, path, report) for name, path in paths.items()}
    with database.transaction():
        for old_files, old_revision in database.query("SELECT files, revision FROM pulls WHERE source = ?", hub_id[0]):
            if json.loads(old_files) == files:
                revision = revision or old_revision
            elif old_revision:  # keep it known, so that it can be removed once no version uses it
                pinned = f"{hub_id['repository']}@{old_revision}"
                database.query("REPLACE INTO pulls VALUES (?, ?, ?, ?)", pinned, old_files, old_revision, old_revision)
        database.query("REPLACE INTO pulls VALUES (?, ?, ?, ?)", hub_id[0], json.dumps(files), revision, commit)
    return files


def _pulled(database: Database, source: str) -> Files | None:
    for (text,) in database.query("SELECT files FROM pulls WHERE source = ?", source):
        files: Files = json.loads(text)
        if all(blobs.path_of(database.home, digest).exists() for digest in files.values()):
            return files
    return None
