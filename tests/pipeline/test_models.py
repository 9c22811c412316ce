"""Pipelines that call models, and that are called as models."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.pipeline.files import noted, write
from tests.servers import Server, free_port, wait_for

ASKED = {"max_tokens": 24, "ignore_eos": True}
RAW = {"prompt": "Once upon a time", "raw": True}
CHAT = [{"role": "user", "content": "one two three"}]


@pytest.fixture(scope="module")
def spans():
    found = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            found.extend(span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{collector.server_port}", found
        collector.shutdown()


@pytest.fixture(scope="module")
def server(new_home, tiny, spans):
    with Server(
        new_home(), f"m={tiny}", env={"OTEL_EXPORTER_OTLP_ENDPOINT": spans[0], "OTEL_BSP_SCHEDULE_DELAY": "100"}
    ) as server:
        yield server


def test_a_model_op_gives_what_the_route_gives(server, tmp_path, tiny, adapters):
    server.put("tuned", tiny, adapter=str(adapters[0]))
    body = f"""
    @op(read, worker="process")
    def by_hand(request):
        return call("m", request | {ASKED})

    last = op(ModelOp("m", read, arguments={ASKED}), ModelOp("tuned", read, arguments={ASKED}), by_hand)(
        lambda *answers: {{"texts": [each["text"] for each in answers]}}
    )
    """
    server.put("flow", write(tmp_path, body))
    texts = server.ok("POST", "/pipelines/flow", {"prompt": "Once upon a time", "raw": True, "unrelated": 1})["texts"]
    assert texts == [server.ask(name)[1] for name in ("m", "tuned", "m")] and texts[0] != texts[1]
    assert "Did you mean temperature?" in server.refused("/pipelines/flow", {"prompt": "a", "temperatur": 1}, 400)
    assert "needs the key 'messages' or 'prompt'" in server.refused("/pipelines/flow", {"question": "a"}, 400)


def test_a_request_keeps_its_models_version_through_a_swap(server, tmp_path, tiny, other):
    body = f"""
    first = ModelOp("moving", read, name="first", arguments={ASKED})

    @op(read, first)
    def pause(request, first):
        note("paused")
        until("go")
        return request

    last = op(first, ModelOp("moving", pause, arguments={ASKED}))(lambda a, b: {{"texts": [a["text"], b["text"]]}})
    """
    server.put("moving", other)
    server.put("flow", write(tmp_path, body))
    old = server.ask("moving")[1]
    with ThreadPoolExecutor(1) as clients:
        answer = clients.submit(server.ok, "POST", "/pipelines/flow", RAW)
        wait_for((tmp_path / "paused").exists)
        server.put("moving", tiny)
        (tmp_path / "go").touch()
        assert answer.result() == {"texts": [old, old]}
    assert server.metric("loads_total", model="moving") == 1  # it was kept, not loaded again
    wait_for(lambda: not server.ok("GET", "/admin/models")["draining"])
    assert server.ok("POST", "/pipelines/flow", RAW) == {"texts": [server.ask("m")[1]] * 2}


@pytest.mark.long
def test_a_graph_whose_models_do_not_all_fit_finishes(home, tmp_path, tiny, other):
    body = f"""
    both = [ModelOp(name, read, arguments={ASKED}) for name in "ab"]
    again = ModelOp("a", op(read, *both)(lambda request, *_: request), name="again", arguments={ASKED})
    last = op(*both, again, name="last")(lambda *answers: {{"texts": [each["text"] for each in answers]}})
    """
    with Server(home, "--memory", "1300MiB") as server, ThreadPoolExecutor(5) as clients:
        for name, source in (("a", tiny), ("b", other)):
            server.put(name, source, kv_cache="700MiB")
        expected = [server.ask(name)[1] for name in "ab"]
        server.put("flow", write(tmp_path, body), options={"memory": "200MiB"})
        answers = [clients.submit(server.ok, "POST", "/pipelines/flow", RAW) for _ in range(4)]
        wait_for(lambda: server.model("flow")["requests"] or answers[-1].done())
        server.put("large", other, kv_cache="1050MiB")  # which fits only once the pipeline has left
        assert [each.result()["texts"] for each in answers] == [[*expected, expected[0]]] * 4
        server.put("flow", write(tmp_path, "last = ModelOp('large', read)"))
        assert "busy pipelines" in server.refused("/pipelines/flow", {"prompt": "a"}, 502)


def test_unknown_models_and_endless_recursion_are_refused(server, tmp_path, tiny):
    source = {"source": str(write(tmp_path, "last = ModelOp('absent', read)"))}
    assert "unknown model 'absent'" in server.refused("/admin/models/flow", source, method="PUT")
    server.put("flow", write(tmp_path, f"last = ModelOp('absent', read, source={str(tiny)!r})"))
    assert server.model("absent")["source"] == str(tiny)
    inner = write(tmp_path, f"last = ModelOp('deep', read, source={str(tiny)!r}, arguments={ASKED})", "inner.py")
    server.put("flow", write(tmp_path, f"last = ModelOp('inner', read, source={str(inner)!r})"))
    assert server.ok("POST", "/pipelines/flow", RAW) == {"text": server.ask("m")[1], "finish_reason": "length"}
    server.put("flow", write(tmp_path, "last = op(read, worker='process')(lambda r: call('m', {'n': 10**30}))"))
    assert all("beyond 64 bits" in server.refused("/pipelines/flow", {}, 500) for _ in range(2))
    server.put("flow", write(tmp_path, "last = ModelOp('flow', read)"))
    assert "more than 8 deep" in server.refused("/pipelines/flow", {}, 500)


def test_a_pipeline_is_a_chat_model(server, tmp_path):
    def chat(model="flow", **options):
        return server.client.chat.completions.create(model=model, messages=CHAT, **options)

    body = """
    @op(read)
    def last(request):
        assert request["messages"][0]["content"] == request["input"] and request.get("seed") != 13
        yield from (f"{word.upper()} " for word in request["input"].split())
    """
    server.put("flow", write(tmp_path, body))
    assert [chunk.choices[0].delta.content for chunk in chat(stream=True)] == ["", "ONE ", "TWO ", "THREE ", None]
    for options, expected in (({"stop": "O TH"}, ("ONE TW", "stop")), ({"max_tokens": 1}, ("ONE ", "length"))):
        [choice] = chat(**options).choices
        assert (choice.message.content, choice.finish_reason) == expected
    with pytest.raises(openai.InternalServerError) as failure:
        chat(seed=13, stream=True)
    assert failure.value.body["op"] == "last"
    with pytest.raises(openai.BadRequestError, match="cannot take this n"):
        chat(n=2)

    server.put("flow", write(tmp_path, "last = ModelOp('m', op(read)(lambda request: {'input': request['input']}))"))
    ours, direct = (chat(name, max_tokens=9, seed=1, extra_body={"ignore_eos": True}) for name in ("flow", "m"))
    assert (ours.choices, ours.usage.total_tokens) == (direct.choices, direct.usage.total_tokens)
    server.put("flow", write(tmp_path, "last = op(read)(lambda request: {'n': 1})"))
    with pytest.raises(openai.BadRequestError, match="cannot chat"):
        chat()


def test_http_endpoints_fail_over(server, tmp_path):
    server.put(
        "double", write(tmp_path, "last = op(read)(lambda r: {'n': 2 * r['n'], 'extra': note('served')})", "double.py")
    )
    dead, alive = (f"http://127.0.0.1:{port}/pipelines/double" for port in (free_port(), server.port))
    for endpoints in ([dead, f"{alive}-absent", alive], [dead]):
        server.put(
            "flow", write(tmp_path, f"last = Op(read, name='far', server_endpoints={endpoints}, fetch_list=['n'])")
        )
        if alive in endpoints:
            assert [server.ok("POST", "/pipelines/flow", {"n": n}) for n in range(4)] == [
                {"n": 2 * n} for n in range(4)
            ]
    error = server.http("POST", "/pipelines/flow", {"n": 1})[1]["error"]
    assert (error["op"], error["code"], noted(tmp_path / "served")) == ("far", "remote_error", "....")


def test_timings_as_metrics_a_chrome_trace_and_spans(server, tmp_path, spans):
    body = """
    class Slow(Op):
        def preprocess(self, request):
            time.sleep(0.01)
        def process(self, data):
            time.sleep(0.02)
        def postprocess(self, result):
            time.sleep(0.03)
            return {}

    last = op(Slow(read, worker="process"), name="last")(lambda _: 1 / 0)
    """
    server.put("timed", write(tmp_path, body))
    headers = {"X-Request-Id": "mine", "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    assert server.http("POST", "/pipelines/timed", {}, headers)[0] == 500
    events = server.ok("GET", "/admin/traces/timed?request=mine")["traceEvents"]
    slices = {each["name"]: each["dur"] / 1e6 for each in events if each.get("cat") == "Slow"}
    assert list(slices) == ["wait", "preprocess", "process", "postprocess", "handover"]
    for stage, least in (("preprocess", 0.01), ("process", 0.02), ("postprocess", 0.03), ("handover", 1e-9)):
        assert (
            least
            <= slices[stage]
            == pytest.approx(server.metric("op_seconds_sum", model="timed", op="Slow", stage=stage))
        )
    assert server.metric("op_calls_total", model="timed", op="last", outcome="op_error") == 1
    mine = wait_for(lambda: len(found := {s.name: s for s in spans[1] if s.trace_id == b"\xab" * 16}) == 3 and found)
    assert mine["timed"].parent_span_id == b"\xcd" * 8 and mine["Slow"].parent_span_id == mine["timed"].span_id
    assert mine["last"].status.message == "op_error"


@pytest.fixture(scope="module")
def answer(server):
    def answer(model, messages):
        body = {"model": model, "messages": messages, **ASKED}
        choice = server.ok("POST", "/v1/chat/completions", body)["choices"][0]
        return choice["message"]["content"], choice["finish_reason"]

    return answer


def test_the_model_gets_what_an_op_made_of_a_chat(server, answer, tmp_path):
    body = """
    @op(read)
    def redact(request):
        if "in place" in request["input"]:
            request["input"] = "changed"
        elif "as a prompt" in request["input"]:
            request["prompt"] = "changed"
        elif "the messages" in request["input"]:
            request["messages"][-1]["content"] = "changed"
        return request

    last = op(ModelOp("m", redact))(lambda values: values)
    """
    server.put("flow", write(tmp_path, body))
    earlier = [{"role": "system", "content": "Be brief."}, *CHAT, {"role": "assistant", "content": "four"}]
    expected = answer("m", [*earlier, {"role": "user", "content": "changed"}])
    for text in ("in place", "as a prompt", "the messages"):
        assert answer("flow", [*earlier, {"role": "user", "content": text}]) == expected == (expected[0], "length")
    assert answer("flow", CHAT) == answer("m", CHAT)


def test_a_prompt_gets_the_system_message_and_the_template(server, answer, tmp_path):
    server.put("flow", write(tmp_path, f"last = ModelOp('m', read, arguments={ASKED})"))
    text, _ = answer("m", [{"role": "system", "content": "Be brief."}, *CHAT])
    asked = {"prompt": CHAT[0]["content"], "system": "Be brief."}
    assert server.ok("POST", "/pipelines/flow", asked) == {"text": text, "finish_reason": "length"}
    assert server.ok("POST", "/pipelines/flow", asked | {"stop": text[-1]})["finish_reason"] == "stop"
    continued = server.ask("m", prompt="Be brief.\n\none two three")[1]
    assert server.ok("POST", "/pipelines/flow", asked | {"raw": True})["text"] == continued
