"""Files by digest. A blob never changes, whatever later happens to the file that it came from."""

import hashlib
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path

from roundhouse.core.engine import Report
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Progress
from roundhouse.core.files import replacing
from roundhouse.store.home import Home

_DIGEST = re.compile(r"[0-9a-f]{64}")
_PIECE = 4 * 2**20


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


def add(home: Home, path: Path, report: Report) -> str:
    """Copy a file in, unless it is unchanged since it last was."""
    identity = _identity(path)
    if (known := _recall(home, identity)) and path_of(home, known).exists():
        return known
    hasher, size = hashlib.sha256(), identity[1]
    incoming = home.blobs / f"{secrets.token_hex(8)}.part"
    try:
        with path.open("rb") as source, replacing(incoming) as copy:
            while piece := source.read(_PIECE):
                hasher.update(piece)
                copy.write(piece)
                if size > _PIECE:
                    report(Progress(f"Copying {path.name}", min(size, copy.tell()), size))
        if _identity(path) != identity:
            raise ModelError(f"{path.name} changed while it was being read. Try again once it is written.")
        if not (blob := path_of(home, hasher.hexdigest())).exists():
            incoming.replace(blob)
    finally:
        incoming.unlink(missing_ok=True)
    return _remember(home, identity, hasher.hexdigest())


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
