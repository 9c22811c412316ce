"""The machines that workers run on: this one, or those of a cluster."""

import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from roundhouse.store.home import Home
from roundhouse.workers.channel import Channel, ChildProcess, to_log

NODE_ID = "ray.io/node-id"  # a label that Ray gives every node
_EXPECTED_SECONDS = 60  # for which a node that has just appeared, or been lost, is waited for


@dataclass(eq=False)
class Node:
    id: str  # empty for the server's own machine, outside any cluster
    name: str
    address: str
    cores: int
    memory: int
    gpus: float = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    alive: bool = False
    silence: int = 0  # seconds since it last answered
    since: float = field(default_factory=time.monotonic)  # it appeared, or was lost
    problem: str | None = None  # why it is not alive

    @classmethod
    def local(cls, cores: int, memory: int) -> "Node":
        return cls("", socket.gethostname(), "127.0.0.1", cores, memory, alive=True)

    @property
    def answering(self) -> bool:
        """One that is not gets no new work, well before it is given up."""
        return self.alive and self.silence < 3

    @property
    def expected(self) -> bool:
        return self.alive or time.monotonic() - self.since < _EXPECTED_SECONDS


class Reservation(Protocol):
    """Room on a node for one process."""

    @property
    def shares_disk(self) -> bool:
        """Whether paths mean there what they mean to the server."""

    async def provide(self, files: Mapping[str, Path], report: Callable[[int, int], None] = ...) -> None:
        """Have these files, by digest, among the node's blobs. `report` gets the bytes sent, and their total."""

    async def start(self, module: str, environment: Mapping[str, str]) -> Channel:
        """Run `python -m module HOME`, with these further variables."""

    async def release(self) -> None: ...


class NodeReservation(Reservation, Protocol):
    @property
    def node(self) -> Node: ...


class Cluster(Protocol):
    changed: Callable[[], None]

    @property
    def nodes(self) -> Sequence[Node]: ...

    async def place(self, among: Sequence[Node], memory: int, gpus: float, count: int = 1) -> list[NodeReservation]:
        """Set this much aside on each of `count` different nodes."""

    async def sweep(self) -> None:
        """Remove from the nodes the files that the server's store no longer has."""


@dataclass(frozen=True)
class Here:
    """A reservation on the server's own machine."""

    home: Home
    environment: Mapping[str, str] = field(default_factory=dict)
    shares_disk = True

    async def provide(self, files: Mapping[str, Path], report: Callable[[int, int], None] = lambda *_: None) -> None:
        pass

    async def start(self, module: str, environment: Mapping[str, str]) -> Channel:
        return await ChildProcess.start(module, self.home, {**environment, **self.environment}, to_log)

    async def release(self) -> None:
        pass
