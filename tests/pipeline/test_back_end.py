"""What lets a pipeline or a module be all of an app's back end."""

import json
import time

import anthropic
import jsonschema
import openai
import pytest

from tests.pipeline.files import HEAD_LINES, SCORER, noted, write, write_module
from tests.servers import Server, wait_for

CHAT = [{"role": "user", "content": "one two three"}]
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def server(new_home, tiny):
    with Server(new_home(), f"m={tiny}", "--admin-key", "secret", key="secret") as server:
        yield server


def new_key(server, name, *limits):
    return json.loads(server.run("keys", "create", name, *limits, "--json").stdout)["key"]


def post(server, key, path, body):
    return server.http("POST", path, body, {"Authorization": f"Bearer {key}"})[:2]


def chat(server, model, **more):
    return server.client.chat.completions.create(model=model, messages=CHAT, **GREEDY | more)


@pytest.mark.parametrize("worker", ["thread", "process"])
def test_an_op_streams_a_model_with_the_callers_options(server, tmp_path, worker):
    body = f"""
    @op(read)
    def first(request):
        return {{"asked": request["input"], "own": call("m", {{"input": request["input"], "max_tokens": 3}})["text"]}}

    @op(first, worker="{worker}")
    def last(first):
        for piece in stream("m", {{"input": first["asked"]}}):
            yield piece["text"].upper()
    """
    server.put("flow", write(tmp_path, body))
    whole, short, through = chat(server, "m"), chat(server, "m", max_tokens=3), chat(server, "flow")
    assert through.choices[0].message.content == whole.choices[0].message.content.upper()
    assert through.choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert through.usage.prompt_tokens == 2 * whole.usage.prompt_tokens
    assert through.usage.completion_tokens == 12 + short.usage.completion_tokens
    assert sum(bool(chunk.choices[0].delta.content) for chunk in chat(server, "flow", stream=True)) > 3
    text = whole.choices[0].message.content
    stop = next(each for each in reversed(text) if each.islower())
    [stopped] = chat(server, "flow", stop=stop).choices  # only the model can have seen it in lower case
    assert (stopped.message.content, stopped.stop_reason) == (text.partition(stop)[0].upper(), stop)


@pytest.mark.parametrize("worker", ["thread", "process"])
def test_a_stream_that_is_left_stops_its_model(server, tmp_path, worker):
    body = f"""
    kept = []

    @op(read, worker="{worker}")
    def last(request):
        pieces = stream("m", {{"input": "Hi", "ignore_eos": True, "max_tokens": 400}})
        yield next(pieces)
        if request["input"] == "keep":
            kept.append(pieces)
        elif request["input"] == "fail":
            next(stream("m", {{"temperatur": 1, "input": "Hi"}}))
        else:
            kept.clear()
            pieces.close()
            until("go")
    """
    server.put("flow", write(tmp_path, body))
    assert server.ok("POST", "/pipelines/flow", {"input": "keep"})["text"]
    wait_for(lambda: server.model("m")["requests"] == 0)
    assert "Did you mean temperature?" in server.refused("/pipelines/flow", {"input": "fail"}, 400)
    chunks = chat(server, "flow", stream=True, stream_options={"include_usage": True})
    wait_for(lambda: server.model("m")["requests"] == 0)
    (tmp_path / "go").touch()
    usage = list(chunks)[-1].usage
    assert usage.prompt_tokens > 0 and 0 < usage.completion_tokens < 400


def test_usage_and_options_pass_through_a_pipeline_within_a_pipeline(server, tmp_path):
    server.put("inner", write(tmp_path, "last = op(read)(lambda r: call('m', {'input': r['q']}))", "inner.py"))
    server.put("outer", write(tmp_path, "last = op(read)(lambda r: call('inner', {'q': r['input']}))"))
    direct, through = chat(server, "m"), chat(server, "outer")
    assert through.choices[0].message.content == direct.choices[0].message.content
    assert (through.usage.prompt_tokens, through.usage.completion_tokens) == (direct.usage.prompt_tokens, 12)


def test_other_keys_reach_the_client_in_every_dialect(server, tmp_path):
    body = """
    @op(read)
    def last(request):
        yield {"citations": [{"page": 1}], "score": 0}
        yield request | {"text": "Hello"}
        yield {"text": " there", "citations": [{"page": 2}], "score": 0.5}
    """
    server.put("flow", write(tmp_path, body))
    extra, client, asked = {"citations": [{"page": 1}, {"page": 2}], "score": 0.5}, server.client, {"model": "flow"}
    assert chat(server, "flow").choices[0].message.extra == extra
    with client.chat.completions.stream(**asked, messages=CHAT) as events:
        message = events.get_final_completion().choices[0].message
    assert (message.content, message.extra) == ("Hello there", extra)
    assert client.completions.create(**asked, prompt="a").choices[0].extra == extra
    assert list(client.completions.create(**asked, prompt="a", stream=True))[-1].choices[0].extra == extra
    assert (response := client.responses.create(**asked, input="a")).extra == extra
    assert client.responses.retrieve(response.id).extra == extra
    with client.responses.stream(**asked, input="a") as events:
        assert events.get_final_response().extra == extra
    messages = anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key="secret").messages
    with messages.stream(**asked, messages=CHAT, max_tokens=9) as events:
        for each in (events.get_final_message(), messages.create(**asked, messages=CHAT, max_tokens=9)):
            assert (each.content[0].text, each.content[-1].extra) == ("Hello there", extra)
    again = [*CHAT, {"role": "assistant", "content": [block.model_dump() for block in each.content]}, *CHAT]
    assert messages.create(model="m", messages=again, max_tokens=2).content
    assert server.ok("POST", "/api/chat", asked | {"messages": CHAT, "stream": False})["message"]["extra"] == extra
    assert json.loads(server.ok("POST", "/api/generate", asked | {"prompt": "a"}).splitlines()[-1])["extra"] == extra
    assert "extra" not in chat(server, "m").choices[0].message.model_dump()


def test_code_knows_who_is_calling(server, tmp_path):
    module = (
        "class It:\n    @roundhouse.serving\n    def who(self):\n        return roundhouse.current_request()._asdict()"
    )
    server.put("who", write_module(tmp_path / "who", module))
    body = """
    def who(_):
        return current_request()._asdict()

    async def later(_):
        return who(_)

    ops = [op(read, name=each, worker=each)(who) for each in ("thread", "process")]
    ops += [op(read, when=lambda _: current_request().user)(later), op(read, name="called")(lambda _: call("who", {}))]
    last = op(*ops)(lambda *seen: {"text": "", "seen": seen})
    Pipeline("flow", last, timeout=100)
    """
    server.put("flow", write(tmp_path, body))
    client = server.client.with_options(api_key=new_key(server, "acme"), default_headers={"X-Request-Id": "r-1"})
    raw = client.chat.completions.with_raw_response.create(model="flow", messages=CHAT, user="u7", metadata={"a": "b"})
    seen = raw.parse().choices[0].message.extra["seen"]
    assert [95 < each.pop("deadline") - time.time() < 101 for each in seen] == [True] * 4
    assert seen == [{"id": "r-1", "key": "acme", "user": "u7", "metadata": {"a": "b"}}] * 4
    assert "x-roundhouse-ignored" not in raw.headers
    found = server.ok("POST", "/modules/who", {"metadata": {"user_id": "u8"}})
    assert (found["key"], found["user"], found["deadline"]) == ("(admin)", "u8", None)
    server.put("flow", write(tmp_path, "last = op(read, batch_size=4)(lambda all: [current_request()._asdict()])"))
    assert "several in a batch" in server.refused("/pipelines/flow", {}, 500)


def test_a_modules_calls_keep_what_it_set_as_it_loaded(server, tmp_path):
    code = "numpy.seterr(divide='raise')\nclass It:\n    @roundhouse.serving\n    def go(self):\n"
    server.put("it", write_module(tmp_path / "it", code + "        return numpy.geterr()['divide']"))
    assert server.ok("POST", "/modules/it", {}) == "raise"


def test_a_keys_limits_hold_through_a_pipeline(server, tmp_path, tiny):
    server.put("private", tiny)
    body = """
    last = op(read)(lambda r: call(r["ask"], {"input": "Hi", "max_tokens": 30, "ignore_eos": True}))
    Pipeline("flow", last, models={"m": None})
    """
    server.put("flow", write(tmp_path, body))
    key = new_key(server, "narrow", "--models", "flow", "--tokens-per-day", 30)
    status, answer = post(server, key, "/pipelines/flow", {"ask": "private"})
    assert (status, answer["error"]["code"], "place" in answer["error"]) == (403, "forbidden", False)
    assert post(server, key, "/v1/completions", {"model": "m", "prompt": "a"})[0] == 403
    assert post(server, key, "/pipelines/flow", {"ask": "m"})[0] == 200
    assert post(server, key, "/pipelines/flow", {"ask": "m"})[0] == 429
    body = """last = op(read)(lambda r: [call("m", {"input": "Hi", "max_tokens": 30}) for _ in "abcdef"][-1])"""
    server.put("flow", write(tmp_path, body))
    status, answer = post(server, new_key(server, "small", "--tokens-per-day", 30), "/pipelines/flow", {})
    assert (status, answer["error"]["code"]) == (429, "insufficient_quota")


def test_a_modules_annotations_are_its_route(server, tmp_path):
    server.put("scorer", write_module(tmp_path / "scorer", SCORER))
    path = "/modules/scorer"
    assert server.ok("POST", path, {"order": {"amount": "2.5"}, "weight": 2}) == {"risk": 5, "day": "2030-01-02"}
    assert server.predict("scorer", order={"amount": 1})["results"]["risk"] == 1
    assert server.predict("scorer", order={"amount": 403}) == {"status": "101", "msg": "Not this one.", "results": ""}
    for body, field in (
        ({}, "order"),
        ({"order": {"amount": -1}}, "order.amount"),
        ({"order": {"amount": 1}, "weight": "heavy"}, "weight"),
        ({"order": {"amount": 1}, "wieght": 1}, "wieght"),
    ):
        status, answer, _ = server.http("POST", path, body)
        assert (status, answer["error"]["param"]) == (400, field) and field in answer["error"]["message"]
    for status in (403, 404, 500):
        assert "Not this one." in server.refused(path, {"order": {"amount": status}}, status)
    [failure] = server.model("scorer")["failures"]
    assert failure["message"].startswith("module.py, line ")
    assert "no model" in server.refused("/modules/absent", {}, 404)

    server.put("flow", write(tmp_path, "last = ModelOp('scorer', read, name='judge')"))
    for amount, status in ((-1, 400), (403, 403), (404, 404), (500, 500)):
        found, answer, _ = server.http("POST", "/pipelines/flow", {"order": {"amount": amount}})
        assert (found, answer["error"]["op"]) == (status, "judge")

    described = server.ok("GET", "/openapi.json")
    operation = described["paths"][path]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"] | {"components": described["components"]}
    fits = jsonschema.Draft202012Validator(schema).is_valid
    assert operation["summary"] == "Scores an order."
    assert fits({"order": {"amount": 1}}) and not fits({"order": {"amount": 1, "country": "it"}}) and not fits({})
    for key in ("wrong", new_key(server, "other", "--models", "m")):
        assert path not in server.http("GET", "/openapi.json", None, {"Authorization": f"Bearer {key}"})[1]["paths"]


def test_a_modules_stream_batch_and_deadline_on_its_plain_route(server, tmp_path):
    code = "class It:\n    @roundhouse.serving\n    def count(self, to: int, pause: float = 0):\n"
    server.put("it", write_module(tmp_path / "a", code + "        time.sleep(pause)\n        yield from range(to)"))
    assert server.ok("POST", "/modules/it", {"to": 3}) == [0, 1, 2]
    assert server.http("POST", "/modules/it", {"to": 1}, {"Accept": "text/event-stream"})[1].startswith("data: 0\n")
    assert "deadline" in server.refused("/modules/it?timeout=0.05", {"to": 1, "pause": 1}, 504)
    code = "@dataclass\nclass A:\n    n: int\nclass It:\n    @roundhouse.serving(batch='items')\n"
    server.put("it", write_module(tmp_path / "b", code + "    def go(self, items: list[A]):\n        return items"))
    assert server.ok("POST", "/modules/it", {"items": [{"n": "1"}, {"n": 2}]}) == [{"n": 1}, {"n": 2}]
    assert "items.1.n" in server.refused("/modules/it", {"items": [{"n": 1}, {}]})


@pytest.mark.parametrize("options", ["", "worker='process'"])
def test_an_ops_annotations_check_its_input(server, tmp_path, options):
    body = f"""
    from dataclasses import dataclass
    from pydantic import BaseModel
    from roundhouse import Forbidden, NotFound

    class Ticket(BaseModel):
        text: str
        stars: int = 3

    @dataclass
    class Rated:
        stars: int

    @op(read, {options})
    def rate(ticket: Ticket):
        if error := {{"secret": Forbidden, "gone": NotFound}}.get(ticket.text):
            raise error("No.")
        return Rated(ticket.stars if ticket.stars else "none")

    @op(rate, batch_size=4, {options})
    def last(rated: "list[Rated]"):
        return [{{"twice": 2 * each.stars}} for each in rated]
    """
    server.put("flow", write(tmp_path, body))
    assert server.ok("POST", "/pipelines/flow", {"text": "a", "stars": "4"}) == {"twice": 8}
    assert "'rate' failed: text: Field required" in server.refused("/pipelines/flow", {"stars": 1})
    assert "from rate does not fit. stars:" in server.refused("/pipelines/flow", {"text": "a", "stars": 0}, 500)
    assert "No." in server.refused("/pipelines/flow", {"text": "secret"}, 403)
    with pytest.raises(openai.BadRequestError):
        chat(server, "flow")
    assert "No." in server.refused("/pipelines/flow", {"text": "gone"}, 404)
    schema = server.model("flow")["input"]
    assert (list(schema["properties"]), schema["required"]) == (["text", "stars"], ["text"])


def test_a_swap_picks_up_changed_data(server, tmp_path):
    (index := tmp_path / "index.txt").write_text("0")
    flow = write(tmp_path, "index = open('index.txt').read()\nlast = op(read)(lambda _: {'index': index})")
    code = f"index = open({str(index)!r}).read()\nclass It:\n    @roundhouse.serving\n    def go(self):\n"
    module = write_module(tmp_path / "module", code + "        return {'index': index}")
    for text in "123":
        index.write_text(text)
        for name, source in (("fresh", flow), ("fresh-module", module)):
            server.put(name, source)
            assert server.ok("POST", f"/modules/{name}", {}) == {"index": text}


@pytest.mark.parametrize("worker", ["thread", "process"])
def test_errors_point_at_the_users_line(server, tmp_path, worker):
    flow = write(tmp_path, f"@op(read, worker='{worker}')\ndef last(request):\n    return request['as it ran']")
    server.http("PUT", "/admin/models/flow", {"source": str(flow)}, {"X-Request-Id": "the-swap"})
    place = f"flow.py, line {HEAD_LINES + 3}"
    assert f"{place}: The op 'last' failed" in server.run("pipeline", "run", flow, "{}", check=False).stderr
    flow.write_text(flow.read_text().replace("as it ran", "as it was edited"))
    assert server.http("POST", "/pipelines/flow", {}, {"X-Request-Id": worker})[1]["error"]["place"] == place

    def logged():
        lines = map(json.loads, server.run("logs", "--json", "-n", 200).stdout.splitlines())
        return [each for each in lines if each.get("request_id") == worker and "Traceback" in each["message"]]

    [entry] = wait_for(logged)
    assert "return request['as it ran']" in entry["message"]


def test_reload_swaps_on_save_and_keeps_what_works(home):
    (helper := home / "helper.py").write_text("WORD = 'one'")
    flow = write(home, "import helper\nnote('loads')\nlast = op(read)(lambda _: {'word': helper.WORD})")
    code = "class It:\n    @roundhouse.serving\n    def go(self):\n        return 1"
    with Server(home, flow, write_module(home / "it", code), "--reload") as server:

        def word():
            return server.ok("POST", "/pipelines/flow", {})["word"]

        time.sleep(0.5)
        helper.write_text("WORD = 'two'")
        write_module(home / "it", code.replace("1", "22"))
        wait_for(lambda: word() == "two" and server.ok("POST", "/modules/it", {}) == 22)
        (second := home / "second.py").write_text("WORD = (")
        helper.write_text("from second import WORD")
        assert "second.py, line 1" in wait_for(lambda: server.model("flow")["error"]) and word() == "two"
        time.sleep(0.5)
        second.write_text("WORD = 'three'")
        wait_for(lambda: word() == "three")
        time.sleep(1)
        assert noted(home / "loads") == "...."  # to learn its name, and one for each version
