"""Decides which models are in memory, and hands out leases on them.

Every change ends in `reconcile`, which looks at the whole state afresh and never awaits. So there is no order of
events to get wrong, and a decision that no longer holds (to evict a model, say) is simply not made again.
"""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import AsyncIterator, Mapping

from roundhouse.core.errors import NoRoom, RoundhouseError, Unavailable, fit_to_show
from roundhouse.core.spec import ModelSpec
from roundhouse.pool import budget
from roundhouse.pool.deployment import Demand, Deployment
from roundhouse.pool.supervisor import Supervisor
from roundhouse.pool.tickets import Lease, Loan, Ticket
from roundhouse.store.instance import Claims, Instance

_TICK_SECONDS = 0.1


class Fleet:
    def __init__(self, instance: Instance, supervisor: Supervisor, memory: dict[str, int], cores: int) -> None:
        self.limits, self._cores = memory, cores
        self.deployments: dict[str, Deployment] = {}
        self.tickets: list[Ticket] = []
        self._instance, self._supervisor = instance, supervisor
        self._reserved: Claims = {}
        self._loan: Loan | None = None
        self._closed = False
        supervisor.changed, supervisor.failed = self.reconcile, self._fail
        self._ticker = asyncio.create_task(self._tick())

    def deployment(self, spec: ModelSpec) -> Deployment:
        if spec.base.version not in self.deployments:
            self.deployments[spec.base.version] = Deployment(spec.base)
        return self.deployments[spec.base.version]

    def claims(self) -> Claims:
        replicas = (replica.claims() for each in self.deployments.values() for replica in each.replicas)
        return budget.merge([*replicas, self._lent()])

    @contextlib.asynccontextmanager
    async def lend(self, loan: Loan) -> AsyncIterator[None]:
        assert not self._loan, "one at a time"
        self._loan = loan
        try:
            self.reconcile()
            await loan.granted
            yield
        finally:
            self._loan = None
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

    def _joins_others(self, ticket: Ticket) -> bool:
        """Grant a lease that changes nothing else: nobody waits, and its worker is busy with such requests already."""
        if self.tickets or self._closed or ticket.bulk or ticket.swap or not (spec := ticket.wants()):
            return False
        replica = (deployment := self.deployment(spec)).pick(ticket.arrived)
        if not replica or not replica.leases or replica.bulk:
            return False
        replica.leases[spec.version] += 1
        ticket.result.set_result(Lease(spec, deployment, replica))
        return True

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
        awaited: set[Deployment] = set()
        room_is_promised = False  # memory that is being freed belongs to the first who needs it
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
        if self._loan and not self._loan.granted.done() and not self.tickets:
            self._make_room_for(self._loan, now)
        for deployment in list(self.deployments.values()):
            self._tend(deployment, deployment in awaited, not room_is_promised, now)
        self._shed_excess()
        self._publish()
        replicas = (replica for each in self.deployments.values() for replica in each.replicas)
        busy = [
            (each.worker, each.only_bulk) for each in replicas if each.worker and (each.leases or not each.ready_at)
        ]
        for (worker, _), threads in zip(busy, budget.share_cores(self._cores, [bulk for _, bulk in busy]), strict=True):
            worker.grant(threads)

    def _serve(self, ticket: Ticket, now: float) -> Deployment | None:
        """Grant or refuse the ticket if that can be done now; otherwise return what it waits for, if that is known."""
        if ticket.result.done():
            return None
        try:
            spec = ticket.wants()
        except RoundhouseError as error:
            self._refuse(ticket, error)
            return None
        deployment = ticket.deployment = self.deployment(spec) if spec else None
        if spec and deployment and (replica := deployment.pick(ticket.arrived)):
            replica.leases[spec.version] += 1
            replica.bulk += ticket.bulk
            ticket.result.set_result(Lease(spec, deployment, replica))
            return None
        if ticket.callers and deployment and deployment.footprint and not deployment.replicas:
            blocked = {caller for each in self.tickets if not each.result.done() for caller in each.callers}
            staying = (each.claims() for each in self.deployments.values() if each in blocked or each.pinned)
            callers = budget.merge([self._instance.others_claims(), *staying])
            if budget.short_of(self.limits, budget.claims_of(deployment.footprint, "new"), callers):
                self._refuse(ticket, NoRoom(budget.explain(self.limits, deployment.footprint, callers)))
                return None
        if not ticket.swap and now - ticket.arrived > ticket.patience:
            self._refuse(ticket, Unavailable(f"The model was not ready within {ticket.patience:g} seconds."))
            return None
        return deployment

    def _bring_in(
        self, deployment: Deployment, ticket: Ticket, awaited: set[Deployment], wait: bool, now: float
    ) -> bool:
        """Take the next step towards loading a model. True if it waits for memory."""
        if deployment.loading or (now < deployment.retry_at and not ticket.swap):
            return False
        deployment.label = ticket.name
        if deployment.footprint is None:
            self._supervisor.size(deployment)
            return False
        need = budget.claims_of(deployment.footprint, "new")
        loaded = [each for each in self.deployments.values() if each.replicas]
        own = {ticket.name}  # a name's versions may displace each other even if it is pinned
        pinned = [each for each in loaded if each.pinned and each.demand and each.demand.pinned_by - own]
        fixed = budget.merge([self._instance.others_claims(), *(each.claims() for each in pinned)])
        if budget.short_of(self.limits, need, fixed):
            deployment.failure = NoRoom(budget.explain(self.limits, deployment.footprint, fixed))
            self._fail(deployment, deployment.failure)
            return False
        if wait or self._start_if_it_fits(deployment):
            return wait

        def spared(each: Deployment) -> bool:
            return (
                each in pinned
                or each.calling
                or (each in awaited and each is not deployment)
                or (ticket.gives_way(now) and each.leases > 0)
            )

        def last_to_go(each: Deployment) -> tuple[bool, bool, bool, float]:
            replaced = bool(each.demand and each.demand.names == own)
            return each.resident, each.leases > 0, not replaced, each.last_used

        # A busy pipeline goes only if it must, and then first: until it has drained, its models may come and go.
        callers = [each for each in loaded if each.calling and each not in pinned]
        if callers and budget.short_of(self.limits, need, fixed, *(each.claims() for each in callers)):
            for each in callers:
                each.yielding |= each not in ticket.callers and not ticket.gives_way(now)
            awaited.discard(deployment)
            return False
        fixed = budget.merge([fixed, *(each.claims() for each in loaded if spared(each))])
        candidates = [(each, each.claims()) for each in sorted(loaded, key=last_to_go) if not spared(each)]
        victims = budget.victims(self.limits, need, budget.merge([fixed, self._lent()]), candidates)
        if self._loan and self._lent() and (victims is None or any(each.leases for each in victims)):
            self._loan.recalled.set()
            return True
        for victim in victims or ():
            victim.yielding = victim is not deployment
        return True

    def _lent(self) -> Claims:
        return self._loan.claims if self._loan and self._loan.granted.done() else {}

    def _make_room_for(self, loan: Loan, now: float) -> None:
        others, loaded = self._instance.others_claims(), [each for each in self.deployments.values() if each.replicas]
        if not budget.short_of(self.limits, loan.claims, self.claims(), others):
            loan.granted.set_result(None)
            return
        idle = [each for each in loaded if each.idle and now - each.last_used >= loan.idle_seconds]
        fixed = budget.merge([others, *(each.claims() for each in loaded if each not in idle)])
        candidates = [(each, each.claims()) for each in sorted(idle, key=lambda each: each.last_used)]
        for victim in budget.victims(self.limits, loan.claims, fixed, candidates) or ():
            victim.retire()

    def _start_if_it_fits(self, deployment: Deployment) -> bool:
        assert deployment.footprint
        need = budget.claims_of(deployment.footprint, "new")
        if budget.short_of(self.limits, need, self.claims(), self._instance.others_claims()):
            return False
        with self._instance.database.transaction(durable=False):  # another server may be about to take the same memory
            if budget.short_of(self.limits, need, self.claims(), self._instance.others_claims()):
                return False
            self._supervisor.start(deployment)
            self._reserved = self.claims()
            self._instance.reserve(self._reserved)
        return True

    def _tend(self, deployment: Deployment, awaited: bool, may_grow: bool, now: float) -> None:
        """Bring a model's replicas to the number that is wanted of it."""
        demand = deployment.demand
        if not awaited and not deployment.leases:
            expired = now - deployment.last_used > deployment.idle_timeout
            wanted_ = demand or deployment.scopes or now < deployment.kept_until
            if not wanted_ or (not deployment.loading and (deployment.yielding or expired)):
                deployment.retire()
        staying = [replica for replica in deployment.replicas if not replica.retiring]
        wanted = demand.workers if demand else 1
        for replica in staying[wanted:]:
            replica.retiring = True
        lacking = demand and deployment.resident and len(staying) < wanted and not deployment.yielding
        if lacking and may_grow and now >= deployment.retry_at and deployment.footprint:
            started = self._start_if_it_fits(deployment)
            if not (started or deployment.replicas or deployment.pinned or awaited):
                deployment.retire()  # another model took its room while it was down; a request brings it back
                deployment.failure = None
        for replica in deployment.replicas:
            if replica.retiring and not replica.leases:
                self._supervisor.stop(replica)
            elif replica.adapters:
                replica.detach(demand.versions if demand else set())
        needed = (
            demand or deployment.replicas or deployment.sizing or any(t.deployment is deployment for t in self.tickets)
        )
        if not needed:
            del self.deployments[deployment.spec.version]

    def _shed_excess(self) -> None:
        """Adapters and measurements can take the total past the budget after the fact. Then idle things go."""
        staying = {each: each.claims() for each in self.deployments.values() if each.resident}
        if not budget.short_of(self.limits, budget.merge(staying.values())):
            return
        idle = [each for each in staying if each.idle]
        if idle and len(staying) > 1:
            min(idle, key=lambda each: each.last_used).retire()
            return
        for deployment in staying:
            for replica in deployment.replicas:
                replica.detach(set(), keep=0)

    def _publish(self) -> None:
        if (claims := self.claims()) != self._reserved:
            # On a full disk the loaded models must still answer. The next tick tries again.
            with contextlib.suppress(sqlite3.Error):
                with self._instance.database.transaction(durable=False):
                    self._instance.reserve(claims)
                self._reserved = claims

    def _fail(self, deployment: Deployment, error: RoundhouseError) -> None:
        if not any(replica.serving for replica in deployment.replicas):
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
            except Exception as error:  # such as a full disk under the database; the next tick tries again
                fit_to_show(error)
