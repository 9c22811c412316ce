"""Carries out the fleet's decisions: sizes models, and sees each replica through from start to exit."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from roundhouse.core.errors import NodeLost, RoundhouseError, Unavailable, fit_to_show
from roundhouse.core.events import Footprint
from roundhouse.core.system import logs, machine
from roundhouse.pool.replicas.deployment import Deployment, Replica
from roundhouse.pool.telemetry.metrics import Metrics
from roundhouse.store.files import packed
from roundhouse.store.home import Home
from roundhouse.workers.nodes import Cluster, Here, Node, Reservation
from roundhouse.workers.process import Forwarder, Worker

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30.0  # seconds before a restart, doubling with each failure in a row
_STABLE_SECONDS = 60  # a worker that lived this long ends a run of failures
_TRIES = 3  # deaths in a row that waiting requests sit through


class Supervisor:
    def __init__(
        self,
        home: Home,
        limits: dict[str, int],
        hang_timeout: float,
        call: Forwarder,
        metrics: Metrics,
        cores: int,
        cluster: Cluster | None = None,
    ) -> None:
        self._home, self._hang_timeout, self._call, self._metrics = home, hang_timeout, call, metrics
        self.limits, self.cluster, self.here = limits, cluster, Node.local(cores, limits["ram"])
        self._sizing = asyncio.Semaphore(2)  # these processes are small, but no budget covers them yet
        self.changed: Callable[[], None]
        self.failed: Callable[[Deployment, RoundhouseError], None]
        self.grow: Callable[[Deployment, Replica, int, bool], bool]

    def size(self, deployment: Deployment, nodes: Sequence[Node]) -> bool:
        """Find its footprint here, where its files are. False if only one of its `nodes` can, as a replica would."""
        own = {resource: size for resource, size in self.limits.items() if "@" not in resource}
        deployment.budget = own | {"ram": nodes[0].memory}
        if nodes[0].id and (deployment.gpus or deployment.spec.labels):
            return False

        def ended(task: asyncio.Task[None]) -> None:
            if task.cancelled():  # perhaps before its turn
                deployment.sizing = None if deployment.sizing is task else deployment.sizing
                self.changed()

        deployment.sizing_began = time.monotonic()
        deployment.sizing = _for_no_request(self._size(deployment, nodes[0]))
        deployment.sizing.add_done_callback(ended)
        return True

    def start(self, deployment: Deployment, among: Sequence[Node]) -> None:
        taken = {each.number for each in deployment.replicas if not each.stopping}
        replica = Replica(deployment.sized_as, min(set(range(len(taken) + 1)) - taken), deployment.gpus)
        if among[0] is self.here:
            replica.node, replica.worker, deployment.spare = self.here, deployment.spare, None
            replica.began = deployment.sizing_began if replica.worker else replica.began
        deployment.resident = True
        deployment.replicas.append(replica)
        replica.life = _for_no_request(self._live(deployment, replica, among))

    def stop(self, replica: Replica) -> None:
        if not replica.stopping:
            replica.retiring = replica.stopping = True
            # Later, because a task that is cancelled before its first turn never runs its clean-up.
            asyncio.get_running_loop().call_soon(replica.life.cancel)

    def drop_caches(self, replica: Replica) -> None:
        def ended(_: object) -> None:
            replica.dropping = None
            self.changed()

        if not replica.dropping:
            replica.dropping = asyncio.create_task(replica.drop_caches())
            replica.dropping.add_done_callback(ended)

    async def _plan(self, deployment: Deployment, node: Node, reservation: Reservation, replica: int = 0) -> Worker:
        assert deployment.budget
        return await Worker.plan(
            *(deployment.spec, self._home, deployment.budget, self._call, self._hang_timeout, replica, node.cores),
            reservation=reservation,
            report=lambda progress: setattr(deployment, "progress", progress),
        )

    async def _size(self, deployment: Deployment, node: Node) -> None:
        async with self._sizing:
            try:
                reservation = Here(self._home, {"CUDA_VISIBLE_DEVICES": ""} if node.id else {})
                deployment.spare = worker = await self._plan(deployment, node, reservation)
                deployment.footprint = worker.footprint
                for gpu, capacity in worker.footprint.capacity.items():
                    self.limits.setdefault(gpu, machine.default_budget(capacity))
            except Exception as error:
                self._note_failure(deployment, fit_to_show(error))
            finally:
                deployment.sizing = None
            self.changed()
            if spare := deployment.spare:  # it must wait for memory, or goes to a node
                deployment.spare = None
                await spare.stop()

    async def _launch(self, deployment: Deployment, replica: Replica, among: Sequence[Node]) -> Worker:
        reservation: Reservation = Here(self._home)
        if self.cluster and not replica.node:
            [placed] = await self.cluster.place(among, deployment.need().own_memory, deployment.gpus)
            reservation, replica.node = placed, placed.node
            self.changed()
        assert replica.node
        return await self._plan(deployment, replica.node, reservation, replica.number)

    async def _live(self, deployment: Deployment, replica: Replica, among: Sequence[Node]) -> None:
        began, only_sizes = time.monotonic(), deployment.footprint is None
        error: RoundhouseError | None = None
        try:
            worker = replica.worker = replica.worker or await self._launch(deployment, replica, among)
            if only_sizes:
                deployment.footprint = worker.footprint
                return
            packed.note(self._home, deployment.spec.version, worker.footprint.shared)
            worker.grow = partial(self.grow, deployment, replica)
            self.changed()
            await worker.load(lambda progress: setattr(deployment, "progress", progress))
            replica.footprint = _measured(worker, at_least_estimate=replica.node is not self.here)
            deployment.info, deployment.progress, deployment.failure = worker.info, None, None
            replica.ready_at = deployment.last_used = time.monotonic()
            self._metrics.loaded(deployment.label, replica.ready_at - began)
            facts = {"pid": worker.pid, "seconds": round(replica.ready_at - began, 2)}
            log.info("Loaded", extra=_about(deployment, replica) | facts)
            self.changed()
            error = await asyncio.shield(worker.exited)
            self._metrics.crashes.labels(deployment.label).inc()
            if time.monotonic() - replica.ready_at > _STABLE_SECONDS:
                deployment.failures = 0
        except Exception as failure:
            error = fit_to_show(failure)
            self._metrics.loads.labels(deployment.label, "failed").inc()
        finally:
            asked, replica.retiring, replica.stopping = replica.stopping, True, True
            try:
                if replica.worker:
                    await replica.worker.stop()
            finally:
                deployment.replicas.remove(replica)
                deployment.progress = None
                if isinstance(error, NodeLost) and replica.ready_at:  # not the model's fault, so no back-off
                    log.error("%s", error.message, extra=_about(deployment, replica))
                elif error and not asked:
                    self._note_failure(deployment, error)
                elif other := deployment.evicted_for:
                    deployment.evicted_for = None
                    message = "Unloaded to make room for %s: the memory budget does not hold both"
                    log.warning(message, other, extra=_about(deployment, replica))
                elif not only_sizes:
                    log.info("Unloaded", extra=_about(deployment, replica))
                self.changed()

    def _note_failure(self, deployment: Deployment, error: RoundhouseError) -> None:
        """A worker that died is restarted. A model that refused to load is tried again only when asked for."""
        delay = min(_LONGEST_DELAY, _FIRST_DELAY * 2 ** min(deployment.failures, 20))
        deployment.failure, deployment.retry_at = error, time.monotonic() + delay
        deployment.failures += 1
        died = isinstance(error, Unavailable)
        facts = {"restart_in": delay if died else None, "cause": error.details.get("unexpected")}  # not of a request
        log.error("%s", error.message, extra={"model": deployment.label} | facts)
        if not died and not deployment.serving:
            deployment.resident, deployment.failures = False, 0
        if not died or deployment.failures >= _TRIES:
            self.failed(deployment, error)


def _for_no_request(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A worker outlives the request that started it, whose id must not be on its later lines in the log."""
    (context := contextvars.copy_context()).run(logs.request_id.set, None)
    return asyncio.create_task(work, context=context)


def _about(deployment: Deployment, replica: Replica) -> dict[str, object]:
    return {"model": deployment.label, **({"node": replica.node.name} if replica.node and replica.node.id else {})}


def _measured(worker: Worker, *, at_least_estimate: bool) -> Footprint:
    """What Ray has set aside cannot be given back, so on a node it stays charged."""
    estimate = worker.footprint.private.get("ram", 0)
    ram = max(worker.private_memory or estimate, estimate if at_least_estimate else 0)
    return replace(worker.footprint, private={**worker.footprint.private, **worker.info.gpu_memory, "ram": ram})
