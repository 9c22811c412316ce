"""Takes a name to its next record: loads what will serve, writes the record down, and unloads what is left."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace

from roundhouse.core import callers
from roundhouse.core.engine import purposes
from roundhouse.core.errors import (
    Cancelled,
    InvalidRequest,
    OtherKind,
    RoundhouseError,
)
from roundhouse.core.events import ModelInfo
from roundhouse.core.spec import ModelSpec
from roundhouse.pool.names.history import entry_for, with_chosen_strategy
from roundhouse.pool.names.name import Name
from roundhouse.pool.names.rolling import rolling
from roundhouse.pool.replicas.deployment import Demand, Deployment
from roundhouse.pool.replicas.fleet import Fleet
from roundhouse.pool.replicas.tickets import Ticket
from roundhouse.pool.telemetry.metrics import Metrics
from roundhouse.store.files import blobs
from roundhouse.store.files.holds import Hold
from roundhouse.store.instance import Instance, NameRecord, Version

log = logging.getLogger(__name__)

OWN_DEVICES = ("module", "pipeline", "external")

Provide = Callable[[Name, ModelSpec, ModelInfo | None], Awaitable[None]]
"""Brings what a loaded version needs before it serves."""


class Swaps:
    def __init__(
        self,
        instance: Instance,
        fleet: Fleet,
        metrics: Metrics,
        names: Mapping[str, Name],
        provide: Provide,
        idle_timeout: float,
    ) -> None:
        self._instance, self._fleet, self._metrics, self._names = instance, fleet, metrics, names
        self._provide, self._idle_timeout = provide, idle_timeout

    def has_workers(self, spec: ModelSpec) -> bool:
        return bool(self._fleet.deployment(spec).replicas)

    def is_loaded(self, name: Name) -> bool:
        return any(self._fleet.deployment(each.spec).resident for each in name.serving)

    async def record(self, name: Name, record: NameRecord) -> None:
        adapter = record.versions[-1].spec.adapter or {}
        await asyncio.to_thread(blobs.sync, self._instance.database.home, adapter.values())
        await self.commit(name, record)

    async def swap(self, name: Name, record: NameRecord, tasks: Sequence[str] = ()) -> None:
        """Load and warm the record's last version, then flip to it. What it replaces drains by itself."""
        spec, before = record.versions[-1].spec, name.serving
        were_loaded = [each for each in before if self._fleet.deployment(each.spec).resident]
        is_new = not before or before[-1].spec != spec
        name.incoming = spec
        try:
            with Hold(self._instance.database) as hold:
                await hold.database.write(hold.keep, spec.digests)
                async with rolling(self._fleet, name, spec, record.split), contextlib.AsyncExitStack() as held:
                    async with name.cancellable():
                        ticket = Ticket(name.name, lambda: spec, swap=True)
                        lease = await held.enter_async_context(self._fleet.lease(ticket))
                    if (info := lease.deployment.info) and tasks and not {*tasks} & {*info.tasks}:
                        raise OtherKind(
                            f"That model is for {purposes(info.tasks)}, not for {purposes(tasks)}.", "tasks"
                        )
                    await self._provide(name, spec, info)
                    name.check_wanted()
                    if info and info.details.get("ports"):  # only a loaded pipeline says which they are
                        record = replace(record, settings={**record.settings, "pinned": True})
                    await self.record(name, _note_strategy(name, record, spec, info))
        except Exception as error:
            self._metrics.swaps.labels(name.name, "failed").inc(not isinstance(error, Cancelled))
            for version in were_loaded:  # it may have been unloaded to make room
                with contextlib.suppress(RoundhouseError):
                    await self._touch(name, version.spec)
            raise
        finally:
            name.incoming = None
        name.error, name.has_served = None, True
        if is_new:
            self._metrics.swaps.labels(name.name, "ok").inc()
            log.info("Serving", extra={"model": name.name, "version": spec.version})
        while lease.deployment.loading:  # noqa: ASYNC110 (its further replicas may load, fail or be evicted)
            await asyncio.sleep(0.02)

    async def load(self, name: Name) -> None:
        if not name.record:
            raise InvalidRequest(f"{name.name} has no version yet. Give it a source.", "name")
        for version in name.serving:
            await self._provide(name, version.spec, info := await self._touch(name, version.spec))
            await self.commit(name, _note_strategy(name, name.record, version.spec, info))
        name.error, name.has_served = None, True

    async def _touch(self, name: Name, spec: ModelSpec) -> ModelInfo | None:
        async with self._fleet.lease(Ticket(name.name, lambda: spec, swap=True)) as lease:
            return lease.deployment.info

    async def drain(self, name: Name, versions: tuple[Version, ...]) -> None:
        """Unload these versions. A base stays for other names if only an adapter goes.

        Of a name that was removed, all stays that another name serves.
        """
        lives = []
        for version in versions:
            deployment = self._fleet.deployment(version.spec)
            others = deployment.demand.names - {name.name} if deployment.demand else set()
            if deployment.demand and not name.record and version.spec.version in deployment.demand.versions:
                continue
            if others and (version.spec.adapter or not name.record):
                for replica in deployment.replicas:
                    replica.detach(replica.adapters.keys() - {version.spec.version})
            else:
                deployment.retire()
                deployment.failure = None
                lives += [replica.life for replica in deployment.replicas]
        self._fleet.reconcile()
        if lives:
            await asyncio.wait(lives)

    async def commit(self, name: Name, record: NameRecord | None) -> None:
        """On disk first, so that whatever a client has seen comes back after a crash."""
        if record != (old := name.record):
            entry = entry_for(old, record, callers.current.get().key, name.reason)
            await self._instance.database.write(self._instance.write_name, name.name, record, entry)
            before, after = ({each.spec.version for each in one.kept} if one else set() for one in (old, record))
            for version in before - after:
                self._metrics.forget(name.name, version)
        name.record = record
        self.configure()

    def configure(self) -> None:
        demands: dict[Deployment, Demand] = {}
        for name in self._names.values():
            settings = name.settings
            timeout = self._idle_timeout if settings.idle_timeout is None else settings.idle_timeout
            if not settings.workers and settings.idle_timeout is None:
                timeout = settings.cooldown
            for version in name.serving:
                demand = demands.setdefault(self._fleet.deployment(version.spec), Demand())
                demand.names.add(name.name)
                demand.versions.add(version.spec.version)
                demand.bounds.widen(settings)
                demand.idle_timeout = max(demand.idle_timeout, timeout or math.inf)
                if settings.pinned:
                    demand.pinned_by.add(name.name)
        self._fleet.configure(demands)


def _note_strategy(name: Name, record: NameRecord, spec: ModelSpec, info: ModelInfo | None) -> NameRecord:
    """A version that names no strategy follows the machine, which may change its answers. So that is recorded."""
    if not info or spec.strategy or spec.engine in OWN_DEVICES:
        return record
    record = with_chosen_strategy(record, spec, info.strategy)
    for first in {each.chosen_strategy for each in record.versions if each.spec == spec} - {info.strategy}:
        log.warning("%s first ran as %s, and now runs as %s: %s", name.name, first, info.strategy, info.reason)
    return record
