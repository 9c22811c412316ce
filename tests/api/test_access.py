import json
import ssl

import httpx2
import openai
import pytest
import trustme

from tests.servers import Server, command, free_port, wait_for


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keyless(new_home, tiny):
    options = ["--allowed-origins", "https://app.example", "--allowed-hosts", "box.lan"]
    with Server(new_home(), f"tiny={tiny}", *options) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "box.lan"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"}, 200),
    ],
)
def test_other_sites_are_kept_out(keyless, headers, status):
    found, _, answered = keyless.http("GET", "/admin/models", headers=headers)
    allowed = "https://app.example" if headers.get("Origin") == "https://app.example" else None
    assert (found, answered["Access-Control-Allow-Origin"]) == (status, allowed)


def test_a_request_cannot_name_a_path(keyless, tiny):
    for model in (str(tiny), "../tiny"):
        assert keyless.http("POST", "/v1/completions", {"model": model, "prompt": "a"})[0] == 404
    for name in ("..", "a/../b", "a/b/c", "%3Cscript%3E", "-x", "a%0A", "a" * 201):
        assert keyless.http("PUT", f"/admin/models/{name}", {"source": str(tiny)})[0] in (400, 404)
    assert [model["name"] for model in keyless.ok("GET", "/admin/models")["models"]] == ["tiny"]


def test_the_log_has_the_request_id_and_no_prompt(keyless):
    body = {"model": "tiny", "prompt": "a private matter", "max_tokens": 3}
    assert keyless.http("POST", "/v1/completions", body, {"X-Request-Id": "trace-1"})[2]["X-Request-Id"] == "trace-1"
    keyless.http("POST", "/v1/completions", body | {"prompt": [["a private matter"]]})
    log = command(keyless.home, "logs", "--port", keyless.port, "--json").stdout
    [entry] = [entry for entry in map(json.loads, log.splitlines()) if entry.get("request_id") == "trace-1"]
    assert (entry["model"], entry["status"], entry["prompt_tokens"]) == ("tiny", 200, 16)
    assert "private" not in log + keyless.output()


def test_keys_close_every_route_and_take_effect_at_once(home, tiny):
    with Server(home, f"tiny={tiny}") as server:
        user = command(home, "keys", "create", "app").stdout.strip()
        admin = command(home, "keys", "create", "ops", "--admin").stdout.strip()
        expected = {
            "/health": [200, 200, 200, 200],
            "/v1/models": [401, 401, 200, 200],
            "/metrics": [401, 401, 403, 200],
            "/admin/models": [401, 401, 403, 200],
            "/v1/files": [401, 401, 403, 200],
            "/v1/fine_tuning/jobs": [401, 401, 403, 200],
            "/not-a-route-yet": [401, 401, 403, 404],
        }
        callers = [{}, bearer(user + "x"), bearer(user), bearer(admin)]
        assert {path: [server.http("GET", path, headers=each)[0] for each in callers] for path in expected} == expected
        assert "tiny" in command(home, "ps", "--port", server.port).stdout  # whoever owns the home needs no key
        command(home, "keys", "revoke", "app")
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key=user).models.list()
        assert [key["name"] for key in json.loads(command(home, "keys", "list", "--json").stdout)["keys"]] == ["ops"]
    stored = b"".join(path.read_bytes() for path in [*home.glob("roundhouse.db*"), *home.glob("logs/*")])
    assert admin.encode() not in stored and user.encode() not in stored


def test_rates_are_counted_for_each_key(home):
    own = command(home, "keys", "create", "own", "--rate", 1).stdout.strip()
    with Server(home, "--api-key", "given", "--rate-limit", 2) as server:
        answers = [server.http("GET", "/v1/models", headers=bearer(key)) for key in ["given"] * 3 + [own] * 2]
        assert [status for status, _, _ in answers] == [200, 200, 429, 200, 429]
        assert 30 < int(answers[-1][2]["Retry-After"]) <= 60
        assert server.http("GET", "/admin/models", headers=bearer("given"))[0] == 403


def test_listening_beyond_loopback_needs_a_key(home):
    result = command(home, "serve", "--host", "0.0.0.0", "--port", free_port(), check=False)
    assert result.returncode == 1 and "--api-key" in result.stderr


def test_tls(home, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(context := ssl.create_default_context())
    assert "PEM" in command(home, "serve", "--tls-cert", tmp_path / "absent.pem", check=False).stderr
    with Server(home, "--tls-cert", pem, ready=None) as server:
        wait_for(lambda: "Listening on https" in server.output())
        assert httpx2.get(
            f"https://localhost:{server.port}/health", verify=context, trust_env=False, timeout=60
        ).is_success
        command(home, "stop", "--port", server.port)
        assert server.process.wait(60) == 0
