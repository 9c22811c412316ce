"""The console in Chromium, against real servers with small generated models."""

import csv
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.console.steps import MARKUP, fits, follow, limit_answers, paste, press, say, unlock
from tests.pipeline.files import SCORER, write, write_module
from tests.servers import Server, wait_for

PIPELINE = """
from roundhouse.pipeline import Pipeline, ReadOp, op

read = ReadOp()

@op(read, retry=2)
def clean(request):
    if request["input"] == "fail":
        raise OSError("<b>the disk is full</b>")
    return {"input": request["input"]}

@op(clean)
def length(cleaned):
    return {"length": len(cleaned["input"])}

@op(clean, length)
def echo(cleaned, length):
    return {"text": cleaned["input"], **length}

Pipeline("echo", echo)
"""
ENDLESS = """
import asyncio
from roundhouse.pipeline import Pipeline, ReadOp, op

@op(ReadOp())
async def talk(request):
    while True:
        yield "and on "
        await asyncio.sleep(0.05)

Pipeline("endless", talk)
"""


@pytest.fixture(scope="module")
def server(browser, new_home, tiny):  # without a browser, no server need start
    home = new_home()
    (home / "echo.py").write_text(PIPELINE)
    with Server(home, f"base={tiny}", "--pipeline", "echo.py") as server:
        yield server


def test_a_names_behaviour_is_changed_and_used(server, visit, tiny):
    server.put("guard", tiny, stop=["\n\n"])
    page = visit(server, "models")
    press(page, "Details of guard")
    press(page, "Behaviour")
    expect(page.get_by_label("Stops")).to_have_value("\\n\\n")
    page.get_by_label("System prompt").fill(MARKUP)
    page.get_by_label("Most tokens").fill("3")
    page.get_by_label("Thinking").select_option("false")
    page.get_by_label("Temperature").fill("0.5")
    press(page, "Save")
    expect(page.get_by_role("article", name="guard")).to_contain_text(MARKUP)
    settings = server.model("guard")["settings"]
    assert [settings[key] for key in ("system", "max_tokens", "thinking", "stop")] == [MARKUP, 3, False, ["\n\n"]]
    expect(page.get_by_role("article", name="guard")).to_contain_text("temperature 0.5, most tokens 3")
    history = page.get_by_role("table", name="History of guard")
    expect(history.get_by_role("row")).to_have_text([re.compile(each) for each in ("When", " set", " swap.*Restore")])
    follow(page.get_by_role("article", name="guard"), "Try")
    expect(say(page, "Hi")).to_contain_text("3 tokens")
    server.ok("DELETE", "/admin/models/guard")


@pytest.mark.long
def test_compare_models_on_a_file(server, visit, tmp_path):
    for name, said in (("always", "'yes'"), ("echoes", "request['input'].split()[0]")):
        server.put(name, write(tmp_path, f"@op(read)\ndef last(request): return {{'text': {said}}}", f"{name}.py"))
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("q", "a"), *((f"{word} {MARKUP}", word) for word in ["yes", "no"] * 10)])
    page = visit(server, "training?on=Compare")
    page.get_by_label("Drop or choose a file of examples").set_input_files(tmp_path / "rows.csv")
    expect(page.get_by_text("20 examples")).to_be_visible()
    for name in ("always", "echoes"):
        page.get_by_role("checkbox", name=name).check()
    press(page, "Compare")
    expect(page.get_by_role("region", name="Result")).to_contain_text("echoes is better than always: 100% against 50%")
    expect(page.get_by_role("table", name="Differences").get_by_role("row").nth(1)).to_have_text(
        f"line 3no {MARKUP}noyesno"
    )
    page.get_by_text("What always answered").click()
    expect(page.get_by_role("table", name="Labels of always").get_by_role("row").nth(1)).to_have_text("no10")
    for name in ("always", "echoes"):
        server.ok("DELETE", f"/admin/models/{name}")


def test_review_by_keyboard_and_the_sides_of_a_split(server, visit, tmp_path):
    old, new = (
        write(tmp_path, f"@op(read)\ndef last(request): return {{'text': '{each}'}}", f"{each}.py") for each in "AB"
    )
    server.put("desk", old)
    page = visit(server, "review?name=desk")
    press(page, "Record them")
    expect(page.get_by_text("Nothing to review")).to_be_visible()
    server.put("desk", new, split=0.5)
    for text in ("first", "second", "third", MARKUP):
        server.client.chat.completions.create(model="desk", messages=[{"role": "user", "content": text}])
    page.reload()
    card = page.get_by_role("region", name="Conversation")
    for text, key in ((MARKUP, "g"), ("third", "b"), ("second", "j"), ("first", "e")):
        expect(card).to_contain_text(text)
        page.keyboard.press(key)
    page.keyboard.type(" begged")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_text("That was the last one")).to_be_visible()
    lines = server.ok("POST", "/admin/traffic/list", {"name": "desk"})["records"]
    assert [each["record"]["score"] for each in lines] == [1, 0, None, None]
    assert lines[-1]["messages"][-1]["content"] == lines[-1]["record"]["answer"]["content"] + " begged"
    follow(page, "Train on them")
    expect(page.get_by_label("Traffic of")).to_have_value("desk")
    follow(page, "Models")
    expect(page.get_by_role("table", name="The two sides of desk").get_by_role("row")).to_have_count(3)
    page.get_by_label("End by itself").click()
    wait_for(lambda: server.model("desk")["split"]["auto"])
    server.ok("DELETE", "/admin/models/desk")


def test_upload_train_promote_chat_and_roll_back(server, visit, tiny, tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("cdef", k=5)) + rng.choice("ab") for _ in range(160)]
    rows = [("Word", "Verdict"), (MARKUP, "N"), ("unanswered", ""), *((w, "NY"[w[-1] == "a"]) for w in words)]
    with (tmp_path / "words.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    before = server.put("judge", tiny)["version"]

    page = visit(server, "training")
    page.get_by_label("Drop or choose a file of examples").set_input_files(tmp_path / "words.csv")
    expect(page.get_by_text("The columns are: 'Word', 'Verdict'. Choose them above.")).to_be_visible()
    page.get_by_label("Prompt column").select_option("Word")
    page.get_by_label("Answer column").select_option("Verdict")
    expect(page.get_by_role("table", name="Examples").get_by_role("row").nth(1)).to_have_text(f"2{MARKUP}N")
    expect(page.get_by_role("table", name="Rejects").get_by_role("row").last).to_have_text("3Its Verdict is empty")

    page.get_by_label("Name", exact=True).fill("judge")
    page.get_by_label("If it is better").select_option("0.1")
    page.get_by_text("More", exact=True).click()
    for label, value in (("Epochs", "5"), ("Learning rate", "0.01"), ("Share held out", "0.2")):
        page.get_by_label(label).fill(value)
    page.get_by_label("Other options").fill('{"threads": 1}')
    page.get_by_label("Most tokens").fill("999")  # leaving this field has the file read again, under the click
    page.get_by_role("button", name="Start training").click(delay=150)
    expect(page.get_by_role("alert")).to_contain_text("leave out 1 line")
    page.get_by_label("Leave out the 1 line").check()
    press(page, "Start training")

    gate = page.get_by_role("region", name="The gate")
    expect(gate.get_by_text("is on trial with")).to_be_visible(timeout=120_000)
    [job] = server.ok("GET", "/admin/jobs")["jobs"]
    after, steps = job["gate"]["candidate"]["version"], job["summary"]["steps"]
    expect(gate).to_contain_text("Passed.")
    expect(gate).to_contain_text(f"0% → {round(100 * job['gate']['candidate']['exact_match'], 1):g}%")
    expect(page.get_by_role("img", name=re.compile(f"The loss went from .* by step {steps}$"))).to_be_visible()
    assert page.locator(".chart .faint").get_attribute("d").count("L") == steps - 1
    expect(page.get_by_role("table", name="Held-out answers").get_by_role("row")).to_have_count(6)
    expect(page.get_by_role("region", name="Drift")).to_contain_text("of 80 right")
    assert server.model("judge")["split"]["weight"] == 0.1
    page.set_viewport_size({"width": 360, "height": 700})
    assert fits(page)

    press(gate, "Promote")
    expect(gate).to_contain_text("It is served as judge.")
    assert (server.model("judge")["version"], server.model("judge")["split"]) == (after, None)

    follow(gate, "Compare")
    limit_answers(page, 8)
    learned = Path(job["folder"], "examples.jsonl").read_text()  # on other words, so small a model errs by chance
    old, new = say(page, next(word for word in words if word[-1] == "a" and word in learned)).all()
    assert (old.locator(".chip").inner_text(), new.locator(".chip").inner_text()) == (before, after)
    assert new.locator(".markdown").inner_text() == "Y" != old.locator(".markdown").inner_text()

    follow(page, "Models")
    row = page.get_by_role("article", name="judge")
    press(row, "Roll back")
    press(page.get_by_role("dialog"), "Roll back")
    expect(row.locator(".chip")).to_have_text(before)
    assert server.ask("judge")[0] == before

    follow(page, "Training")
    expect(gate).to_contain_text("no longer serves judge")
    press(gate, "Promote")
    press(page.get_by_role("dialog"), "Promote")
    expect(gate).to_contain_text("It is served as judge.")
    assert server.ask("judge")[0] == after
    assert server.client.files.list().data[0].expires_at
    page.reload()
    wait_for(lambda: not server.client.files.list().data)  # the job has its own copy


def test_models_are_added_split_unloaded_and_removed(server, visit, tiny, other, tmp_path):
    page = visit(server, "models")
    dialog, row = page.get_by_role("dialog"), page.get_by_role("article", name="team/new")
    press(page, "Add a model")
    dialog.get_by_label("Source").fill(str(tmp_path / "absent"))
    dialog.get_by_label("Name").fill("team/new")
    page.keyboard.press("Enter")
    expect(dialog.get_by_role("alert")).to_contain_text("absent")
    dialog.get_by_label("Source").fill(str(other))
    page.keyboard.press("Enter")
    expect(row.locator(".badge")).to_have_text("ready")
    meter = page.get_by_role("meter", name="Memory", exact=True)
    wait_for(lambda: int(meter.get_attribute("aria-valuenow")) == server.metric("memory_reserved_bytes"))
    version, _ = server.ask("team/new")
    expect(row.locator(".figure", has_text="Tokens/s")).to_have_text(re.compile(r"Tokens/s\d"))
    expect(row.locator(".figure", has_text="Latency")).to_have_text(re.compile(r"\d m?s$"))

    press(row, "Swap")
    dialog.get_by_label("Source").fill(str(tiny))
    dialog.get_by_label("Percent of the requests").fill("25")
    press(dialog, "Swap")
    expect(row.get_by_label("Share of the requests")).to_have_value("0.25")
    row.get_by_label("Share of the requests").select_option("0.5")
    wait_for(lambda: server.model("team/new")["split"]["weight"] == 0.5)
    press(row, "Drop")
    expect(row.get_by_text("is on trial")).to_have_count(0)
    assert (server.model("team/new")["version"], server.model("team/new")["split"]) == (version, None)

    press(row, "Unload")
    expect(row.locator(".badge")).to_have_text("unloaded")
    press(row, "Details of team/new")
    press(row, "Remove")
    press(dialog, "Remove")
    expect(row).to_have_count(0)
    assert server.http("GET", "/admin/models/team/new")[0] == 404


def test_stop_ends_the_request_and_the_copied_code_runs(server, visit, tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)
    server.put("endless", tmp_path / "endless.py")
    page = visit(server, "playground?model=endless")
    limit_answers(page, 30_000)
    page.get_by_label("Message").fill("Go on")
    page.keyboard.press("Enter")
    expect(page.locator(".markdown")).to_contain_text("and on and on")
    assert server.model("endless")["requests"] == 1
    press(page, "Stop")
    expect(page.get_by_role("article")).to_contain_text("stopped")
    wait_for(lambda: server.model("endless")["requests"] == 0)

    awkward = 'It\'s "$HOME" `id` \\ é\nsecond line'
    press(page, "Clear")
    page.get_by_label("Model", exact=True).select_option("echo")
    paste(page.get_by_label("Message"), awkward)
    press(page, "Copy as code")
    code, options = page.get_by_role("dialog").locator("pre"), {"text": True, "timeout": 120}
    events = re.findall(r"^data: (\{.*)", subprocess.check_output(["sh", "-c", code.inner_text()], **options), re.M)
    assert "".join(json.loads(each)["choices"][0]["delta"].get("content") or "" for each in events) == awkward
    press(page, "Python")
    assert subprocess.check_output([sys.executable, "-c", code.inner_text()], **options) == awkward


def test_an_answer_is_markdown_and_never_markup(server, visit):
    page = visit(server, "playground?model=echo")
    lines = [
        *("# Title", f"**bold** `a<b` {MARKUP}", "", "1. one", "   - inner", "2. two", ""),
        *("| a | b |", "|---|---|", "| 1 | 2 |", "", "```html", "<i>code</i>", "```"),
        "[good](https://example.org/a) [bad](javascript:alert(1)) ![picture](https://example.org/p.png)",
    ]
    answer = say(page, "\n".join(lines)).locator(".markdown")
    shown = {"h3": "Title", "strong": "bold", "p > code": "a<b", "ol ul li": "inner", "pre": "<i>code</i>"}
    assert {selector: answer.locator(selector).inner_text() for selector in shown} == shown
    assert answer.locator("td").all_inner_texts() == ["1", "2"]
    links = [each.get_attribute("href") for each in answer.locator("a").all()]
    assert links == ["https://example.org/a", "https://example.org/p.png"]
    assert MARKUP in answer.inner_text() and not page.locator(".log img, .log script").count()
    for hard in ("> " * 3000, "*a " * 20_000, "[" * 50_000, "- " * 3000 + "x", "`" * 50_000, "#" + " " * 50_000):
        assert say(page, f"{hard}\n\nend").locator(".markdown").text_content().endswith("end")
        press(page, "Clear")


def test_embeddings_are_compared_as_the_route_gives_them(server, visit):
    page = visit(server, "playground?task=embed")
    press(page, "Add it")
    press(page.get_by_role("dialog"), "Add")
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.get_by_label("Texts").fill(f"A cat\n\n{MARKUP}")
    press(page, "Embed")
    rows = page.get_by_role("table", name="Cosine similarity").get_by_role("row")
    expect(rows).to_have_count(3)
    answer = server.client.embeddings.create(model="all-MiniLM-L6-v2", input=["A cat", MARKUP])
    alike = np.dot(*(each.embedding for each in answer.data))
    assert rows.last.get_by_role("cell").all_text_contents() == [f"2 {MARKUP}", f"{alike:.2f}", "1.00"]


def test_a_pipeline_is_drawn_tried_and_traced(server, visit):
    page = visit(server, "pipelines?name=echo")
    graph, answer = page.get_by_role("region", name="Graph"), page.get_by_role("region", name="Answer")
    attempts = page.get_by_role("list", name="Attempts").locator("li > .clip")
    expect(graph.locator("b")).to_have_text(["read", "clean", "length", "echo"])
    lefts = [each.bounding_box()["x"] for each in graph.get_by_role("listitem").all()]
    assert lefts == sorted(set(lefts)) and graph.locator("path").count() == 4

    page.get_by_label("Input", exact=True).fill("[1]")
    press(page, "Run")
    expect(page.get_by_role("alert")).to_have_text("The input must be a JSON object, in braces.")
    page.get_by_label("Input", exact=True).fill('{"input": "fail"}')
    page.keyboard.press("Control+Enter")
    expect(answer).to_contain_text("<b>the disk is full</b>")
    expect(attempts).to_have_text(["clean (op_error)"] * 2)
    expect(graph.get_by_role("listitem", name="clean, after read")).to_contain_text("2 failed")

    page.get_by_label("Input", exact=True).fill('{"input": "four"}')
    press(page, "Run")
    assert json.loads(answer.locator("pre").inner_text()) == {"text": "four", "length": 4}
    expect(attempts).to_have_text(["clean", "length", "echo"])
    expect(graph.get_by_role("listitem", name="length, after clean")).to_contain_text(re.compile(r"\d ms"))
    page.get_by_role("button", name="failed").click()
    expect(attempts).to_have_count(2)


@pytest.mark.long
def test_typed_code_has_a_form_and_a_chat_shows_its_citations(server, visit, tmp_path):
    server.put("scorer", write_module(tmp_path / "scorer", SCORER))
    body = f"""
    from pydantic import BaseModel

    class Asked(BaseModel):
        input: str
        pages: list[int] = [1]

    @op(read)
    def last(asked: Asked):
        return {{"text": "Yes.", "citations": [{{"page": each, "text": {MARKUP!r}}} for each in asked.pages]}}
    """
    server.put("cites", write(tmp_path, body))
    page = visit(server, "playground?task=call&model=scorer")
    page.get_by_label("amount").fill("-1")
    press(page, "Call")
    expect(page.get_by_role("alert")).to_contain_text("order.amount: Input should be greater than 0")
    expect(page.get_by_label("amount")).to_be_focused()
    page.get_by_label("amount").fill("2.5")
    page.get_by_label("country").select_option(label="fr")
    page.get_by_label("weight").fill("2")
    press(page, "Call")
    expect(page.get_by_role("region", name="Result")).to_contain_text('"risk": 5')

    page = visit(server, "pipelines?name=cites")
    page.get_by_label("pages", exact=True).fill("[4, 5]")
    page.get_by_label("input", exact=True).fill("Is it?")
    press(page, "Run")
    expect(page.get_by_role("region", name="Answer")).to_contain_text('"page": 5')

    page = visit(server, "playground?model=cites")
    expect(say(page, "Is it?").get_by_role("listitem")).to_have_text(f"page: 1 text: {MARKUP}")

    page.goto(f"http://127.0.0.1:{server.port}/docs")
    (route := page.locator(".route", has_text="/modules/scorer")).locator("summary").first.click()
    route.locator("summary", has_text="orderobject").click()
    expect(route).to_contain_text('"de" | "fr"')
    for name in ("scorer", "cites"):
        server.ok("DELETE", f"/admin/models/{name}")


def test_every_page_fits_a_phone_and_names_its_controls(server, visit):
    page = visit(server, "models", viewport={"width": 360, "height": 700})
    for name, sign in (("Playground", ".chat"), ("Training", ".drop"), ("Pipelines", ".op"), ("Models", ".model")):
        page.get_by_role("link", name=name, exact=True).press("Enter")
        expect(page.locator(sign).first).to_be_visible()
        assert fits(page), name
        tree = page.locator("body").aria_snapshot()
        assert not re.findall(r"- (?:button|link|textbox|combobox|spinbutton|checkbox)(?! \").*", tree), name

    def brightness():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() < 50
    press(page, "Switch between light and dark")
    page.reload()
    assert brightness() > 200


def test_it_asks_for_a_key_and_outlasts_a_restart(new_home, visit):
    arguments = (new_home(), "--admin-key", "boss", "--api-key", "user")
    with Server(*arguments) as server:
        page = visit(server, "models")
        unlock(page, "wrong")
        expect(page.get_by_role("alert")).to_have_text("The server does not know this key.")
        unlock(page, "user")
        expect(page.get_by_text("No model for this key")).to_be_visible()
        press(page, "Forget the key")
        unlock(page, "boss")
        expect(page.get_by_text("No models yet")).to_be_visible()
    expect(page.get_by_role("status")).to_contain_text("The server does not answer")
    with Server(*arguments, port=server.port):
        expect(page.get_by_role("status", include_hidden=True)).to_be_empty()
        expect(page.get_by_text("No models yet")).to_be_visible()
