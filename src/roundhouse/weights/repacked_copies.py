"""Which GGUF files get a repacked copy on disk. With one a load is quicker, but the model takes twice the disk."""

import shutil
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from roundhouse.core import limits

PREFIX = "repacked-"


@cache  # a worker's plan and its load must agree
def has_room(path: Path, size: int) -> bool:
    """Copies give way only once they are stale: models that take turns would otherwise be written again each time."""
    with suppress(OSError):
        if path.exists():
            path.touch()
            return True
        path.parent.mkdir(parents=True, exist_ok=True)
        others = {
            each: each.stat() for each in path.parents[1].glob(f"*/{PREFIX}*") if not each.name.startswith(path.name)
        }
        stale = [each for each, status in others.items() if time.time() - status.st_mtime > limits.REPACKED_SECONDS]
        room = limits.REPACKED_BYTES - size - sum(status.st_size for status in others.values())
        if room + sum(others[each].st_size for each in stale) >= 0 and shutil.disk_usage(path.parent).free > 4 * size:
            for each in sorted(stale, key=lambda each: others[each].st_mtime):
                if room < 0:
                    each.unlink()
                    room += others[each].st_size
            return True
    return False
