"""Faults, swaps and speed on a Ray cluster of three network namespaces on this machine. It needs root.

python -m benchmarks.cluster faults speed front
"""

import argparse
import json
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import snapshot_download

from benchmarks import load
from benchmarks.pool import LARGE, SMALL
from benchmarks.traffic import Traffic, learn
from tests.clusters import HEAD, Cluster
from tests.servers import Server, wait_for


def ready_on(server: Server, name: str = "m") -> list[str]:
    return sorted(each["node"] for each in server.model(name)["replicas"] if each["state"] == "ready")


def _is_up(server: Server, node: str) -> bool:
    return bool(server.metric("node_up", node=node))


def lose_a_node(server: Server, lose: Callable[[str], None], restore: Callable[[str], None]) -> dict[str, Any]:
    """`m` has a replica on each worker. Under load the node `a` is lost, and once `m` is whole again it returns."""
    wait_for(lambda: ready_on(server) == ["a", "b"])
    traffic, retried = Traffic(server.port), server.metric("retries_total")
    right = traffic.references()
    with traffic:
        traffic.wait_for_answers(32)
        began = time.perf_counter()
        lose("a")
        wait_for(lambda: ready_on(server) == ["b", "b"])
        seconds = time.perf_counter() - began
        traffic.wait_for_answers(32)
    restore("a")
    began = time.perf_counter()
    wait_for(lambda: _is_up(server, "a") and ready_on(server) == ["a", "b"])
    return {
        "answered": len(traffic.answers),
        "retried": server.metric("retries_total") - retried,
        "broken_off": dict(traffic.broken_off),
        "failed_unstarted": traffic.failed - traffic.broken_off.total(),
        "hung": traffic.hung,
        "wrong": sum(answer not in right for answer in traffic.answers),
        "seconds_to_full_capacity": round(seconds, 1),
        "seconds_to_spread_again": round(time.perf_counter() - began, 1),
    }


def roll(server: Server, sources: Sequence[Any], swaps: int) -> dict[str, Any]:
    """`m` has two replicas."""
    traffic, done, counts = Traffic(server.port), threading.Event(), set[int]()
    right = learn(server, traffic, sources, {})

    def watch() -> None:
        while not done.wait(0.1):
            now = server.ok("GET", "/admin/models")
            versions = [each for each in (*now["models"], *now["draining"]) if each["name"] == "m"]
            counts.add(sum(each["state"] == "ready" for version in versions for each in version["replicas"]))

    (watcher := threading.Thread(target=watch)).start()
    try:
        with traffic:
            for swap in range(swaps):
                server.put("m", sources[swap % len(sources)])
                traffic.wait_for_answers(32)
    finally:
        done.set()
        watcher.join()
    return {
        "swaps": swaps,
        "answers_by_version": list(Counter(version for version, _, _ in traffic.answers).values()),
        "failed": traffic.failed + traffic.hung,
        "wrong": sum(answer not in right for answer in traffic.answers),
        "ready_replicas": [min(counts), max(counts)],
    }


def faults(cluster: Cluster, server: Server, _: Server) -> dict[str, Any]:
    server.put("m", SMALL, workers=2, kv_cache="128MiB")
    return {
        "partition": lose_a_node(server, cluster.partition, cluster.heal),
        "power_cut": lose_a_node(server, cluster.kill, cluster.start),
        "rolling_swap": roll(server, [SMALL, LARGE], 6),
    }


def speed(_: Cluster, server: Server, local: Server) -> dict[str, Any]:
    """One replica's tokens a second, as a share of a local worker's. They take turns."""
    result = {}
    for label, source in (("135M", SMALL), ("360M", LARGE)):
        for each in (server, local):
            each.put("m", source, workers=1, kv_cache="512MiB")
            load.run(each.port, ["m"], load.WORKLOADS["single"], 99)
        for name in ("single", "crowd"):
            ratios = []
            for seed in range(5):
                order = (server, local)[:: 1 if seed % 2 else -1]
                rates = {each: load.rate(each.port, ["m"], load.WORKLOADS[name], seed) for each in order}
                ratios.append(rates[server] / rates[local])
            result[f"{label} {name}"] = load.spread(ratios)
    return result


def front(_: Cluster, server: Server, local: Server) -> dict[str, Any]:
    """What the front process relays, with a model so small that it costs next to nothing."""
    from tests.checkpoints import make_model

    (folder := local.home / "tiny").mkdir()
    make_model(folder)
    sampled, result = {"temperature": 1.0}, {}
    for label, each in (("ray", server), ("local", local)):
        each.put("m", folder, workers=1, kv_cache="512MiB")
        process = psutil.Process(each.process.pid)
        for unit, work in (
            ("requests", load.Workload(32, 3000, 1, 1, task="", settings=sampled)),
            ("tokens", load.Workload(32, 128, 1, 400, task="", settings=sampled)),
        ):
            by_clock, by_core = [], []
            for seed in range(3):
                before = sum(process.cpu_times()[:2])
                run = load.run(each.port, ["m"], work, seed)
                by_clock.append(run.rate)
                by_core.append(run.tokens / (sum(process.cpu_times()[:2]) - before))
            result[f"{label} {unit} a second"] = load.spread(by_clock, ".0f")
            result[f"{label} {unit} a second of the front's processor time"] = load.spread(by_core, ".0f")
    return result


def main() -> None:
    parts = {each.__name__: each for each in (faults, speed, front)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    chosen = parser.parse_args().parts
    for repository in (SMALL, LARGE):  # the namespaces reach no hub
        snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])
    with tempfile.TemporaryDirectory() as folder:
        homes = [Path(folder, name) for name in ("ray", "local")]
        (kernels := homes[1] / "cache/kernels").mkdir(parents=True)
        homes[0].mkdir()
        with Cluster(Path(folder), kernels, cores=psutil.cpu_count() or 1) as cluster:
            env = cluster.env | {"HF_HUB_OFFLINE": "1"}
            with Server(homes[0], "--ray", HEAD, env=env) as server, Server(homes[1], env=env) as local:
                for part in chosen:
                    print(part, json.dumps(parts[part](cluster, server, local), indent=1), flush=True)


if __name__ == "__main__":
    main()
