"""The results of `pipeline batch` as a table: the input's columns, then the results', in the input's order."""

import contextlib
import csv
import datetime
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from roundhouse.bulk.items import TABLES, BulkItem, as_json
from roundhouse.bulk.ledger import Ledger
from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system.extras import require
from roundhouse.core.system.files import replacing

Rows = Callable[[], Iterator[list[Any]]]

_SHEET_ROWS, _CELL_LENGTH, _EXACT = 2**20 - 1, 32767, 10**15  # what a spreadsheet holds
_GROUP_ROWS = 2048
_FORMULA = re.compile(r"(?![+-]?[\d.,]+(?:[eE][+-]?\d+)?%?$)(?:\s*[=+@-]|[\t\r])")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def ledger_for(output: Path) -> Path:
    """A table is written at the end, from a file of JSON lines that lies beside it."""
    if (suffix := output.suffix.lower()) not in TABLES:
        return output
    if module := {".xlsx": "openpyxl", ".parquet": "pyarrow"}.get(suffix):
        require(module, "tables", f"Writing {output.name}")
    ledger = output.with_name(f"{output.name}.jsonl")
    if output.exists() and not ledger.exists():
        raise InvalidRequest(f"{output} exists, and has no {ledger.name} beside it. Choose another --output.")
    return ledger


def check_room(output: Path, rows: int) -> None:
    if output.suffix.lower() == ".xlsx" and rows > _SHEET_ROWS:
        raise InvalidRequest(f"A sheet holds {_SHEET_ROWS} rows, and there are {rows}. Write CSV or Parquet.")


def write(output: Path, items: Iterable[BulkItem], ledger: Ledger) -> list[str]:
    """A key that the pipeline only passes on gets no second column. Returns what the user should be told."""
    given, made = dict[str, None](), dict[str, None]()
    for inputs, results, _ in _parts(items, ledger):
        given |= dict.fromkeys(inputs)
        made |= {key: None for key, value in results.items() if key not in inputs or inputs[key] != value}
        if len(given) + len(made) > limits.DATASET_COLUMNS:
            raise InvalidRequest(
                f"A table may have {limits.DATASET_COLUMNS} columns. The results are in {output}.jsonl."
            )
    names = list(given)
    for name in (*made, "error"):
        while name in names:
            name = f"result.{name}"
        names.append(name)

    def rows() -> Iterator[list[Any]]:
        for inputs, results, error in _parts(items, ledger):
            yield [*map(inputs.get, given), *map(results.get, made), error]

    suffix = output.suffix.lower()
    try:
        with replacing(output, output.with_name(f".{output.name}.part")) as file:  # hidden, so it is no item
            if suffix == ".xlsx":
                return _workbook(file, names, rows)
            _parquet(file, names, rows) if suffix == ".parquet" else _delimited(file, names, rows, suffix)
    except OSError as error:
        raise InvalidRequest(f"{output} cannot be written: {error.strerror}. Run this again to go on.") from None
    return []


def _parts(items: Iterable[BulkItem], ledger: Ledger) -> Iterator[tuple[Mapping[str, Any], dict[str, Any], str | None]]:
    for item in items:
        row = ledger.row_of(item)
        results = row.get("result", {})
        error = row["error"]["message"] if "error" in row else None
        yield _inputs(item), results if isinstance(results, dict) else {"results": results}, error


def _inputs(item: BulkItem) -> Mapping[str, Any]:
    if item.row is not None:
        return item.row
    if isinstance(item.content, Path):
        return {"file": item.id}
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(item.content), dict):
            return values
    return {"line": item.id}


def _text(value: object) -> str:
    text = "" if value is None else value if isinstance(value, str) else as_json(value)
    if not isinstance(value, str | None) and text.startswith('"'):  # such as a date
        text = json.loads(text)
    return text.encode(errors="replace").decode()


def _delimited(file: BinaryIO, names: list[str], rows: Rows, suffix: str) -> None:
    """Excel needs the mark to read UTF-8. An apostrophe keeps it from running a text that looks like a formula."""
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else ",")
    for part in ([names], rows()):
        writer.writerows([f"'{cell}" if _FORMULA.match(cell) else cell for cell in map(_text, row)] for row in part)
    text.detach()


def _workbook(file: BinaryIO, names: list[str], rows: Rows) -> list[str]:
    import openpyxl

    book, cut = openpyxl.Workbook(write_only=True), 0
    sheet = book.create_sheet("Results")

    def cell(value: Any) -> Any:
        nonlocal cut
        is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) < _EXACT)
        if value is None or is_number or type(value) is datetime.date:
            return value
        cut += len(text := _NOT_XML.sub("\ufffd", _text(value))) > _CELL_LENGTH
        made = openpyxl.cell.WriteOnlyCell(sheet, text)
        made.data_type = "s"  # the library takes "=..." for a formula, and "#N/A" for an error
        return made

    for part in ([names], rows()):
        for row in part:
            sheet.append(list(map(cell, row)))
    book.save(file)
    return [f"{cut} cells were cut to {_CELL_LENGTH} characters. The JSON lines beside it have them whole."] * bool(cut)


def _parquet(file: BinaryIO, names: list[str], rows: Rows) -> None:
    """A column whose values have no one type is written as text."""
    import pyarrow.parquet

    def groups() -> Iterator[list[tuple[Any, ...]]]:
        left = rows()
        while group := list(islice(left, _GROUP_ROWS)):
            yield list(zip(*group, strict=True))

    def widened(kind: Any, values: tuple[Any, ...]) -> Any:
        with contextlib.suppress(pyarrow.ArrowException, OverflowError, UnicodeError):
            both = [pyarrow.schema([("it", each)]) for each in (kind, pyarrow.array(values).type)]
            return pyarrow.unify_schemas(both, promote_options="permissive").types[0]
        return None

    kinds = [pyarrow.null()] * len(names)
    for columns in groups():
        kinds = [None if kind is None else widened(kind, values) for kind, values in zip(kinds, columns, strict=True)]
    kinds = [None if kind in (None, pyarrow.null()) or "struct<>" in str(kind) else kind for kind in kinds]
    schema = pyarrow.schema(zip(names, [pyarrow.string() if kind is None else kind for kind in kinds], strict=True))
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for columns in groups():
            cells = (
                [each if each is None else _text(each) for each in values] if kind is None else list(values)
                for kind, values in zip(kinds, columns, strict=True)
            )
            writer.write_table(pyarrow.table(list(cells), schema=schema))
