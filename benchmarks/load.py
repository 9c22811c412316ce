"""Chat workloads for any OpenAI-compatible server on loopback."""

import http.client
import json
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

_WORDS = [word for _, text in sorted(topics.items()) for word in text.split() if word.strip(",.").isalpha()]


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    words: int
    max_tokens: int


WORKLOADS = {
    "single": Workload(clients=1, requests=3, words=40, max_tokens=128),
    "crowd": Workload(clients=16, requests=32, words=80, max_tokens=64),
    "long-prompt": Workload(clients=1, requests=2, words=1600, max_tokens=16),
}


def stream(port: int, model: str, prompt: str, max_tokens: int) -> Iterator[dict[str, Any]]:
    body = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
    body |= {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = link.getresponse()
        assert response.status == 200, response.read()
        yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def run(port: int, models: Sequence[str], workload: Workload, seed: int) -> tuple[int, float]:
    """Output tokens and seconds. Requests go to the models in turn; a new seed gives prompts that no cache has seen."""
    rng = random.Random(seed)
    starts = [rng.randrange(len(_WORDS) - workload.words) for _ in range(workload.requests)]

    def ask(index: int) -> int:
        notes = " ".join(_WORDS[starts[index] : starts[index] + workload.words])
        *_, last = stream(
            port, models[index % len(models)], f"Explain these notes at length: {notes}", workload.max_tokens
        )
        return last["usage"]["completion_tokens"]

    began = time.perf_counter()
    with ThreadPoolExecutor(workload.clients) as pool:
        return sum(pool.map(ask, range(workload.requests))), time.perf_counter() - began


def rate(port: int, models: Sequence[str], workload: Workload, seed: int) -> float:
    tokens, seconds = run(port, models, workload, seed)
    return tokens / seconds
