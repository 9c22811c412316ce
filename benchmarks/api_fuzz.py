"""Runs Schemathesis against the OpenAPI description, and counts the 500s in the server's log. It needs root.

pip install schemathesis
python -m benchmarks.api_fuzz [--examples N]

A made-up source could be any address, so all of it runs in a network namespace that has only loopback.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import snapshot_download

from benchmarks.soak import EMBEDDER, RERANKER
from tests.servers import Server, wait_for

_PIPELINE = 'from roundhouse.pipeline import *\nPipeline("flow", op(ReadOp())(lambda given: {"got": len(given)}))\n'
_LOG_ALL = "from roundhouse.api.http import exchange; exchange._POLLED = ()"
_KEY = "for-this-run-only"
_ASKED = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
_MODELS = ["chat", "embedder", "flow", "tuned", "trial"]
# By the start of a path: what its parameter names.
_NAMED = {
    "/v1/chat/completions/": "completion",
    "/v1/responses/": "response",
    "/v1/files/": "file",
    "/v1/batches/": "batch",
    "/v1/fine_tuning/": "job",
    "/admin/jobs/": "job",
    "/admin/keys/": "key",
}
# By a body's field.
_FIELDS = {"id": "completion", "previous_response_id": "response", "input_file_id": "batch file", "to": "version"}
_FIELDS |= dict.fromkeys(["file", "training_file", "validation_file"], "file")
_FIELDS |= dict.fromkeys(["name", "base", "from", "teacher", "judge"], "model") | {"data": "path", "folder": "folder"}
_CHANGING = r"^/admin/(models/|unload|prune|rollback|split$|create|traffic/delete)|^/api/(delete|copy|create)"
# What takes things away comes after what needs them.
_ROUNDS = (
    ["--exclude-method=DELETE", f"--exclude-path-regex={_CHANGING}"],
    ["--include-path=/admin/split"],
    ["--exclude-method=DELETE", "--exclude-path=/admin/traffic/delete", f"--include-path-regex={_CHANGING}"],
    ["--include-method=DELETE"],
    ["--include-path=/admin/traffic/delete"],
)


def _furnished(server: Server) -> dict[str, list[str]]:
    """One of everything that a route can name, and their ids by kind."""
    client, rows = server.client, server.home / "rows.csv"
    rows.write_text("question,answer\n" + "".join(f"{number}?,yes\n" for number in range(4)))
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": _ASKED}
    file, requests = (
        client.files.create(file=rows, purpose="fine-tune").id,
        client.files.create(file=json.dumps(line).encode(), purpose="batch").id,
    )
    for name in ("chat", "flow"):
        server.ok("PATCH", f"/admin/models/{name}", {"record": True, "trace_inputs": True, "max_tokens": 8})
    job = client.fine_tuning.jobs.create(model="chat", training_file=file, suffix="tuned").id
    wait_for(lambda: client.fine_tuning.jobs.retrieve(job).status == "succeeded", 300)
    server.ok("POST", f"/admin/jobs/{job}/promote", {})
    paused = client.fine_tuning.jobs.create(model="chat", training_file=file, suffix="later").id
    client.fine_tuning.jobs.pause(paused)
    server.ok("POST", "/admin/create", {"name": "trial", "from": "chat"})
    trial = server.ok("PATCH", "/admin/models/trial", {"system": "Be brief.", "split": 0.5})
    server.ok("POST", "/pipelines/flow", {})
    completions = [client.chat.completions.create(**_ASKED).id for _ in range(3)]
    server.ok("POST", "/v1/feedback", {"id": completions[0], "correction": "Hello"})
    return {
        "model": _MODELS,
        "version": [trial["version"], trial["split"]["version"]],
        "completion": completions,
        "response": [client.responses.create(model="chat", input="Hi").id for _ in range(3)],
        "file": [file],
        "batch file": [requests],
        "batch": [client.batches.create(input_file_id=requests, endpoint=line["url"], completion_window="24h").id],
        "job": [job, paused],
        "key": [server.ok("POST", "/admin/keys", {"name": "guest"})["name"]],
        "path": [str(rows)],
        "folder": [str(server.home / "tiny")],
    }


def _aimed(description: Any, real: dict[str, list[str]]) -> Any:
    """With the served names and real ids, so that requests get as far as what lies behind them."""

    def either(kind: str, schema: Any) -> Any:
        return {"anyOf": [{"enum": real[kind]}, schema], "examples": real[kind]}

    for name, schema in description["components"]["schemas"].items():
        served = "reranker" if "Rerank" in name else "embedder" if "Embed" in name else "chat"
        fields = schema.get("properties", {})
        fields |= {key: either(_FIELDS[key], each) for key, each in fields.items() if key in _FIELDS}
        fields |= {"model": {"enum": [served, "flow"]}} if "model" in fields else {}
        fields |= {"models": {"type": "array", "items": {"enum": _MODELS}, "maxItems": 2}} if "models" in fields else {}
    for path, operation in ((path, each) for path, all_ in description["paths"].items() for each in all_.values()):
        kind = next((kind for start, kind in _NAMED.items() if path.startswith(start)), "model")
        for parameter in (each for each in operation["parameters"] if each["in"] == "path"):
            parameter["schema"] = either(kind, {"type": "string"})
        for body in operation.get("requestBody", {}).get("content", {}).values():
            body["example"] |= {key: real[_FIELDS[key]][0] for key in body["example"].keys() & _FIELDS.keys()}
    for path, example in {
        "/admin/split": {"name": "trial", "weight": 0.3},
        "/admin/evals": {"models": ["chat", "tuned"], "file": real["file"][0]},
    }.items():
        description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"] = example
    return description


def run(home: Path, program: str, examples: int) -> dict[str, Any]:
    from tests.checkpoints import make_model

    (home / "tiny").mkdir()
    (home / "flow.py").write_text(_PIPELINE)
    models = (f"chat={make_model(home / 'tiny')}", f"embedder={EMBEDDER}", f"reranker={RERANKER}", "flow=flow.py")
    env = {"HF_HUB_OFFLINE": "1", "OLLAMA_MODELS": str(home), "ROUNDHOUSE_ADMIN_KEY": _KEY}
    with Server(home, *models, key=_KEY, env=env, setup=_LOG_ALL) as server:
        description = _aimed(server.ok("GET", "/openapi.json"), _furnished(server))
        (home / "openapi.json").write_text(json.dumps(description))
        command = [program, "run", "openapi.json", f"--url=http://127.0.0.1:{server.port}", f"-n{examples}", "--seed=1"]
        command += ["--checks=not_a_server_error", "--phases=examples,coverage,fuzzing", "--continue-on-failure"]
        command += ["--no-shrink", "--suppress-health-check=all", "--exclude-path=/admin/stop"]
        for part in _ROUNDS:
            subprocess.run([*command, *part, f"--header=Authorization: Bearer {_KEY}"], cwd=home, stdout=sys.stderr)
        server.ok("GET", "/health")
        lines = [json.loads(line) for log in home.glob("logs/*.log*") for line in log.read_text().splitlines()]
    for line in (line for line in lines if "trace" in line or line.get("status") == 500):
        print(line, file=sys.stderr)
    answered = {f"{line['method']} {line['path']}" for line in lines if line.get("status", 400) < 300}
    routes = [f"{method.upper()} {path}" for path, methods in description["paths"].items() for method in methods]
    return {
        "answers by status": dict(sorted(Counter(str(line["status"]) for line in lines if "status" in line).items())),
        "routes": len(routes),
        "that never succeeded": [
            route for route in routes if not any(re.fullmatch(re.sub(r"{\w+}", ".+", route), each) for each in answered)
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--examples", type=int, default=100, help="for each route")
    parser.add_argument("--schemathesis", default="schemathesis")
    options = parser.parse_args()
    if set(psutil.net_if_addrs()) != {"lo"}:
        for repository in (EMBEDDER, RERANKER):
            snapshot_download(repository, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        sys.exit(subprocess.call(["unshare", "--net", *sys.orig_argv]))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as home:
        print(json.dumps(run(Path(home), options.schemathesis, options.examples)))


if __name__ == "__main__":
    main()
