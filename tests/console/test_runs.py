"""Pipelines' requests and training jobs are shown as they ended, and the API's reference can send."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.console.steps import MARKUP, fits, follow, press
from tests.pipeline.files import write
from tests.servers import Server, wait_for
from tests.training.test_jobs import submit, table, until

MOODY = """
tried = set()

@op(read, retry=2)
def first(request):
    if request["how"] == "raise" or (request["how"] == "retry" and not tried):
        tried.add(1)
        raise OSError(request.get("say", "Not yet."))
    time.sleep(3 * (request["how"] == "slow"))
    return request | {"items": None if request["how"] == "map" else [1]}

@op(first, when=lambda given: given["how"] != "when" or 1 / 0, map="items")
def last(given):
    return {"number": given.get("number")}
"""


@pytest.fixture(scope="module")
def server(browser, new_home, tiny):
    with Server(new_home(), f"base={tiny}") as server:
        yield server


def test_requests_are_listed_as_they_ended_with_their_cause(server, visit, tmp_path):
    server.put("moody", write(tmp_path, MOODY))
    for how in ("retry", "when", "map", "slow", "fine"):
        server.http("POST", "/pipelines/moody" + "?timeout=0.3" * (how == "slow"), {"how": how})
    server.http("POST", "/pipelines/moody", {"how": "raise", "say": MARKUP})
    page = visit(server, "pipelines?name=moody")
    trace = page.get_by_role("region", name="Trace")
    runs = trace.locator(".runs button")
    expect(runs).to_have_count(6)
    endings = ["".join(re.findall("failed|retried", each)) for each in runs.all_inner_texts()]
    assert endings == ["failed", "", "failed", "failed", "failed", "retried"]
    expect(trace).to_contain_text(f"It failed at firstOSError: {MARKUP}")
    expect(trace.locator("pre")).to_have_count(0)
    for index, cause in (
        (2, "at firstThe request's deadline"),
        (3, "at lastTypeError"),
        (4, "at lastZeroDivisionError"),
    ):
        runs.nth(index).click()
        expect(trace).to_contain_text(cause)

    page.get_by_label("Keep the input of those that fail").click()
    wait_for(lambda: server.model("moody")["settings"]["trace_inputs"])
    page.get_by_role("textbox", name="Input").fill('{"how": "raise"}')
    press(page, "Run")
    expect(trace.locator("pre")).to_have_text('{"how": "raise"}')
    server.http("POST", "/pipelines/moody", {"how": "raise", "store": False})
    assert server.ok("GET", "/admin/runs/moody")["runs"][0]["error"]["input"] is None

    page.get_by_role("textbox", name="Input").fill('{"how": "fine", "number": 9007199254740993}')
    press(page, "Run")
    expect(page.get_by_role("region", name="Answer").locator("pre")).to_contain_text('"number": 9007199254740993')

    counted = server.metric("op_calls_total", model="moody")
    version = server.put("moody", write(tmp_path, MOODY + "# changed"))["version"]
    expect(page.get_by_text(version)).to_be_visible()
    expect(page.get_by_role("listitem", name="first, after read")).to_have_text(re.compile(r"^firstthread0 calls$"))
    server.ok("POST", "/admin/prune", {"keep": 0})
    assert server.metric("op_calls_total", model="moody") == counted


@pytest.mark.parametrize(("width", "shape"), [(1280, "chain"), (1280, "fan"), (700, "fan"), (360, "chain")])
@pytest.mark.long
def test_all_of_a_wide_graph_is_in_sight(server, visit, tmp_path, width, shape):
    names = [f"step_{index}{'_with_a_rather_long_name' * (index == 3)}" for index in range(12)]
    inputs = ["read", *names] if shape == "chain" else ["read"] * 12
    body = "".join(
        f"@op({before})\ndef {name}(given): return given\n" for name, before in zip(names, inputs, strict=False)
    )
    server.put("wide", write(tmp_path, f"{body}@op({', '.join(names)})\ndef last(*given): return given[0]"))
    page = visit(server, "pipelines?name=wide", viewport={"width": width, "height": 800})
    ops = page.get_by_role("region", name="Graph").get_by_role("listitem")
    expect(ops).to_have_count(14)
    assert all(0 < (box := each.bounding_box())["x"] < box["x"] + box["width"] < width for each in ops.all())
    assert fits(page) and ops.evaluate_all("(all) => all.every((it) => it.scrollWidth <= it.clientWidth)")


@pytest.mark.long
def test_a_job_goes_on_through_a_pause_and_a_restart(new_home, visit, tiny, tmp_path):
    with Server(home := new_home()) as server:
        job = submit(server, table(tmp_path / "words.csv"), "tuned", str(tiny), checkpoint_seconds=0, epochs=12)
        page = visit(server, f"training?job={job}")
        until(server, job, lambda found: (found["progress"] or {}).get("step", 0) > 3)
        press(page, "Pause")
        expect(page.get_by_role("region", name="Job").locator(".badge")).to_have_text("paused")
        step = server.ok("GET", f"/admin/jobs/{job}")["progress"]["step"]
        press(page, "Resume")
        until(server, job, lambda found: found["progress"]["step"] > step + 3)
    expect(page.get_by_role("status")).to_contain_text("The server does not answer")
    with Server(home, port=server.port) as server:
        expect(page.get_by_role("region", name="The gate")).to_be_visible()
        found = server.ok("GET", f"/admin/jobs/{job}")
        steps = [each["metrics"]["step"] for each in found["events"] if each.get("metrics")]
        expect(page.get_by_role("img", name=re.compile(f"by step {steps[-1]}$"))).to_be_visible()
        assert (
            steps == sorted(set(steps))
            and page.locator(".chart .faint").get_attribute("d").count("L") == len(steps) - 1
        )
        expect(page.get_by_role("table", name="Log").get_by_text(re.compile("Resuming after step"))).to_have_count(2)


def test_the_reference_finds_nested_fields_and_sends_with_a_served_name(server, visit):
    page = visit(server, "models", viewport={"width": 360, "height": 700})
    follow(page, "API")
    page.get_by_label("Find").fill("image_url")
    route = page.locator("#post_v1_chat_completions")
    expect(route).to_contain_text("messages.content.image_url")
    route.locator("summary").first.click()
    expect(route.locator(".found code").first).to_have_text("image_url")
    assert "finish_reason" in route.locator(".example").inner_text()
    body = json.loads(route.get_by_label("Request").input_value())
    assert body["model"] == "base"
    route.get_by_label("Request").fill(json.dumps(body | {"max_tokens": 2}))
    press(route, "Send")
    expect(route.get_by_role("region", name="Answer")).to_contain_text('"completion_tokens": 2')
    assert fits(page)

    page.get_by_label("Find").fill("/admin/unload")
    (route := page.locator(".route:visible")).locator("summary").first.click()
    press(route, "Send")
    assert server.model("base")["state"] == "ready"
    press(page.get_by_role("dialog"), "Send")
    expect(route.get_by_role("region", name="Answer")).to_contain_text('"state": "unloaded"')
    command = route.locator(".command").text_content().replace("unload", "load")
    assert json.loads(subprocess.check_output(command, shell=True))["state"] == "ready"
