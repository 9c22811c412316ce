"""The rows of a table as requests. Nothing is known of its columns, so its header is told by its width."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats import tables
from roundhouse.core.formats.tables import HEADER_ROWS, Row
from roundhouse.core.formats.workbooks import WORKBOOKS, sheet_among, workbook

Records = Iterator[tuple[int, dict[str, Any], str | None]]  # a row's number, its cells, and what is wrong with it

_SAMPLE = 2**20


def read_table(path: Path, sheet: str | None, encoding: str | None, notes: list[str]) -> Records:
    try:
        with path.open("rb") as file:
            if (kind := tables.kind_of(file)) == "parquet":
                records = enumerate(tables.parquet_records(file, _check_size), 1)
                yield from ((number, record, None) for number, record in records)
            elif kind in WORKBOOKS:
                with workbook(file, kind, _check_size) as sheets:
                    tops = {name: list(islice(tables.filled(rows()), HEADER_ROWS)) for name, rows in sheets.items()}
                    usable = [name for name, top in tops.items() if len(top) > 1]
                    yield from _records(sheets[sheet_among(list(sheets), usable, sheet, notes)](), "row", notes)
            else:
                yield from _of_text(file, file.read(_SAMPLE), encoding, notes)
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}", error.field) from None


def _check_size(size: int) -> None:
    if size > limits.TABLE_BYTES:
        raise InvalidRequest(f"It unfolds to at least {size} bytes, and the limit is {limits.TABLE_BYTES}.")


def _of_text(file: BinaryIO, start: bytes, given: str | None, notes: list[str]) -> Records:
    encoding = tables.chosen_encoding(start.rstrip(b"\x1a"), given, notes)

    def lines() -> Iterator[str]:
        text.seek(0)
        return (line.lstrip("\ufeff").rstrip("\x1a") for line in text)

    try:
        text = io.TextIOWrapper(file, encoding)
        tops = {
            mark: list(islice(tables.filled(tables.delimited(lines(), mark)), HEADER_ROWS)) for mark in tables.MARKS
        }
        usual = {mark: _commonest(len(cells) for _, cells in top) for mark, top in tops.items()}
        mark = max(usual, key=lambda each: usual[each] if usual[each][1] > 1 else (0, 0))
        yield from _records(tables.text_rows(lines, mark), "line", notes)
    except (UnicodeError, LookupError) as error:
        raise InvalidRequest(
            f"It cannot be read as {encoding}: {error}. Save it as UTF-8, or give --encoding."
        ) from None


def _commonest(widths: Iterable[int]) -> tuple[int, int]:
    """How many rows have it, and the width."""
    return max(((count, width) for width, count in Counter(widths).items()), default=(0, 0))


def _width(cells: Sequence[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell)


def _records(rows: Iterable[Row], unit: str, notes: list[str]) -> Records:
    """The header is the first row that is as wide as most are."""
    if not (top := list(islice(filled := tables.filled(rows), HEADER_ROWS))):
        return
    width = _commonest(_width(cells) for _, cells in top)[1]
    start, header = next(row for row in top if _width(row[1]) >= width)
    if (count := _width(header)) > limits.DATASET_COLUMNS:
        raise InvalidRequest(f"It has more than {limits.DATASET_COLUMNS} columns.")
    names = [name or f"column {index}" for index, name in enumerate(header[:count], 1)]
    for name in (name for name, times in Counter(names).items() if times > 1):
        raise InvalidRequest(f"Its header, {unit} {start}, has two columns named {name!r:.100}.")
    if top[0][0] < start:
        notes.append(f"The header is {unit} {start} ({', '.join(names):.200}); what is above it is left out.")
    for number, cells in chain(top, filled):
        if number > start and (count == 1 or cells[:count] != header[:count]):
            if isinstance(record := tables.record_of(names, cells), dict):
                yield number, record, None
            else:
                yield number, dict(zip(names, cells, strict=False)), f"The row cannot be read: {record}."
