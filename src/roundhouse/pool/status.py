"""The pool as admins and monitors see it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from prometheus_client import generate_latest

from roundhouse.core.errors import RoundhouseError
from roundhouse.core.events import Progress, Result
from roundhouse.core.requests import Inspect
from roundhouse.pool.names.name import Name
from roundhouse.pool.pool import Pool
from roundhouse.pool.replicas import budget
from roundhouse.pool.replicas.deployment import Deployment, State
from roundhouse.store.instance import NameRecord, Version
from roundhouse.workers.nodes import NODE_ID, Node


def describe(pool: Pool, name: Name) -> dict[str, Any]:
    record, deployments = name.record, pool.fleet.deployments
    current = name.serving[0] if record else None
    deployment = deployments.get(current.spec.base.version) if current else None
    info = deployment.info if deployment else None
    workers = [replica.worker for replica in deployment.replicas if replica.worker] if deployment else []
    progress = progress_of(pool, name)
    error = (deployment.failure if deployment else None) or name.error
    state = _state(name, deployment)
    return {
        "name": name.name,
        **_version(current),
        "state": state,
        "changing": name.changes > 0,
        "cancellable": name.is_cancellable,
        "error": error.message if error else None,
        "progress": asdict(progress) if progress else None,
        "engine": "gguf" if info and info.engine == "gguf" else current and current.spec.engine,
        "strategy": info.strategy if info else current and current.spec.strategy,
        "backend": info.backend if info else None,
        "reason": info.reason if info else None,
        **pool.traits.of(current),
        "context": info.context if info else None,
        "pids": [] if state == "unloaded" else [worker.pid for worker in workers],
        "replicas": _replicas(deployment) if deployment and state != "unloaded" else [],
        "memory": dict(budget.by_kind(budget.usage(deployment.claims(grown=True)))) if deployment else {},
        "requests": name.queue.total,
        "spec": asdict(current.spec) if current else None,
        "settings": asdict(name.settings),
        "split": _trial(record) if record and record.split is not None else None,
        "history": [_version(each) for each in reversed(record.versions[: -len(name.serving)])] if record else [],
        "undone": [_version(each) for each in reversed(record.undone)] if record else [],
        "failures": list(reversed(name.failures)),
    }


def progress_of(pool: Pool, name: Name) -> Progress | None:
    specs = [name.incoming] if name.incoming else [version.spec for version in name.serving]
    deployments = (pool.fleet.deployments.get(spec.base.version) for spec in specs)
    return name.progress or next((each.progress for each in deployments if each and each.progress), None)


def awaited(pool: Pool, name: Name) -> str:
    """What a change that reports no progress is waiting for."""
    if pool.instance.database.waiting:
        return "Waiting for the database"
    if name.changes > 1:
        return f"Waiting for the changes to {name.name}"
    if spec := name.incoming or (name.serving[0].spec if name.record and name.reason == "load" else None):
        deployment = pool.fleet.deployments.get(spec.base.version)
        if deployment and not (deployment.loading or deployment.serving):
            return "Waiting for other models' requests to end, to have their memory"
        return f"Loading {name.name}"
    return f"Waiting for {name.queue.total} requests to end" if name.queue.total else f"Changing {name.name}"


def history(pool: Pool, name: Name) -> dict[str, Any]:
    kept = {each.spec.version for each in name.record.kept} if name.record else set()
    entries = [asdict(each) | {"kept": each.version in kept} for each in pool.instance.history(name.name)]
    return {"name": name.name, "serving": [each.spec.version for each in name.serving], "history": entries}


def overview(pool: Pool) -> dict[str, Any]:
    used = budget.usage(pool.fleet.placement.claims(), pool.instance.others_claims())
    nodes = [
        _node(each, pool.fleet.limits, used) for each in sorted(pool.fleet.placement.nodes, key=lambda each: each.name)
    ]
    memory: dict[str, Counter[str]] = {}
    for resource, amounts in (item for node in nodes if node["alive"] for item in node["memory"].items()):
        memory.setdefault(resource, Counter()).update(amounts)
    return {
        "instance": pool.instance.name,
        "models": [describe(pool, name) for _, name in sorted(pool.names.items())],
        # Versions that no name points at any more, and that are finishing their last requests.
        "draining": [
            {"name": each.label, "version": each.spec.version, "requests": each.leases}
            | {"pids": [replica.worker.pid for replica in each.replicas if replica.worker], "replicas": _replicas(each)}
            for each in pool.fleet.deployments.values()
            if not each.demand and each.replicas and not each.loading
        ],
        "memory": memory,
        "cluster": bool(pool.fleet.cluster),
        "nodes": nodes,
    }


def _node(node: Node, limits: Mapping[str, int], used: Counter[str]) -> dict[str, Any]:
    own = {"ram": f"ram@{node.id}"} if node.id else {resource: resource for resource in limits}
    return {
        "name": node.name,
        "address": node.address,
        "alive": node.alive,
        "problem": node.problem,
        "labels": {key: value for key, value in node.labels.items() if key != NODE_ID},
        "cores": node.cores,
        "gpus": {"total": node.gpus, "used": used[f"gpus@{node.id}"] / budget.GPU} if node.gpus else None,
        "memory": {kind: {"budget": limits[resource], "used": used[resource]} for kind, resource in own.items()},
    }


def _replicas(deployment: Deployment) -> list[dict[str, Any]]:
    return [
        {
            "node": each.node and each.node.name,
            "pid": each.worker and each.worker.pid,
            "requests": each.leases.total(),
            "state": each.state(),
        }
        for each in deployment.replicas
    ]


def unready(pool: Pool) -> dict[str, str]:
    """What keeps the server from being ready. A model that was evicted or idle still answers, so it does not."""
    reasons = {}
    for name in pool.names.values():
        deployments = [pool.fleet.deployment(version.spec) for version in name.serving]
        down = any(
            each.failure and each.state() != "ready" and (each.resident or name.required) for each in deployments
        )
        if down or (name.required and not name.has_served):
            reasons[name.name] = describe(pool, name)["error"] or "It is loading."
    return reasons


async def stations(pool: Pool, names: Iterable[str]) -> dict[str, dict[str, Counter[str]]]:
    """The state of each op of those names that are loaded pipelines, added up over their workers."""
    found: dict[str, dict[str, Counter[str]]] = {}
    for name in [pool.names[name] for name in names]:
        for version in (each for each in name.serving if each.spec.engine == "pipeline"):
            for worker in [
                each.worker for each in pool.fleet.deployment(version.spec).replicas if each.serving and each.worker
            ]:
                with contextlib.suppress(TimeoutError, RoundhouseError):  # an async op may be holding its loop
                    async with asyncio.timeout(1):
                        [ops] = [event.value async for event in worker.run(Inspect()) if isinstance(event, Result)]
                    for op, state in ops.items():
                        found.setdefault(name.name, {}).setdefault(op, Counter()).update(state)
    return found


async def exposition(pool: Pool) -> bytes:
    pool.metrics.timings.stations = await stations(pool, pool.names)
    metrics, status = pool.metrics, overview(pool)
    of_nodes = (metrics.node_up, metrics.node_workers, metrics.node_budget, metrics.node_reserved)
    for gauge in (metrics.open, metrics.waiting, metrics.workers, metrics.memory, *of_nodes):
        gauge.clear()
    for model in status["models"]:
        name = model["name"]
        metrics.open.labels(name).set(model["requests"])
        metrics.waiting.labels(name).set(sum(ticket.name == name and not ticket.swap for ticket in pool.fleet.tickets))
        metrics.workers.labels(name).set(len(ready := [each for each in model["replicas"] if each["state"] == "ready"]))
        for replica in ready:
            metrics.node_workers.labels(replica["node"], name).inc()
        for resource, size in model["memory"].items():
            metrics.memory.labels(name, resource).set(size)
    for resource, memory in status["memory"].items():
        metrics.budget.labels(resource).set(memory["budget"])
        metrics.reserved.labels(resource).set(memory["used"])
    for node in status["nodes"]:
        metrics.node_up.labels(node["name"]).set(node["alive"])
        for resource, memory in node["memory"].items():
            metrics.node_budget.labels(node["name"], resource).set(memory["budget"])
            metrics.node_reserved.labels(node["name"], resource).set(memory["used"])
    return generate_latest(metrics.registry)


def _state(name: Name, deployment: Deployment | None) -> State:
    if not deployment:
        return "loading" if name.changes else "failed"
    state, spec = deployment.state(), name.serving[0].spec
    if state == "ready" and spec.adapter and not any(spec.version in each.attached() for each in deployment.replicas):
        return "unloaded"
    return state


def _trial(record: NameRecord) -> dict[str, Any]:
    return {**_version(record.serving[1]), "weight": record.split, "shadow": record.shadow, "auto": record.auto}


def _version(version: Version | None) -> dict[str, Any]:
    if not version:
        return dict.fromkeys(["version", "source", "adapter", "created", "chosen_strategy"])
    return {
        "version": version.spec.version,
        "source": version.source,
        "adapter": version.adapter,
        "created": version.created,
        "chosen_strategy": version.chosen_strategy,
    }
