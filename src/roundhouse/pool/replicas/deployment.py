"""A base model's workers, and the adapters attached to each."""

import asyncio
import contextlib
import math
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from roundhouse.core import limits, strategy
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.events import Footprint, ModelInfo, Progress
from roundhouse.core.requests import Attach, Detach, DropCaches
from roundhouse.core.spec import ModelSpec
from roundhouse.pool.replicas import budget
from roundhouse.pool.replicas.prefixes import Seen
from roundhouse.pool.replicas.scaling import Bounds, Scale
from roundhouse.store.instance import Claims
from roundhouse.workers.nodes import Node
from roundhouse.workers.process import Worker

State = Literal["unloaded", "loading", "ready", "draining", "failed"]

_SIZING = Footprint({"ram": 2**27})  # what is set aside on a node for the process that finds the real footprint
_SLACK = 2  # more requests than the least busy has, which a replica may have and still be chosen for its prefix


@dataclass
class Demand:
    """What the names that point at one base ask of it, taken together."""

    names: set[str] = field(default_factory=set)
    pinned_by: set[str] = field(default_factory=set)
    versions: set[str] = field(default_factory=set)
    bounds: Bounds = field(default_factory=Bounds)
    idle_timeout: float = 0  # infinite for never


class Replica:
    """One worker, from the moment that memory is set aside for it until its process is gone."""

    def __init__(self, footprint: Footprint, number: int, gpus: float) -> None:
        self.id, self.footprint, self.number, self._gpus = secrets.token_hex(6), footprint, number, gpus
        self.node: Node | None = None  # until Ray has chosen one
        self.moving = False  # it is one too many, and takes the place of another once it is ready
        self.seen = Seen()
        self.worker: Worker | None = None
        self.life: asyncio.Task[None]
        self.began = time.monotonic()  # its load
        self.ready_at: float | None = None
        self.retiring = False  # takes no new lease, and stops after its last
        self.stopping = False
        self.leases = Counter[str]()  # by version
        self.bulk = 0  # of the leases
        self.adapters: dict[str, asyncio.Task[Footprint]] = {}  # least recently used first
        self.attaching: dict[asyncio.Task[Footprint], set[str]] = {}  # with the digests of the files that each reads
        self.grown = 0  # bytes that its caches have been granted beyond its footprint
        self.dropping: asyncio.Task[None] | None = None  # while it gives those back

    @property
    def serving(self) -> bool:
        return bool(self.ready_at and self.worker and self.worker.alive and not self.retiring)

    @property
    def only_bulk(self) -> bool:
        return 0 < self.bulk == self.leases.total()

    def claims(self, *, grown: bool = True) -> Claims:
        attached = [budget.claims_of(self.adapters[key].result(), f"{self.id} {key}") for key in self.attached()]
        claims = budget.merge([budget.claims_of(self.footprint, self.id), *attached])
        claims = {**claims, f"{self.id} caches": ("ram", self.grown)} if grown and self.grown else claims
        return budget.Need(claims, gpus=self._gpus).on(self.node.id) if self.node else {}

    def state(self) -> State:
        return "draining" if self.retiring else "ready" if self.serving else "loading"

    def attached(self) -> list[str]:
        return [key for key, task in self.adapters.items() if _succeeded(task)]

    async def attach(self, spec: ModelSpec) -> None:
        task = self.adapters.pop(spec.version, None)
        if task is None or (task.done() and not _succeeded(task)):
            task = asyncio.create_task(self._attach(spec))
            self.attaching[task] = {*(spec.adapter or {}).values()}
            task.add_done_callback(self.attaching.pop)
        self.adapters[spec.version] = task
        await asyncio.shield(task)

    def detach(self, wanted: set[str], keep: int = limits.IDLE_ADAPTERS) -> None:
        """Let go of idle adapters: those that are not wanted, and all but the `keep` most recent."""
        idle = [key for key, task in self.adapters.items() if task.done() and not self.leases[key]]
        for index, key in enumerate(idle):
            if key not in wanted or index < len(idle) - keep:
                assert self.worker
                if _succeeded(self.adapters.pop(key)):
                    self.worker.notify(Detach(key))

    async def drop_caches(self) -> None:
        assert self.worker
        with contextlib.suppress(RoundhouseError):  # it is gone, and its memory with it
            async for freed in self.worker.run(DropCaches()):
                assert isinstance(freed, Footprint)
                self.grown -= freed.private["ram"]

    async def _attach(self, spec: ModelSpec) -> Footprint:
        assert self.worker and spec.adapter
        await self.worker.provide(spec.adapter)
        async with contextlib.aclosing(self.worker.run(Attach(spec.version, spec.adapter))) as events:
            [footprint] = [event async for event in events if isinstance(event, Footprint)]
        return footprint


def _succeeded(task: asyncio.Task[Footprint]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


class Deployment:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.label = spec.version  # for logs and metrics: the name that it was last loaded for
        self.demand: Demand | None = None
        self.replicas: list[Replica] = []
        self.footprint: Footprint | None = None
        self.budget: Mapping[str, int] | None = None  # that it was sized for, which its KV cache may depend on
        self.gpus = _gpus(spec)
        self.scale = Scale()
        self.ceiling: int | None = None  # the most replicas that it may have, while a swap rolls to it or from it
        self.info: ModelInfo | None = None
        self.progress: Progress | None = None
        self.sizing: asyncio.Task[None] | None = None
        self.sizing_began = 0.0
        self.spare: Worker | None = None  # the process that sized the model, if it can go straight on to load it
        self.scopes = 0  # pipelines' requests that will call it again, even if no name points at it any more
        self.kept_until = 0.0  # likewise, since it was asked for by its version
        self.keep_alive: float | None = None  # a client's idle timeout, in place of the names', until it is unloaded
        self.resident = False  # whether its workers are kept up, and restarted if they die
        self.yielding = False  # takes no new lease, since another model waits for its memory
        self.evicted_for: str | None = None  # that model, for the log
        self.last_used = time.monotonic()
        self.failure: RoundhouseError | None = None
        self.failures = 0  # in a row
        self.retry_at = 0.0

    @property
    def leases(self) -> int:
        return sum(replica.leases.total() for replica in self.replicas)

    @property
    def serving(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.serving]

    @property
    def staying(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.retiring]

    @property
    def sized_as(self) -> Footprint:
        return self.footprint or _SIZING

    def need(self) -> budget.Need:
        """Of one more replica. A relay to a URL stays with the server, whose environment has the key."""
        claims = budget.claims_of(self.sized_as, "new")
        return budget.Need(claims, self.spec.labels or {}, self.gpus, local=bool(self.spec.url))

    @property
    def idle_timeout(self) -> float:
        if not self.demand or self.demand.pinned_by:
            return math.inf
        return self.demand.idle_timeout if self.keep_alive is None else self.keep_alive

    @property
    def calling(self) -> bool:
        """Whether its requests under way may need other models before they can end."""
        return self.spec.engine == "pipeline" and self.leases > 0

    @property
    def pinned(self) -> bool:
        return bool(self.resident and self.demand and self.demand.pinned_by)

    @property
    def idle(self) -> bool:
        """Whether it could be unloaded without anyone waiting."""
        return not (self.leases or self.loading or self.pinned)

    @property
    def loading(self) -> bool:
        return bool(self.sizing) or any(not each.ready_at and not each.retiring for each in self.replicas)

    def claims(self, *, grown: bool = False) -> Claims:
        """Of the replicas that are not already on their way out. What has `grown` can be had back without evicting."""
        return budget.merge(replica.claims(grown=grown) for replica in self.replicas if not replica.stopping)

    def readers(self) -> Iterator[tuple[asyncio.Task[Any], Iterable[str]]]:
        """Work that ends soon, but may read stored files until then; and their digests."""
        if self.sizing and self.sizing.cancelling():
            yield self.sizing, self.spec.digests
        for replica in self.replicas:
            yield from replica.attaching.items()
            if replica.stopping and not replica.ready_at:
                yield replica.life, self.spec.digests

    def pick(self, arrived: float, blocks: Sequence[int] = ()) -> Replica | None:
        """The least busy replica, or one nearly so that has seen more of the prompt's `blocks`.

        A model that yields still serves all who were waiting when it became ready.
        """
        open_ = [r for r in self.replicas if r.serving and (not self.yielding or arrived <= (r.ready_at or 0))]
        if len(open_) < 2:
            return open_[0] if open_ else None
        loads = {each: each.leases.total() for each in open_ if each.node and each.node.answering}
        loads = loads or {each: each.leases.total() for each in open_}
        most = min(loads.values()) + _SLACK
        return min(
            (each for each in loads if loads[each] <= most), key=lambda each: (-each.seen.depth(blocks), loads[each])
        )

    def state(self) -> State:
        if any(replica.serving for replica in self.replicas):
            return "draining" if self.yielding else "ready"
        if self.loading:
            return "loading"
        if self.failure:
            return "failed"
        return "draining" if self.replicas else "unloaded"

    def retire(self) -> None:
        self.resident, self.keep_alive, self.scale = False, None, Scale()
        for replica in self.replicas:
            replica.retiring = True

    def trim(self, wanted: int) -> None:
        """Retire the replicas beyond that number: from the node that has most, and the newest first."""
        staying = [each for each in self.staying if each.ready_at or not each.moving]
        while len(staying) > wanted:
            crowd = Counter(each.node for each in staying)
            last = max(reversed(staying), key=lambda each: (not each.ready_at, crowd[each.node]))
            last.retiring = True
            staying.remove(last)


def _gpus(spec: ModelSpec) -> float:
    """Unless it says, as many as its strategy names."""
    if spec.gpus is not None:
        return spec.gpus
    segments = strategy.parse(spec.strategy) if spec.strategy else []
    return max((each.gpu + 1 for each in segments if each.gpu is not None), default=0)
