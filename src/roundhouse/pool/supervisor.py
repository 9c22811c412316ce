"""Carries out the fleet's decisions: sizes models, and sees each replica through from start to exit."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from roundhouse.core import machine
from roundhouse.core.errors import RoundhouseError, Unavailable, fit_to_show
from roundhouse.core.events import Footprint
from roundhouse.pool.deployment import Deployment, Replica
from roundhouse.pool.metrics import Metrics
from roundhouse.store.home import Home
from roundhouse.workers.process import Caller, Worker

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30.0  # seconds before a restart, doubling with each failure in a row
_STABLE_SECONDS = 60  # a worker that lived this long ends a run of failures
_TRIES = 3  # deaths in a row that waiting requests sit through


class Supervisor:
    def __init__(
        self, home: Home, limits: dict[str, int], hang_timeout: float, call: Caller, metrics: Metrics, cores: int
    ) -> None:
        self._home, self._limits, self._hang_timeout = home, limits, hang_timeout
        self._call, self._metrics, self._cores = call, metrics, cores
        self._sizing = asyncio.Semaphore(2)  # these processes are small, but no budget covers them yet
        self.changed: Callable[[], None]
        self.failed: Callable[[Deployment, RoundhouseError], None]

    def size(self, deployment: Deployment) -> None:
        deployment.sizing = asyncio.create_task(self._size(deployment))

    def start(self, deployment: Deployment) -> None:
        assert deployment.footprint
        taken = {each.number for each in deployment.replicas if not each.stopping}
        replica = Replica(deployment.footprint, min(set(range(len(taken) + 1)) - taken))
        replica.worker, deployment.spare, deployment.resident = deployment.spare, None, True
        deployment.replicas.append(replica)
        replica.life = asyncio.create_task(self._live(deployment, replica))

    def stop(self, replica: Replica) -> None:
        if not replica.stopping:
            replica.retiring = replica.stopping = True
            # Later, because a task that is cancelled before its first turn never runs its clean-up.
            asyncio.get_running_loop().call_soon(replica.life.cancel)

    async def _plan(self, deployment: Deployment, replica: int = 0) -> Worker:
        return await Worker.plan(
            deployment.spec, self._home, self._limits, self._call, self._hang_timeout, replica, self._cores
        )

    async def _size(self, deployment: Deployment) -> None:
        async with self._sizing:
            try:
                deployment.spare = worker = await self._plan(deployment)
                deployment.footprint = worker.footprint
                for gpu, capacity in worker.footprint.capacity.items():
                    self._limits.setdefault(gpu, machine.default_budget(capacity))
            except Exception as error:
                self._note_failure(deployment, fit_to_show(error))
            finally:
                deployment.sizing = None
            self.changed()
            if spare := deployment.spare:  # it must wait for memory
                deployment.spare = None
                await spare.stop()

    async def _live(self, deployment: Deployment, replica: Replica) -> None:
        began = time.monotonic()
        error: RoundhouseError | None = None
        try:
            worker = replica.worker = replica.worker or await self._plan(deployment, replica.number)
            self.changed()
            await worker.load(lambda progress: setattr(deployment, "progress", progress))
            replica.footprint = _measured(worker)
            deployment.info, deployment.progress, deployment.failure = worker.info, None, None
            replica.ready_at = deployment.last_used = time.monotonic()
            self._metrics.loaded(deployment.label, replica.ready_at - began)
            facts = {"model": deployment.label, "pid": worker.pid, "seconds": round(replica.ready_at - began, 2)}
            log.info("Loaded", extra=facts)
            self.changed()
            error = Unavailable(await asyncio.shield(worker.exited))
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
                if error and not asked:
                    self._note_failure(deployment, error)
                else:
                    log.info("Unloaded", extra={"model": deployment.label})
                self.changed()

    def _note_failure(self, deployment: Deployment, error: RoundhouseError) -> None:
        """A worker that died is restarted. A model that refused to load is tried again only when asked for."""
        delay = min(_LONGEST_DELAY, _FIRST_DELAY * 2 ** min(deployment.failures, 20))
        deployment.failure, deployment.retry_at = error, time.monotonic() + delay
        deployment.failures += 1
        died = isinstance(error, Unavailable)
        log.error("%s", error.message, extra={"model": deployment.label} | ({"restart_in": delay} if died else {}))
        if not died and not any(replica.serving for replica in deployment.replicas):
            deployment.resident, deployment.failures = False, 0
        if not died or deployment.failures >= _TRIES:
            self.failed(deployment, error)


def _measured(worker: Worker) -> Footprint:
    estimate = worker.footprint
    ram = worker.private_memory() or estimate.private.get("ram", 0)
    return replace(estimate, private={**estimate.private, **worker.info.gpu_memory, "ram": ram})
