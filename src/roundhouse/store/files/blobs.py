"""Files by digest. A blob never changes, whatever later happens to the file that it came from."""

import hashlib
import os
import re
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from roundhouse.core.engine import Report
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.events import Progress
from roundhouse.core.system.files import draft_of, flush, make_folder, replacing, writing_to
from roundhouse.store.home import Home

if TYPE_CHECKING:  # workers read blobs, and need no database
    from roundhouse.store.files.holds import Hold

_DIGEST = re.compile(r"[0-9a-f]{64}")
_PIECE = 2**20
_SMALL = 4 * 2**20  # bytes that are hashed in a few milliseconds, and so at every use

_Told = Callable[[int, int], None] | None  # how many bytes of how many have been read


def path_of(home: Home, sha256: str) -> Path:
    return home.blobs / f"sha256-{sha256}"


def locate(home: Home, files: Mapping[str, str]) -> dict[str, Path]:
    paths = {name: path_of(home, sha256) for name, sha256 in files.items()}
    for name, path in paths.items():
        if not path.exists():
            raise ModelError(f"The stored copy of {name} is gone. Pull the model again.")
    return paths


def verified(
    home: Home, files: Mapping[str, str], *, reread: bool = False, report: Report | None = None
) -> dict[str, Path]:
    """The same, for files that are about to be read."""
    paths = locate(home, files)
    for name, sha256 in files.items():
        if not is_intact(home, sha256, reread=reread, told=_telling(report, name)):
            raise ModelError(
                f"The stored copy of {name} is damaged: it no longer has its SHA-256. "
                "Pull the model again, or swap to its source."
            )
    return paths


def is_intact(home: Home, sha256: str, *, reread: bool = False, told: _Told = None) -> bool:
    """Without `reread`, a large blob is read only if the file system has noted a change since it last was."""
    path = path_of(home, sha256)
    if not path.exists():
        return False
    small, alias = path.stat().st_size <= _SMALL, home.aliases / sha256
    found = digest(home, path, reread=reread or small, told=None if small else told)
    if found == sha256 or not alias.exists():
        return found == sha256
    if not alias.stat().st_size:
        with replacing(alias) as file:
            file.write(found.encode())
    return alias.read_bytes() == found.encode()


def sha256_of(home: Home, name: str) -> str:
    """What a blob's content must hash to: its name, unless that is an alias."""
    alias = home.aliases / name
    return (alias.read_text() or name) if alias.exists() and is_intact(home, name) else name


def add_from_hub(hold: "Hold", path: Path, report: Report) -> str | None:
    """Link to a file in the Hugging Face cache, which names its large files by SHA-256 and never rewrites them.

    None if that file is damaged.
    """
    # Only the first link has that name. It may lead on to a file that several repositories share.
    sha256 = path.readlink().name if path.is_symlink() else ""
    return link(hold, path, sha256, report) if _DIGEST.fullmatch(sha256) else add(hold, path, report)


def link(hold: "Hold", path: Path, sha256: str | None, report: Report) -> str | None:
    """Store a file without copying it, if a link will do. None if it does not have the `sha256` that is given."""
    home, told = hold.home, _telling(report, path.name)
    identity = _identity(path)
    hold.keep([known := sha256 or digest(home, path, told=told)])
    if is_intact(home, known):
        return known
    make_folder(home.blobs)
    incoming, was_read = draft_of(home.blobs / "new"), not sha256 and _identity(path) == identity
    for make in (incoming.hardlink_to, incoming.symlink_to):
        with suppress(OSError):
            make(path.resolve())
            break
    else:
        return known if add(hold, path, report) == known else None
    try:
        incoming.replace(path_of(home, known))
    finally:
        incoming.unlink(missing_ok=True)  # a rename onto another name of the same file leaves both
    sync(home, [known])
    for each in (path, path_of(home, known)) if was_read else ():  # to the file system, a new link is a change
        _remember(home, _identity(each), known)
    return known if is_intact(home, known, told=told) else None


@contextmanager
def receiving(home: Home, sha256: str) -> Iterator[Callable[[bytes], None]]:
    """Gives the function that takes a file's pieces. It is stored if they have that digest."""
    make_folder(home.blobs)
    incoming, hasher = draft_of(home.blobs / "new"), hashlib.sha256()
    try:
        with writing_to(home.blobs), incoming.open("wb") as file:

            def write(piece: bytes) -> None:
                hasher.update(piece)
                file.write(piece)

            yield write
        if hasher.hexdigest() != sha256:
            raise InvalidRequest(f"The file has the SHA-256 {hasher.hexdigest()}, not {sha256}.", "digest")
        flush(incoming)
        incoming.replace(path_of(home, sha256))
    finally:
        incoming.unlink(missing_ok=True)
    sync(home, [sha256])
    _remember(home, _identity(path_of(home, sha256)), sha256)


def read_digest(field: str, text: object) -> str:
    """With or without `sha256:` before it."""
    if not _DIGEST.fullmatch(found := re.sub(r"^sha256[:-]", "", str(text).lower())):
        raise InvalidRequest(f"{field} must be 'sha256:' and 64 hexadecimal digits, not {text!r:.100}.", field)
    return found


def add(hold: "Hold", path: Path, report: Report, *, wait: bool = True) -> str:
    """Copy a file in, unless it is unchanged since it last was.

    Waiting for the disk takes as long as loading an adapter. Without `wait` the two overlap, and the caller must
    call `sync` before it records the blob anywhere.
    """
    home, identity = hold.home, _identity(path)
    if known := _recall(home, identity):
        hold.keep([known])
        if is_intact(home, known):
            return known
    make_folder(home.blobs)
    incoming = draft_of(home.blobs / "new")
    try:
        found = _copy(path, incoming, report)
        if _identity(path) != identity:
            raise ModelError(f"{path.name} changed while it was being read. Try again once it is written.")
        hold.keep([found])
        if wait := wait or path_of(home, found).exists():
            flush(incoming)
        incoming.replace(path_of(home, found))  # also mends a damaged blob
    finally:
        incoming.unlink(missing_ok=True)
    stored = _identity(path_of(home, found))

    def settle() -> None:
        sync(home, [found])
        for each in (identity, stored):
            _remember(home, each, found)

    def settle_quietly() -> None:
        with suppress(OSError):  # the caller's `sync` reports it
            settle()

    settle() if wait else threading.Thread(target=settle_quietly).start()
    return found


def sync(home: Home, digests: Iterable[str]) -> None:
    """Wait until these blobs, and their names, are on disk."""
    paths = [path_of(home, sha256) for sha256 in digests]
    for path in (*paths, home.blobs) if paths else ():
        with suppress(PermissionError):  # a link into a read-only cache, which was not written here
            flush(path)


def _copy(path: Path, target: Path, report: Report) -> str:
    hasher, size = hashlib.sha256(), path.stat().st_size
    with (
        writing_to(target.parent),
        path.open("rb") as source,
        target.open("wb") as copy,
        ThreadPoolExecutor(1) as thread,
    ):
        hashing: deque[Future[None]] = deque()
        while piece := source.read(_PIECE):
            hashing.append(thread.submit(hasher.update, piece))
            copy.write(piece)
            if len(hashing) > 4:
                hashing.popleft().result()
            if size > 64 * _PIECE:
                report(Progress(f"Copying {path.name}", min(size, copy.tell()), size))
    return hasher.hexdigest()


def digest(home: Home, path: Path, *, reread: bool = False, told: _Told = None) -> str:
    identity = _identity(path)
    known = _recall(home, identity)
    if known and not reread:
        return known
    hasher, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while piece := file.read(_PIECE):
            hasher.update(piece)
            if told and size > 64 * _PIECE:
                told(min(size, file.tell()), size)
    found = hasher.hexdigest()
    return found if found == known else _remember(home, identity, found)


def _telling(report: Report | None, name: str) -> _Told:
    return (lambda done, total: report(Progress(f"Checking {name}", done, total))) if report else None


def _memo(home: Home, identity: object) -> Path:
    return home.cache / "digests" / hashlib.sha256(repr(identity).encode()).hexdigest()


def _recall(home: Home, identity: object) -> str | None:
    memo = _memo(home, identity)
    return known if memo.exists() and _DIGEST.fullmatch(known := memo.read_text("ascii", "replace")) else None


def _remember(home: Home, identity: object, found: str) -> str:
    memo = _memo(home, identity)
    with suppress(OSError):  # a full disk must not keep a model from loading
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
    for name, path in verified(home, files).items():
        (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not copy:
            with suppress(OSError):
                known = digest(home, path)
                target.hardlink_to(path.resolve())
                _remember(home, _identity(path), known)  # to the file system, a new link is a change
        if not target.exists():
            shutil.copyfile(path, target)
