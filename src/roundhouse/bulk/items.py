"""The inputs of `pipeline batch`: the lines of a JSONL file, the rows of a table, or the files of a folder."""

import base64
import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from roundhouse.bulk.lines import read_lines
from roundhouse.bulk.table_input import read_table
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.tables import plain
from roundhouse.core.system.files import walk

TABLES = (".csv", ".tsv", ".xlsx", ".parquet")

_END = 2**16


@dataclass(frozen=True)
class BulkItem:
    id: str | int  # a file's path in the folder, or a line's or a row's number
    fingerprint: str  # by which a resumed run knows that it is the same item
    content: Path | bytes
    row: Mapping[str, Any] | None = None  # a table's, as it was read
    problem: str | None = None  # for which it cannot be sent

    def fitted(self, schema: Mapping[str, Any]) -> "BulkItem":
        """A typed pipeline's fields find their columns however those are spelt, and a blank cell is no number."""
        if self.row is None or not (fields := schema.get("properties")):
            return self
        absent, values = {plain(name): name for name in fields if name not in self.row}, {}
        for column, value in self.row.items():
            name = column if column in fields else absent.pop(plain(column), column)
            is_text = name not in fields or (fields[name].get("type") == "string" and "format" not in fields[name])
            if value not in ("", None) or (is_text and value == ""):
                values[name] = value
        return replace(self, content=as_json(values).encode())

    def sha256(self) -> str | None:
        """Of all of a file. A line's fingerprint is of all of it already."""
        with contextlib.suppress(OSError):  # sending it says why
            if isinstance(self.content, Path) and self.content.is_file():
                with self.content.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()
        return None


@dataclass
class Source:
    """Its items can be read any number of times. Of a folder, hidden files are left out."""

    path: Path
    sheet: str | None = None
    encoding: str | None = None
    left_out: set[str] = field(default_factory=set)  # real paths
    notes: list[str] = field(default_factory=list)  # on how it was read

    @property
    def is_table(self) -> bool:
        return self.path.suffix.lower() in (*TABLES, ".xls") and not self.path.is_dir()

    def __iter__(self) -> Iterator[BulkItem]:
        try:
            if self.is_table:
                self.notes.clear()
                for number, row, problem in read_table(self.path, self.sheet, self.encoding, self.notes):
                    content = as_json(row).encode()
                    yield BulkItem(number, hashlib.sha256(content).hexdigest()[:12], content, row, problem)
            elif not self.path.is_dir():
                for number, line in read_lines(self.path):
                    yield BulkItem(number, hashlib.sha256(line).hexdigest()[:12], line)
            else:
                for path in (each for each in walk(self.path) if os.path.realpath(each) not in self.left_out):
                    yield BulkItem(path.relative_to(self.path).as_posix(), _sampled(path), path)
        except OSError as error:
            raise InvalidRequest(f"{error.filename or self.path} cannot be read: {error.strerror}.") from None


def as_json(value: object) -> str:
    """Of Parquet's other types, bytes are written in base64, and dates and decimals as text."""
    return json.dumps(
        value,
        ensure_ascii=False,
        default=lambda each: base64.b64encode(each).decode() if isinstance(each, bytes) else str(each),
    )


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
