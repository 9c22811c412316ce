"""Swaps, adapters, sharing, start-up and kills, on real models.

python -m benchmarks.pool swaps swaps-in-one-slot adapters disk-cache sharing first-start kills
python -m benchmarks.pool start new-file large-file --ollama PROGRAM --gguf FILE
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import load, peers
from benchmarks.traffic import kill_at_random, swap_under_traffic
from roundhouse.core.system import machine
from roundhouse.runtime.cpu import isa, kernel_cache
from roundhouse.runtime.cpu.compile_ahead import USUAL
from roundhouse.weights.memory_map import uncache
from tests.servers import COMMAND, Server, command, free_port

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
# SmolLM3's template adds 250 tokens unless it is told not to, and Ollama does not use that template.
QUESTION = [{"role": "system", "content": "/no_think /system_override"}, {"role": "user", "content": "Where is Paris?"}]
DECODING = load.Workload(clients=8, requests=8, words=5, max_tokens=96)


def swaps(home: Path, _: Any, memory: str = "8GiB") -> dict[str, Any]:
    with Server(home, "--memory", memory) as server:
        return swap_under_traffic(server, [SMALL, LARGE], 50, {"kv_cache": "128MiB"})


def swaps_in_one_slot(home: Path, options: Any) -> dict[str, Any]:
    return swaps(home, options, "900MiB")


def kills(home: Path, _: Any) -> dict[str, Any]:
    return kill_at_random(home, [SMALL, LARGE], 100)


def adapters(home: Path, _: Any) -> dict[str, Any]:
    """Rank 16 on every projection, with random weights."""
    from tests.checkpoints import make_adapter

    folders = [make_adapter(home / f"adapter-{seed}", LARGE, seed=seed, r=16, spread=0.005) for seed in range(8)]
    os.sync()
    with Server(home, f"base={LARGE}") as server:

        def swap_time(name: str, folder: Path) -> float:
            began = time.perf_counter()
            server.put(name, LARGE, adapter=str(folder))
            return 1000 * (time.perf_counter() - began)

        result = {"swap_ms_from_a_new_folder": _spread([swap_time("m", folder) for folder in folders])}
        result["swap_ms_once_stored"] = _spread([swap_time("m", folder) for folder in folders * 2])
        names = [f"tuned-{index}" for index in range(8)]
        for name, folder in zip(names, folders, strict=True):
            swap_time(name, folder)
        result["swap_ms_when_another_name_has_it"] = _spread([swap_time("m", folder) for folder in folders * 2])
        for label, workload in (("crowd", load.WORKLOADS["crowd"]), ("decoding", DECODING)):
            rates = [[load.rate(server.port, each, workload, seed) for each in (["base"], names)] for seed in range(3)]
            result[f"{label}_share_of_base"] = _spread([tuned / base for base, tuned in rates])
    return result


def disk_cache(home: Path, _: Any) -> dict[str, Any]:
    """To the first token for an agent's prompt: computed, and after a restart with the system's file cache emptied."""
    seconds, [chat, *_] = [], load.chats(load.WORKLOADS["agent"], 0)
    for _ in range(2):
        with Server(home) as server:
            server.put("m", LARGE, options={"disk_cache": "1GiB"})
            for path in home.glob("cache/derived/*/prefixes/*"):
                with path.open("rb") as file:
                    uncache(file)
            began = time.perf_counter()
            *_, last = load.stream(server.port, "m", chat, 1)
            seconds.append(round(time.perf_counter() - began, 2))
    size = sum(path.stat().st_size for path in home.glob("cache/derived/*/prefixes/*"))
    return {"seconds": seconds, "usage": last["usage"], "MiB": size // 2**20}


def first_start(home: Path, _: Any) -> dict[str, Any]:
    """To the first answer in an empty home, with the model downloaded already."""
    began = time.perf_counter()
    command(home, "run", SMALL, "Hello", "--max-tokens", "1")
    whole, began = time.perf_counter() - began, time.perf_counter()
    kernel_cache.build(isa.choose(), USUAL, home / "empty", machine.cores(), lambda _: None)
    return {"seconds": round(whole, 1), "compiling_alone": round(time.perf_counter() - began, 1)}


def new_file(home: Path, options: Any) -> dict[str, Any]:
    """To the first answer from a GGUF file that was never seen, with the kernels compiled. Then from a cold disk."""
    seconds = {}
    for case in ("compiling", "cached_by_the_system", "from_disk"):
        command(home, "prune")
        with options.gguf.open("rb") as file:
            uncache(file) if case == "from_disk" else hashlib.file_digest(file, "md5")
        began = time.perf_counter()
        command(home, "run", options.gguf.absolute(), "Hello", "--max-tokens", "1")
        seconds[case] = round(time.perf_counter() - began, 1)
    return seconds


def large_file(home: Path, options: Any) -> dict[str, Any]:
    """The peak memory of the server and its worker, after one answer."""
    command(home, "import", options.gguf.absolute().parent)
    began = time.perf_counter()
    with Server(home, "--memory", str(machine.memory())) as server:
        run = load.run(server.port, [options.gguf.stem], load.Workload(1, 1, 40, 32), 0)
        statuses = [Path(f"/proc/{each}/status").read_text() for each in (server.process.pid, *server.workers())]
    peak = sum(int(size) for each in statuses for size in re.findall(r"VmHWM:\s+(\d+)", each)) >> 10
    sizes = {"file_mib": options.gguf.stat().st_size >> 20, "peak_mib": peak}
    return sizes | {"tokens": run.tokens, "seconds": round(time.perf_counter() - began, 1)}


def sharing(home: Path, _: Any) -> dict[str, Any]:
    """The smaller model gets more requests, so that both stay busy for about as long."""
    work = {"small": load.Workload(8, 40, 40, 48), "large": load.Workload(8, 16, 40, 48)}
    ratios = []
    with Server(home, f"small={SMALL}", f"large={LARGE}") as server, ThreadPoolExecutor(2) as pool:
        for seed in range(3):
            apart = sum(load.run(server.port, [name], work[name], seed).seconds for name in work)
            runs = [pool.submit(load.run, server.port, [name], work[name], 100 + seed) for name in work]
            ratios.append(apart / max(each.result().seconds for each in runs))
    return {"together_share_of_apart": _spread(ratios)}


def start(home: Path, options: Any) -> dict[str, Any]:
    """From starting the server's process to the first token of an answer. Both have loaded the file before."""
    port = free_port()
    env = {"ROUNDHOUSE_HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(home / "ollama")}
    env["OLLAMA_NO_CLOUD"] = "1"
    (home / "Modelfile").write_text(f"FROM {options.gguf.absolute()}\n")
    with peers.serving([options.ollama, "serve"], port, "/", env):
        create = [options.ollama, "create", "m", "-f", home / "Modelfile"]
        subprocess.run(create, env=os.environ | env, check=True, capture_output=True)
    command(home, "pull", options.gguf.absolute(), "--name", "m", "--port", port)
    commands = {"roundhouse": [*COMMAND, "serve", "--port", port], "ollama": [options.ollama, "serve"]}

    def first_token(arguments: list[Any]) -> float:
        time.sleep(5)  # a virtual machine hands freed memory back, and whoever starts before that gets it far quicker
        began = time.perf_counter()
        with peers.started(arguments, env):
            for _ in range(10_000):
                try:
                    chunks = load.stream(port, "m", QUESTION, 4)
                    deltas = (chunk["choices"][0]["delta"] for chunk in chunks)
                    next(each for each in deltas if any(map(each.get, ("content", "reasoning", "reasoning_content"))))
                    return time.perf_counter() - began
                except ConnectionRefusedError:
                    time.sleep(0.005)
        raise TimeoutError(arguments)

    rounds = [{name: first_token(arguments) for name, arguments in commands.items()} for _ in range(6)][1:]
    return {f"{name}_seconds": _spread([each[name] for each in rounds]) for name in commands}


def _spread(values: list[float]) -> str:
    return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def main() -> None:
    parts = {
        each.__name__.replace("_", "-"): each
        for each in (
            swaps,
            swaps_in_one_slot,
            adapters,
            disk_cache,
            sharing,
            first_start,
            start,
            new_file,
            large_file,
            kills,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--ollama", default="ollama")
    parser.add_argument("--gguf", type=Path)
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as home:
            print(part, json.dumps(parts[part](Path(home), options)), flush=True)


if __name__ == "__main__":
    main()
