import os
import signal

import openai
import pytest

from tests.servers import Server, wait_for


@pytest.fixture(scope="module")
def server(new_home, tiny):
    with Server(new_home(), f"org/m:v1={tiny}") as server:
        yield server


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "named"),
    [
        ("PUT", "models/x", {}, 400, "source is required"),
        ("PUT", "models/x", {"sorce": "a"}, 400, "Did you mean source"),
        ("PUT", "models/x", {"source": "a", "strategy": "fast"}, 400, "strategy"),
        ("PUT", "models/x", {"source": "a", "workers": 1000}, 400, "workers"),
        ("PUT", "models/x", {"source": "a", "split": 0.5}, 400, "split"),
        ("PUT", "models/org/m:v1", {"source": "/no/such/folder"}, 400, "neither a folder"),
        ("PATCH", "models/org/m:v1", {"sampling": {"temperature": -1}}, 400, "temperature"),
        ("PATCH", "models/org/m:v1", {"kv_cache": "big"}, 400, "kv_cache"),
        ("PATCH", "models/org/m:v1", {"kv_cache": "900TiB"}, 400, "budget"),
        ("PATCH", "models/x", {}, 404, "no model"),
        ("DELETE", "models/x", None, 404, "no model"),
        ("POST", "unload", {"name": "x"}, 404, "no model"),
        ("POST", "rollback", {"name": "org/m:v1"}, 400, "no earlier version"),
        ("POST", "split", {"name": "org/m:v1", "weight": 0.5}, 400, "no split"),
        ("POST", "prune", {"keep": -1}, 400, "keep"),
    ],
)
def test_a_bad_change_is_named_and_changes_nothing(server, method, path, body, status, named):
    before = server.ask("org/m:v1")
    found, answer, _ = server.http(method, f"/admin/{path}", body)
    assert found == status and named in answer["error"]["message"]
    assert server.ask("org/m:v1") == before and [model.id for model in server.client.models.list()] == ["org/m:v1"]


def test_a_swap_goes_on_when_its_client_hangs_up(server, other):
    connection = server.send("PUT", "/admin/models/late", {"source": str(other)})
    wait_for(lambda: server.http("GET", "/admin/models/late")[0] == 200)
    connection.close()
    wait_for(lambda: server.model("late")["state"] == "ready")
    assert server.ok("DELETE", "/admin/models/late")["freed"] > 0


def test_a_crash_shows_in_the_stream_in_readiness_and_in_the_metrics(home, tiny):
    with Server(home, f"m={tiny}") as server:
        for _ in range(2):
            server.ask("m", prompt="a" * 40)
        stream = server.client.completions.create(
            model="m", prompt="a", max_tokens=32_000, stream=True, extra_body={"ignore_eos": True}
        )
        os.kill(server.model("m")["pids"][0], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="killed"):
            list(stream)
        assert "killed" in wait_for(lambda: server.http("GET", "/ready")[1].get("models"))["m"]
        server.ask("m", prompt="b")  # it waits for the restart
        assert server.http("GET", "/ready")[0] == 200
        expected = {
            "prompt_tokens_total": 81,
            "cached_tokens_total": 32,
            "completion_tokens_total": 72,
            "requests_total": 4,
            "queue_seconds_count": 4,
            "tokens_per_second_count": 3,
            "loads_total": 2,
            "swaps_total": 1,
            "worker_crashes_total": 1,
            "workers": 1,
            "open_requests": 0,
        }
        assert {name: server.metric(name, model="m") for name in expected} == expected
        assert server.metric("requests_total", outcome="model_unavailable") == 1
        assert server.metric("first_token_seconds_count") >= 3
        assert 0 < server.metric("model_memory_bytes") == server.metric("memory_reserved_bytes")
