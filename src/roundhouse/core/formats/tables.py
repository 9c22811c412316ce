"""The rows of CSV and Parquet files, one at a time. Cells stay text, but for Parquet's."""

import csv
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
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
_SIGNS = {
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|....ftyp(hei|avif)": "a picture",
    rb"RIFF....WAVE|ID3[\2-\4]|OggS\0|fLaC\0|\0...ftyp": "a recording",
    rb"%PDF": "a PDF",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd|.{257}ustar[\0 ]": "an archive",
    rb"ARROW1|\xff{4}": "an Arrow file",
    rb"SQLite format 3\0": "a database",
    rb"\{\\rtf": "an RTF document",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype html|html|\?xml)": "a web page or XML",
}
_IN_ZIP = {
    "word/document.xml": "a Word document (docx)",
    "ppt/presentation.xml": "a PowerPoint presentation",
    "xl/workbook.bin": "a binary workbook (xlsb)",
    "Index/Document.iwa": "a Numbers or Pages document",
    "content.xml": "an OpenDocument file that is no spreadsheet",
}


def kind_of(file: BinaryIO) -> str:
    """By what is in it: "parquet", "xlsx", "xls", "ods" or "text"."""
    start = file.read(512)
    other = next((what for sign, what in _SIGNS.items() if re.match(sign, start, re.DOTALL)), None)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        try:
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()
                stated = archive.open("mimetype").read(100) if "mimetype" in names else b""
        except (zipfile.BadZipFile, RuntimeError, OSError, zlib.error):
            raise InvalidRequest("It is a damaged zip, so it is not a readable xlsx or ods workbook.") from None
        if "xl/workbook.xml" in names or b"spreadsheet" in stated:
            return "ods" if stated else "xlsx"
        other = next((what for name, what in _IN_ZIP.items() if name in names), "a zip archive")
    if other:
        way_out = "Unpack it, and give the files in it" if "archive" in other else "Give a table, JSON or plain text"
        raise InvalidRequest(f"It is {other}. {way_out}.")
    file.seek(0)
    return "parquet" if start.startswith(b"PAR1") else "xls" if start.startswith(b"\xd0\xcf\x11\xe0") else "text"


@lru_cache(4096)
def plain(name: str) -> str:
    """A column's name, whatever its letter case, spaces and underscores."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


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
