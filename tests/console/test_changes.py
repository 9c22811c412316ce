"""The Models page: what it says of a change is what happened."""

import hashlib
import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.console.steps import alert, fits, follow, paste, press, say, toast, unlock
from tests.gguf_files import converted
from tests.pipeline.files import noted, write
from tests.samples import MINI
from tests.servers import Server, is_gone, wait_for

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# The first key closes the server. With this, a poll is refused before the page has that key.
LATE = """() => {
    const [usual, { promise, resolve }] = [fetch, Promise.withResolvers()];
    window.fetch = async (address, options) => {
        const response = await usual(address, options);
        if (response.status === 401) setTimeout(resolve, 100);
        if (options.method === "POST") await promise;
        return response;
    };
}"""


@pytest.fixture(scope="module")
def server(browser, new_home):
    with Server(new_home()) as server:
        yield server


@pytest.fixture
def code(tmp_path):
    return {
        each: write(tmp_path, f"@op(read)\ndef last(_): return {{'text': '{each}'}}", f"{each}.py") for each in "ABC"
    }


@pytest.mark.parametrize("split", [None, 0.5])
def test_a_change_that_was_decided_on_another_version_is_refused(server, visit, code, split):
    for each in "AB":
        server.put("desk", code[each])
    page = visit(server, "models")
    press(page.get_by_role("article", name="desk"), "Roll back")
    now = server.put("desk", code["C"], split=split)
    press(page.get_by_role("dialog"), "Roll back")
    expect(alert(page)).to_contain_text(f"desk has been changed meanwhile. It now serves {now['version']}")
    assert [server.model("desk")[key] for key in ("version", "split")] == [now["version"], now["split"]]
    server.ok("DELETE", "/admin/models/desk")


@pytest.mark.long
def test_a_swap_asks_before_it_drops_a_trial_or_changes_the_kind(server, visit, tiny, other, code):
    settled = server.put("desk", tiny)["version"]
    trial = server.put("desk", other, split=0.25)["split"]["version"]
    page = visit(server, "models")
    row, dialog = page.get_by_role("article", name="desk"), page.get_by_role("dialog")
    row.get_by_label("Share of the requests").select_option("0.5")
    wait_for(lambda: server.model("desk")["split"]["weight"] == 0.5)
    server.ok("POST", "/admin/split", {"name": "desk", "weight": 0.25})
    expect(row.get_by_label("Share of the requests")).to_have_value("0.25")

    press(row, "Swap")
    dialog.get_by_label("Source").fill(MINI)
    press(dialog, "Swap")
    expect(dialog.get_by_label(f"Drop {trial}, which is on trial")).to_be_focused()
    dialog.get_by_label("which is on trial").check()
    press(dialog, "Swap")
    expect(alert(dialog)).to_contain_text("That model is for embeddings, not for chat")
    assert server.model("desk")["split"]["version"] == trial and not server.model("desk")["error"]

    dialog.get_by_label("Source").fill(str(code["A"]))
    dialog.get_by_label("Percent of the requests").fill("10")
    press(dialog, "Swap")
    expect(toast(page)).to_contain_text(f"on trial with 10% of the requests to desk. The trial of {trial} was dropped.")
    expect(row.get_by_label("Share of the requests")).to_have_value("0.1")
    assert server.model("desk")["version"] == settled

    press(row, "Swap")
    dialog.get_by_label("Source").fill(MINI)
    dialog.get_by_label("which is on trial").check()
    press(dialog, "Swap")
    dialog.get_by_label("Swap anyway").check()
    press(dialog, "Swap")
    expect(toast(page)).to_contain_text("desk now serves")
    assert server.model("desk")["tasks"] == ["embed"]
    server.ok("DELETE", "/admin/models/desk")


def test_a_name_that_is_loading_is_not_replaced_and_cancel_cancels(server, visit, code, tmp_path):
    began = tmp_path / "began"
    slow = write(tmp_path, f"note({str(began)!r}, str(os.getpid()))\nuntil('never')\nlast = op(read)(dict)")
    first, second = visit(server, "models"), visit(server, "models")
    for page, source in ((first, slow), (second, code["A"])):
        press(page, "Add a model")
        page.get_by_label("Source").fill(str(source))
        page.get_by_label("Name", exact=True).fill("slow")
        press(page.get_by_role("dialog"), "Add")
        pid = int(wait_for(lambda: noted(began)))
    expect(alert(second)).to_contain_text("There is already a model slow. It is being added.")
    press(first.get_by_role("dialog"), "Cancel")
    expect(toast(first)).to_contain_text("Cancelled. slow was not added.")
    assert server.http("GET", "/admin/models/slow")[0] == 404
    wait_for(lambda: is_gone(pid))

    before = server.put("slow", code["A"])["version"]
    swap = server.send("PUT", "/admin/models/slow", {"source": str(slow)})
    press(first.get_by_role("article", name="slow"), "Cancel")
    assert json.load(swap.getresponse())["error"]["code"] == "cancelled"
    assert [server.model("slow")[key] for key in ("version", "state", "error")] == [before, "ready", None]
    assert server.put("slow", code["B"])["version"] != before
    server.ok("DELETE", "/admin/models/slow")


@pytest.mark.long
def test_a_version_remembers_its_tasks_and_a_cut_is_shown(new_home, visit):
    with Server(home := new_home()) as server:
        server.put("embedder", MINI)
        server.put("reranker", RERANKER)
        server.process.terminate()
        server.process.wait()
    with Server(home) as server:
        assert {each["state"] for each in server.ok("GET", "/admin/models")["models"]} == {"unloaded"}
        page = visit(server, "models")
        follow(page.get_by_role("article", name="reranker"), "Try")
        expect(page.get_by_label("Model").get_by_role("option")).to_have_text(["reranker"])
        paste(page.get_by_label("Documents"), "Short.\n" + "A late parcel. " * 300)
        press(page, "Rerank")
        result = page.get_by_role("region", name="Result")
        expect(result.locator(".cut")).to_have_text(re.compile(r"longer than the model reads: 6\d\d tokens"))

        follow(page, "Classify")
        expect(page.get_by_text("Drop or choose a picture")).to_be_hidden()
        paste(page.get_by_label("Text", exact=True), "A late parcel. " * 300)
        press(page, "Classify")
        expect(result.locator(".cut")).to_be_visible()
        expect(result).to_contain_text("For “A late parcel.")


@pytest.mark.long
def test_keys_are_made_and_each_sees_only_its_own(new_home, visit, code):
    with Server(new_home()) as server:
        for each in "AB":
            server.put(each, code[each])
        page, secrets = visit(server, "models"), {}
        page.get_by_text("Keys and usage").click()
        page.evaluate(LATE)
        for name, models in (("boss", None), ("ann", "A"), ("bob", "B")):
            press(page, "New key")
            page.get_by_label("Name", exact=True).fill(name)
            if models:
                page.get_by_role("dialog").get_by_label("Models").fill(models)
            press(page, "Create")
            secrets[name] = page.get_by_role("dialog", name=f"The key of {name}").locator("pre").inner_text()
            press(page, "Close")
            expect(page.get_by_role("table", name="Keys")).to_contain_text(name)

        guest = visit(server, "training")
        unlock(guest, secrets["ann"])
        expect(guest.get_by_role("navigation").get_by_role("link")).to_have_text(["Playground", "Chat", "Modules"])
        expect(guest.get_by_label("Model", exact=True).get_by_role("option")).to_have_text(["A"])
        expect(say(guest, "A secret of Ann's").locator(".markdown")).to_have_text("A")
        expect(page.get_by_role("table", name="Usage").get_by_role("row", name="ann")).to_have_text("annA1000")
        page.set_viewport_size({"width": 360, "height": 700})
        assert fits(page)
        press(page.get_by_role("table", name="Keys").get_by_role("row", name="ann"), "Revoke")
        press(page.get_by_role("dialog"), "Revoke")
        expect(page.get_by_role("table", name="Keys")).not_to_contain_text("ann")

        press(guest, "Ask again")
        unlock(guest, secrets["bob"])
        expect(guest.get_by_label("Model", exact=True).get_by_role("option")).to_have_text(["B"])
        assert "secret" not in guest.content() + guest.evaluate("JSON.stringify(sessionStorage)")


@pytest.mark.long
def test_an_empty_server_offers_models_that_fit_and_ollamas(new_home, visit, cache, tmp_path):
    file, store = converted(cache)["mini"], tmp_path / "models"
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    (store / "blobs").mkdir(parents=True)
    shutil.copy(file, store / "blobs" / f"sha256-{digest}")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    for name, layers in (("mini", [layer]), ("cloud", None)):
        (folder := store / "manifests/registry.ollama.ai/library" / name).mkdir(parents=True)
        (folder / "latest").write_text(json.dumps({"layers": layers}))
    with Server(new_home(), "--memory", "1GiB", env={"OLLAMA_MODELS": str(store)}) as server:
        page = visit(server, "models", viewport={"width": 360, "height": 700})
        offered = page.get_by_role("table", name="Models that fit")
        expect(offered.get_by_role("row", name="SmolLM2-360M")).to_contain_text(re.compile(r"MiB.*MiBabout \d"))
        assert "SmolLM3" not in offered.inner_text() and fits(page)
        press(page, "Import them")
        page.get_by_label("Folder").fill("--help")
        press(page.get_by_role("dialog"), "Import")
        expect(alert(page)).to_contain_text("--help is not a folder")
        page.get_by_label("Folder").fill("")
        press(page.get_by_role("dialog"), "Import")
        rows = page.get_by_role("table", name="Imported").get_by_role("row")
        expect(rows).to_have_text([re.compile(each) for each in ("Model", "miniImported", "cloudLeft out.*cloud")])
        assert len(server.client.embeddings.create(model="mini", input="A cat").data[0].embedding) == 384
