"""Locks that say who is running. The system drops one when its holder dies, however it dies."""

from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


def take(path: Path) -> BaseFileLock | None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=0.2, poll_interval=0.01)  # long enough to outlast another process's `is_held`
    except Timeout:
        return None
    return lock


def is_held(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True
