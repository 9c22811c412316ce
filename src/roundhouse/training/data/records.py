"""Reads a file of any supported format as numbered records. Cells stay text."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats import tables
from roundhouse.core.formats.tables import HEADER_ROWS, Row
from roundhouse.core.formats.text import as_typed
from roundhouse.core.formats.workbooks import WORKBOOKS, sheet_among, workbook
from roundhouse.training.data.columns import RENDERED, check_header, looks_like_header
from roundhouse.training.data.values import parsed, without_nulls
from roundhouse.training.options import Options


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
        if raw.startswith(b"\x1f\x8b"):
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(limits.DATASET_BYTES + 1)
            _check_size(len(raw), "at least ")
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidRequest(f"It cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if (kind := tables.kind_of(file := io.BytesIO(raw))) == "parquet":
        records.unit = "row"
        for number, record in enumerate(tables.parquet_records(file, partial(_check_size, about="at least ")), 1):
            records.add(number, {name: without_nulls(value) for name, value in record.items()})
    elif kind in WORKBOOKS:
        _read_workbook(file, kind, options, records)
    else:
        text = as_typed(_decode(raw, options.encoding, records.notes))
        if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
            _read_json(text, records)
        else:
            _read_text(text, options, records, prose=suffix in (".txt", ".md", ".text"))


def _check_size(size: int, about: str = "") -> None:
    if size > limits.DATASET_BYTES:
        raise InvalidRequest(f"It holds {about}{size} bytes, and the limit is {limits.DATASET_BYTES}.")


def _decode(raw: bytes, given: str | None, notes: list[str]) -> str:
    encoding = tables.chosen_encoding(raw, given, notes)
    try:
        return raw.decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise InvalidRequest(
            f"It cannot be read as {encoding}: {error}. Save it as UTF-8, or give --encoding.", "encoding"
        ) from None


def _read_json(text: str, records: Records) -> None:
    try:
        whole = parsed(_as_list(text))
    except (ValueError, RecursionError) as error:
        if re.match(r"\s*(\[|\{\s*\n)", text) and not re.match(r"\s*\[.*\]\s*\n\s*\[", text):
            raise InvalidRequest(f"It is not valid JSON: {error}.") from None
        for number, line in enumerate(text.split("\n"), 1):
            if (line := line.lstrip("\ufeff").strip()) and not line.startswith(("//", "#")):
                try:
                    records.add(number, parsed(line.rstrip(",")))
                except (json.JSONDecodeError, RecursionError) as broken:
                    records.add(number, InvalidRequest(f"it is not valid JSON ({getattr(broken, 'msg', 'too deep')})"))
        return
    if isinstance(whole, dict):  # one example, or a list of them under a single key such as "data"
        lists = [key for key, value in whole.items() if isinstance(value, list)]
        is_one = len(lists) != 1 or lists[0] in RENDERED or looks_like_header(list(whole), Options())
        whole = [whole] if is_one else whole[lists[0]]
    records.unit = "item"
    for number, item in enumerate(whole if isinstance(whole, list) else [whole], 1):
        records.add(number, item)


def _as_list(text: str) -> str:
    """Objects that follow each other, each over several lines, as `jq` writes them."""
    joined, count = re.subn(r"^}(?=\s*\n\{)", "},", text, flags=re.MULTILINE)
    return f"[{joined}]" if count else text


def _read_text(text: str, options: Options, records: Records, *, prose: bool) -> None:
    tops = {
        mark: list(islice(tables.delimited(io.StringIO(text[: 2**20]), mark), HEADER_ROWS)) for mark in tables.MARKS
    }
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
    _read_table(tables.text_rows(partial(io.StringIO, text), mark), options, records)


def _header(rows: Iterable[Row], options: Options) -> Row | None:
    found = [row for row in rows if len(row[1]) <= limits.DATASET_COLUMNS and looks_like_header(row[1], options)]
    return next((row for row in found if sum(map(bool, row[1])) > 1), found[0] if found else None)


def _read_table(rows: Iterable[Row], options: Options, records: Records) -> None:
    top = list(islice(filled := tables.filled(rows), HEADER_ROWS))
    if not top:
        return
    start, names = _header(top, options) or max(top, key=lambda row: sum(map(bool, row[1])))
    records.columns = [name for name in names[: limits.DATASET_COLUMNS] if name]
    check_header(names, options)
    if top[0][0] < start:
        records.notes.append(f"The header is {records.unit} {start}; what is above it is left out.")
    size = 0  # a workbook stores a text once, however many cells show it
    for number, cells in chain(top, filled):
        _check_size(size := size + sum(map(len, cells)) + len(names), "at least ")
        if number > start and cells == names:
            records.notes.append(f"The header is repeated in {records.unit} {number}.")
        elif number > start:
            records.add(number, tables.record_of(names, cells))


def _read_workbook(file: io.BytesIO, kind: str, options: Options, records: Records) -> None:
    records.unit = "row"
    with workbook(file, kind, _check_size) as sheets:
        records.sheets = list(sheets)
        usable = [name for name, rows in sheets.items() if _header(islice(rows(), HEADER_ROWS), options)]
        _read_table(sheets[sheet_among(records.sheets, usable, options.sheet, records.notes)](), options, records)
