"""`serve --reload`: swaps a module or a pipeline when one of its files is saved."""

import asyncio
import contextlib
import logging
import os
from pathlib import Path

from roundhouse.core.environments import LOCK
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.spec import CODE_ENGINES
from roundhouse.pool.names.changes import Change
from roundhouse.pool.pool import Pool
from roundhouse.store.instance import Version
from roundhouse.store.resolving import requirements
from roundhouse.store.resolving.model_files import all_files

log = logging.getLogger(__name__)

Stamps = dict[Path, tuple[int, int] | None]

_SECONDS = 0.3  # between two looks. A change must outlast one, since editors save in several steps


async def watch(pool: Pool) -> None:
    """A swap that fails is logged, and the version before it goes on."""
    taken: dict[str, Stamps] = {}  # as they were before each name's last swap
    seen: dict[str, Stamps] = {}
    while True:
        for model, name in list(pool.names.items()):
            if name.changes or not (version := pool.current(model)) or version.spec.engine not in CODE_ENGINES:
                continue
            now = await asyncio.to_thread(_stamps, version, failed=bool(name.error))
            earlier = taken.setdefault(model, now)
            if version.spec.origin:  # a pipeline's files come and go with its imports, which is no change
                earlier = taken[model] = {path: earlier.get(path, stamp) for path, stamp in now.items()}
            if now != earlier and now == seen.get(model) and pool.current(model) is version:
                taken[model] = now
                log.info("Reloading", extra={"model": model})
                pool.change(model, Change(version.source, engine=version.spec.engine, reason="reload"))
            seen[model] = now
        await asyncio.sleep(_SECONDS)


def _stamps(version: Version, *, failed: bool) -> Stamps:
    """After a failure, the fault may be in a file that the version that serves does not import."""
    paths: list[Path] = []
    if version.spec.origin:
        folder = Path(version.spec.origin).parent
        paths = [folder / name for name in (*version.spec.files, requirements.FILE) if name != LOCK]
        paths += folder.glob("*.py") if failed else ()
    elif os.path.isdir(version.source):
        with contextlib.suppress(RoundhouseError):
            names = all_files(Path(version.source))
            paths = [path for name in names if not (path := Path(version.source, name)).name.startswith(".")]
    return {path: _stamp(path) for path in paths}


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        return (status := path.stat()).st_mtime_ns, status.st_size
    except OSError:
        return None
