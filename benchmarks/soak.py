"""Mixed traffic on real models for a set time, while the memory and open files of each process are watched.

python -m benchmarks.soak [--minutes 20]
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks import load
from benchmarks.pool import SMALL
from tests.samples import sentences
from tests.servers import Server

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_PIPELINE = """
from roundhouse.pipeline import *
embedded = ModelOp("embedder", ReadOp())
Pipeline("flow", op(embedded, worker="process")(lambda given: {"width": len(given["embedding"])}))
"""
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def _errands(server: Server, rng: random.Random, adapters: list[Path]) -> dict[str, Callable[[], object]]:
    """Each raises unless it gets the answer that it should."""
    client = server.client

    def text() -> str:
        return str(sentences(1, rng.getrandbits(32))[0])[:250]  # which the embedder can read whole

    def asked(model: str = "chat") -> dict[str, Any]:
        return {"model": model, "messages": [{"role": "user", "content": text()}], "max_tokens": 12}

    def hang_up() -> None:
        with client.chat.completions.create(**asked() | {"max_tokens": 500}, stream=True) as stream:
            next(iter(stream))

    def shaped() -> None:
        schema = _SCHEMA | {"title": text()}  # a new grammar each time
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        client.chat.completions.create(**asked(), response_format=form)

    return {
        "chat": lambda: list(load.stream(server.port, rng.choice(["chat", "tuned"]), text(), 16, temperature=0.8)),
        "hang-up": hang_up,
        "structured": shaped,
        "anthropic": lambda: server.ok("POST", "/v1/messages", asked()),
        "ollama": lambda: server.ok("POST", "/api/embed", {"model": "embedder", "input": text()}),
        "responses": lambda: client.responses.create(model="chat", input=text(), max_output_tokens=16),
        "embeddings": lambda: client.embeddings.create(model="embedder", input=[text() for _ in range(4)]),
        "rerank": lambda: server.ok("POST", "/v1/rerank", {"model": "reranker", "query": "a", "documents": [text()]}),
        "pipeline": lambda: server.ok("POST", "/pipelines/flow", {"input": text()}),
        "unknown model": lambda: server.refused("/v1/chat/completions", asked(f"m{rng.getrandbits(32)}"), 404),
        "bad body": lambda: server.refused("/v1/chat/completions", b"{" + rng.randbytes(50)),
        "upload": lambda: client.files.delete(client.files.create(file=text().encode(), purpose="batch").id),
        "watching": lambda: [server.ok("GET", path) for path in ("/metrics", "/admin/models", "/")],
        "adapter swap": lambda: server.put("tuned", SMALL, adapter=str(rng.choice(adapters))),
    }


def soak(home: Path, minutes: float) -> dict[str, Any]:
    from tests.checkpoints import make_adapter

    adapters = [make_adapter(home / f"adapter-{seed}", SMALL, seed=seed, spread=0.005) for seed in range(3)]
    (home / "flow.py").write_text(_PIPELINE)
    # A KV cache is touched only as it fills, so it is made small enough to fill early.
    (home / "roundhouse.toml").write_text(
        "".join(f'[models.{n}]\nsource = "{SMALL}"\nkv_cache = "64MiB"\n' for n in ("chat", "tuned"))
    )
    models = (f"embedder={EMBEDDER}", f"reranker={RERANKER}", "flow=flow.py")
    done, failed, seen = Counter[str](), Counter[str](), defaultdict[str, list[tuple[float, int]]](list)
    with Server(home, *models) as server, ThreadPoolExecutor(6) as threads:
        end = time.monotonic() + 60 * minutes

        def client(seed: int) -> None:
            errands = _errands(server, rng := random.Random(seed), adapters)
            while time.monotonic() < end:
                try:
                    errands[name := rng.choice(list(errands))]()
                    done[name] += 1
                except Exception as error:
                    failed[f"{name}: {error!r:.200}"] += 1
                time.sleep(rng.uniform(0, 1))

        clients = [threads.submit(client, seed) for seed in range(6)]
        pids = {name: server.model(name)["pids"][0] for name in ("chat", "embedder", "reranker", "flow")}
        while time.monotonic() < end:
            for name, pid in {"server": server.process.pid, **pids}.items():
                memory = (process := psutil.Process(pid)).memory_info()
                seen[name].append(((memory.rss - memory.shared) / 2**20, process.num_fds()))
            server.put("passing", SMALL, kv_cache=2**24 + 2**20 * (done["worker swap"] % 2))
            done["worker swap"] += 1
            time.sleep(10)
        for each in clients:
            each.result()

    def by_quarter(values: list[float]) -> list[int]:
        return [round(median(values[len(values) * at // 4 : len(values) * (at + 1) // 4])) for at in range(4)]

    return {
        "done": dict(done),
        "failed": dict(failed),
        "private_MiB": {name: by_quarter([each[0] for each in values]) for name, values in seen.items()},
        "open_files": {name: by_quarter([each[1] for each in values]) for name, values in seen.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    with tempfile.TemporaryDirectory() as home:
        print(json.dumps(soak(Path(home), parser.parse_args().minutes)))


if __name__ == "__main__":
    main()
