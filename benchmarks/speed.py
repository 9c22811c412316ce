"""Output tokens a second against llama-server, which gets its best settings for each workload.

python -m benchmarks.speed --llama-server PROGRAM --gguf SmolLM2-360M-Instruct-Q8_0.gguf
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import load, peers
from roundhouse.core import machine
from tests.servers import Server, free_port


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    def peer(workload: load.Workload, flash: str, seed: int) -> float:
        port, context = free_port(), max(4096, 512 * workload.clients)
        flags = ["-t", machine.cores(), "-np", workload.clients, "-c", context, "-fa", flash, "--port", port]
        with peers.serving([options.llama_server, "-m", options.gguf, *flags], port, "/health"):
            list(load.stream(port, "m", "Hello", 4))
            return load.rate(port, ["m"], workload, seed)

    with tempfile.TemporaryDirectory() as home, Server(Path(home), f"m={options.source}") as server:
        for index, (name, workload) in enumerate(load.WORKLOADS.items()):
            seeds = range(100 * index, 100 * index + options.rounds)
            trial = {flash: peer(workload, flash, seeds[0]) for flash in ("on", "off")}
            flash = max(trial, key=trial.__getitem__)
            rates = [(load.rate(server.port, ["m"], workload, seed), peer(workload, flash, seed)) for seed in seeds]
            ours, theirs = map(median, zip(*rates, strict=True))
            ratios = sorted(a / b for a, b in rates)
            print(
                f"{name}: Roundhouse {ours:.3g}, llama-server {theirs:.3g} (-fa {flash}), "
                f"ratio {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
