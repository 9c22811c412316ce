"""The inputs of `pipeline batch`: the lines of a JSONL file, or the files of a folder."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from roundhouse.bulk.lines import read_lines
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system.files import walk

_END = 2**16


@dataclass(frozen=True)
class BulkItem:
    id: str | int  # a file's path in the folder, or a line's number
    fingerprint: str  # by which a resumed run knows that it is the same item
    content: Path | bytes

    def sha256(self) -> str | None:
        """Of all of a file. A line's fingerprint is of all of it already."""
        with contextlib.suppress(OSError):  # sending it says why
            if isinstance(self.content, Path) and self.content.is_file():
                with self.content.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()
        return None


def read_items(source: Path, output: Path) -> Iterator[BulkItem]:
    """Hidden files are left out, and so is the output."""
    try:
        if not source.is_dir():
            for number, line in read_lines(source):
                yield BulkItem(number, hashlib.sha256(line).hexdigest()[:12], line)
            return
        for path in walk(source):
            if os.path.realpath(path) != os.path.realpath(output):
                yield BulkItem(path.relative_to(source).as_posix(), _sampled(path), path)
    except OSError as error:
        raise InvalidRequest(f"{error.filename or source} cannot be read: {error.strerror}.") from None


def _sampled(path: Path) -> str:
    """Its size and its two ends."""
    digest = hashlib.sha256()
    with contextlib.suppress(OSError):  # sending it says why
        if path.is_file():
            with path.open("rb") as file:
                digest.update(file.read(_END) + b"%d" % (size := path.stat().st_size))
                file.seek(max(0, size - _END))
                digest.update(file.read(_END))
    return digest.hexdigest()[:12]
