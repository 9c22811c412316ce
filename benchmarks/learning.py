"""Learning from traffic, on a folder with train.csv and test.csv, whose columns are question and answer.

python -m benchmarks.learning FOLDER [PART ...]    all of the parts, or some of them:

loop      a weak name is corrected by its client, and is trained from that while it answers
distil    SmolLM2-360M is tuned, and teaches SmolLM2-135M from the prompts alone, and those of unlabelled.csv
dpo       pairs that prefer one style of answer
splits    simulated automatic splits
cost      `crowd` with and without recording, in turn
million   pages and an export of 1,000,000 records
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks import load
from benchmarks.gate import train
from benchmarks.training import BASE, accuracy, read, write
from roundhouse.store.home import Home
from roundhouse.store.traffic import Record, Records
from tests.servers import COMMAND, Server, environment
from tests.traffic.test_records import outcome


def ask(server: Server, name: str, question: str) -> Any:
    return server.client.chat.completions.create(
        model=name, messages=[{"role": "user", "content": question}], max_tokens=6
    )


def loop(server: Server, folder: Path) -> dict[str, Any]:
    server.run("cp", "base", "support")
    before = accuracy(server, "support", folder)
    server.run("set", "support", "record=true")

    def correct(row: list[str]) -> None:
        server.ok("POST", "/v1/feedback", {"id": ask(server, "support", row[0]).id, "correction": row[1]})

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(correct, read(folder / "train.csv")))
        began, failed, asked = time.perf_counter(), 0, 0
        job = pool.submit(
            server.run, "train", "support", "--from", "support", "--name", "support", "--json", timeout=1800
        )
        while not job.done():
            body = {"model": "support", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
            failed, asked = failed + (server.http("POST", "/v1/chat/completions", body)[0] != 200), asked + 1
            time.sleep(0.5)
    gate, seconds = json.loads(job.result().stdout)["gate"], round(time.perf_counter() - began)
    found = {
        "before": before,
        "after": accuracy(server, "support", folder),
        "seconds": seconds,
        "reason": gate["reason"],
    }
    return found | {"requests_meanwhile": asked, "failed": failed, "general": gate["statistics"][-1]}


def distil(server: Server, folder: Path) -> dict[str, Any]:
    server.put("big", "HuggingFaceTB/SmolLM2-360M-Instruct")
    server.run("train", "big", folder / "train.csv", "--name", "teacher", timeout=1800)
    files = [path for name in ("train.csv", "unlabelled.csv") if (path := folder / name).exists()]
    prompts = write(server.home / "prompts.csv", ([question, ""] for path in files for question, _ in read(path)))
    server.run("train", "base", prompts, "--teacher", "teacher", "--name", "student", timeout=1800)
    return {name: accuracy(server, name, folder) for name in ("teacher", "student")}


def dpo(server: Server, folder: Path) -> dict[str, Any]:
    """Half of the chosen answers are the longer one, so that the base has no side."""
    rng, lines = random.Random(0), []
    for question, section in read(folder / "train.csv")[:400]:
        forms = ["{}it is in {}.", "{}that package belongs to the section {}, as far as I know."]
        chosen, rejected = (
            form.format(start, section)
            for form, start in zip(rng.sample(forms, 2), ("Gladly: ", "Look, "), strict=True)
        )
        lines.append(json.dumps({"prompt": question, "chosen": chosen, "rejected": rejected}))
    (data := server.home / "pairs.jsonl").write_text("\n".join(lines))
    gate = train(server, data, "styled", method="dpo", holdout=0.25)["gate"]
    return {key: gate[key] for key in ("better", "reason", "statistics")}


def splits(server: Server, folder: Path) -> dict[str, Any]:
    """Of 500 runs, each of up to 2,000 ratings."""
    rng, found = random.Random(0), {}
    for old, new, share in ((0.5, 0.5, 0.5), (0.9, 0.9, 0.1), (0.8, 0.6, 0.5), (0.8, 0.5, 0.1), (0.6, 0.8, 0.5)):
        ends = [outcome(rng, old, new, share, 2000) for _ in range(500)]
        found[f"{old} to {new} at {share}"] = {"promoted": ends.count(True), "rolled_back": ends.count(False)}
    return found


def cost(server: Server, folder: Path) -> dict[str, Any]:
    """The server's own process does all of the recording, so its time shows that with far less noise than the rate."""
    for name, record in (("plain", False), ("recorded", True)):
        server.put(name, "HuggingFaceTB/SmolLM2-360M-Instruct", record=record)
    process, rates, busy = psutil.Process(server.process.pid), [], []
    load.rate(server.port, ["recorded"], load.WORKLOADS["crowd"], -1)
    for turn in range(4):
        found = {}
        for name in ("plain", "recorded")[:: 1 if turn % 2 else -1]:
            before = sum(process.cpu_times()[:2])
            run = load.run(server.port, [name], load.WORKLOADS["crowd"], turn, cache_salt=name)
            found[name] = run.rate, (sum(process.cpu_times()[:2]) - before) / run.seconds
        rates.append(found["recorded"][0] / found["plain"][0])
        busy.append(found["recorded"][1] - found["plain"][1])
    return {"ratio": load.spread(rates, ".3f"), "more_of_a_core": load.spread(busy, ".4f")}


def million(server: Server, folder: Path) -> dict[str, Any]:
    rows, now, records = read(folder / "train.csv"), time.time(), Records(Home(server.home), "default")

    def made(number: int) -> Record:
        question, answer = rows[number % len(rows)]
        choices = [{"message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}]
        usage = {"prompt_tokens": 50, "completion_tokens": 2, "cached_tokens": 0}
        body = {"messages": [{"role": "user", "content": question}], "choices": choices, "usage": usage, "seconds": 0.1}
        about = (f"user{number % 5000}", now, True, {"shop": str(number % 20_000)}, body, None if number % 100 else 1)
        return Record(f"chatcmpl-{number:024x}", "many", "v", "", None, *about)

    for first in range(0, 10**6, 10**4):
        records.add(map(made, range(first, first + 10**4)))

    def milliseconds(method: str, path: str, body: Any = None) -> float:
        times = []
        for _ in range(5):
            began = time.perf_counter()
            assert any(server.ok(method, path, body).get(key) for key in ("data", "records"))
            times.append(time.perf_counter() - began)
        return round(1000 * median(times), 1)

    queries = ("", "order=desc&model=many", f"after=chatcmpl-{500_000:024x}", "metadata[shop]=7")
    found = {f"?{query}": milliseconds("GET", f"/v1/chat/completions?{query}") for query in queries}
    for wanted in ({}, {"verdict": "good"}, {"user": "user7"}, {"since": "1d", "after": 1000}):
        found[json.dumps(wanted)] = milliseconds("POST", "/admin/traffic/list", {"name": "many", **wanted})
    began, peaks = time.perf_counter(), []
    command = [*COMMAND, "traffic", "many", "--json", "--port", str(server.port)]
    with subprocess.Popen(command, env=environment(server.home), stdout=subprocess.PIPE) as export:
        for count, _ in enumerate(export.stdout, 1):
            if count in (10**4, 10**5, 10**6 - 2000):
                peaks.append(
                    [psutil.Process(pid).memory_info().rss // 2**20 for pid in (export.pid, server.process.pid)]
                )
    return {
        "page_ms": found,
        "exported": count,
        "seconds": round(time.perf_counter() - began),
        "command_and_server_mib": peaks,
    }


if __name__ == "__main__":
    parts = {each.__name__: each for each in (loop, distil, dpo, splits, cost, million)}
    with tempfile.TemporaryDirectory() as home, Server(Path(home), f"base={BASE}") as running:
        for part in sys.argv[2:] or parts:
            print(part, json.dumps(parts[part](running, Path(sys.argv[1]).absolute())), flush=True)
