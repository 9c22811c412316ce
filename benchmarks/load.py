"""Chat workloads for any OpenAI-compatible server on loopback."""

import http.client
import json
import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from pydoc_data.topics import topics
from statistics import median
from typing import Any

Chat = list[dict[str, str]]

_WORDS = [word for _, text in sorted(topics.items()) for word in text.split() if word.strip(",.").isalpha()]
ESSAY = "Write a long, detailed essay for beginners, inspired by these notes:\n\n"


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    words: int  # of each request's own
    max_tokens: int
    shared: int = 0  # words in a system prompt that all requests have
    task: str = ESSAY
    settings: Mapping[str, Any] = field(default_factory=dict)
    tools: int = 0  # described in the system prompt. Each request then continues the conversation of the one before.
    system: str = ""  # what the system prompt begins with


WORKLOADS = {
    "single": Workload(clients=1, requests=3, words=40, max_tokens=128),
    "crowd": Workload(clients=16, requests=32, words=80, max_tokens=64),
    "crowd-sampled": Workload(16, 32, 80, 64, settings={"temperature": 0.8, "top_p": 0.95}),
    "long-prompt": Workload(clients=1, requests=2, words=1600, max_tokens=16),
    "shared-prefix": Workload(clients=8, requests=16, words=20, max_tokens=48, shared=800),
    "rewrite": Workload(1, 3, 110, 112, task="Repeat the following text exactly, word for word:\n\n"),
    "agent": Workload(1, 6, 225, 32, shared=3200, task="The tool gave this. Say what to do next.\n\n", tools=24),
}


@dataclass(frozen=True)
class Run:
    tokens: int
    seconds: float
    gaps: list[float]  # between one piece of an answer and the next
    prompt_tokens: int
    cached_tokens: int  # 0 from a server that does not say

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def chats(workload: Workload, seed: int) -> list[Chat]:
    """A new seed gives prompts that no cache has seen."""
    rng = random.Random(f"{workload}{seed}")

    def passage(words: int) -> str:
        start = rng.randrange(len(_WORDS) - words)
        return " ".join(_WORDS[start : start + words])

    def tool(number: int) -> str:
        properties = {name: {"type": "string", "description": passage(8)} for name in ("path", "query")}
        parameters = {"type": "object", "properties": properties, "required": ["path"]}
        return json.dumps({"name": f"tool_{number}", "description": passage(24), "parameters": parameters})

    parts = [workload.system, passage(workload.shared), *map(tool, range(workload.tools))]
    system = [{"role": "system", "content": "\n".join(filter(None, parts))}] if any(parts) else []
    return [
        [*system, {"role": "user", "content": workload.task + passage(workload.words)}]
        for _ in range(workload.requests)
    ]


def stream(port: int, model: str, prompt: str | Chat, max_tokens: int, **settings: Any) -> Iterator[dict[str, Any]]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    body = {"model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **settings}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=1800)) as link:
        link.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = link.getresponse()
        assert response.status == 200, response.read()
        yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def run(port: int, models: Sequence[str], workload: Workload, seed: int, **settings: Any) -> Run:
    """Requests go to the models in turn."""

    asked, gaps, history = chats(workload, seed), list[float](), Chat()

    def ask(index: int, chat: Chat) -> dict[str, Any]:
        times, answer, model = [], "", models[index % len(models)]
        chat = [*history, chat[-1]] if history else chat
        for chunk in stream(port, model, chat, workload.max_tokens, **workload.settings, **settings):
            if piece := "".join(choice["delta"].get("content") or "" for choice in chunk["choices"]):
                times.append(time.perf_counter())
                answer += piece
        gaps.extend(later - earlier for earlier, later in pairwise(times))
        if workload.tools:
            history[:] = [*chat, {"role": "assistant", "content": answer}]
        return chunk["usage"]

    began = time.perf_counter()
    with ThreadPoolExecutor(workload.clients) as pool:
        usages = list(pool.map(ask, range(len(asked)), asked))
    seconds = time.perf_counter() - began
    tokens, prompt_tokens = (sum(each[f"{kind}_tokens"] for each in usages) for kind in ("completion", "prompt"))
    cached = sum((each.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for each in usages)
    return Run(tokens, seconds, gaps, prompt_tokens, cached)


def rate(port: int, models: Sequence[str], workload: Workload, seed: int) -> float:
    return run(port, models, workload, seed).rate


def spread(values: Iterable[float], form: str = ".2f") -> str:
    """The median, with the lowest and the highest."""
    ordered = sorted(values)
    return f"{median(ordered):{form}}" + f" ({ordered[0]:{form}} to {ordered[-1]:{form}})" * (len(ordered) > 1)
