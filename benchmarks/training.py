"""Fine-tuning on a folder with train.csv and test.csv, whose columns are question and answer.

python -m benchmarks.training loop FOLDER    the whole loop at default settings, with a chat every 10 s meanwhile
python -m benchmarks.training gain FOLDER BASE ROWS    one epoch of the first rows, and the accuracy before and after
"""

import csv
import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import load
from tests.servers import Server, command, wait_for

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW = 240  # rows for the run on shuffled labels


def read(path: Path) -> list[list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


def write(path: Path, rows: Any) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("question", "answer"), *rows])
    return path


def train(server: Server, data: Path, *flags: object) -> dict[str, Any]:
    arguments = ["train", "base", data, "--name", "tuned", "--port", server.port, "--json", *flags]
    return json.loads(command(server.home, *arguments, timeout=1800).stdout)


def accuracy(server: Server, model: str, folder: Path, told: str = "") -> float:
    def right(row: list[str]) -> bool:
        messages: Any = [{"role": "user", "content": told + row[0]}]
        answer = server.client.chat.completions.create(model=model, messages=messages, max_tokens=6)
        text = answer.choices[0].message.content.strip()
        return text.lower().startswith(row[1]) if told else text == row[1]

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(right, read(folder / "test.csv")))
    return sum(results) / len(results)


def gain(server: Server, folder: Path, base: str, rows: str) -> dict[str, Any]:
    """The base is told the labels, which the tuned model has had to learn."""
    server.put("base", base)
    labels = sorted({answer for _, answer in read(folder / "train.csv")})
    few, began = write(server.home / "few.csv", read(folder / "train.csv")[: int(rows)]), time.perf_counter()
    job, seconds = train(server, few, "--epochs", 1), time.perf_counter() - began
    told = f"Which section is this package in? Answer with just one of: {', '.join(labels)}.\n\n"
    scores = {"accuracy": accuracy(server, "tuned", folder), "base": accuracy(server, "base", folder, told)}
    return {"seconds": round(seconds), "promoted": job["promoted"], **scores}


def loop(server: Server, folder: Path) -> dict[str, Any]:
    def chat() -> float:
        began = time.perf_counter()
        list(load.stream(server.port, "base", f"{random.random():.6f}: tell me about trains.", 32))
        return time.perf_counter() - began

    usual, during = median(time.sleep(1) or chat() for _ in range(9)), []
    with ThreadPoolExecutor(1) as pool:
        began = time.perf_counter()
        running = pool.submit(lambda: (train(server, folder / "train.csv"), time.perf_counter() - began))
        while (
            wait_for(lambda: running.done() or time.perf_counter() - began > 10 * (len(during) + 1))
            and not running.done()
        ):
            during.append(chat() / usual)
    job, seconds = running.result()
    result = {
        "seconds": round(seconds),
        "promoted": job["promoted"],
        "accuracy": accuracy(server, "tuned", folder),
        "base": accuracy(server, "base", folder),
    }
    result |= {"chats": len(during), "usual_chat_seconds": usual, "chat_ratio_median": median(during)}
    result |= {
        "chat_ratios_slowest": sorted(during)[-4:],
        "examples_per_second": job["progress"]["examples_per_second"],
    }
    print(json.dumps(result), flush=True)
    questions, answers = zip(*read(folder / "train.csv")[:FEW], strict=True)
    shuffled = write(server.home / "shuffled.csv", zip(questions, random.Random(0).sample(answers, FEW), strict=True))
    bad = train(server, shuffled, "--epochs", 1)
    return {
        "shuffled_promoted": bad["promoted"],
        "reason": bad["gate"]["reason"],
        "gate": {role: bad["gate"][role] for role in ("candidate", "incumbent")},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, Server(Path(home), f"base={BASE}") as running:
        print(
            json.dumps({"loop": loop, "gain": gain}[sys.argv[1]](running, Path(sys.argv[2]).absolute(), *sys.argv[3:]))
        )
