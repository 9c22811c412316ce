"""What speculative decoding gives one client: python -m benchmarks.drafts [SOURCE [DRAFT]]"""

import sys

from benchmarks import load
from roundhouse.store.home import Home
from tests.servers import Server


def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct", draft: str | None = None) -> None:
    kinds = {"none": {"speculate": False}, "text": {}} | ({"draft": {"draft": draft}} if draft else {})
    with Server(Home.find().path, "--instance", "drafts") as server:
        for name, options in kinds.items():
            server.put(name, source, options=options, kv_cache="256MiB")
        rounds = [
            {name: load.rate(server.port, [name], load.Workload(1, 1, 40, 64), seed) for name in kinds}
            for seed in range(11)
        ]
        for name in list(kinds)[1:]:
            right, drafted = (server.metric(f"{each}_tokens_total", model=name) for each in ("accepted", "drafted"))
            ratios = load.spread(each[name] / each["none"] for each in rounds)
            print(f"{name}: {ratios}, {right:.0f} of {drafted:.0f} right")


if __name__ == "__main__":
    main(*sys.argv[1:])
