"""The playground: what is on screen is what is sent, and nothing is lost."""

import ast
import base64
import http.server
import json
import re
import subprocess
import threading
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import roundhouse
from tests.console.steps import MARKUP, alert, fits, limit_answers, paste, press, say, toast
from tests.pipeline.files import write
from tests.samples import RESNET, WHISPER, file_of, photo
from tests.servers import Server, wait_for

# It says what it was sent. While a file is there, it fails or waits.
MIRROR = """
@op(read)
def last(request):
    if os.path.exists({fail!r}):
        raise OSError("It broke.")
    while os.path.exists({wait!r}):
        time.sleep(0.01)
    seen = lambda part: part.get("text", "picture")
    turns = [each["content"] for each in request["messages"] if each["role"] == "user"]
    return {{"text": " / ".join(each if isinstance(each, str) else "+".join(map(seen, each)) for each in turns)}}
"""
HAND_OVER = """(target, [kind, data]) => {
    const carrier = new DataTransfer();
    carrier.items.add(new File([Uint8Array.from(data)], "dot.png", { type: "image/png" }));
    const event = new Event(kind, { bubbles: true, cancelable: true });
    target.dispatchEvent(Object.assign(event, { clipboardData: carrier, dataTransfer: carrier }));
}"""
DOT = file_of(Image.new("RGB", (8, 8), "red"))


@pytest.fixture(scope="module")
def server(browser, new_home):
    with Server(home := new_home()) as server:
        server.put("mirror", write(home, MIRROR.format(fail=str(home / "fail"), wait=str(home / "wait"))))
        yield server


def attach(page, name, data, kind="image/png"):
    page.locator(".composer [type=file]").set_input_files({"name": name, "mimeType": kind, "buffer": data})


def answers(page):
    return page.locator(".markdown")


def test_a_turn_that_failed_is_still_sent_and_can_be_edited_or_removed(server, visit):
    page, fail = visit(server, "playground?model=mirror"), server.home / "fail"
    attach(page, "dot.png", DOT)
    fail.touch()
    expect(alert(say(page, "Look"))).to_contain_text("It broke.")
    fail.unlink()
    expect(say(page, "And?").locator(".markdown")).to_have_text("picture+Look / And?")

    fail.touch()
    press(page, "Ask again")
    expect(alert(page).last).to_contain_text("the earlier answer stands")
    fail.unlink()
    page.get_by_label("Message").fill("Half a thought")
    page.reload()
    expect(answers(page)).to_have_text(["", "picture+Look / And?"])
    expect(page.get_by_label("Message")).to_have_value("Half a thought")
    expect(page.get_by_role("log").get_by_role("img")).to_have_count(1)

    press(page.locator(".turn").first, "Edit this turn")
    press(page.get_by_role("dialog"), "Remove the picture")
    page.get_by_role("dialog").get_by_label("Text").fill("Listen")
    press(page, "Save")
    press(page, "Ask again")
    expect(answers(page).last).to_have_text("Listen / And?")
    press(page, "The answer before")
    expect(answers(page).last).to_have_text("picture+Look / And?")

    press(page.locator(".turn").first, "Remove this turn")
    expect(say(page, "More").locator(".markdown")).to_have_text("And? / More")
    press(page, "Clear")
    press(page, "Undo")
    expect(answers(page)).to_have_count(2)
    page.set_viewport_size({"width": 360, "height": 700})
    assert fits(page)


def test_pictures_are_pasted_dropped_and_sent_alone_and_other_files_refused(server, visit):
    page = visit(server, "playground?model=mirror")
    attach(page, "report.pdf", b"%PDF-1.7", "application/pdf")
    expect(toast(page)).to_contain_text("report.pdf is not a picture")
    page.get_by_label("Message").evaluate(HAND_OVER, ["paste", list(DOT)])
    page.get_by_role("log").evaluate(HAND_OVER, ["drop", list(DOT)])
    noise = np.random.default_rng(0).integers(0, 256, (30, 3000, 3), np.uint8).repeat(3, 0) // 2
    attach(page, "wide.png", file_of(Image.fromarray(noise), compress_level=0))
    expect(page.locator(".composer img")).to_have_count(3)
    assert page.locator(".composer img").last.evaluate("async (it) => (await it.decode(), it.naturalWidth)") == 2048
    expect(say(page, "").locator(".markdown")).to_have_text("picture+picture+picture")


def test_curl_runs_with_a_picture_and_a_double_click_sends(server, visit):
    page, wait = visit(server, "playground?model=mirror"), server.home / "wait"
    attach(page, "flower.png", data := file_of(photo()))
    expect(page.locator(".composer img")).to_have_count(1)
    paste(page.get_by_label("Message"), "It's\nJSON\n$HOME")
    press(page, "Copy as code")
    command = page.get_by_role("dialog").locator("pre").text_content()
    assert len(command) > 2**17 and len(data) < 2**19 and base64.b64encode(data).decode() in command
    assert "picture+It's\\nJSON\\n$HOME" in subprocess.check_output(["sh"], input=command, text=True, timeout=120)
    press(page, "Close")

    wait.touch()
    page.get_by_role("button", name="Send").dblclick(delay=60)
    wait_for(lambda: server.model("mirror")["requests"] == 1)
    wait.unlink()
    expect(answers(page)).to_contain_text("picture+It's")


def test_the_picker_says_what_became_of_its_model(server, visit, tiny):
    server.put("brief", tiny, context=64)
    page = visit(server, "playground?model=brief")
    expect(alert(say(page, "word " * 50))).to_contain_text(re.compile(r"too long.*some turns, or press Clear\.$"))
    page.get_by_label("Message").evaluate(HAND_OVER, ["paste", list(DOT)])
    expect(toast(page)).to_contain_text("brief does not take pictures.")
    server.ok("DELETE", "/admin/models/brief")
    expect(page.get_by_text("brief is not on this server any more. Choose another model.")).to_be_visible()
    expect(page.get_by_label("Model", exact=True)).to_have_value("brief")
    page.get_by_label("Model", exact=True).select_option("mirror")
    expect(page.get_by_text("Choose another model")).to_have_count(0)


def test_the_picker_says_that_its_model_has_failed(server, visit, tmp_path):
    broken = tmp_path / "broken"
    body = (
        f"assert not os.path.exists({str(broken)!r}), 'It is broken.'\n@op(read)\ndef last(_): return {{'text': 'a'}}"
    )
    server.put("frail", write(tmp_path, body))
    page = visit(server, "playground?model=frail")
    broken.touch()
    server.ok("POST", "/admin/unload", {"name": "frail"})
    server.refused("/admin/load", {"name": "frail"})
    expect(page.locator(".notices")).to_contain_text(re.compile("frail has failed.*It is broken", re.S))
    expect(page.get_by_label("Model", exact=True)).to_have_value("frail")
    server.ok("DELETE", "/admin/models/frail")


def test_no_message_of_the_server_names_a_flag_on_the_page(server, visit):
    """But for those that only a command or a start can bring about."""
    root, elsewhere = Path(roundhouse.__file__).parent, r"cli|compat|bulk|cluster|remote|form\.py"
    texts = [
        node.value
        for path in root.rglob("*.py")
        if not re.search(elsewhere, str(path.relative_to(root)))
        for parent in ast.walk(ast.parse(path.read_text()))
        for node in ast.iter_child_nodes(parent)
        if isinstance(node, ast.Constant) and not isinstance(parent, ast.Expr) and re.search(r" --\w", str(node.value))
    ]
    reword = "(texts) => import('/console/lib/wording.js').then((it) => texts.map((each) => it.onScreen(each)))"
    assert any("--memory" in each for each in texts)
    assert [each for each in visit(server, "models").evaluate(reword, texts) if "--" in each] == []


def test_an_error_names_the_field_by_its_label(server, visit, tiny):
    server.put("plain", tiny)
    page = visit(server, "models")
    press(page, "Details of plain")
    press(page, "Behaviour")
    page.get_by_label("Top p").fill("7")
    press(page, "Save")
    expect(alert(page)).to_contain_text("“Top p” must be")
    server.ok("DELETE", "/admin/models/plain")


def test_reasoning_tool_calls_and_feedback(server, visit):
    asked = []

    class Caller(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer("application/json", '{"data": [{"id": "caller"}]}')

        def do_POST(self):
            asked.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            call = {"index": 0, "id": "a1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
            last = body["messages"][-1]
            deltas = [{"reasoning_content": MARKUP}, {"tool_calls": [call]}]
            deltas = [{"content": f"It is {last['content']}."}] if last["role"] == "tool" else deltas
            chunks = [{"choices": [{"index": 0, "delta": each}]} for each in deltas]
            chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
            chunks.append({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5}})
            self.answer(
                "text/event-stream", "".join(f"data: {json.dumps(each)}\n\n" for each in chunks) + "data: [DONE]\n\n"
            )

        def answer(self, kind, text):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Caller) as peer:
        threading.Thread(target=peer.serve_forever, daemon=True).start()
        server.put("caller", f"http://127.0.0.1:{peer.server_port}/v1")
        page = visit(server, "playground?model=caller")
        limit_answers(page, 50)
        page.get_by_label("Tools").fill('{"name": "weather", "parameters": {"type": "object"}}')
        answer = say(page, "Is it warm?")
        expect(answer).to_contain_text(re.compile(r'weather\(\{"city": ?"Oslo"\}\)'))
        expect(answer.locator("details p")).to_have_text(MARKUP)
        press(answer, "Good answer")
        expect(toast(page)).to_contain_text("This answer was not recorded. Tick “Record this chat”")
        page.get_by_label("Record this chat").check()
        page.get_by_label("Result of weather").fill("cold")
        press(page, "Send the results")
        expect(answers(page).last).to_have_text("It is cold.")
        assert [each["role"] for each in asked[-1]["messages"]] == ["user", "assistant", "tool"]
        assert asked[-1]["tools"][0]["function"]["name"] == "weather"

        answer = page.get_by_role("article").last
        press(answer, "Bad answer")
        expect(answer.get_by_label("Bad answer")).to_have_attribute("aria-pressed", "true")
        press(answer, "Correct it")
        page.get_by_label("as it should have been").fill("No, it is cold.")
        press(page, "Save")
        expect(answers(page).last).to_have_text("No, it is cold.")
        [line] = server.ok("POST", "/admin/traffic/list", {"name": "caller"})["records"]
        assert (line["record"]["score"], line["messages"][-1]["content"]) == (0, "No, it is cold.")
        server.ok("DELETE", "/admin/models/caller")
        peer.shutdown()


@pytest.mark.long
def test_a_result_names_its_input_and_is_marked_once_that_has_changed(server, visit, tmp_path):
    server.put("ears", WHISPER)
    for name, seconds in (("first.wav", 1), ("second.wav", 3)):
        with wave.open(str(tmp_path / name), "wb") as silence:
            silence.setparams((1, 2, 16000, 0, "NONE", ""))
            silence.writeframes(bytes(32000 * seconds))
    page, held = visit(server, "playground?task=transcribe"), []
    page.route("**/v1/audio/transcriptions", lambda route: held.append(route))
    page.get_by_label("Drop or choose a recording").set_input_files(tmp_path / "first.wav")
    press(page, "Transcribe")
    result = page.get_by_role("region", name="Result")
    expect(result).to_contain_text("For first.wav")
    page.get_by_label("Drop or choose a recording").set_input_files(tmp_path / "second.wav")
    expect(result).to_contain_text("The input has changed since.")
    wait_for(lambda: page.title() and held)[0].continue_()
    wait_for(lambda: result.locator("audio").evaluate("(it) => it.duration") == 1)
    expect(result).to_contain_text("For first.wavThe input has changed since.")
    server.ok("DELETE", "/admin/models/ears")


@pytest.mark.long
def test_a_classifier_of_pictures_is_offered_only_a_picture(server, visit):
    server.put("eyes", RESNET)
    page = visit(server, "playground?task=classify")
    file = {"name": "flower.png", "mimeType": "image/png", "buffer": file_of(photo())}
    page.get_by_label("Drop or choose a picture").set_input_files(file)
    expect(page.get_by_label("Text", exact=True)).to_be_hidden()
    press(page, "Classify")
    expect(page.get_by_role("region", name="Result").get_by_role("meter")).to_have_count(5)
    server.ok("DELETE", "/admin/models/eyes")
