"""Real servers, in processes of their own, on loopback."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time

import openai
import psutil

COMMAND = [sys.executable, "-m", "roundhouse"]
_SIDE_BY_SIDE = {"ROUNDHOUSE_THREADS": "1"} if "PYTEST_XDIST_WORKER" in os.environ else {}  # each has one core


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=90):
    """The deadline only keeps a failure from hanging; nothing is timed by it."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never came true"
        time.sleep(min(0.25, 0.02 + waited / 30))  # asking takes time from what is waited for, a trainer above all
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(home, **more):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ROUNDHOUSE_")}
    return inherited | {"ROUNDHOUSE_HOME": str(home), **_SIDE_BY_SIDE, **more}


def _check_log(text):
    """Only a user's own code may leave a traceback."""
    text = text.replace("The code raised\nTraceback", "").replace("Its cause:\nTraceback", "")
    assert "Traceback" not in text, text[max(0, text.find("Traceback") - 1000) :][:10_000]


def command(home, *arguments, check=True, env=None, **options):
    options = {"capture_output": True, "text": True, "timeout": 300, "cwd": home} | options
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    result = subprocess.run([*COMMAND, *map(str, arguments)], env=environment(home, **env or {}), **options)
    assert not check or result.returncode == 0, result.stderr
    _check_log(result.stderr)
    return result


class Server:
    def __init__(self, home, *arguments, port=None, key=None, ready=True, env=None, verb=("serve",), setup=None):
        """`setup` is Python that its process runs first, with `limits` imported."""
        self.home, self.port, self.key = home, port or free_port(), key
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        script = f"from roundhouse.core import limits\n{setup}\nfrom roundhouse.cli import main\nmain()"
        self.process = subprocess.Popen(
            [
                *([sys.executable, "-c", script] if setup else COMMAND),
                *verb,
                "--port",
                str(self.port),
                *map(str, arguments),
            ],
            env=environment(home, **env or {}),
            cwd=home,
            stdout=self._output,
            stderr=self._output,
        )
        url = f"http://127.0.0.1:{self.port}/v1"
        self.client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=120)
        try:
            if ready is not None:
                wait_for(lambda: self._answers("/ready" if ready else "/health"), 300)
        except BaseException:
            self.close()
            raise

    def _answers(self, path):
        assert self.process.poll() is None, self.output()
        try:
            return self.http("GET", path)[0] == 200
        except OSError:
            return False

    def send(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | (headers or {})
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        return connection

    def http(self, method, path, body=None, headers=None):
        connection = self.send(method, path, body, headers)
        try:
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        is_json = response.getheader("content-type") == "application/json" and method != "HEAD"
        return response.status, json.loads(text) if is_json else text, response.headers

    def ok(self, method, path, body=None):
        status, answer, _ = self.http(method, path, body)
        assert status == 200, answer
        return answer

    def refused(self, path, body, status=400, method="POST"):
        """The error's message."""
        found, answer, _ = self.http(method, path, body)
        assert found == status, answer
        return answer["error"]["message"]

    def predict(self, module, **arguments):
        status, answer, _ = self.http("POST", f"/predict/{module}", arguments, {"Content-Type": "application/json"})
        assert status == 200, answer
        return answer

    def put(self, name, source, **more):
        return self.ok("PUT", f"/admin/models/{name}", {"source": str(source), **more})

    def model(self, name):
        return self.ok("GET", f"/admin/models/{name}")

    def ask(self, model, **options):
        """The version and the text of a short greedy answer."""
        body = {"model": model, "prompt": "Once upon a time", "max_tokens": 24, "ignore_eos": True} | options
        status, answer, headers = self.http("POST", "/v1/completions", body)
        assert status == 200, answer
        return headers["X-Roundhouse-Version"], answer["choices"][0]["text"]

    def run(self, *arguments, **options):
        """A command, for this server."""
        return command(self.home, *arguments, env={"ROUNDHOUSE_PORT": str(self.port)}, **options)

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        samples = (
            each for family in text_string_to_metric_families(self.ok("GET", "/metrics")) for each in family.samples
        )
        return sum(s.value for s in samples if s.name == f"roundhouse_{name}" and labels.items() <= s.labels.items())

    def workers(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    def output(self):
        self._output.seek(0)
        return self._output.read().decode()

    def close(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        _check_log(self.output())
