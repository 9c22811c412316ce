"""A swap of a name that has several replicas: one new replica at a time, and for each an old one retires."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from roundhouse.core.spec import ModelSpec
from roundhouse.pool.names.name import Name
from roundhouse.pool.replicas.deployment import Deployment
from roundhouse.pool.replicas.fleet import Fleet


@contextlib.asynccontextmanager
async def rolling(fleet: Fleet, name: Name, spec: ModelSpec, split: float | None) -> AsyncIterator[None]:
    """The block starts the first replica of `spec` and records it. Then the others follow.

    Meanwhile each version gets requests in proportion to its replicas. There is nothing to roll if the old workers
    stay (for a split, an adapter or another name), or if the new ones are there already.
    """
    before = name.serving[0].spec if len(name.serving) == 1 and split is None else spec
    old, new = fleet.deployment(before), fleet.deployment(spec)
    if len(old.serving) < 2 or new.staying or new.demand or not old.demand or old.demand.names != {name.name}:
        yield
        return
    count = len(old.serving)
    old.ceiling, new.ceiling = count, 1
    name.outgoing = before, lambda: len(old.serving) / max(1, len(old.serving) + len(new.serving))
    try:
        yield
        new.scale.hold(count, time.monotonic())
        # A further change does not wait for this one: it may be the rollback.
        while old.serving and new.resident and not new.failure and name.changes == 1:
            _step(fleet, old, new)
            await asyncio.sleep(0.02)
    finally:
        old.ceiling = new.ceiling = name.outgoing = None
        fleet.reconcile()


def _step(fleet: Fleet, old: Deployment, new: Deployment) -> None:
    ready, left = len(new.serving), len(old.serving)
    settled = len(old.replicas) == left and not new.loading
    stuck = settled and not fleet.placement.free_for(new.need())  # so an old replica must go first
    old.ceiling, new.ceiling = max(0, min(left - stuck, new.scale.count - ready)), ready + 1
    fleet.reconcile()
