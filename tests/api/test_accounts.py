"""Keys' limits, and what is counted and logged of their requests."""

import json
import re
from contextlib import closing
from datetime import UTC, datetime

import pytest

from tests.pipeline.files import write
from tests.servers import Server, command, wait_for

TEXT = {"model": "m", "prompt": "A private matter", "max_tokens": 10, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(new_home, tiny, other, tmp_path_factory):
    with Server(
        new_home(), f"m={tiny}", f"hidden={other}", key="admin", env={"ROUNDHOUSE_ADMIN_KEY": "admin"}
    ) as server:
        server.put("flow", write(tmp_path_factory.mktemp("flow"), "last = ModelOp('hidden', read)"))
        yield server


def key(server, name, *limits):
    secret = command(server.home, "keys", "create", name, *limits).stdout.strip()
    return lambda path, body=None: server.http(
        "POST" if body else "GET", path, body, {"Authorization": f"Bearer {secret}"}
    )


def used(server, name):
    rows = server.ok("GET", f"/admin/usage?key={name}")["usage"]
    return {
        row["model"]: [row[each] for each in ("requests", "prompt_tokens", "completion_tokens", "errors")]
        for row in rows
    }


def test_a_key_for_some_names_neither_asks_nor_sees_the_others(server):
    ask, chat = key(server, "narrow", "--models", "M:latest, flow,later"), [{"role": "user", "content": "Hi"}]
    version = server.model("hidden")["version"]
    for name in ("hidden", "HIDDEN:latest", f"hidden@{version}", "absent"):
        body = {"model": name, "max_tokens": 1}
        for path, more in {
            "/v1/completions": {"prompt": "a"},
            "/v1/messages": {"messages": chat},
            "/v1/responses": {"input": "a"},
            "/v1/embeddings": {"input": []},
            "/api/generate": {},
            "/api/show": {},
            "/tokenize": {"content": "a"},
            f"/pipelines/{name}": {},
        }.items():
            status, answer, _ = ask(path, body | more)
            assert status == 403 and "hidden" not in str(answer), path
        assert ask(f"/v1/models/{name}")[0] == 403
    assert [each["id"] for each in ask("/v1/models")[1]["data"]] == ["flow", "m"]
    assert "hidden" not in str(
        [ask("/api/tags")[1], ask("/api/ps")[1], later := ask("/v1/completions", TEXT | {"model": "later"})]
    )
    assert later[0] == 404 and ask("/v1/completions", TEXT)[0] == 200
    assert ask("/pipelines/flow", {"prompt": "a", "max_tokens": 1})[0] == 200  # which may call what its author chose
    refusal = command(server.home, "keys", "create", "boss", "--admin", "--models", "m", check=False)
    assert "cannot be limited" in refusal.stderr


def test_a_key_ends_with_its_last_day(server):
    assert key(server, "current", "--expires", "31 Dec 2999")("/v1/models")[0] == 200
    status, answer, _ = key(server, "old", "--expires", "2020-02-28")("/v1/models")
    assert status == 401 and "expired at 2020-02-29 00:00" in answer["error"]["message"]
    assert re.search(r"old .* 2020-02-28 23:59 UTC", command(server.home, "keys", "list").stdout)


@pytest.mark.parametrize("way", ["directly", "pipeline", "hang-up"])
def test_a_quota_counts_every_token(server, way):
    secret = command(server.home, "keys", "create", way, "--tokens-per-day", 20).stdout.strip()
    headers, model = {"Authorization": f"Bearer {secret}"}, "flow" if way == "pipeline" else "m"
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "ignore_eos": True}
    if way == "hang-up":
        with closing(
            server.send("POST", "/v1/chat/completions", body | {"stream": True, "max_tokens": 30_000}, headers)
        ) as link:
            link.getresponse().read(20_000)
        assert wait_for(lambda: used(server, way))["m"][2] > 20
    else:
        assert server.http("POST", "/v1/chat/completions", body, headers)[0] == 200
    status, answer, found = server.http("POST", "/v1/chat/completions", body, headers)
    assert (status, answer["error"]["code"], found["x-should-retry"]) == (429, "insufficient_quota", "false")
    assert 0 < int(found["Retry-After"]) <= 86401 and server.ask("m")
    assert way != "pipeline" or (used(server, way)["flow"] == [2, 0, 0, 1] and used(server, way)["hidden"][1] > 0)


@pytest.mark.long
def test_usage_and_quotas_outlast_the_server_and_hold_no_text(home, tiny):
    secret = command(home, "keys", "create", "shop", "--tokens-per-day", 50).stdout.strip()
    with Server(home, f"m={tiny}", key=secret) as server:
        answers = [server.ok("POST", "/v1/completions", TEXT)["usage"]]
        server.refused("/v1/completions", TEXT | {"temperature": -1})
        server.refused("/v1/completions", TEXT | {"model": "a private name"}, 404)
        assert server.http("GET", "/admin/usage")[0] == 403
        answers.append(server.ok("POST", "/v1/completions", TEXT | {"max_tokens": 50})["usage"])
        server.run("stop")
        assert server.process.poll() is not None and not list(home.glob("roundhouse.db-*"))
    common = {"key": "shop", "day": f"{datetime.now(UTC):%F}"}
    tokens = {kind: sum(each[kind] for each in answers) for kind in ("prompt_tokens", "completion_tokens")}
    assert json.loads(command(home, "usage", "--json").stdout) == [
        common | {"model": None, "requests": 1, "prompt_tokens": 0, "completion_tokens": 0, "errors": 1},
        common | {"model": "m", "requests": 3, **tokens, "errors": 1},
    ]
    assert command(home, "usage", "--since", "2999/01/01", "--json").stdout == "[]\n"
    assert b"private" not in (home / "roundhouse.db").read_bytes()
    with Server(home, key=secret) as server:
        server.refused("/v1/completions", TEXT, 429)


def test_the_log_splits_a_requests_time(server):
    server.ok("POST", "/admin/unload", {"name": "m"})
    for identity in ("cold", "warm"):
        server.http("POST", "/v1/completions", TEXT | {"max_tokens": 300}, {"X-Request-Id": identity})
        log = server.home / "logs" / f"{server.port}.log"
        line = json.loads(wait_for(lambda: re.search(f'.*"Request".*"{identity}".*', log.read_text()))[0])  # noqa: B023
        queue, load, prompt, decoding = (line[f"{each}_seconds"] for each in ("queue", "load", "prompt", "decoding"))
        assert (load > 0) == (identity == "cold") and min(queue, prompt) >= 0 < decoding
        assert queue + load + prompt + decoding <= line["seconds"] + 0.003


def test_metrics_tell_the_sides_of_a_split_apart(server, tiny, other):
    server.put("two", tiny)
    server.put("two", other, split=0.5)
    versions = [server.ask("two")[0] for _ in range(6)]
    for version in {*versions}:
        assert (
            server.metric("completion_tokens_total", model="two", version=version) == 24 * versions.count(version) < 144
        )
    server.ok("DELETE", "/admin/models/two")
    assert 'model="two"' not in server.ok("GET", "/metrics")
