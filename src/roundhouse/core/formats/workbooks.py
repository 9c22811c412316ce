"""The sheets of xlsx, xls and ods files, with each cell as it is shown."""

import datetime
import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, BinaryIO

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.number_formats import shown
from roundhouse.core.formats.tables import Check, Row
from roundhouse.core.system.extras import require

Sheets = dict[str, Callable[[], Iterator[Row]]]

_ODS_ROWS = "table:table-row|*/table:table-row|*/*/table:table-row"  # also those in groups


@contextmanager
def workbook(file: BinaryIO, kind: str, check: Check) -> Iterator[Sheets]:
    """Each sheet's rows, by its name."""
    library, opened = _READERS[kind]
    require(library, "tables", f"Reading an {kind} workbook")
    try:
        if kind != "xls":
            check(sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()))
        file.seek(0)
        yield opened(file)
    except InvalidRequest:
        raise
    except Exception as error:  # the libraries let through whatever zipfile and the XML parser raise
        other = " It may have a password, or be a Word document." if kind == "xls" else ""
        raise InvalidRequest(f"It is not a readable {kind} workbook: {error!s:.300}.{other}") from None


def sheet_among(sheets: Sequence[str], usable: Sequence[str], asked: str | None, notes: list[str]) -> str:
    chosen = asked or (usable[0] if len(usable) == 1 else None if usable else sheets[0])
    if chosen is None or chosen not in sheets:
        raise InvalidRequest(f"Name one of its sheets with --sheet: {', '.join(map(repr, sheets))}.", "sheet")
    if len(sheets) > 1:
        notes.append(f"Of its {len(sheets)} sheets, {chosen!r} was read.")
    return chosen


def _xlsx(file: BinaryIO) -> Sheets:
    import openpyxl
    from openpyxl.utils.datetime import to_excel

    def text(cell: Any) -> str:
        if isinstance(value := cell.value, datetime.date | datetime.time | datetime.timedelta):
            value = to_excel(value)
        if isinstance(value, str):
            return re.sub(r"(_x000D_|\r)\n?", "\n", value)
        if value is None or isinstance(value, bool):
            return "" if value is None else str(value).upper()
        return shown(value, cell.number_format or "")

    def rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # which some programs write wrongly
        return ((number, [text(cell) for cell in cells]) for number, cells in enumerate(sheet.iter_rows(), 1))

    return {each.title: partial(rows, each) for each in openpyxl.load_workbook(file, True, data_only=True).worksheets}


def _xls(file: BinaryIO) -> Sheets:
    import xlrd

    book = xlrd.open_workbook(file_contents=file.read(), formatting_info=True, ragged_rows=True, logfile=io.StringIO())

    def text(cell: Any) -> str:
        if cell.ctype in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
            form = book.format_map[book.xf_list[cell.xf_index].format_key].format_str
            return shown(cell.value, form or "", since_1904=bool(book.datemode))
        names = {xlrd.XL_CELL_BOOLEAN: {0: "FALSE", 1: "TRUE"}, xlrd.XL_CELL_ERROR: xlrd.error_text_from_code}
        return str(names.get(cell.ctype, {}).get(cell.value, cell.value))

    def rows(sheet: Any) -> Iterator[Row]:
        return ((number, [text(cell) for cell in cells]) for number, cells in enumerate(sheet.get_rows(), 1))

    return {each.name: partial(rows, each) for each in book.sheets()}


def _ods(file: BinaryIO) -> Sheets:
    """The file has each cell's text beside its value. A million empty rows or cells are stored as one."""
    import odfdo

    def text(cell: Any) -> str:
        written = "\n".join(each.inner_text for each in cell.get_elements("text:p"))
        number = cell.get_attribute_string("office:value")
        if number and (not written or re.fullmatch(r"#+|-?[\d.,]+E\+0?[1-9]\d", written)):
            return shown(float(number), "")
        return written or str(cell.get_value() or "")

    def rows(sheet: Any) -> Iterator[Row]:
        number = 1
        for row in sheet.get_elements(_ODS_ROWS):
            cells, times = list[str](), row.repeated or 1
            for cell in row.get_elements("table:table-cell|table:covered-table-cell"):
                cells += [text(cell)] * min(cell.repeated or 1, limits.DATASET_COLUMNS + 1 - len(cells))
            while cells and not cells[-1]:
                cells.pop()
            yield from zip(count(number), (cells for _ in range(times if cells else 0)))
            number += times

    return {each.name: partial(rows, each) for each in odfdo.Document(io.BytesIO(file.read())).body.tables}


_READERS = {"xlsx": ("openpyxl", _xlsx), "xls": ("xlrd", _xls), "ods": ("odfdo", _ods)}
WORKBOOKS = tuple(_READERS)
