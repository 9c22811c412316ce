"""What the server does for the console, without a browser."""

import io
import re
from pathlib import Path

import openpyxl
import pytest

import roundhouse
from tests.pipeline.files import write
from tests.servers import Server

FOLDER = Path(roundhouse.__file__).parent / "console"
PREVIEW = "/admin/datasets/preview"


@pytest.fixture(scope="module")
def server(new_home, tiny):
    with Server(new_home(), f"base={tiny}", "--admin-key", "boss", "--api-key", "user", key="boss") as server:
        yield server


def upload(server, name, content):
    return server.client.files.create(file=(name, content), purpose="fine-tune").id


def test_the_files_need_no_key_and_nothing_else_comes_with_them(server):
    anyone = {"Authorization": "", "Sec-Fetch-Site": "cross-site"}
    status, page, headers = server.http("GET", "/", None, anyone)
    assert status == 200 and "<title>Roundhouse" in page
    policy = headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "trusted-types 'none'" in policy and "unsafe" not in policy
    status, _, headers = server.http("GET", "/console/app.js", None, anyone)
    assert (status, headers.get_content_type()) == (200, "text/javascript")
    assert server.http("GET", "/console/app.js", None, {"If-None-Match": headers["ETag"]})[0] == 304
    for path in ("/console/../__init__.py", "/console/%2e%2e/api/app.py", "/console/lib"):
        assert server.http("GET", path, None, {"Authorization": ""})[0] == 401
        assert server.http("GET", path)[0] == 404
    assert server.http("POST", "/", {}, {"Authorization": ""})[0] == 401
    assert server.http("POST", PREVIEW, {"file": "x"}, {"Authorization": "Bearer user"})[0] == 403


def test_no_script_parses_text_as_markup_and_no_line_is_long():
    own = (path for path in FOLDER.rglob("*") if path.suffix in (".js", ".css") and path.parent.name != "vendor")
    sources = {path.relative_to(FOLDER).as_posix(): path.read_text("utf-8") for path in own}
    assert "app.js" in sources
    for name, text in sources.items():
        code = text.replace('morphStyle: "innerHTML"', "")  # Idiomorph's word for an element's children
        assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|\beval\(", code), name
        assert max(map(len, text.splitlines())) <= 120, name


def test_a_preview_has_the_examples_the_rejects_and_what_is_too_long(server):
    rows = f"Export\nQuestion;Answer;Note\nHi;Hello;x\nNo answer;;\n{'long ' * 600};Yes;\nBye;See you;\n"
    file = upload(server, "tickets.csv", rows.encode("utf-16"))
    report = server.ok("POST", PREVIEW, {"file": file, "count": 2})
    assert (report["problem"], report["usable"], report["tokens"]) == (None, 3, None)
    assert report["roles"] == {"prompt": "Question", "answer": "Answer"}
    assert report["rejects"] == [{"number": 4, "reason": "its Answer is empty"}]
    first, long = report["examples"]
    assert first["number"] == 3 and [turn["content"] for turn in first["messages"]] == ["Hi", "Hello"]
    assert len(long["messages"][0]["content"]) == 2000
    report = server.ok("POST", PREVIEW, {"file": file, "base": "base", "options": {"max_length": 100}})
    assert (report["usable"], [each["number"] for each in report["rejects"]]) == (2, [4, 5]) and report["tokens"] > 17


def test_a_file_that_is_unclear_offers_its_sheets_and_columns(server):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in (["Ticket", "Team"], ["Where is it?", "Shipping"]):
        book.active.append(row)
    book.create_sheet("Notes")
    book.save(content)
    report = server.ok("POST", PREVIEW, {"file": upload(server, "book.xlsx", content.getvalue())})
    assert report["problem"]["param"] == "columns" and report["problem"]["message"].startswith("book.xlsx: ")
    assert (report["columns"], report["sheets"], report["usable"]) == (["Ticket", "Team"], ["Sheet", "Notes"], 0)


def test_a_key_is_made_listed_and_revoked_and_a_bad_one_names_the_cause(server):
    made = server.ok("POST", "/admin/keys", {"name": "shop", "models": ["base"], "expires": "31 Dec 2099"})
    own = {"Authorization": f"Bearer {made['key']}"}
    [listed] = server.http("GET", "/v1/models", None, own)[1]["data"]
    assert (listed["id"], listed["tasks"]) == ("base", ["generate"])
    assert server.http("POST", "/admin/keys", {"name": "mine", "role": "admin"}, own)[0] == 403
    keys = server.ok("GET", "/admin/keys")
    assert [each["name"] for each in keys["keys"]] == ["(inference)", "(admin)", "shop"] and keys["own"] == "(admin)"
    assert made["key"] not in str(keys) and "hash" not in keys["keys"][2] and keys["keys"][2]["expires"] == 4102444800
    for body, cause in (
        ({"name": "shop"}, "already"),
        ({"name": "(admin)"}, "letters"),
        ({"name": "a", "models": []}, "models"),
        ({"name": "a", "models": ["base"], "role": "admin"}, "cannot be limited"),
        ({"name": "a", "expires": "soon"}, "expires"),
    ):
        assert cause in server.refused("/admin/keys", body)
    server.ok("DELETE", "/admin/keys/shop")
    assert server.http("GET", "/v1/models", None, own)[0] == 401


def test_counting_a_pipelines_tokens_is_one_of_its_runs(server, tmp_path):
    server.put("flow", write(tmp_path, "@op(read)\ndef last(_): return {'text': 'a'}"))
    asked = {"model": "flow", "messages": [{"role": "user", "content": "Hi"}]}
    assert server.ok("POST", "/v1/messages/count_tokens", asked) == {"input_tokens": 0}
    assert [each["outcome"] for each in server.ok("GET", "/admin/runs/flow")["runs"]] == ["ok"]
    server.ok("DELETE", "/admin/models/flow")


def test_a_bad_preview_names_the_cause(server):
    file = upload(server, "a.csv", b"q,a\n1,2\n")
    assert "no file" in server.refused(PREVIEW, {"file": "../roundhouse.db"}, 404)
    assert "count" in server.refused(PREVIEW, {"file": file, "count": 101})
    assert "colour" in server.refused(PREVIEW, {"file": file, "options": {"colour": 1}})
    assert "absent" in server.refused(PREVIEW, {"file": file, "base": "absent"}, 404)
