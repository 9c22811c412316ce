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
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.pool import SMALL
from tests.samples import data_uri, file_of, photo, sentences
from tests.servers import Server
from tests.vision_files import make_seeing

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_PIPELINE = """
from roundhouse.pipeline import *
embedded = ModelOp("embedder", ReadOp())
Pipeline("flow", op(embedded, worker="process")(lambda given: {"width": len(given["embedding"])}))
"""
_KEY = "for-this-soak-only"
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

    def rated() -> None:
        identity = client.chat.completions.create(**asked(), store=True, user=f"u{rng.randrange(50)}").id
        server.ok("POST", "/v1/feedback", {"id": identity, "correction": text()})
        client.chat.completions.retrieve(identity)
        server.ok("POST", "/admin/traffic/list", {"name": "chat"})
        if rng.random() < 0.5:
            client.chat.completions.delete(identity)

    def keyed() -> None:
        made = server.ok("POST", "/admin/keys", {"name": f"k{rng.getrandbits(48)}", "models": ["embedder"], "rate": 9})
        own, body = {"Authorization": f"Bearer {made['key']}"}, {"model": "embedder", "input": text()}
        assert server.http("POST", "/v1/embeddings", body, own)[0] == 200
        server.ok("DELETE", f"/admin/keys/{made['name']}")
        assert server.http("POST", "/v1/embeddings", body, own)[0] == 401

    def called_off() -> None:
        """The swap ends one way or the other, and says which."""
        name = f"n{rng.getrandbits(48)}"
        with closing(
            server.send("PUT", f"/admin/models/{name}", {"source": RERANKER, "strategy": "cpu fp32i8"})
        ) as swap:
            time.sleep(rng.uniform(0.05, 0.6))
            assert server.http("POST", "/admin/cancel", {"name": name})[0] == 202
            status = swap.getresponse().status
        assert (status, server.http("DELETE", f"/admin/models/{name}")[0]) in ((200, 200), (409, 404))

    def compared() -> None:
        rows = "question,answer\n" + "".join(f"Is {rng.randrange(99)} odd?,yes\n" for _ in range(2))
        file = client.files.create(file=("rows.csv", rows.encode()), purpose="fine-tune").id
        server.ok("POST", "/admin/evals", {"models": ["chat", "tuned"], "file": file, "max_tokens": 4})
        client.files.delete(file)

    def seen() -> None:
        picture = data_uri(file_of(photo().resize((rng.randrange(60, 400), 200)), "JPEG"), "image/jpeg")
        turn = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": picture}}]}
        client.chat.completions.create(model="eyes", messages=[turn], max_tokens=4)

    watched = ("/metrics", "/admin/models", "/", "/admin/keys", "/admin/runs/flow", "/admin/split/tuned")
    return {
        "feedback": rated,
        "key": keyed,
        "cancelled swap": called_off,
        "eval": compared,
        "picture": seen,
        "failing pipeline": lambda: server.refused("/pipelines/flow", {"input": 5}),
        "chat": lambda: list(
            client.chat.completions.create(**asked(rng.choice(["chat", "tuned"])), stream=True, temperature=0.8)
        ),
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
        "watching": lambda: [server.ok("GET", path) for path in watched],
        "adapter swap": lambda: server.put("tuned", SMALL, adapter=str(rng.choice(adapters[1:])), split=0.5),
    }


def soak(home: Path, minutes: float) -> dict[str, Any]:
    from tests.checkpoints import make_adapter

    adapters = [make_adapter(home / f"adapter-{seed}", SMALL, seed=seed, spread=0.005) for seed in range(3)]
    (home / "flow.py").write_text(_PIPELINE)
    # A KV cache is touched only as it fills, so it is made small enough to fill early.
    (home / "roundhouse.toml").write_text(
        "".join(f'[models.{n}]\nsource = "{SMALL}"\nkv_cache = "64MiB"\n' for n in ("chat", "tuned"))
    )
    models = (
        f"embedder={EMBEDDER}",
        f"reranker={RERANKER}",
        "flow=flow.py",
        f"eyes={make_seeing(home / 'eyes', 'idefics3')}",
    )
    done, failed, seen = Counter[str](), Counter[str](), defaultdict[str, list[tuple[float, int]]](list)
    with Server(home, *models, "--admin-key", _KEY, key=_KEY) as server, ThreadPoolExecutor(6) as threads:
        server.put("tuned", SMALL, adapter=str(adapters[1]), split=0.5, record=True)
        server.ok("PATCH", "/admin/models/flow", {"trace_inputs": True})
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
        pids = {name: server.model(name)["pids"][0] for name in ("chat", "embedder", "reranker", "flow", "eyes")}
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
