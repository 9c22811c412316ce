"""The server's connection to Ray, which says what nodes there are and chooses among them."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, Self
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError

from roundhouse.core.errors import InvalidRequest, RoundhouseError, Unavailable, fit_to_show
from roundhouse.store.home import Home
from roundhouse.workers.cluster.file_transfer import FileTransfer
from roundhouse.workers.cluster.member import Member, arrival
from roundhouse.workers.cluster.reservation import RayReservation
from roundhouse.workers.nodes import NODE_ID, Node, NodeReservation

log = logging.getLogger(__name__)

_LIST_SECONDS = 1
_SWEEP_SECONDS = 300
_PLACE_SECONDS = 10
_JOIN_SECONDS = 10  # for which a starting server waits for all nodes, so that its first replicas are spread


def connect(address: str) -> None:
    """Before signals are handled, since Ray installs a handler of its own."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address != "auto":
        _check(address)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, include_dashboard=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        raise Unavailable(
            f"Cannot join the Ray cluster at {address}: {cause}. This machine must be one of its nodes "
            "('ray start'), with the same Ray, Python and token."
        ) from None


def _check(address: str) -> None:
    """Ray would try a wrong address for minutes, and would take some words to mean 'start a cluster here'."""
    try:
        parts = urlsplit(f"//{address}")
        if "/" in address or not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise InvalidRequest(
            f"--ray takes the head's HOST:PORT, such as 10.0.0.1:6379, or 'auto'; not {address!r:.80}.", "ray"
        ) from None
    except OSError as error:
        raise Unavailable(f"No Ray head answers at {address}: {error.strerror or error}.") from None


def disconnect() -> None:
    ray.shutdown()


class RayCluster:
    """`cores` and `memory` are the most that is used of any one node."""

    def __init__(self, home: Home, instance: str, cores: int | None = None, memory: int | None = None) -> None:
        self._home, self._instance, self._cores, self._memory = home, instance, cores, memory
        self._members: dict[str, tuple[Member, FileTransfer]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self.nodes: Sequence[Node] = []
        self.changed: Callable[[], None] = lambda: None

    async def __aenter__(self) -> Self:
        await self._list()
        self._tasks.append(asyncio.create_task(self._every(_LIST_SECONDS, self._list)))
        self._tasks.append(asyncio.create_task(self._every(_SWEEP_SECONDS, self.sweep)))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_JOIN_SECONDS):
                while not all(node.alive or node.problem for node in self.nodes):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        for member, _transfer in self._members.values():
            member.leave()

    async def place(self, among: Sequence[Node], memory: int, gpus: float, count: int = 1) -> list[NodeReservation]:
        bundle = {"memory": max(1, memory)} | ({"GPU": gpus} if gpus else {})
        selector = {NODE_ID: f"in({','.join(node.id for node in among)})"}
        group = await asyncio.to_thread(
            ray.util.placement_group, [bundle] * count, "STRICT_SPREAD", bundle_label_selector=[selector] * count
        )
        try:
            async with asyncio.timeout(_PLACE_SECONDS):
                await arrival(group.ready())
            chosen = (await asyncio.to_thread(ray.util.placement_group_table, group))["bundles_to_node_id"]
            return [RayReservation(*self._members[chosen[index]], group, index, gpus) for index in range(count)]
        except BaseException as error:
            await asyncio.to_thread(ray.util.remove_placement_group, group)
            if isinstance(error, TimeoutError | RayError | KeyError):  # the last if the node has just died
                raise Unavailable(
                    f"Ray found no room on {', '.join(node.name for node in among[:10])}. "
                    "Other programs on the cluster may hold their memory or GPUs: see 'ray status'."
                ) from None
            raise

    async def sweep(self) -> None:
        async def clear(transfer: FileTransfer) -> None:
            with contextlib.suppress(RoundhouseError):  # the next sweep gets it
                await transfer.sweep()

        await asyncio.gather(*(clear(transfer) for _, transfer in self._members.values()))

    async def _every(self, seconds: float, chore: Callable[[], Any]) -> None:
        while True:
            await asyncio.sleep(seconds)
            try:
                await chore()
            except RayError as error:
                log.warning("Ray's head does not answer: %s", str(error)[:300])
            except Exception as error:
                fit_to_show(error)

    async def _list(self) -> None:
        """A node without CPUs takes no work: that is how Ray's users keep a head free."""
        entries = await asyncio.to_thread(ray.nodes)
        live = {each["NodeID"]: each for each in entries if each["Alive"] and each["Resources"].get("CPU")}
        for key, (member, _) in list(self._members.items()):
            if key not in live:
                member.leave("Ray has given it up.")
                replaced = any(each["NodeName"] == member.node.name for each in live.values())
                if replaced or not member.node.expected:
                    del self._members[key]
        for key in sorted(live.keys() - self._members.keys()):
            member = Member(self._node(live[key]), self._home, self._instance, lambda: self.changed())
            self._members[key] = member, FileTransfer(member, self._home)
        for key in live:  # a node that restarted before Ray gave it up gets its own name back
            if not self._is_taken(name := live[key]["NodeName"]):
                self._members[key][0].node.name = name
        if (nodes := [member.node for member, _ in self._members.values()]) != self.nodes:
            self.nodes = nodes
            self.changed()

    def _is_taken(self, name: str) -> bool:
        return any(member.node.name == name for member, _ in self._members.values())

    def _node(self, entry: dict[str, Any]) -> Node:
        resources, name = entry["Resources"], entry["NodeName"]
        if self._is_taken(name):
            name = f"{name}-{entry['NodeID'][:6]}"
        cores, memory = max(1, int(resources["CPU"])), int(resources.get("memory", 0))
        return Node(
            entry["NodeID"],
            name,
            entry["NodeManagerAddress"],
            min(cores, self._cores or cores),
            min(memory, self._memory or memory),
            resources.get("GPU", 0),
            entry.get("Labels", {}),
        )
