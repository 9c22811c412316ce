"""Stored files laid out under their own names, for libraries and users' code that want a folder."""

import hashlib
import json
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from roundhouse.store import blobs
from roundhouse.store.home import Home


def folder_of(home: Home, files: Mapping[str, str]) -> Path:
    listing = json.dumps(files, sort_keys=True)
    tree = home.cache / "trees" / hashlib.sha256(listing.encode()).hexdigest()[:24]
    if not tree.exists():
        draft = tree.with_name(f"{tree.name}.{secrets.token_hex(4)}")
        try:
            draft.mkdir(parents=True)
            (draft / "listing.json").write_text(listing)
            # Code may write to its own files, which through a link would change the stored ones.
            blobs.link_into(home, files, draft / "files", copy=any(name.endswith(".py") for name in files))
            draft.rename(tree)
        except OSError:
            if not tree.exists():  # otherwise another worker was first
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return tree / "files"


def outdated(home: Home, unused: Callable[[str], bool]) -> Iterator[Path]:
    for listing in home.cache.glob("trees/*/listing.json"):
        try:
            if any(map(unused, json.loads(listing.read_bytes()).values())):
                yield listing.parent
        except (OSError, ValueError):  # a draft that is being written
            continue
