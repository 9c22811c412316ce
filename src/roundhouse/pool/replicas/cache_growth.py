"""Workers' calls for more memory as their caches fill.

What is free is granted. Others give way only for a sequence that does not fit otherwise, which then counts as starved.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from roundhouse.core.errors import NoRoom
from roundhouse.core.formats.sizes import show_size
from roundhouse.pool.replicas import budget
from roundhouse.pool.replicas.budget import Need
from roundhouse.pool.replicas.deployment import Deployment, Replica
from roundhouse.pool.replicas.placement import Placement
from roundhouse.store.instance import Claims, Instance

_STALE_SECONDS = 60  # a model that has been idle for so long gives its caches to one that is at work
_STARVED_SECONDS = 2  # a starved worker asks many times a second, so after this its request has ended


@dataclass(frozen=True)
class _Starved:
    deployment: Deployment
    need: Need
    until: float


class CacheGrowth:
    def __init__(self, instance: Instance, placement: Placement, deployments: Mapping[str, Deployment]) -> None:
        self._instance, self._placement, self._deployments = instance, placement, deployments
        self._starved: dict[Replica, _Starved] = {}  # the first to ask first
        self.room_is_promised = False  # to a model that waits to be loaded

    def grow(self, deployment: Deployment, replica: Replica, size: int, needed: bool) -> bool:
        assert replica.node
        placement, need, now = self._placement, Need({f"{replica.id} more": ("ram", size)}), time.monotonic()
        is_next = next(iter(self._starved), replica) is replica and (needed or not self.room_is_promised)
        if is_next and placement.fitting(need, [replica.node], placement.claims(), self._instance.others_claims()):
            self._starved.pop(replica, None)
            replica.grown += size
            placement.publish()
            return True
        if not needed:
            placement.drop_caches(need, [replica.node], lambda each: now - each.last_used > _STALE_SECONDS)
        elif placement.fitting(need, [replica.node], self._fixed(deployment, replica)):
            self._starved[replica] = _Starved(deployment, need, now + _STARVED_SECONDS)
        else:
            self._starved.pop(replica, None)
            raise NoRoom(
                f"The request needs {show_size(size)} more for its KV cache, but pinned models, other servers or other "
                "long requests hold the rest of the memory budget. Try again, shorten it, or raise --memory."
            )
        return False

    def make_room(self, now: float) -> bool:
        """For the first that is starved, if any is."""
        self._starved = {each: own for each, own in self._starved.items() if now < own.until and not each.stopping}
        for replica, starved in self._starved.items():
            assert replica.node
            self._placement.clear(starved.need, [replica.node], self._spared(starved.deployment), starved.deployment)
            return True
        return False

    def _spared(self, asking: Deployment) -> list[Deployment]:
        return [each for each in self._deployments.values() if each is asking or each.pinned or each.calling]

    def _fixed(self, deployment: Deployment, replica: Replica) -> Claims:
        """One that was starved earlier cannot finish before it has its memory, and so cannot give way."""
        claims = [self._instance.others_claims(), deployment.claims(grown=True)]
        for other, starved in self._starved.items():
            if other is replica:
                break
            assert other.node
            claims += [starved.deployment.claims(grown=True), starved.need.on(other.node.id)]
        return budget.merge([*claims, *(each.claims() for each in self._spared(deployment))])
