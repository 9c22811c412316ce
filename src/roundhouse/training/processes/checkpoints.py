"""A job's checkpoints: the folders `checkpoints/STEP`, each of which has that name only once it is whole."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from roundhouse.core.system.files import new_folder

_KEPT = 2


def checkpoints_of(folder: Path) -> dict[int, Path]:
    """By step, the oldest first."""
    return dict(sorted((int(path.name), path) for path in folder.glob("checkpoints/*") if path.name.isdecimal()))


def last_checkpoint(folder: Path) -> Path | None:
    return next(reversed(checkpoints_of(folder).values()), None)


class Checkpoints:
    """Writes one every so many `seconds`, in a run of so many `steps`."""

    def __init__(self, folder: Path, seconds: float, steps: int) -> None:
        self._folder, self._seconds, self._steps = folder, seconds, steps
        self._written = time.monotonic()

    def due(self, step: int) -> bool:
        return step < self._steps and time.monotonic() - self._written >= self._seconds

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        path = self._folder / "checkpoints" / str(step)
        with new_folder(path, path.with_name("next.part")) as draft:  # a killed run's draft is not left behind
            yield draft
        for old in list(checkpoints_of(self._folder).values())[:-_KEPT]:
            shutil.rmtree(old)
        self._written = time.monotonic()
