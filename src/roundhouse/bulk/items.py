"""The inputs of `pipeline batch`: the lines of a JSONL file, or the files of a folder."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from roundhouse.bulk.lines import read_lines
from roundhouse.core.errors import InvalidRequest


@dataclass(frozen=True)
class BulkItem:
    id: str | int  # a file's path in the folder, or a line's number
    fingerprint: str  # by which a resumed run knows that it is the same item
    content: Path | bytes


def read_items(source: Path, output: Path) -> Iterator[BulkItem]:
    """Hidden files are left out, and so is the output."""
    try:
        if not source.is_dir():
            for number, line in read_lines(source):
                yield BulkItem(number, hashlib.sha256(line).hexdigest()[:12], line)
            return
        for root, folders, files in os.walk(source, onerror=_raise):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for path in (Path(root, name) for name in sorted(files) if not name.startswith(".")):
                if path.resolve() != output.resolve():
                    size = path.stat().st_size if path.exists() else 0
                    yield BulkItem(path.relative_to(source).as_posix(), f"{size} bytes", path)
    except OSError as error:
        raise InvalidRequest(f"{error.filename or source} cannot be read: {error.strerror}.") from None


def _raise(error: OSError) -> None:
    raise error
