"""Memory on each node: who has it, where one more worker fits, and who must leave for it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from roundhouse.core.errors import NoRoom
from roundhouse.pool.replicas import budget
from roundhouse.pool.replicas.budget import Need
from roundhouse.pool.replicas.deployment import Deployment, Replica
from roundhouse.pool.replicas.supervisor import Supervisor
from roundhouse.pool.replicas.tickets import Loan, Ticket
from roundhouse.store.instance import Claims, Instance
from roundhouse.workers.nodes import Node

Pair = tuple[Deployment, Replica]


class Placement:
    """A single machine is one node. On a cluster this finds the nodes that would do, and Ray chooses among them."""

    def __init__(self, instance: Instance, supervisor: Supervisor, deployments: Mapping[str, Deployment]) -> None:
        self._instance, self._supervisor, self._deployments = instance, supervisor, deployments
        self.limits, self._cluster = supervisor.limits, supervisor.cluster
        self.loan: Loan | None = None
        self._reserved: Claims = {}

    @property
    def nodes(self) -> Sequence[Node]:
        return self._cluster.nodes if self._cluster else [self._supervisor.here]

    def count_nodes(self) -> None:
        for resource in [each for each in self.limits if "@" in each]:
            del self.limits[resource]
        for node in (each for each in self.nodes if each.id):
            self.limits[f"ram@{node.id}"], self.limits[f"gpus@{node.id}"] = node.memory, round(node.gpus * budget.GPU)

    def claims(self) -> Claims:
        replicas = (replica.claims() for each in self._deployments.values() for replica in each.replicas)
        return budget.merge([*replicas, self._lent()])

    def suited(self, need: Need) -> list[Node]:
        """The nodes that could ever run it, or may soon again, the largest first."""
        if need.local or not self._cluster:
            return [self._supervisor.here]
        nodes = [
            each
            for each in self.nodes
            if each.expected and each.gpus >= need.gpus and need.labels.items() <= each.labels.items()
        ]
        if not nodes:
            asked = [f"the label {key}={value}" for key, value in need.labels.items()]
            asked += [f"{need.gpus:g} GPUs"] if need.gpus else []
            what = f"has {' and '.join(asked)}" if asked else "with CPUs takes work"
            raise NoRoom(f"No node of the cluster {what}. 'roundhouse ps' shows the nodes.")
        return sorted(nodes, key=lambda each: -each.memory)

    def check(self, deployment: Deployment, fixed: Claims) -> list[Node]:
        """The nodes on which a replica fits beside what is `fixed`; there is at least one."""
        nodes = self.suited(need := deployment.need())
        if found := self.fitting(need, nodes, fixed):
            return found
        raise NoRoom(budget.explain(self.limits, need.on(nodes[0].id), deployment.sized_as.growth, fixed))

    def free_for(self, need: Need) -> list[Node]:
        """The nodes that have room now."""
        try:
            nodes = [each for each in self.suited(need) if each.answering]
        except NoRoom:
            return []
        return self.fitting(need, nodes, self.claims(), self._instance.others_claims())

    def start_if_it_fits(self, deployment: Deployment) -> bool:
        need = deployment.need()
        if self._placing() or not self.free_for(need):
            return False
        with self._instance.claiming() as alone:  # another server may be about to take the same memory
            if not (alone and (nodes := self.free_for(need))):
                return False
            # Replicas apart, so that a node's death leaves some; then where the weights are mapped already.
            crowd, claims = Counter(each.node for each in deployment.staying), self.claims()
            ranks = {each: (crowd[each], -len(need.on(each.id).keys() & claims.keys())) for each in nodes}
            self._supervisor.start(deployment, [each for each in nodes if ranks[each] == min(ranks.values())])
            self.publish()
        return True

    def spread(self, deployment: Deployment) -> None:
        """Move a replica from a crowded node to one that has joined or come back."""
        crowd = Counter(each.node for each in deployment.replicas)
        most = max(crowd.values(), default=0)
        if not any(each.answering and crowd[each] < most - 1 for each in self.nodes):
            return
        if any(crowd[each] < most - 1 for each in self.free_for(deployment.need())) and self.start_if_it_fits(
            deployment
        ):
            deployment.replicas[-1].moving = True

    def bring_in(
        self, deployment: Deployment, ticket: Ticket, awaited: set[Deployment], wait: bool, now: float
    ) -> bool:
        """Start a replica, or have others leave for it. True if it waits for memory; `NoRoom` if that is in vain."""
        need, loaded = deployment.need(), [each for each in self._deployments.values() if each.replicas]
        own = {ticket.name}  # a name's versions may displace each other even if it is pinned
        pinned = [each for each in loaded if each.pinned and each.demand and each.demand.pinned_by - own]
        fixed = budget.merge([self._instance.others_claims(), *(each.claims() for each in pinned)])
        if not (nodes := [each for each in self.check(deployment, fixed) if each.answering]):
            return False
        if wait or self._placing() or self.start_if_it_fits(deployment):
            return wait or not deployment.loading

        def spared(each: Deployment) -> bool:
            return (
                each in pinned
                or each.calling
                or (each in awaited and each is not deployment)
                or (ticket.gives_way(now) and each.leases > 0)
            )

        # A busy pipeline goes only if it must, and then first: until it has drained, its models may come and go.
        callers = [each for each in loaded if each.calling and each not in pinned]
        if not self.fitting(need, nodes, fixed, *(each.claims() for each in callers)):
            for each in callers:
                each.yielding |= each not in ticket.callers and not ticket.gives_way(now)
            awaited.discard(deployment)
            return False
        self.clear(need, nodes, list(filter(spared, loaded)), deployment, own, patient=ticket.gives_way(now))
        return True

    def clear(
        self,
        need: Need,
        nodes: Sequence[Node],
        spared: Sequence[Deployment],
        asking: Deployment,
        names: Collection[str] = (),
        *,
        patient: bool = False,
    ) -> None:
        """Have caches dropped, and if that is not enough, replicas leave. Those of just these `names` go first."""

        def last_to_go(pair: Pair) -> tuple[float, ...]:
            each, replica = pair
            replaced = bool(each.demand and each.demand.names == names)
            return not replica.retiring, each.resident, each.leases > 0, not replaced, each.last_used, -replica.number

        kept = (each.claims(grown=each is asking) for each in spared)
        fixed = budget.merge([self._instance.others_claims(), self._lent(), *kept])
        pairs = [(each, replica) for each, replica in self._pairs() if each not in spared]
        choices = self._victims(need, nodes, fixed, sorted(pairs, key=last_to_go))
        victims = min(choices, key=lambda each: sorted(map(last_to_go, each), reverse=True), default=None)
        if self.loan and self._lent() and (victims is None or any(each.leases for each, _ in victims)):
            self.loan.recalled.set()
            return
        for victim, replica in victims or ():
            if any(each.serving and (victim, each) not in (victims or ()) for each in victim.replicas):
                replica.retiring = True
            elif not replica.retiring:
                victim.yielding = victim is not asking
                victim.evicted_for = asking.label if victim.demand and victim.demand.names != names else None
        if victims is not None:
            self.drop_caches(need, nodes, lambda each: each is not asking or not each.leases, victims, patient=patient)

    def drop_caches(
        self,
        need: Need,
        nodes: Sequence[Node],
        may: Callable[[Deployment], bool] = lambda _: True,
        leaving: Sequence[Pair] = (),
        *,
        patient: bool = True,
    ) -> None:
        """As few as let `need` fit, the least recently used first. Unless it is `patient`, busy ones drain for that."""
        staying = [pair for pair in self._pairs() if pair not in leaving]
        grown = [(each, one) for each, one in staying if one.grown and may(each) and not (patient and one.leases)]
        if not grown:
            return
        grown.sort(key=lambda pair: (bool(pair[1].leases), pair[0].last_used))
        kept = (replica.claims(grown=(each, replica) not in grown) for each, replica in staying)
        fixed = budget.merge([self._instance.others_claims(), self._lent(), *kept])
        for deployment, replica in min(self._victims(need, nodes, fixed, grown, grown=True), key=len, default=[]):
            if replica.leases:
                deployment.yielding = True
            else:
                self._supervisor.drop_caches(replica)

    def make_room_for(self, loan: Loan, now: float) -> None:
        if self._placing():
            return
        if len(free := self.free_for(loan.need)) >= loan.count:
            loan.nodes = [] if free[0].id else free
            loan.granted.set_result(free)
            return
        loaded = [each for each in self._deployments.values() if each.replicas]
        idle = [each for each in loaded if each.idle and now - each.last_used >= loan.idle_seconds]
        fixed = budget.merge([self._instance.others_claims(), *(each.claims() for each in loaded if each not in idle)])
        idle.sort(key=lambda each: (each.resident, each.last_used))
        pairs = [(each, replica) for each in idle for replica in reversed(each.replicas)]
        with contextlib.suppress(NoRoom):  # a job waits for its nodes
            nodes = [each for each in self.suited(loan.need) if each.answering]
            choices = sorted(self._victims(loan.need, nodes, fixed, pairs), key=len)[: loan.count]
            leaving = [pair for each in choices if len(choices) == loan.count for pair in each]
            for node in nodes:
                self.drop_caches(loan.need, [node], leaving=leaving)
            for victim, replica in leaving:
                replica.retiring = True
                if not victim.staying:
                    victim.retire()

    def shed_excess(self) -> None:
        """Adapters and measurements can take the total past the budget after the fact. Then idle things go."""
        for node in {replica.node for _, replica in self._pairs() if replica.node and replica.grown}:
            if not self.fitting(nothing := Need({"nothing": ("ram", 0)}), [node], self.claims()):
                self.drop_caches(nothing, [node])
        staying = {each: each.claims() for each in self._deployments.values() if each.resident}
        used = budget.usage(*staying.values())
        for resource in (each for each in used if used[each] > self.limits.get(each, used[each])):
            there = [each for each, claims in staying.items() if resource in budget.usage(claims)]
            if len(there) > 1 and (idle := [each for each in there if each.idle]):
                min(idle, key=lambda each: each.last_used).retire()
                return
            for replica in (replica for each in there for replica in each.replicas):
                replica.detach(set(), keep=0)

    def publish(self) -> None:
        if (claims := self.claims()) != self._reserved:
            # On a full disk the loaded models must still answer. The next tick tries again.
            with contextlib.suppress(OSError):
                self._instance.reserve(claims)
                self._reserved = claims

    def fitting(self, need: Need, nodes: Sequence[Node], *held: Claims) -> list[Node]:
        return [each for each in nodes if not budget.short_of(self.limits, need.on(each.id), *held)]

    def _victims(
        self, need: Need, nodes: Sequence[Node], fixed: Claims, pairs: Sequence[Pair], *, grown: bool = False
    ) -> list[list[Pair]]:
        """For each node on which it can be made to fit, the replicas that would have to go."""
        candidates = [(pair, pair[1].claims(grown=grown)) for pair in pairs if not pair[1].stopping]
        choices = (budget.victims(self.limits, need.on(each.id), fixed, candidates) for each in nodes)
        return [each for each in choices if each is not None]

    def _pairs(self) -> list[Pair]:
        return [
            (each, replica) for each in self._deployments.values() for replica in each.replicas if not replica.stopping
        ]

    def _placing(self) -> bool:
        """While Ray chooses a node, which takes milliseconds, nobody knows what is free."""
        if self.loan and self.loan.granted.done() and not self.loan.nodes:
            return True
        return any(not replica.node for each in self._deployments.values() for replica in each.replicas)

    def _lent(self) -> Claims:
        return budget.merge(self.loan.need.on(node.id) for node in self.loan.nodes) if self.loan else {}
