"""Stored files laid out under their own names, for libraries and users' code that want a folder."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from roundhouse.core.system.files import new_folder
from roundhouse.store.files import blobs
from roundhouse.store.home import Home


def folder_of(home: Home, files: Mapping[str, str]) -> Path:
    listing = json.dumps(files, sort_keys=True)
    # A blob that was mended is a new file, to which an earlier folder does not link.
    inodes = [path.stat().st_ino for _, path in sorted(blobs.verified(home, files).items())]
    tree = home.cache / "trees" / hashlib.sha256(f"{listing}{inodes}".encode()).hexdigest()[:24]
    if not tree.exists():
        try:
            with new_folder(tree) as draft:
                (draft / "listing.json").write_text(listing)
                # Code may write to its own files, which through a link would change the stored ones.
                blobs.link_into(home, files, draft / "files", copy=any(name.endswith(".py") for name in files))
        except OSError:
            if not tree.exists():  # otherwise another worker was first
                raise
    return tree / "files"


def outdated(home: Home, unused: Callable[[str], bool]) -> Iterator[Path]:
    for listing in home.cache.glob("trees/*/listing.json"):
        try:
            if any(map(unused, json.loads(listing.read_bytes()).values())):
                yield listing.parent
        except (OSError, ValueError):  # a draft that is being written
            continue
