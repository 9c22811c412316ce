"""Runs Schemathesis against the OpenAPI description, and counts the 500s in the server's log. It needs root.

pip install schemathesis
python -m benchmarks.api_fuzz [--examples N]

A made-up source could be any address, so all of it runs in a network namespace that has only loopback.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import snapshot_download

from benchmarks.soak import EMBEDDER, RERANKER
from tests.servers import Server

_PIPELINE = 'from roundhouse.pipeline import *\nPipeline("flow", op(ReadOp())(lambda given: {"got": len(given)}))\n'
_LATER = "^/admin/(models/|unload|prune)|^/api/(delete|copy)"  # these take away the models that the others need


def _aimed(description: Any) -> Any:
    """With the served names, so that requests get as far as the engines; and with short answers."""
    for name, schema in description["components"]["schemas"].items():
        served = "reranker" if "Rerank" in name else "embedder" if "Embed" in name else "chat"
        if "model" in schema.get("properties", {}):
            schema["properties"]["model"] = {"enum": [served, "flow"]}
    for operation in (each for methods in description["paths"].values() for each in methods.values()):
        for parameter in operation["parameters"]:
            if parameter["name"] in ("name", "module"):
                parameter["schema"] = {"anyOf": [{"enum": ["chat", "embedder", "flow"]}, {"type": "string"}]}
    return description


def run(home: Path, program: str, examples: int) -> dict[str, Any]:
    from tests.checkpoints import make_model

    (home / "tiny").mkdir()
    (home / "flow.py").write_text(_PIPELINE)
    models = (f"chat={make_model(home / 'tiny')}", f"embedder={EMBEDDER}", f"reranker={RERANKER}", "flow=flow.py")
    with Server(home, *models, env={"HF_HUB_OFFLINE": "1"}) as server:
        (home / "openapi.json").write_text(json.dumps(_aimed(server.ok("GET", "/openapi.json"))))
        command = [program, "run", "openapi.json", f"--url=http://127.0.0.1:{server.port}", f"-n{examples}", "--seed=1"]
        command += ["--checks=not_a_server_error", "--phases=examples,coverage,fuzzing", "--continue-on-failure"]
        command += ["--no-shrink", "--suppress-health-check=all", "--exclude-path=/admin/stop"]
        for part in ("--exclude-path-regex", "--include-path-regex"):
            subprocess.run([*command, part, _LATER], cwd=home, stdout=sys.stderr)
        server.ok("GET", "/health")
        lines = [json.loads(line) for log in home.glob("logs/*.log*") for line in log.read_text().splitlines()]
        for line in (line for line in lines if "trace" in line or line.get("status") == 500):
            print(line, file=sys.stderr)
        return dict(sorted(Counter(str(line["status"]) for line in lines if "status" in line).items()))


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
        print("answers by status", json.dumps(run(Path(home), options.schemathesis, options.examples)))


if __name__ == "__main__":
    main()
