"""Which packed weights each version was last loaded with. Only a worker can work that out from the version."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from roundhouse.store.home import Home


def note(home: Home, version: str, keys: Collection[str]) -> None:
    with suppress(OSError):  # at worst they are packed again
        if keys:
            (folder := home.cache / "loaded").mkdir(exist_ok=True)
            (folder / version).write_text(" ".join(keys))


def unused(home: Home, versions: Iterable[str], among: Callable[[str], bool]) -> Iterator[Path]:
    """Those that none of the versions was loaded with, of the stored files whose digests pass `among`."""
    notes = (home.cache / "loaded" / version for version in versions)
    used = {key for path in notes if path.exists() for key in path.read_text().split()}
    for path in home.cache.glob("derived/*/*packed-*.bin"):
        if among(path.parent.name) and path.stem.rpartition("-")[2] not in used:
            yield path
