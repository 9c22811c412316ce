"""Models in other servers: a real llama-server, and a second Roundhouse at a URL or under a command."""

import json
import os
import signal
import sys

import numpy as np
import openai
import psutil
import pytest

from roundhouse.engines.external.relayed_calls import RelayedCalls
from tests.gguf_files import LLAMA_SERVER, converted, needs_llama_server, rewrite
from tests.samples import MINI
from tests.servers import Server, command, free_port, is_gone, wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
MANAGED = {"engine": "gguf", "options": {"context": 512}}
COUNT = "Counting: one, two, three,"


@pytest.fixture(scope="module")
def file(cache):
    return converted(cache)["smol"]


@pytest.fixture(scope="module")
def inner(new_home, small):
    with Server(new_home(), f"smol={small}", f"mini={MINI}", "--admin-key", "secret", key="secret") as server:
        yield server


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home(), env={"ROUNDHOUSE_LLAMA_SERVER": LLAMA_SERVER or "", "INNER_API_KEY": "secret"}) as server:
        yield server


def family(server, name):
    [pid] = server.model(name)["pids"]
    return psutil.Process(pid).children(recursive=True)


def text_of(server, model, **options):
    chunks = list(server.client.completions.create(model=model, prompt=COUNT, temperature=0, stream=True, **options))
    return "".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason


@needs_llama_server
@pytest.mark.long
def test_a_gguf_file_answers_as_its_source_does(server, inner, file):
    assert server.put("smol", file, **MANAGED)["backend"] == "llama-server"
    options = {
        "model": "smol",
        "messages": QUESTION,
        "temperature": 0,
        "max_tokens": 7,
        "logprobs": True,
        "top_logprobs": 2,
    }
    ours, theirs = (each.client.chat.completions.create(**options) for each in (server, inner))
    assert ours.choices[0].message.content == theirs.choices[0].message.content == "The capital of France is Paris."
    assert (ours.usage.prompt_tokens, ours.usage.completion_tokens) == (theirs.usage.prompt_tokens, 7)
    assert [len(each.top_logprobs) for each in ours.choices[0].logprobs.content] == [2] * 7
    assert text_of(server, "smol", stop="five, six") == (" four, ", "stop")
    assert text_of(server, "smol", stop=",", extra_body={"encounters": [2]}) == (" four, five", "stop")
    late = server.client.completions.create(
        model="smol", prompt=COUNT, max_tokens=400, extra_body={"max_time": 0.3, "ignore_eos": True}
    )
    assert late.choices[0].stop_reason == "deadline"
    with pytest.raises(openai.BadRequestError, match="512") as failure:
        server.client.completions.create(model="smol", prompt="word " * 600)
    assert failure.value.code == "context_length_exceeded"
    assert "does not implement echo" in server.refused(
        "/v1/completions", {"model": "smol", "prompt": "a", "echo": True}
    )
    assert "not for embeddings" in server.refused("/v1/embeddings", {"model": "smol", "input": "a"})


@needs_llama_server
def test_llama_server_lives_and_dies_with_its_worker(server, file):
    server.put("smol", file, **MANAGED)
    before = family(server, "smol")
    before[-1].kill()
    wait_for(lambda: server.metric("worker_crashes_total", model="smol") == 1)
    assert text_of(server, "smol", max_tokens=1) == (" four", "length")
    before = family(server, "smol")
    server.ok("POST", "/admin/unload", {"name": "smol"})
    assert len(before) == 2 and all(is_gone(each.pid) for each in before)


@needs_llama_server
@pytest.mark.parametrize("engine", ["gguf", "encoder"])
def test_a_gguf_embedder(server, inner, cache, engine):
    model = server.put("mini", converted(cache)["mini"], **{"engine": engine} if engine == "gguf" else {})
    assert (model["engine"], model["tasks"]) == (engine, ["embed"])
    ours, theirs = (
        each.client.embeddings.create(model="mini", input=["Hello there", "Bye"]) for each in (server, inner)
    )
    np.testing.assert_allclose(
        [each.embedding for each in ours.data], [each.embedding for each in theirs.data], atol=2e-3
    )
    assert len(server.ok("POST", "/api/embed", {"model": "mini", "input": "Bye"})["embeddings"][0]) == 384


@needs_llama_server
def test_a_damaged_gguf_file_is_named(server, file, tmp_path):
    with file.open("rb") as source:
        start = source.read(4_000_000)
    for content, cause in (
        (b"text" * 9, "is not a GGUF"),
        (start[:9999], "at the key tokenizer.ggml.tokens"),
        (start, "at the tensor token_embd.weight"),
    ):
        (tmp_path / "bad.gguf").write_bytes(content)
        assert cause in server.refused("/admin/models/bad", {"source": str(tmp_path / "bad.gguf")}, method="PUT")


@needs_llama_server
@pytest.mark.long
def test_llama_server_takes_what_the_own_engine_cannot_and_ps_says_why(server, file, home, tmp_path):
    other = rewrite(file, tmp_path / "other.gguf", {"tokenizer.ggml.pre": "falcon"})
    model = server.put("other", other, context=256, template="{% for m in messages %}{{ m.content }}{% endfor %}")
    assert (model["engine"], model["context"]) == ("gguf", 256)
    assert "tokenizer.ggml.pre to 'falcon'" in command(server.home, "ps", "--port", server.port).stdout
    reply = server.client.chat.completions.create(
        model="other", messages=[{"role": "user", "content": "one"}], max_tokens=1
    )
    assert reply.usage.prompt_tokens == 1
    server.ok("DELETE", "/admin/models/other")
    result = command(home, "run", other, "Hi", check=False, env={"ROUNDHOUSE_LLAMA_SERVER": "no-such-program"})
    assert "'falcon'" in result.stderr and "conda install -c conda-forge llama.cpp" in result.stderr


def test_a_url_gives_that_servers_own_answers(server, inner):
    url, key = f"http://127.0.0.1:{inner.port}", {"api_key_env": "INNER_API_KEY"}
    for body, cause in [
        ({"source": url}, "refused Roundhouse's key"),
        ({"source": url, "options": key}, "has mini, smol. Name one"),
        ({"source": url, "options": {"api_key_env": "HOME"}}, "ends in _API_KEY"),
        ({"source": f"http://127.0.0.1:{free_port()}"}, "does not answer"),
        ({"source": "http://a:b@127.0.0.1:9"}, "no password"),
        ({"source": url, "command": ["true"]}, "not a known key"),
        ({"source": url, "options": {"command": ["true"]}}, "not a known key"),
    ]:
        assert cause in server.refused("/admin/models/far", body, method="PUT")
    for name in ("smol", "mini"):
        server.put(f"far-{name}", url, options=key | {"model": name})
    body = {"prompt": [COUNT, [5, 6]], "max_tokens": 9, "temperature": 0, "logprobs": 2, "stop": "six", "echo": True}
    ours, theirs = (
        server.ok("POST", "/v1/completions", body | {"model": "far-smol"}),
        inner.ok("POST", "/v1/completions", body | {"model": "smol"}),
    )
    assert ours["choices"] == theirs["choices"] and ours["usage"] == theirs["usage"]
    ours, theirs = (
        each.client.embeddings.create(model=name, input="Hi") for each, name in ((server, "far-mini"), (inner, "mini"))
    )
    assert ours.data == theirs.data
    assert "not for chat" in server.refused("/v1/completions", {"model": "far-mini", "prompt": "a"})
    assert "secret" not in json.dumps(server.ok("GET", "/admin/models"))
    with server.client.completions.create(
        model="far-smol", prompt="a", max_tokens=4000, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
    wait_for(lambda: inner.metric("requests_total", model="smol", outcome="cancelled") == 1)


def test_a_command_is_started_and_never_outlives_the_server(home, new_home, tiny):
    words = ["env", f"ROUNDHOUSE_HOME={new_home()}", sys.executable, "-m", "roundhouse", "serve", f"m={tiny}"]
    words += ["--port", "{port}", "--config", os.devnull]
    (home / "roundhouse.toml").write_text(f'[models.far]\ncommand = {json.dumps(words)}\noptions = {{memory = "1GiB"}}')
    with Server(home) as server:
        assert server.ask("far")[1]
        assert server.model("far")["memory"]["ram"] > 2**30
        everyone = server.workers()
        server.process.send_signal(signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, everyone)), 20)
    assert len(everyone) == 4


@needs_llama_server
@pytest.mark.long
def test_other_servers_keep_keys_caches_apart(home, inner, file):
    env = {"ROUNDHOUSE_LLAMA_SERVER": LLAMA_SERVER, "INNER_API_KEY": "secret"}
    with Server(home, "--admin-key", "a", "--api-key", "b", key="a", env=env) as server:
        server.put("gguf", file, engine="gguf", options={"context": 512, "concurrency": 2})
        server.put("url", f"http://127.0.0.1:{inner.port}", options={"model": "smol", "api_key_env": "INNER_API_KEY"})
        for model in ("gguf", "url"):
            answers = [
                server.client.with_options(api_key=key).completions.create(model=model, prompt=COUNT * 5, max_tokens=1)
                for key in "abab"
            ]
            assert [each.usage.prompt_tokens_details.cached_tokens > 0 for each in answers] == [
                False,
                False,
                True,
                True,
            ]


@pytest.mark.parametrize("kind", [pytest.param("gguf", marks=needs_llama_server), "url"])
def test_tokens_and_calls_pass_through(server, inner, file, kind):
    if kind == "gguf":
        server.put("far", file, **MANAGED)
    else:
        server.put("far", f"http://127.0.0.1:{inner.port}", options={"model": "smol", "api_key_env": "INNER_API_KEY"})
    for asked in ({"content": "Héllo there", "with_pieces": True}, {"messages": QUESTION}):
        assert (
            server.ok("POST", "/tokenize", {"model": "far", **asked})["tokens"]
            == inner.ok("POST", "/tokenize", {"model": "smol", **asked})["tokens"]
        )
    assert server.ok("POST", "/detokenize", {"model": "far", "tokens": [28120, 665]})["content"] == "hello there"
    broken = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": '{"a'}}]}
    body = {"model": "far", "messages": [*QUESTION, broken, {"role": "tool", "tool_call_id": "a", "content": "No."}]}
    assert server.ok("POST", "/v1/chat/completions", body | {"max_tokens": 99_999, "stop": " "})
    server.ok("DELETE", "/admin/models/far")


@pytest.mark.parametrize("streams", [False, True])
def test_another_servers_calls_go_out_one_after_the_other(streams):
    calls = RelayedCalls(0, streams, (events := []).append)
    for index, name, arguments in ((0, "f", ""), (1, "g", '{"b"'), (0, "", "{}"), (1, "", ": 1}"), (2, "h", "{")):
        calls.add({"index": index, "function": {"name": name, "arguments": arguments}})
    assert calls.end() == streams
    rest = [(1, "g", '{"b"'), (1, "g", ": 1}"), (2, "h", "{")] if streams else [(1, "g", '{"b": 1}')]
    assert [(each.index, each.name, each.arguments) for each in events] == [(0, "f", "{}"), *rest]
