"""Swaps and kills under streaming clients, on loopback. Every run is bounded by a count."""

import http.client
import json
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from tests.servers import Server, free_port, is_gone, wait_for

TOKENS = 24
PROMPTS = ["Tell me about trains.", "Count to twenty.", "What is a roundhouse?", "Write a short poem."]


class BrokenOff(ValueError):
    """An answer that had begun ended with an error, whose code this holds."""


class Traffic:
    """Clients that stream greedy answers without a pause. Each version has one right answer to each prompt."""

    def __init__(self, port: int, clients: int = 16) -> None:
        self.failed = self.hung = 0
        self.broken_off = Counter[str]()  # of the failed
        self.answers: list[tuple[str, str, str]] = []
        self._port, self._stop = port, threading.Event()
        self._threads = [threading.Thread(target=self._client, args=[index]) for index in range(clients)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def ask(self, prompt: str) -> tuple[str, str, str]:
        body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "max_tokens": TOKENS}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body))
            response = connection.getresponse()
            *lines, last = response.read().decode().strip().split("\n\n")
        chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
        if errors := [chunk["error"]["code"] for chunk in chunks if "error" in chunk]:
            begun = any(choice["delta"].get("content") for chunk in chunks for choice in chunk.get("choices", ()))
            raise (BrokenOff if begun else ValueError)(errors[0])
        if response.status != 200 or last != "data: [DONE]" or chunks[-1]["usage"]["completion_tokens"] != TOKENS:
            raise ValueError(last)
        text = "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])
        return response.headers["X-Roundhouse-Version"], prompt, text

    def wait_for_answers(self, more: int) -> None:
        goal = len(self.answers) + more
        wait_for(lambda: len(self.answers) >= goal)

    def references(self) -> set[tuple[str, str, str]]:
        return {self.ask(prompt) for prompt in PROMPTS}

    def _client(self, index: int) -> None:
        while not self._stop.is_set():
            try:
                self.answers.append(self.ask(PROMPTS[index % len(PROMPTS)]))
            except TimeoutError:
                self.hung += 1
            except (OSError, http.client.HTTPException, ValueError, KeyError) as error:
                self.failed += 1
                self.broken_off.update([str(error)] * isinstance(error, BrokenOff))
                time.sleep(0.1)


def learn(server: Server, traffic: Traffic, sources: Sequence[Any], settings: Mapping[str, Any]) -> set[Any]:
    right = set()
    for source in sources:
        server.put("m", source, **settings)
        right |= traffic.references()
    return right


def swap_under_traffic(
    server: Server, sources: Sequence[Any], swaps: int, settings: Mapping[str, Any]
) -> dict[str, Any]:
    traffic, seconds, in_memory, done = Traffic(server.port), [], [0], threading.Event()
    right = learn(server, traffic, sources, settings)

    def watch() -> None:
        while not done.wait(0.05):
            mapped = set()
            for pid in server.workers():
                with suppress(psutil.Error):
                    mapped |= {each.path for each in psutil.Process(pid).memory_maps() if "packed-" in each.path}
            in_memory.append(len(mapped))

    threading.Thread(target=watch, daemon=True).start()
    try:
        with traffic:
            for swap in range(swaps):
                began = time.perf_counter()
                server.put("m", sources[swap % len(sources)])
                seconds.append(time.perf_counter() - began)
                traffic.wait_for_answers(24)
    finally:
        done.set()
    return {
        "swaps": swaps,
        "answers_by_version": list(Counter(version for version, _, _ in traffic.answers).values()),
        "failed": traffic.failed + traffic.hung,
        "wrong": sum(answer not in right for answer in traffic.answers),
        "most_models_in_memory": max(in_memory),
        "median_swap_seconds": round(sorted(seconds)[swaps // 2], 2),
    }


def kill_at_random(home: Path, sources: Sequence[Any], kills: int) -> dict[str, int]:
    """Kill a worker or the server at random moments, while clients stream and an admin swaps and writes settings."""
    rng, port, counts = random.Random(0), free_port(), defaultdict[str, int](int)
    server, traffic, done = Server(home, port=port), Traffic(port), threading.Event()
    acknowledged = [0]

    def administer() -> None:
        for turn in range(1, 100 * kills):
            if done.wait(0.3):
                return
            with suppress(OSError, http.client.HTTPException):
                body = {"source": str(sources[turn // 5 % len(sources)]), "idle_timeout": 1000 + turn}
                if server.http("PUT", "/admin/models/m", body)[0] == 200:
                    acknowledged.append(1000 + turn)

    admin = threading.Thread(target=administer)
    try:
        right = learn(server, traffic, sources, {})
        with traffic:
            admin.start()
            for _ in range(kills):
                time.sleep(rng.uniform(0, 4))
                workers = wait_for(server.workers)
                if rng.random() < 0.6:
                    counts["worker_kills"] += 1
                    with suppress(psutil.NoSuchProcess):
                        psutil.Process(rng.choice(workers)).kill()
                    continue
                counts["server_kills"] += 1
                server.close()
                with suppress(AssertionError):
                    wait_for(lambda workers=workers: all(map(is_gone, workers)), 10)
                counts["orphans"] += sum(not is_gone(pid) for pid in workers)
                promised = acknowledged[-1]
                server = Server(home, port=port, ready=False)
                counts["lost_records"] += (server.model("m")["settings"]["idle_timeout"] or 0) < promised
            traffic.wait_for_answers(16)
    finally:
        done.set()
        if admin.ident:
            admin.join()
        server.close()
    time.sleep(1)
    counts["orphans"] += sum(str(home) in (each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    return counts | {
        "answered": len(traffic.answers),
        "ended_with_an_error": traffic.failed,
        "hung": traffic.hung,
        "wrong": sum(answer not in right for answer in traffic.answers),
        "records": len(acknowledged) - 1,
    }
