"""Each refusal is a 4xx that names its field, while another request streams on undisturbed."""

import json
import random

import pytest

from roundhouse.core import limits
from tests.servers import Server, wait_for

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
TEXT = {"model": "tiny", "prompt": "Hi", "max_tokens": 2}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(scope="module")
def server(new_home, tiny):
    with Server(new_home(), f"tiny={tiny}") as server:
        long = {"model": "tiny", "prompt": "Once", "max_tokens": 6000, "extra_body": {"ignore_eos": True}}
        bystander = server.client.completions.create(**long, stream=True)
        yield server
        text = "".join(chunk.choices[0].text for chunk in bystander)
        assert text == server.client.completions.create(**long).choices[0].text


def refusal(server, body, path=None):
    path = path or ("/v1/completions" if "prompt" in body else "/v1/chat/completions")
    status, answer, _ = server.http("POST", path, body)
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    return status, answer["error"]["param"], answer["error"]["message"]


@pytest.mark.parametrize(
    "change",
    [
        *({"n": value} for value in (-1, 10**6, 1.5, "2", True)),
        *({"max_tokens": value} for value in (0, -2, 1.5)),
        *({"temperature": value} for value in (float("nan"), float("inf"), -1, "hot", 10**400)),
        *({"logit_bias": value} for value in ({"259": 1}, {"-1": 1}, {"x": 1}, {"5": 101}, {"5": None}, [1])),
        *({"stop": value} for value in ([1], ["a"] * 65, "a" * 1025, {"a": 1})),
        *({"stop_token_ids": value} for value in ([259], [-1], ["1"], 5)),
        *({"stop_token_sequences": value} for value in ([[]], [[259]], [1])),
        *({"encounters": value, "stop": "a"} for value in ([0], [1, 1], 2)),
        *({"top_logprobs": value, "logprobs": True} for value in (21, -1)),
        *({"messages": value} for value in ([], "Hi", None, [{"role": "user", "content": "a" * 40_000}])),
        *({"chat_template_kwargs": value} for value in ({"messages": "x"}, {"a": [1]}, {"a": 2**70})),
        {"top_p": 1.1},
        {"top_k": -2},
        {"min_p": 2},
        {"seed": 2**64},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"max_time": -1},
        {"truncate_prompt_tokens": 0},
        {"stream": "yes"},
        {"model": None},
        {"grammar": 'root ::= "a"'},
        {"functions": [{"name": "f"}]},
        {"modalities": ["audio"]},
        {"thinking_budget": -2},
        {"tools": [{"type": "function", "function": {"name": "two words"}}]},
        {"response_format": {"type": "json_schema"}},
    ],
    ids=lambda change: ascii(change)[:50],
)
def test_a_bad_field_is_named(server, change):
    assert refusal(server, CHAT | change)[:2] == (400, next(iter(change)))


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ({"role": "wizard", "content": "Hi"}, "messages[0].role"),
        ({"role": "user", "content": [{"type": "file", "file": {}}]}, "messages[0].content[0].type"),
        ({"role": "user", "content": 5}, "messages[0].content"),
        ({"role": "user", "content": [PICTURE]}, "messages"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "messages[0].content[0].image_url"),
        ("Hi", "messages[0]"),
    ],
)
def test_a_bad_message_is_named(server, message, field):
    assert refusal(server, CHAT | {"messages": [message]})[:2] == (400, field)


@pytest.mark.parametrize(
    "prompt", ["", [], [259], [[1], []], [1, "a"], 5, ["a"] * 129, "a" * 10**7], ids=lambda p: ascii(p)[:20]
)
def test_a_bad_prompt_is_named(server, prompt):
    assert refusal(server, TEXT | {"prompt": prompt})[:2] == (400, "prompt")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"n": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "64 levels"),
        (b"[" * 100_000, "64 levels"),
        (b'{"a":[' + b"[]," * 10**6 + b"1]}", "JSON values"),
    ],
    ids=range(7),
)
def test_a_bad_body_is_refused(server, body, cause):
    status, _, message = refusal(server, body, "/v1/chat/completions")
    assert status == 400 and cause in message


def test_commas_in_text_are_not_counted_as_values(server):
    assert server.http("POST", "/v1/completions", TEXT | {"user": '",[{' * 10**6})[0] == 200


def test_a_large_body_is_refused_before_it_is_sent(server):
    assert server.http("POST", "/v1/completions", b"", {"Content-Length": str(limits.BODY_BYTES + 1)})[0] == 413
    assert server.http("POST", "/v1/completions", iter([b" " * limits.BODY_BYTES, b" "]))[0] == 413


def test_unknown_routes_answer_in_the_same_shape(server):
    assert refusal(server, b"{}", "/v1/nothing")[0] == 404
    assert refusal(server, b"{}", "/v1/models")[0] == 405


def test_no_mutation_of_a_request_is_a_server_error(server):
    rng = random.Random(0)
    junk = [
        None,
        True,
        -1,
        0,
        3,
        1e308,
        2**70,
        "",
        "x",
        "\ud800",
        [],
        [[]],
        [None],
        [0],
        ["x"],
        {},
        {"\ud800": {}},
        {"1": 1},
    ]
    fields = ["n", "stop", "seed", "logprobs", "top_logprobs", "echo", "logit_bias", "stream_options", "messages"]
    fields += ["prompt", "model", "metadata", "best_of"]
    fields += ["encounters", "stop_token_ids", "chat_template_kwargs", "top_k", "temperature", "suffix", "\ud800"]
    for _ in range(400):
        path, body = rng.choice([("/v1/chat/completions", CHAT), ("/v1/completions", TEXT)])
        body = body | {field: rng.choice(junk) for field in rng.sample(fields, rng.randint(1, 2))}
        assert server.http("POST", path, body)[0] in (200, 400, 404), json.dumps(body)


def test_a_full_queue_is_a_429(new_home, tiny):
    with Server(new_home(), f"tiny={tiny}", "--max-queue", 2) as server:
        endless = TEXT | {"max_tokens": 32_000, "ignore_eos": True, "n": 8}
        connections = [server.send("POST", "/v1/completions", endless) for _ in range(2)]
        wait_for(lambda: server.model("tiny")["requests"] == 2)
        status, answer, headers = server.http("POST", "/v1/completions", TEXT)
        assert (status, answer["error"]["code"], headers["Retry-After"]) == (429, "queue_full", "1")
        connections.pop().close()
        wait_for(lambda: server.http("POST", "/v1/completions", TEXT)[0] == 200)
