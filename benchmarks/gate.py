"""Whether the gate can be trusted, and what a tune keeps and gains. FOLDER has train.csv and test.csv.

python -m benchmarks.gate pairs FOLDER [SEEDS]    a better and a shuffled retraining for each seed
python -m benchmarks.gate forgetting FOLDER [MIX ...]    a narrow tune of a general name, by mix and seed
python -m benchmarks.gate tools    SmolLM2-360M on generated conversations with a shop's tools
"""

import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.training import BASE, accuracy, read, write
from tests.servers import Server, wait_for


def train(server: Server, data: Path, name: str, **options: Any) -> dict[str, Any]:
    identity = server.ok("POST", "/admin/jobs", {"base": "base", "data": str(data), "name": name, "options": options})[
        "id"
    ]
    job = wait_for(
        lambda: not (found := server.ok("GET", f"/admin/jobs/{identity}?after={2**40}"))["phase"] and found, 3600
    )
    assert job["status"] == "succeeded", job["error"]
    return job


def pairs(server: Server, folder: str, seeds: str = "20") -> None:
    """A name is trained on 80 rows, then on 400 that include those, then on the 400 with their labels shuffled.

    Odd seeds' tables are sorted by label. For half of the seeds, the shuffled one asks for a new name.
    """
    server.put("base", BASE)
    for seed in range(int(seeds)):
        rng, name = random.Random(seed), f"desk{seed}"
        rows = rng.sample(read(Path(folder, "train.csv")), 400)
        shuffled = [[row[0], other[1]] for row, other in zip(rows, rng.sample(rows, len(rows)), strict=True)]
        found: dict[str, Any] = {"seed": seed}
        for kind, some in (("first", rows[:80]), ("better", rows), ("shuffled", shuffled)):
            data = write(server.home / "rows.csv", sorted(some, key=lambda row: row[1]) if seed % 2 else some)
            own = f"new{seed}" if kind == "shuffled" and seed % 4 > 1 else name
            job = train(server, data, own, epochs=3 if kind == "first" else 1, seed=seed, force=kind == "first")
            found[kind] = {"promoted": job["promoted"], "reason": job["gate"]["reason"]}
            found[kind] |= {"accuracy": accuracy(server, job["served_as"], Path(folder))} if kind != "shuffled" else {}
        print(json.dumps(found), flush=True)


def forgetting(server: Server, folder: str, *mixes: str) -> None:
    """The prompts are the descriptions alone, so that nothing marks them as the task's."""
    server.put("base", BASE)
    for part in ("train.csv", "test.csv"):
        write(
            server.home / part, ([question.partition("? ")[2], answer] for question, answer in read(Path(folder, part)))
        )
    for index, (mix, seed) in enumerate(product(mixes or ("0", "0.25"), range(4))):
        server.put(name := f"general{index}", BASE)
        job = train(server, server.home / "train.csv", name, epochs=1, mix=float(mix), seed=seed)
        drift, found = job["gate"]["drift"], {"mix": mix, "seed": seed}
        found |= {"accuracy": accuracy(server, job["served_as"], server.home)}
        found |= {key: drift[key] for key in ("before", "after", "kept")} | {"example": drift["samples"][0]}
        print(json.dumps(found | {"promoted": job["promoted"], "reason": job["gate"]["reason"]}), flush=True)


# For each tool: its parameters, and ways to ask for it. The last two of those are kept for the test.
TOOLS = {
    "track_order": (
        {"order": "integer"},
        "Where is order {order}?|Has {order} shipped yet?|Track parcel {order} for me.|I am still waiting for order "
        "{order}.|Any news on my order, number {order}?|When will purchase {order} arrive?",
    ),
    "check_stock": (
        {"item": "string", "shop": "string"},
        "Is there a {item} in {shop}?|Does the {shop} shop have a {item}?|I need a {item}. I live in {shop}.|{shop}: "
        "{item} in stock?|Could I pick up a {item} in {shop} today?|Any {item} left at your {shop} branch?",
    ),
    "refund": (
        {"order": "integer", "euros": "integer"},
        "Refund {euros} euros on order {order}.|I want {euros} euros back for {order}.|Order {order} was broken: pay "
        "back {euros} euros.|Return {euros} euros, order {order}.|Please credit order {order} with {euros} euros.|"
        "You owe me {euros} euros for purchase {order}.",
    ),
}
VALUES = {
    "item": ["tube", "chain", "helmet", "pump", "lamp", "bell", "lock", "tyre", "saddle", "basket"],
    "shop": ["Leeds", "Lyon", "Graz", "Porto", "Ghent", "Turin", "Bergen", "Cork", "Malmo", "Basel"],
}
OFFERED = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": {key: {"type": kinds[key]} for key in kinds}}},
    }
    for name, (kinds, _) in TOOLS.items()
]


def asked(rng: random.Random, *, unseen: bool) -> tuple[str, str, dict[str, Any]]:
    name, (kinds, ways) = rng.choice(list(TOOLS.items()))
    values: dict[str, Any] = {"order": rng.randrange(1000, 10_000), "euros": rng.randrange(5, 200)}
    values |= {key: rng.choice(each[-3:] if unseen else each[:-3]) for key, each in VALUES.items()}
    way = rng.choice(ways.split("|")[-2:] if unseen else ways.split("|")[:-2])
    return way.format(**values), name, {key: values[key] for key in kinds}


def tools(server: Server) -> None:
    server.put("base", "HuggingFaceTB/SmolLM2-360M-Instruct")
    rng, lines = random.Random(0), []
    for _ in range(300):
        question, name, arguments = asked(rng, unseen=False)
        result, answer = rng.choice(
            [("true", "Yes, that is confirmed."), ("false", "Sorry, that is not possible yet.")]
        )
        turns = [
            {"role": "user", "content": question},
            {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]},
            {"role": "tool", "content": result},
            {"role": "assistant", "content": answer},
        ]
        lines.append(json.dumps({"messages": turns, "tools": OFFERED}))
    (data := server.home / "tools.jsonl").write_text("\n".join(lines))
    job, tests = train(server, data, "shop", epochs=1), [asked(rng, unseen=True) for _ in range(100)]

    def is_right(model: str, question: str, name: str, arguments: dict[str, Any]) -> bool:
        body = {
            "messages": [{"role": "user", "content": question}],
            "tools": OFFERED,
            "temperature": 0,
            "max_tokens": 80,
        }
        calls = server.client.chat.completions.create(model=model, **body).choices[0].message.tool_calls or []
        return [(each.function.name, json.loads(each.function.arguments)) for each in calls] == [(name, arguments)]

    with ThreadPoolExecutor(16) as pool:
        right = {
            model: sum(pool.map(is_right, [model] * 100, *zip(*tests, strict=True)))
            for model in ("base", job["served_as"])
        }
    print(json.dumps({"right_of_100": right, "promoted": job["promoted"], "reason": job["gate"]["reason"]}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, Server(Path(home)) as running:
        {"pairs": pairs, "forgetting": forgetting, "tools": tools}[sys.argv[1]](running, *sys.argv[2:])
