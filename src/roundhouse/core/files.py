"""Writing files so that neither a crash nor a concurrent start can expose half of one."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Write a draft, which takes the name `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft or path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
