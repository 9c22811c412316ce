"""Reads a file of any supported format as numbered records. Cells stay text."""

import csv
import datetime
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.text import encoding_of
from roundhouse.core.system.extras import require
from roundhouse.training.data.columns import find_columns, looks_like_header
from roundhouse.training.options import Options

_HEADER_ROWS = 50  # in which the header is looked for
_AS_TEXT: dict[str, Any] = dict.fromkeys(["parse_int", "parse_float", "parse_constant"], str)

Row = tuple[int, Sequence[Any]]


@dataclass
class Records:
    unit: str = "line"  # what the numbers count
    items: list[tuple[int, Any]] = field(default_factory=list)  # a dict, or an error that says what is wrong with it
    notes: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    sheets: list[str] = field(default_factory=list)

    def add(self, number: int, record: Any) -> None:
        if len(self.items) == limits.DATASET_ROWS:
            raise InvalidRequest(f"It has more than {limits.DATASET_ROWS} rows.")
        if not self.columns and isinstance(record, dict):
            self.columns = list(islice(record, limits.DATASET_COLUMNS))
        self.items.append((number, record))


def read_records(path: Path, suffix: str, options: Options, records: Records) -> None:
    """After a failure, `records` still has the columns and sheets that were found."""
    try:
        _check_size(path.stat().st_size)
        raw = path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"It cannot be read: {error.strerror}.") from None
    if raw.startswith(b"PAR1"):
        _read_parquet(raw, records)
    elif raw.startswith(b"PK\x03\x04"):
        _read_workbook(raw, options, records)
    elif raw.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"%PDF")):
        raise InvalidRequest("It is an old or encrypted workbook, an archive or a PDF. Save it as xlsx or CSV.")
    else:
        text = re.sub(r"\r+\n|\r", "\n", _decode(raw, options.encoding, records.notes)).rstrip("\x1a")
        if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
            _read_json(text, records)
        else:
            _read_text(text, options, records, prose=suffix in (".txt", ".md", ".text"))


def _check_size(size: int, about: str = "") -> None:
    if size > limits.DATASET_BYTES:
        raise InvalidRequest(f"It holds {about}{size} bytes, and the limit is {limits.DATASET_BYTES}.")


def _decode(raw: bytes, given: str | None, notes: list[str]) -> str:
    encoding = given or encoding_of(raw, code_pages=True)
    if not (given or encoding.startswith("utf")):
        notes.append(f"It is not UTF-8, and was read as {encoding}. If letters look wrong, give --encoding.")
    try:
        return raw.decode(encoding).lstrip("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise InvalidRequest(
            f"It cannot be read as {encoding}: {error}. Save it as UTF-8, or give --encoding.", "encoding"
        ) from None


def _read_json(text: str, records: Records) -> None:
    try:
        whole = json.loads(text, **_AS_TEXT)
    except (ValueError, RecursionError) as error:
        if re.match(r"\s*(\[|\{\s*\n)", text) and not re.match(r"\s*\[.*\]\s*\n\s*\[", text):
            raise InvalidRequest(f"It is not valid JSON: {error}.") from None
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                try:
                    records.add(number, json.loads(line.lstrip("\ufeff"), **_AS_TEXT))
                except (json.JSONDecodeError, RecursionError) as broken:
                    records.add(number, InvalidRequest(f"it is not valid JSON ({getattr(broken, 'msg', 'too deep')})"))
        return
    if isinstance(whole, dict):  # one example, or a list of them under a single key such as "data"
        lists = [key for key, value in whole.items() if isinstance(value, list)]
        whole = whole[lists[0]] if len(lists) == 1 and not looks_like_header(list(whole), Options()) else [whole]
    records.unit = "item"
    for number, item in enumerate(whole if isinstance(whole, list) else [whole], 1):
        records.add(number, item)


def _read_text(text: str, options: Options, records: Records, *, prose: bool) -> None:
    csv.field_size_limit(limits.DATASET_BYTES)
    tops = {mark: list(islice(_delimited(text[: 2**20], mark, {}), _HEADER_ROWS)) for mark in ",;\t|"}
    headers = {mark: row for mark, top in tops.items() if (row := _header(top[: 1 if prose else None], options))}
    if prose and not any(len(row[1]) > 1 for row in headers.values()):
        number = 1
        for paragraph in re.split(r"(\n\s*\n)", text):
            if paragraph.strip():
                records.add(number, {"text": paragraph})
            number += paragraph.count("\n")
        return
    if headers:
        mark = max(headers, key=lambda each: len(headers[each][1]))
    else:
        mark = max(tops, key=lambda each: sum(len(cells) > 1 for _, cells in tops[each]))
    # Spreadsheets quote a cell that holds tabs or quotes; other programs write TSV with no quoting at all.
    dialects: list[dict[str, Any]] = [{"strict": True}, *([{"quoting": csv.QUOTE_NONE}] if mark == "\t" else [])]
    for dialect in dialects:
        try:
            rows = list(_delimited(text, mark, dialect))
            break
        except InvalidRequest:
            if dialect is dialects[-1]:
                raise
    _read_table(rows, options, records)


def _delimited(text: str, mark: str, dialect: dict[str, Any]) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True, **dialect), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidRequest(f"The row that begins on line {line} has a stray or unclosed quote ({error}).") from None


def _header(rows: Iterable[Row], options: Options) -> Row | None:
    found = [row for row in rows if len(row[1]) <= limits.DATASET_COLUMNS and looks_like_header(row[1], options)]
    return next((row for row in found if sum(map(bool, row[1])) > 1), found[0] if found else None)


def _read_table(rows: Iterable[Row], options: Options, records: Records) -> None:
    filled = ((number, [cell.strip() for cell in cells]) for number, cells in rows if any(map(str.strip, cells)))
    top = list(islice(filled, _HEADER_ROWS))
    if not top:
        return
    start, names = _header(top, options) or max(top, key=lambda row: sum(map(bool, row[1])))
    records.columns = [name for name in names[: limits.DATASET_COLUMNS] if name]
    find_columns(names, options)  # here, while two columns of one name can still be told apart
    if top[0][0] < start:
        records.notes.append(f"The header is {records.unit} {start}; what is above it is left out.")
    size = 0  # a workbook stores a text once, however many cells show it
    for number, cells in chain(top, filled):
        _check_size(size := size + sum(map(len, cells)) + len(names), "at least ")
        if number > start and cells == names:
            records.notes.append(f"The header is repeated in {records.unit} {number}.")
        elif number > start and any(cells[len(names) :]):
            records.add(number, InvalidRequest(f"it has {len(cells)} cells, and the header {len(names)}"))
        elif number > start:
            records.add(number, dict(zip(names, [*cells, *[""] * len(names)], strict=False)))


def _read_workbook(raw: bytes, options: Options, records: Records) -> None:
    require("openpyxl", "train", "Reading a workbook")
    import openpyxl

    def rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # which some programs write wrongly
        return ((number, [_shown(cell) for cell in cells]) for number, cells in enumerate(sheet.iter_rows(), 1))

    records.unit = "row"
    try:
        _check_size(sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(raw)).infolist()))
        sheets = {each.title: each for each in openpyxl.load_workbook(io.BytesIO(raw), True, data_only=True).worksheets}
        records.sheets = list(sheets)
        usable = [name for name, sheet in sheets.items() if _header(islice(rows(sheet), _HEADER_ROWS), options)]
        chosen = options.sheet or (usable[0] if len(usable) == 1 else None if usable else next(iter(sheets)))
        if chosen not in sheets:
            raise InvalidRequest(f"Name one of its sheets with --sheet: {', '.join(map(repr, sheets))}.", "sheet")
        if len(sheets) > 1:
            records.notes.append(f"Of its {len(sheets)} sheets, {chosen!r} was read.")
        _read_table(rows(sheets[chosen]), options, records)
    except InvalidRequest:
        raise
    except Exception as error:  # openpyxl lets through whatever zipfile and the XML parser raise
        raise InvalidRequest(f"It is not a readable xlsx workbook: {error!s:.300}.") from None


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


def _read_parquet(raw: bytes, records: Records) -> None:
    require("pyarrow", "train", "Reading Parquet")
    import pyarrow.parquet

    from roundhouse.training.data.parquet import sizes_of

    records.unit = "row"
    try:
        for size in accumulate(sizes_of(raw)):
            _check_size(size, "at least ")
        for batch in pyarrow.parquet.ParquetFile(io.BytesIO(raw)).iter_batches(256):
            for record in batch.to_pylist():
                records.add(len(records.items) + 1, record)
    except InvalidRequest:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"It is not a readable Parquet file: {error!s:.300}.") from None
