"""Writing files so that neither a crash, a power cut nor a concurrent start can expose half of one, or lose it."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from roundhouse.core.errors import RoundhouseError, is_full

_FLUSHES_AT_ONCE = 16  # a file system commits those that wait together


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Write a draft, which takes the name `path` only once it is whole and on disk."""
    make_folder(path.parent)
    draft = draft or draft_of(path)
    try:
        with writing_to(path.parent), draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """The same for a folder. One that has the name already must be empty."""
    draft = draft or draft_of(path)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing_to(path.parent):
            make_folder(draft)
            yield draft
            flush_tree(draft)
        with suppress(FileNotFoundError):
            path.rmdir()
        rename(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """A write to a full disk fails without saying where. This names the folder."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RoundhouseError) or not (is_full(error) or has_no_room(folder)):
            raise
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from error


def has_no_room(folder: Path) -> bool:
    return folder.is_dir() and shutil.disk_usage(folder).free < 2**18


def draft_of(path: Path) -> Path:
    """Its name says which process writes it, so `prune` can tell once that is gone."""
    return path.with_name(f"{path.name}.{os.getpid()}-{secrets.token_hex(4)}.part")


def writer_of(draft: Path) -> int | None:
    return int(found[1]) if (found := re.search(r"\.(\d{1,9})-[0-9a-f]{8}\.part$", draft.name)) else None


def rename(source: Path, target: Path) -> None:
    """A name is a part of its folder, so it outlasts a power cut only once that is on disk."""
    source.replace(target)
    flush(target.parent)


def make_folder(path: Path) -> None:
    """With its parents, each of them on disk."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        flush(path.parent)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on disk."""
    windows = os.name == "nt"  # which flushes only what is open for writing, and cannot open a folder
    if not (windows and path.is_dir()):
        descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def flush_tree(folder: Path) -> None:
    with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as threads:
        paths = [folder, *(each for each in folder.rglob("*") if each.is_file() or each.is_dir())]
        shares = [paths[start::_FLUSHES_AT_ONCE] for start in range(min(len(paths), _FLUSHES_AT_ONCE))]
        list(threads.map(lambda share: list(map(flush, share)), shares))


def build_once(path: Path, is_whole: Callable[[Path], bool], write: Callable[[BinaryIO], None]) -> Path:
    """Make a cached file unless it is there. Of several processes that want it, one writes and the others wait."""
    if path.exists() and is_whole(path):
        return path
    from filelock import FileLock  # slow to import, and a warm start never needs it

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f"{path.name}.lock")):
        if not (path.exists() and is_whole(path)):
            # Under the lock the draft's name can be fixed, so a killed writer's draft is reused, not left behind.
            with replacing(path, path.with_name(f"{path.name}.part")) as file:
                write(file)
    return path


def walk(folder: Path, left_out: tuple[str, ...] = (".",)) -> Iterator[Path]:
    """Its files in order, through links too, but not round a loop. `left_out` are the beginnings of names."""

    def below(here: Path, above: frozenset[Path]) -> Iterator[Path]:
        if (real := here.resolve()) not in above:
            entries = [here / name for name in sorted(os.listdir(here)) if not name.startswith(left_out)]
            folders = {each: None for each in entries if os.path.isdir(each)}
            yield from (each for each in entries if each not in folders)
            for each in folders:
                yield from below(each, above | {real})

    return below(folder, frozenset(folder.resolve().parents))
