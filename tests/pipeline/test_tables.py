"""`pipeline batch` from tables and to tables."""

import csv
import datetime
import json

import openpyxl
import pyarrow.parquet
import pytest

from roundhouse.bulk.items import Source
from roundhouse.core.errors import InvalidRequest
from tests.pipeline.files import noted, write
from tests.servers import Server

FLOW = """
from pydantic import BaseModel

class Ticket(BaseModel):
    ticket_text: str
    stars: int = 3

@op(read)
def last(ticket: Ticket):
    note("calls")
    return {"ticket_text": ticket.ticket_text, "echo": ticket.ticket_text, "id": -ticket.stars, "vector": [0.5, 1]}
"""
ROWS = [{"id": "007", "text": "Grüße, alle"}, {"id": "8", "text": ""}, {"id": "9", "text": "two\nlines"}]


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home()) as server:
        yield server


def batch(server, flow, source, *more):
    return server.run("pipeline", "batch", flow, source, *more, check=False)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('id,text\n007,"Grüße, alle"\n8,\n9,"two\nlines"\n', "utf-8"),
        ('Export, May\r\n\r\nid;text;\r\n007;Grüße, alle;\r\n;;\r\n8;;\r\n9;"two\r\nlines";\r\n', "utf-8-sig"),
        ('id\ttext\n007\tGrüße, alle\nid\ttext\n8\n9\t"two\nlines"', "utf-16"),
        ('sep=;\nid ; text\n007; Grüße, alle\n8;\n9;"two\nlines"\n\x1a', "cp1252"),
    ],
)
def test_a_csv_file_is_read_however_it_was_saved(tmp_path, text, encoding):
    (path := tmp_path / "in.CSV").write_bytes(text.encode(encoding))
    assert [item.row for item in Source(path)] == ROWS


def test_what_is_ambiguous_is_named(tmp_path):
    (path := tmp_path / "in.csv").write_text("a,b,a\n1,2,3\n")
    with pytest.raises(InvalidRequest, match="two columns named 'a'"):
        list(Source(path))
    path.write_text(",a\n0,x\n1,y,z\n2,w\n")
    assert [(item.row["column 1"], bool(item.problem)) for item in Source(path)] == [("0", 0), ("1", 1), ("2", 0)]
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("Other")):
        sheet.append(["a"]), sheet.append([sheet.title])
    book.save(path := tmp_path / "in.xlsx")
    with pytest.raises(InvalidRequest, match="--sheet: 'Sheet', 'Other'"):
        list(Source(path))
    assert [item.row for item in Source(path, "Other")] == [{"a": "Other"}]


def test_results_stand_beside_the_inputs_columns_and_text_stays_text(server, tmp_path):
    flow, source = write(tmp_path, FLOW), tmp_path / "in.csv"
    source.write_text("id,Ticket Text,STARS\n007,=1+1,5\n8,#N/A,\n9,fine,many\n")
    assert batch(server, flow, source).returncode == 3
    header, *rows = read_csv(tmp_path / "in.results.csv")
    assert header == ["id", "Ticket Text", "STARS", "ticket_text", "echo", "result.id", "vector", "error"]
    assert rows[0] == ["007", "'=1+1", "5", "'=1+1", "'=1+1", "-5", "[0.5, 1]", ""] and rows[1][5] == "-3"
    assert rows[2][:7] == ["9", "fine", "many", "", "", "", ""] and "stars" in rows[2][7]

    (tmp_path / "in.results.csv").unlink()
    assert batch(server, flow, source).returncode == 3
    assert read_csv(tmp_path / "in.results.csv") == [header, *rows] and noted(tmp_path / "calls") == ".."

    batch(server, flow, source, "-o", tmp_path / "out.xlsx")
    cells = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows())
    assert [(each.value, each.data_type) for each in (cells[1][0], cells[1][4], cells[2][4], cells[1][5])] == [
        ("007", "s"),
        ("=1+1", "s"),
        ("#N/A", "s"),
        (-5, "n"),
    ]
    (theirs := tmp_path / "theirs.csv").write_text("precious")
    assert "Choose another --output" in batch(server, flow, source, "-o", theirs).stderr
    assert theirs.read_text() == "precious"


def test_parquet_keeps_its_types(server, tmp_path):
    given = {"n": [1, None, 3], "day": [datetime.date(2030, 1, 2)] * 3, "data": [b"\xff"] * 3}
    pyarrow.parquet.write_table(pyarrow.table(given), source := tmp_path / "in.parquet")
    body = (
        "last = op(read)(lambda r: {'n': r['n'], 'saw': r['day'], 'vector': [r['n'] or 0.5], 'mixed': r['n'] or 'no'})"
    )
    flow = write(tmp_path, body)
    assert batch(server, flow, source).returncode == 0
    made = {"saw": ["2030-01-02"] * 3, "vector": [[1], [0.5], [3]], "mixed": ["1", "no", "3"], "error": [None] * 3}
    assert pyarrow.parquet.read_table(tmp_path / "in.results.parquet").to_pydict() == given | made
    batch(server, flow, source, "-o", tmp_path / "out.jsonl")
    rows = sorted(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda row: row["id"])
    assert rows[0]["input"] == {"n": 1, "day": "2030-01-02", "data": "/w=="}


def test_a_folder_goes_into_a_table(server, tmp_path):
    (folder := tmp_path / "files").mkdir()
    (folder / "=a.txt").write_text("abc")
    flow = write(tmp_path, "last = op(read)(lambda r: {'size': len(r['data'])})")
    for _ in range(2):
        assert batch(server, flow, folder, "-o", folder / "sizes.csv").returncode == 0
        assert read_csv(folder / "sizes.csv") == [["file", "size", "error"], ["'=a.txt", "3", ""]]
