"""What one key cannot learn of another, or do to it."""

import json

import httpx2
import psutil
import pytest

from tests.pipeline.files import write
from tests.servers import Server, command, free_port, wait_for

SECRET = "an-admin-secret"


@pytest.fixture(scope="module")
def server(new_home, tiny):
    with Server(new_home(), f"m={tiny}", "--admin-key", SECRET, "--api-key=given-secret", key=SECRET) as server:
        server.keys = [command(server.home, "keys", "create", name).stdout.strip() for name in ("a", "b")]
        yield server


def call(server, key, path, body=None, **headers):
    return server.http("POST" if body else "GET", path, body, {"Authorization": f"Bearer {key}", **headers})[:2]


def cached(server, key, model, text):
    body = {"model": model, "messages": [{"role": "user", "content": text * 20}], "max_tokens": 1}
    return call(server, key, "/v1/chat/completions", body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_prefix_cache_belongs_to_a_key(server, tmp_path):
    a, b = server.keys
    server.put("flow", write(tmp_path, "last = ModelOp('m', read)"))
    for model in ("m", "flow"):
        assert [cached(server, key, model, f"{model} secret ") > 64 for key in (a, b, a)] == [False, False, True]
    server.ok("PATCH", "/admin/models/m", {"shared_cache": True})
    assert [cached(server, key, "m", "shared ") > 64 for key in (a, b)] == [False, True]


def test_an_inference_key_only_asks(server, tiny, other):
    key, retired = server.keys[0], server.put("swapped", other)["version"]
    serving = server.put("swapped", tiny)["version"]
    asked = {"prompt": "a", "max_tokens": 1}
    for who, version, status in ((key, retired, 403), (key, serving, 200), (SECRET, retired, 200)):
        assert call(server, who, "/v1/completions", asked | {"model": f"swapped@{version}"})[0] == status
    assert call(server, key, "/pipelines/swapped", asked, **{"X-Roundhouse-Versions": "{}"})[0] == 403
    assert call(server, key, "/metrics")[0] == 403
    pids, unloading = server.model("m")["pids"], {"model": "m", "keep_alive": 0}
    assert call(server, key, "/api/generate", unloading)[0] == 403
    assert call(server, key, "/api/generate", unloading | {"prompt": "a", "options": {"num_predict": 1}})[0] == 200
    assert not server.ok("GET", "/api/ps")["models"][0]["expires_at"].startswith("202")
    assert server.ask("m") and server.model("m")["pids"] == pids


def test_a_name_given_out_again_does_not_bring_the_old_keys_responses(server):
    old = command(server.home, "keys", "create", "again").stdout.strip()
    path = (
        "/v1/responses/"
        + call(server, old, "/v1/responses", {"model": "m", "input": "a", "max_output_tokens": 1})[1]["id"]
    )
    assert call(server, old, path)[0] == 200
    command(server.home, "keys", "revoke", "again")
    assert call(server, command(server.home, "keys", "create", "again").stdout.strip(), path)[0] == 404


@pytest.mark.parametrize("worker", ["thread", "process", "module"])
def test_an_error_that_quotes_its_input_is_not_logged(server, tmp_path, worker):
    body = "def last(self=None, text=None):\n    try:\n        int(text or self['text'])\n"
    body += "    except ValueError as error:\n        raise KeyError(str(error))\n"
    if worker == "module":
        head = "import roundhouse\n@roundhouse.moduleinfo(name='m', version='1')\nclass M:\n"
        (tmp_path / "module.py").write_text(
            head + "".join(f"    {line}\n" for line in f"@roundhouse.serving\n{body}".splitlines())
        )
    server.put(worker, tmp_path if worker == "module" else write(tmp_path, f"@op(read, worker='{worker}')\n{body}"))
    before, route = server.output().count("KeyError"), "predict" if worker == "module" else "pipelines"
    answer = call(
        server, server.keys[0], f"/{route}/{worker}", {"text": "my diagnosis"}, **{"Content-Type": "application/json"}
    )
    assert "my diagnosis" in json.dumps(answer) and "my diagnosis" in server.model(worker)["failures"][0]["message"]
    wait_for(lambda: server.output().count("KeyError") > before)
    log = (server.home / f"logs/{server.port}.log").read_text()
    assert "diagnosis" not in log + server.output() and "ValueError" in log and ", in last" in log
    server.ok("DELETE", f"/admin/models/{worker}")


def test_keys_do_not_stay_in_any_arguments(server, home):
    for process in map(psutil.Process, [server.process.pid, *server.workers()]):
        assert "secret" not in " ".join(process.cmdline())
    assert not any("secret" in str(psutil.Process(pid).environ()) for pid in server.workers())
    assert call(server, "given-secret", "/v1/models")[0] == 200
    command(home, "serve", "--api-key", "hidden-secret", "--detach", "--port", port := free_port())
    try:
        pid = json.loads((home / f"run/port-{port}.json").read_text())["pid"]
        assert "secret" not in " ".join(psutil.Process(pid).cmdline())
        url = f"http://127.0.0.1:{port}/v1/models"
        assert [
            httpx2.get(url, headers={"X-Api-Key": key}, trust_env=False).status_code for key in ("x", "hidden-secret")
        ] == [401, 200]
    finally:
        command(home, "stop", "--port", port)


def test_a_home_that_had_keys_stays_closed_until_it_is_opened(home):
    command(home, "keys", "create", "only")
    assert "Revoke every key first" in command(home, "keys", "open", check=False).stderr
    with Server(home) as server:
        command(home, "keys", "revoke", "only")
        assert "roundhouse keys open" in server.refused("/v1/models", None, 401, "GET")
    for path in home.glob("roundhouse.db*"):
        path.write_bytes(b"")
    with Server(home) as server:
        assert server.http("GET", "/admin/models")[0] == 401
        command(home, "keys", "open")
        assert server.http("GET", "/admin/models")[0] == 200
