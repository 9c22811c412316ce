"""What a JSON schema costs: 200 sampled answers under 20 schemas, against free answers of the very same lengths.

python -m benchmarks.structured [SOURCE]
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks import load
from tests.schemas import SCHEMAS
from tests.servers import Server

ROUNDS = {16: 10, 1: 3}  # by the number of clients; each asks once under every schema


def ask_all(server: Server, clients: int, bodies: list[dict[str, Any]]) -> tuple[list[Any], float]:
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda body: server.ok("POST", "/v1/chat/completions", body), bodies))
    return answers, time.perf_counter() - began


def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    """Every request has the same short prompt, which is cached, so that prefill does not hide the cost."""
    common = {"model": "m", "messages": [{"role": "user", "content": "Make up an example."}], "temperature": 1}
    with tempfile.TemporaryDirectory() as home, Server(Path(home), f"m={source}") as server:
        shapes = [{"type": "json_schema", "json_schema": {"name": "it", "schema": each}} for each in SCHEMAS]
        ask_all(server, 1, [common | {"response_format": shapes[0], "max_tokens": 2}])
        for clients, rounds in ROUNDS.items():
            ratios, valid = [], 0
            for seed in range(rounds):
                bodies = [common | {"seed": seed, "max_tokens": 200, "response_format": each} for each in shapes]
                answers, held = ask_all(server, clients, bodies)
                for answer, schema in zip(answers, SCHEMAS, strict=True):
                    value = json.loads(answer["choices"][0]["message"]["content"])
                    valid += jsonschema.Draft202012Validator(schema).is_valid(value)
                lengths = [answer["usage"]["completion_tokens"] for answer in answers]
                bodies = [common | {"seed": seed, "max_tokens": each, "ignore_eos": True} for each in lengths]
                ratios.append(ask_all(server, clients, bodies)[1] / held)
            print(f"{clients} at once: {valid} valid; {load.spread(ratios)} of the free tokens a second", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
