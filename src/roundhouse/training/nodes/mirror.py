"""Keeps the server's copy of a job's folder like the one that a trainer writes to.

Changes go in batches, and a batch takes effect only once it is whole. So a checkpoint is there entirely or not at all.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from roundhouse.core.errors import RoundhouseError
from roundhouse.core.system.files import flush_tree, rename

_PIECE = 2**20
_OWN = ("log.txt", "progress.jsonl", "cache")  # each copy has its own

Listing = dict[str, tuple[int, int]]


def listing(folder: Path) -> Listing:
    """Each file's size and time, without drafts."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for names in (folders, files):
            names[:] = [n for n in names if not n.endswith(".part") and (n not in _OWN or parent != str(folder))]
        for path in (Path(parent, name) for name in files):
            with suppress(FileNotFoundError):
                status = path.stat()
                found[path.relative_to(folder).as_posix()] = status.st_size, status.st_mtime_ns
    return found


class Sender:
    def __init__(self, folder: Path, send: Callable[..., None]) -> None:
        self._folder, self._send, self._known = folder, send, listing(folder)

    def send_changes(self) -> bool:
        """False if the trainer changed the folder meanwhile, and nothing took effect."""
        if (now := listing(self._folder)) != listing(self._folder):
            return False
        self._send("begin")
        try:
            for name in (name for name in now if now[name] != self._known.get(name)):
                with (self._folder / name).open("rb") as file:
                    for _ in range(0, max(1, now[name][0]), _PIECE):
                        self._send("append", name, file.read(_PIECE))
        except FileNotFoundError:
            return False
        self._send("commit", sorted(self._known.keys() - now.keys()))
        self._known = now
        return True


class Receiver:
    def __init__(self, folder: Path) -> None:
        self._folder, self._incoming = folder, folder / "incoming.part"

    def begin(self) -> None:
        shutil.rmtree(self._incoming, ignore_errors=True)
        self._incoming.mkdir()

    def append(self, name: str, data: bytes) -> None:
        (path := _inside(self._incoming, name)).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(data)

    def commit(self, removed: Iterable[str]) -> None:
        flush_tree(self._incoming)
        _move_into(self._incoming, self._folder)
        for path in (_inside(self._folder, name) for name in removed):
            path.unlink(missing_ok=True)
            with suppress(OSError):  # at the first that is not empty
                os.removedirs(path.parent)


def _inside(folder: Path, name: str) -> Path:
    if folder.resolve() not in (folder / name).resolve().parents:
        raise RoundhouseError(f"A node sent the file {name!r:.80}, which is outside the job's folder.")
    return folder / name


def _move_into(source: Path, target: Path) -> None:
    for path in list(source.iterdir()):
        if path.is_dir() and (target / path.name).is_dir():
            _move_into(path, target / path.name)
        else:
            rename(path, target / path.name)
    source.rmdir()
