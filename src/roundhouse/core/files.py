"""Writing files so that neither a crash nor a concurrent start can expose half of one."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Write a draft, which takes the name `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft or _draft_of(path)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """The same for a folder. One that has the name already must be empty."""
    draft = draft or _draft_of(path)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
        for each in filter(Path.is_file, draft.rglob("*")):
            flush(each)
        with suppress(FileNotFoundError):
            path.rmdir()
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")


def flush(path: Path) -> None:
    """Wait until a file is on disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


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
