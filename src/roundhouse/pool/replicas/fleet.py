"""Decides which models are in memory, and hands out leases on them.

Every change ends in `reconcile`, which looks at the whole state afresh and never awaits. So there is no order of
events to get wrong, and a decision that no longer holds (to evict a model, say) is simply not made again.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping

from roundhouse.core.errors import NoRoom, RoundhouseError, Unavailable, fit_to_show
from roundhouse.core.spec import ModelSpec
from roundhouse.pool.replicas import budget, prefixes
from roundhouse.pool.replicas.cache_growth import CacheGrowth
from roundhouse.pool.replicas.deployment import Demand, Deployment, Replica
from roundhouse.pool.replicas.placement import Placement
from roundhouse.pool.replicas.supervisor import Supervisor
from roundhouse.pool.replicas.tickets import Lease, Loan, Ticket
from roundhouse.store.instance import Instance
from roundhouse.workers.nodes import Node, NodeReservation

_TICK_SECONDS = 0.1
_CROWDED_SECONDS = 30


class Fleet:
    def __init__(self, instance: Instance, supervisor: Supervisor) -> None:
        self.deployments: dict[str, Deployment] = {}
        self.tickets: list[Ticket] = []
        self.placement = Placement(instance, supervisor, self.deployments)
        self.limits, self.cluster = supervisor.limits, supervisor.cluster
        self._instance, self._supervisor = instance, supervisor
        self._growth = CacheGrowth(instance, self.placement, self.deployments)
        self._closed, supervisor.grow = False, self._growth.grow
        supervisor.changed, supervisor.failed = self.reconcile, self._fail
        if self.cluster:
            self.cluster.changed = self.placement.count_nodes
            self.placement.count_nodes()
        self._ticker = asyncio.create_task(self._tick())

    def deployment(self, spec: ModelSpec) -> Deployment:
        if spec.base.version not in self.deployments:
            self.deployments[spec.base.version] = Deployment(spec.base)
        return self.deployments[spec.base.version]

    @contextlib.asynccontextmanager
    async def lend(self, loan: Loan) -> AsyncIterator[list[NodeReservation]]:
        """Gives a reservation on each of the loan's nodes, or none if the memory is on the server's own machine."""
        assert not self.placement.loan, "one at a time"
        self.placement.loan, reservations = loan, list[NodeReservation]()
        try:
            while not loan.nodes:
                self.reconcile()
                free = await loan.granted
                if self.cluster and not loan.nodes:
                    try:
                        reservations = await self.cluster.place(free, loan.need.own_memory, loan.need.gpus, loan.count)
                    except Unavailable:  # other programs hold the room. Meanwhile, models get their turn to be placed
                        self.placement.loan, loan.granted = None, asyncio.Future()
                        await asyncio.sleep(_CROWDED_SECONDS)
                    self.placement.loan, loan.nodes = loan, [reservation.node for reservation in reservations]
            yield reservations
        finally:
            try:
                await asyncio.gather(*(reservation.release() for reservation in reservations))
            finally:
                self.placement.loan = None
                self.reconcile()

    def configure(self, demands: Mapping[Deployment, Demand]) -> None:
        for deployment in self.deployments.values():
            deployment.demand = demands.get(deployment)
        self.reconcile()

    @contextlib.asynccontextmanager
    async def lease(self, ticket: Ticket) -> AsyncIterator[Lease]:
        quiet = False  # whether its end changes nothing else either
        try:
            if not self._joins_others(ticket):
                self.tickets.append(ticket)
                self.reconcile()
            lease = await ticket.result
            if lease.spec.adapter:
                await lease.replica.attach(lease.spec)
            yield lease
        finally:
            if not ticket.result.cancel() and not ticket.result.cancelled() and not ticket.result.exception():
                lease = ticket.result.result()
                lease.replica.leases[lease.spec.version] -= 1
                if not lease.replica.leases[lease.spec.version]:
                    del lease.replica.leases[lease.spec.version]
                lease.replica.bulk -= ticket.bulk
                lease.deployment.last_used = time.monotonic()
                quiet = not (self.tickets or lease.replica.bulk or lease.spec.adapter) and bool(lease.replica.leases)
            if not quiet:
                self.reconcile()

    async def finish_reading(self, digests: set[str] | None) -> None:
        """Before these files, or any, are deleted. A worker may still be loading them when their name is gone."""
        await asyncio.sleep(0)  # for a lease that was just granted
        readers = (reader for deployment in self.deployments.values() for reader in deployment.readers())
        if tasks := [task for task, read in readers if digests is None or not digests.isdisjoint(read)]:
            await asyncio.wait(tasks)

    def _joins_others(self, ticket: Ticket) -> bool:
        """Grant a lease that changes nothing else: nobody waits, and the workers already have such requests."""
        if self.tickets or self._closed or ticket.bulk or ticket.swap or not (spec := ticket.wants()):
            return False
        deployment = self.deployment(spec)
        return all(each.leases and not each.bulk for each in deployment.replicas) and _grant(ticket, spec, deployment)

    async def close(self) -> None:
        self._closed = True
        self._ticker.cancel()
        for ticket in self.tickets:
            self._refuse(ticket, Unavailable("The server is stopping."))
        tasks = []
        for deployment in self.deployments.values():
            if deployment.sizing:
                deployment.sizing.cancel()
                tasks.append(deployment.sizing)
            for replica in deployment.replicas:
                self._supervisor.stop(replica)
                tasks.append(replica.life)
        await asyncio.gather(*tasks, return_exceptions=True)

    def reconcile(self) -> None:
        if self._closed:
            return
        now = time.monotonic()
        for deployment in self.deployments.values():
            deployment.yielding = False
            deployment.evicted_for = None if deployment.serving else deployment.evicted_for
        awaited: set[Deployment] = set()
        room_is_promised = self._growth.make_room(now)  # memory that is being freed belongs to the first who needs it
        for ticket in sorted(self.tickets, key=lambda ticket: ticket.gives_way(now)):
            if (waits_for := self._serve(ticket, now)) and waits_for not in awaited and not waits_for.yielding:
                awaited.add(waits_for)
                room_is_promised |= self._bring_in(waits_for, ticket, awaited, room_is_promised, now)
        self.tickets = [ticket for ticket in self.tickets if not ticket.result.done()]
        for each in list(self.deployments.values()):  # a pinned model whose worker died gets its room back
            if each.pinned and not each.replicas and each not in awaited:
                room_is_promised |= self._bring_in(
                    each, Ticket(each.label, lambda: None), awaited, room_is_promised, now
                )
        self._growth.room_is_promised = room_is_promised
        if (loan := self.placement.loan) and not loan.granted.done() and not self.tickets:
            self.placement.make_room_for(loan, now)
        for deployment in list(self.deployments.values()):
            self._tend(deployment, deployment in awaited, not room_is_promised, now)
        self.placement.shed_excess()
        self.placement.publish()
        self._share_cores()

    def _share_cores(self) -> None:
        busy = defaultdict[Node, list[Replica]](list)
        for replica in (replica for each in self.deployments.values() for replica in each.replicas):
            if replica.node and replica.worker and (replica.leases or not replica.ready_at):
                busy[replica.node].append(replica)
        for node, replicas in busy.items():
            shares = budget.share_cores(node.cores, [each.only_bulk for each in replicas])
            for replica, threads in zip(replicas, shares, strict=True):
                assert replica.worker
                replica.worker.grant(threads)

    def _serve(self, ticket: Ticket, now: float) -> Deployment | None:
        """Grant or refuse the ticket if that can be done now; otherwise return what it waits for, if that is known."""
        if ticket.result.done():
            return None
        try:
            spec = ticket.wants()
            deployment = ticket.deployment = self.deployment(spec) if spec else None
            if spec and deployment and _grant(ticket, spec, deployment):
                return None
            if ticket.callers and deployment and deployment.footprint and not deployment.replicas:
                blocked = {caller for each in self.tickets if not each.result.done() for caller in each.callers}
                staying = (each.claims() for each in self.deployments.values() if each in blocked or each.pinned)
                self.placement.check(deployment, budget.merge([self._instance.others_claims(), *staying]))
            if not ticket.swap and now - ticket.arrived > ticket.patience:
                raise Unavailable(f"The model was not ready within {ticket.patience:g} seconds.")
        except RoundhouseError as error:
            self._refuse(ticket, error)
            return None
        return deployment

    def _bring_in(
        self, deployment: Deployment, ticket: Ticket, awaited: set[Deployment], wait: bool, now: float
    ) -> bool:
        """Take the next step towards loading a model. True if it waits for memory."""
        if deployment.loading or (now < deployment.retry_at and not ticket.swap):
            return False
        deployment.label = ticket.name
        try:
            if deployment.footprint is None and self._supervisor.size(
                deployment, self.placement.suited(deployment.need())
            ):
                return False
            return self.placement.bring_in(deployment, ticket, awaited, wait, now)
        except NoRoom as error:
            deployment.failure = error
            self._fail(deployment, error)
            return False

    def _tend(self, deployment: Deployment, awaited: bool, may_grow: bool, now: float) -> None:
        """Bring a model's replicas to the number that is wanted of it."""
        demand, rolling, leases = deployment.demand, deployment.ceiling is not None, deployment.leases
        if not awaited and not leases:
            expired = now - deployment.last_used > deployment.idle_timeout
            kept = demand or rolling or deployment.scopes or now < deployment.kept_until
            if not kept or (not deployment.loading and (deployment.yielding or expired)):
                deployment.retire()
        waiting = sum(ticket.deployment is deployment for ticket in self.tickets)
        wanted = deployment.scale.update(demand.bounds, leases + waiting, now) if demand else 1
        if deployment.ceiling is not None:
            wanted = max(bool(awaited), min(wanted, deployment.ceiling) if demand else deployment.ceiling)
        deployment.trim(wanted)
        grows = demand and deployment.resident and deployment.footprint and not deployment.yielding
        if grows and may_grow and now >= deployment.retry_at:
            if len(deployment.staying) < wanted:
                self._grow(deployment, awaited)
            elif wanted > 1 and not rolling and len(deployment.serving) == len(deployment.replicas):
                self.placement.spread(deployment)
        for replica in deployment.replicas:
            if replica.retiring and not replica.leases:
                self._supervisor.stop(replica)
            elif replica.adapters and not rolling:
                replica.detach(demand.versions if demand else set())
        if demand or rolling or waiting or deployment.replicas:
            return
        if not deployment.sizing:
            del self.deployments[deployment.spec.version]
        elif not deployment.sizing.cancelling():
            deployment.sizing.cancel()

    def _grow(self, deployment: Deployment, awaited: bool) -> None:
        if self.placement.start_if_it_fits(deployment) or deployment.replicas or deployment.pinned or awaited:
            return
        if not self.placement.free_for(deployment.need()):  # its room went while it was down; a request brings it back
            deployment.retire()
            deployment.failure = None

    def _fail(self, deployment: Deployment, error: RoundhouseError) -> None:
        if not deployment.serving:
            for ticket in self.tickets:
                if ticket.deployment is deployment:
                    self._refuse(ticket, error)

    def _refuse(self, ticket: Ticket, error: RoundhouseError) -> None:
        if not ticket.result.done():
            ticket.result.set_exception(type(error)(error.message, error.field))

    async def _tick(self) -> None:
        """Time alone ends back-offs and idle timeouts."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                self.reconcile()
            except Exception as error:  # the next tick tries again
                fit_to_show(error)


def _grant(ticket: Ticket, spec: ModelSpec, deployment: Deployment) -> bool:
    several = deployment.demand and deployment.demand.bounds.most > 1 and deployment.serving
    blocks = prefixes.blocks_of(ticket.request, spec.version) if several and ticket.request else []
    if not (replica := deployment.pick(ticket.arrived, blocks)):
        return False
    replica.seen.add(blocks)
    replica.leases[spec.version] += 1
    replica.bulk += ticket.bulk
    ticket.result.set_result(Lease(spec, deployment, replica))
    return True
