"""The ways to ask the fleet for something, and what it gives."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from roundhouse.core import limits
from roundhouse.core.requests import Question
from roundhouse.core.spec import ModelSpec
from roundhouse.pool.replicas.budget import Need
from roundhouse.pool.replicas.deployment import Deployment, Replica
from roundhouse.workers.nodes import Node

_BULK_PATIENCE = 60  # seconds after which waiting bulk work takes its turn like any other


@dataclass(frozen=True)
class Lease:
    spec: ModelSpec
    deployment: Deployment
    replica: Replica

    @property
    def adapter(self) -> str | None:
        """The key by which requests name the version's adapter."""
        return self.spec.version if self.spec.adapter else None


@dataclass
class Loan:
    """Memory for work outside the pool. It takes only idle models' room, and is recalled when a request needs it."""

    need: Need  # of each node
    idle_seconds: float  # for which a model must have been unused before this displaces it
    count: int = 1  # of nodes
    granted: asyncio.Future[list[Node]] = field(default_factory=asyncio.Future)  # with the nodes that have room
    nodes: Sequence[Node] = ()  # those that it then got
    recalled: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False)
class Ticket:
    """A wait for a lease. `wants` is asked anew each time, so waiting through a swap gives the new version."""

    name: str
    wants: Callable[[], ModelSpec | None]
    bulk: bool = False
    swap: bool = False  # it waits for as long as it takes, but not through a back-off
    callers: Sequence[Deployment] = ()  # the pipelines that wait for it, and cannot leave memory meanwhile
    patience: float = limits.QUEUE_SECONDS
    request: Question | None = None  # so that it can go where its prefix is
    arrived: float = field(default_factory=time.monotonic)
    result: asyncio.Future[Lease] = field(default_factory=asyncio.Future)
    deployment: Deployment | None = None

    def anew(self, wants: Callable[[], ModelSpec | None]) -> "Ticket":
        return replace(self, wants=wants, result=asyncio.Future(), deployment=None)

    def gives_way(self, now: float) -> bool:
        return self.bulk and now - self.arrived < _BULK_PATIENCE
