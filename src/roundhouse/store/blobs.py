"""Files by digest. A blob never changes, whatever later happens to the file that it came from."""

import hashlib
import os
import re
import secrets
import shutil
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from roundhouse.core.engine import Report
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Progress
from roundhouse.core.files import flush
from roundhouse.store.home import Home

_DIGEST = re.compile(r"[0-9a-f]{64}")
_PIECE = 2**20


def path_of(home: Home, sha256: str) -> Path:
    return home.blobs / f"sha256-{sha256}"


def locate(home: Home, files: Mapping[str, str]) -> dict[str, Path]:
    paths = {name: path_of(home, sha256) for name, sha256 in files.items()}
    for name, path in paths.items():
        if not path.exists():
            raise ModelError(f"The stored copy of {name} is gone. Pull the model again.")
    return paths


def add_from_hub(home: Home, path: Path, report: Report) -> str:
    """Link to a file in the Hugging Face cache, which names its large files by SHA-256 and never rewrites them."""
    target = path.resolve()
    if not _DIGEST.fullmatch(target.name):
        return add(home, path, report)
    blob = path_of(home, target.name)
    home.blobs.mkdir(parents=True, exist_ok=True)
    if not blob.exists():
        blob.unlink(missing_ok=True)  # a link whose target has gone
        for link in (blob.hardlink_to, blob.symlink_to):
            try:
                link(target)
                break
            except FileExistsError:
                break
            except OSError:
                continue
        else:
            return add(home, path, report)
    return target.name


def add(home: Home, path: Path, report: Report, *, wait: bool = True) -> str:
    """Copy a file in, unless it is unchanged since it last was.

    Waiting for the disk takes as long as loading an adapter. Without `wait` the two overlap, and the caller must
    call `sync` before it records the blob anywhere.
    """
    identity = _identity(path)
    if (known := _recall(home, identity)) and path_of(home, known).exists():
        return known
    home.blobs.mkdir(parents=True, exist_ok=True)
    incoming = home.blobs / f"{secrets.token_hex(8)}.part"
    try:
        found = _copy(path, incoming, report)
        if _identity(path) != identity:
            raise ModelError(f"{path.name} changed while it was being read. Try again once it is written.")
        if wait := wait or path_of(home, found).exists():
            flush(incoming)
        incoming.replace(path_of(home, found))  # also mends a blob that lost power before it was ever recorded
    finally:
        incoming.unlink(missing_ok=True)

    def settle() -> None:
        with suppress(OSError):  # `sync` reports it
            sync(home, [found])
            _remember(home, identity, found)

    if wait:
        _remember(home, identity, found)
    else:
        threading.Thread(target=settle).start()
    return found


def sync(home: Home, digests: Iterable[str]) -> None:
    for sha256 in digests:
        with suppress(PermissionError):  # a link into a read-only cache, which was not written here
            flush(path_of(home, sha256))


def _copy(path: Path, target: Path, report: Report) -> str:
    hasher, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as source, target.open("wb") as copy, ThreadPoolExecutor(1) as thread:
        hashing: deque[Future[None]] = deque()
        while piece := source.read(_PIECE):
            hashing.append(thread.submit(hasher.update, piece))
            copy.write(piece)
            if len(hashing) > 4:
                hashing.popleft().result()
            if size > 64 * _PIECE:
                report(Progress(f"Copying {path.name}", min(size, copy.tell()), size))
    return hasher.hexdigest()


def digest(home: Home, path: Path) -> str:
    identity = _identity(path)
    if known := _recall(home, identity):
        return known
    with path.open("rb") as file:
        return _remember(home, identity, hashlib.file_digest(file, "sha256").hexdigest())


def _memo(home: Home, identity: object) -> Path:
    return home.cache / "digests" / hashlib.sha256(repr(identity).encode()).hexdigest()


def _recall(home: Home, identity: object) -> str | None:
    memo = _memo(home, identity)
    return known if memo.exists() and _DIGEST.fullmatch(known := memo.read_text("ascii", "replace")) else None


def _remember(home: Home, identity: object, found: str) -> str:
    memo = _memo(home, identity)
    memo.parent.mkdir(parents=True, exist_ok=True)
    memo.write_text(found)  # a torn one is not recalled
    return found


def _identity(path: Path) -> tuple[str, int, int, int, int]:
    status = path.stat()
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def link_into(home: Home, files: Mapping[str, str], folder: Path, *, copy: bool = False) -> None:
    """Lay a model out under its files' own names, for a library that wants a folder."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, path in locate(home, files).items():
        (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not copy:
            with suppress(OSError):
                target.hardlink_to(path.resolve())
        if not target.exists():
            shutil.copyfile(path, target)
