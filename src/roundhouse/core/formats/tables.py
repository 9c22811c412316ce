"""The rows of CSV files, workbooks and Parquet files, one at a time. Cells stay text, but for Parquet's."""

import csv
import datetime
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, BinaryIO

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.text import encoding_of
from roundhouse.core.system.extras import require

Row = tuple[int, Sequence[Any]]  # its number, and its cells
Check = Callable[[int], None]  # is told how many bytes a file unfolds to at least, and may refuse it

HEADER_ROWS = 50  # in which the header is looked for
MARKS = ",;\t|"


def kind_of(start: bytes) -> str:
    """By a file's first bytes: "parquet", "xlsx" or "text"."""
    if start.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"%PDF")):
        raise InvalidRequest("It is an old or encrypted workbook, an archive or a PDF. Save it as xlsx or CSV.")
    return "parquet" if start.startswith(b"PAR1") else "xlsx" if start.startswith(b"PK\x03\x04") else "text"


@lru_cache(4096)
def plain(name: str) -> str:
    """A column's name, whatever its letter case, spaces and underscores."""
    return re.sub(r"[\W_]+", "", name.casefold())


def chosen_encoding(raw: bytes, given: str | None, notes: list[str]) -> str:
    encoding = given or encoding_of(raw, code_pages=True)
    if not (given or encoding.startswith("utf")):
        notes.append(f"It is not UTF-8, and was read as {encoding}. If letters look wrong, give --encoding.")
    return encoding


def delimited(lines: Iterable[str], mark: str, **dialect: Any) -> Iterator[Row]:
    csv.field_size_limit(limits.DATASET_BYTES)
    reader, line = csv.reader(lines, delimiter=mark, skipinitialspace=True, **dialect), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidRequest(f"The row that begins on line {line} has a stray or unclosed quote ({error}).") from None


def text_rows(lines: Callable[[], Iterable[str]], mark: str) -> Iterator[Row]:
    """Spreadsheets quote a cell that holds tabs or quotes; other programs write TSV with no quoting at all."""
    try:
        for _ in delimited(lines(), mark, strict=True) if mark == "\t" else ():
            pass
    except InvalidRequest:
        return delimited(lines(), mark, quoting=csv.QUOTE_NONE)
    return delimited(lines(), mark, strict=True)


def filled(rows: Iterable[Row]) -> Iterator[Row]:
    return ((number, [cell.strip() for cell in cells]) for number, cells in rows if any(map(str.strip, cells)))


def record_of(names: Sequence[str], cells: Sequence[str]) -> dict[str, str] | InvalidRequest:
    if any(cells[len(names) :]):
        return InvalidRequest(f"it has {len(cells)} cells, and the header {len(names)}")
    return dict(zip(names, [*cells, *[""] * len(names)], strict=False))


@contextmanager
def workbook(file: BinaryIO, check: Check) -> Iterator[dict[str, Callable[[], Iterator[Row]]]]:
    """Each sheet's rows, by its name."""
    require("openpyxl", "tables", "Reading a workbook")
    import openpyxl

    def rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # which some programs write wrongly
        return ((number, [_shown(cell) for cell in cells]) for number, cells in enumerate(sheet.iter_rows(), 1))

    try:
        check(sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()))
        sheets = openpyxl.load_workbook(file, True, data_only=True).worksheets
        yield {each.title: partial(rows, each) for each in sheets}
    except InvalidRequest:
        raise
    except Exception as error:  # openpyxl lets through whatever zipfile and the XML parser raise
        raise InvalidRequest(f"It is not a readable xlsx workbook: {error!s:.300}.") from None


def sheet_among(sheets: Sequence[str], usable: Sequence[str], asked: str | None, notes: list[str]) -> str:
    chosen = asked or (usable[0] if len(usable) == 1 else None if usable else sheets[0])
    if chosen is None or chosen not in sheets:
        raise InvalidRequest(f"Name one of its sheets with --sheet: {', '.join(map(repr, sheets))}.", "sheet")
    if len(sheets) > 1:
        notes.append(f"Of its {len(sheets)} sheets, {chosen!r} was read.")
    return chosen


def _shown(cell: Any) -> str:
    """Close to what the spreadsheet shows: 7 formatted as 000 is 007."""
    value, form = cell.value, getattr(cell, "number_format", None) or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if digits := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", form):
            decimals = len(digits[2] or "")
            number = f"{value * (100 if digits[3] else 1):.{decimals}f}"
            return number.zfill(len(digits[1]) + decimals + bool(decimals)) + digits[3]
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)


def parquet_records(file: BinaryIO, check: Check) -> Iterator[dict[str, Any]]:
    require("pyarrow", "tables", "Reading Parquet")
    import pyarrow.parquet

    from roundhouse.core.formats.parquet import sizes_of

    try:
        for size in accumulate(sizes_of(file)):
            check(size)
        for batch in pyarrow.parquet.ParquetFile(file, buffer_size=2**20).iter_batches(256, use_threads=False):
            yield from batch.to_pylist()
    except InvalidRequest:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"It is not a readable Parquet file: {error!s:.300}.") from None
