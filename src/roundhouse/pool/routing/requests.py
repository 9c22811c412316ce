"""Requests to names: from clients, and from the pipelines that those reach."""

import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from roundhouse.core import limits
from roundhouse.core.callers import TRUSTED, Caller, RequestInfo
from roundhouse.core.calls.translation import Translation
from roundhouse.core.engine import Events
from roundhouse.core.errors import DiskFull, Forbidden, InvalidRequest, NodeLost, RoundhouseError
from roundhouse.core.events import Delta, Finish, ModelInfo
from roundhouse.core.requests import Generate, Question, Request
from roundhouse.core.spec import CODE_ENGINES, ModelSpec
from roundhouse.core.system import logs
from roundhouse.core.tasks import Call
from roundhouse.pool.names.name import Name
from roundhouse.pool.replicas.deployment import Deployment
from roundhouse.pool.replicas.fleet import Fleet
from roundhouse.pool.replicas.tickets import Ticket
from roundhouse.pool.routing.meter import Meter
from roundhouse.pool.routing.retries import retried
from roundhouse.pool.telemetry.metrics import Metrics
from roundhouse.pool.telemetry.usage import Accounts

_EARLIER_SECONDS = 60  # for which a version that no longer serves its name stays loaded after it was asked for


@dataclass
class Scope:
    """A request to a pipeline. For it, each name keeps the version that it had at its first call.

    That is leased only for each call, so a graph whose models do not all fit never holds one as it waits for another.
    """

    bulk: bool = False
    caller: Caller = TRUSTED  # the client's key, with the rights of the admin whose code this is
    cache_salt: str = ""
    pipelines: tuple[Deployment, ...] = ()  # the pipeline, after those that called it
    versions: dict[str, tuple[ModelSpec, Deployment]] = field(default_factory=dict)
    request_id: str | None = None


class Requests:
    def __init__(self, fleet: Fleet, find: Callable[[str, Caller], Name], metrics: Metrics, accounts: Accounts) -> None:
        self._fleet, self._find, self._metrics, self._accounts = fleet, find, metrics, accounts
        self._scopes: dict[int, Scope] = {}
        self._numbers = itertools.count()

    def named(self, model: str, caller: Caller = TRUSTED) -> Name:
        """A request may ask for `NAME@VERSION`. A key that is limited to some names does not learn of the others."""
        return self._find(model.partition("@")[0], caller)

    @contextlib.asynccontextmanager
    async def run(
        self,
        model: str,
        request: Question,
        scope: Scope | None = None,
        *,
        caller: Caller = TRUSTED,
        streamed: bool = False,
        facts: dict[str, Any] | None = None,
    ) -> AsyncIterator[tuple[str, Events]]:
        """The version that answers, and its events. The version stays loaded until the block ends.

        On a cluster, events come as they are made only if they are `streamed`. `facts` are its line in the log.
        """
        name, facts = self.named(model, caller), {} if facts is None else facts
        facts["model"] = name.name
        with Meter(self._metrics, self._accounts, name, caller, facts) as meter:
            self._check_version(model, caller)
            self._accounts.check(caller)
            if not scope:  # a pipeline's own queues bound its calls
                name.queue.check(caller.owner, 1)
            if isinstance(request, Generate) and caller.owner and not name.settings.shared_cache:
                request = replace(request, cache_owner=caller.owner)
            draw, remember = _drawn(name, model, request, scope, caller)
            ticket = self._ticket(model, scope, caller, request.bulk, _max_time(request), draw)
            ticket.request = request
            name.queue.add(caller.owner, 1)
            try:
                async with contextlib.AsyncExitStack() as held:
                    spec, events = await self._begin(held, ticket, name, scope, caller, meter)
                    name.has_served = True

                    async def again() -> Events:
                        """With the same version, which the client may have been told."""
                        self._metrics.retries.labels(name.name).inc()
                        await held.aclose()
                        return (await self._begin(held, ticket.anew(lambda: spec), name, scope, caller, meter))[1]

                    events = retried(events, again, streamed) if self._fleet.cluster else events
                    events = _remembered(events, remember) if remember else events
                    async with contextlib.aclosing(events):
                        yield spec.version, events
            finally:
                name.queue.add(caller.owner, -1)

    async def _begin(
        self,
        held: contextlib.AsyncExitStack,
        ticket: Ticket,
        name: Name,
        scope: Scope | None,
        caller: Caller,
        meter: Meter,
    ) -> tuple[ModelSpec, Events]:
        """Send the request to a replica, on which `held` then has a lease."""
        for attempt in itertools.count():
            try:
                lease = await held.enter_async_context(self._fleet.lease(ticket))
                break
            except DiskFull:
                if caller.admin:
                    raise
                raise DiskFull("The server's disk is full, so the model cannot be loaded.") from None
            except NodeLost:  # while it was given the adapter
                if attempt == limits.RETRIES or ticket.result.exception():
                    raise
                ticket = ticket.anew(ticket.wants)
        request = ticket.request
        assert request
        if isinstance(request, Generate):
            request = name.settings.apply(request)
        request = lease.spec.applied_to(request)
        if hasattr(request, "adapter") and request.adapter != lease.adapter:
            request = replace(request, adapter=lease.adapter)  # type: ignore[arg-type]
        if max_time := _max_time(request):
            request = _with_time(request, max(0, max_time - (time.monotonic() - ticket.arrived)))
        number = info = None
        if lease.spec.engine in CODE_ENGINES:
            deadline = time.time() + (_max_time(request) or 0) if max_time else None
            info = RequestInfo(logs.request_id.get() or "", caller.key, caller.user, caller.metadata or {}, deadline)
        if lease.spec.engine == "pipeline":
            outer = scope or Scope()
            salt = request.cache_salt if isinstance(request, Generate) else outer.cache_salt
            within, pipelines = _within(lease.deployment, caller), (*outer.pipelines, lease.deployment)
            inner = Scope(request.bulk, within, salt, pipelines, outer.versions, logs.request_id.get())
            self._scopes[number := next(self._numbers)] = inner
            held.callback(self._end_scope, number, outermost=not outer.pipelines)
        assert lease.replica.worker
        return lease.spec, meter.watch(lease, request, lease.replica.worker.run(request, number, caller.owner, info))

    def _end_scope(self, number: int, *, outermost: bool) -> None:
        versions = self._scopes.pop(number).versions
        for _, deployment in versions.values() if outermost else ():
            deployment.scopes -= 1

    def _check_version(self, model: str, caller: Caller) -> None:
        """A version may have been retired for what it says, and loading it takes memory from the others."""
        if not caller.admin and "@" in model:
            name, version = self.named(model), model.partition("@")[2]
            if name.version(version).spec not in (each.spec for each in name.serving):
                raise Forbidden(f"{model} no longer serves, so only an admin key may ask it.", "model")

    async def info(self, model: str, scope: Scope | None = None, *, caller: Caller = TRUSTED) -> ModelInfo:
        """What a name's model is. That is known once it has been loaded, so this may load it."""
        self.named(model, caller)
        self._check_version(model, caller)
        draw = _drawn(self.named(model), model, None, scope, caller)[0] if scope else 1
        ticket = self._ticket(model, scope or Scope(), caller, bool(scope and scope.bulk), None, draw)
        if (spec := ticket.wants()) and (known := self._fleet.deployment(spec).info):
            return known
        async with self._fleet.lease(ticket) as lease:
            assert lease.deployment.info
            return lease.deployment.info

    async def forward(self, model: str, request: Request, number: int | None) -> Events:
        """A worker's call to another model. Named values are put in the form that the model takes."""
        scope = (self._scopes.get(number) if number is not None else None) or Scope()
        logs.request_id.set(scope.request_id)
        if not isinstance(request, Question):
            raise InvalidRequest(f"A worker cannot send {type(request).__name__} to another model.")
        if len(scope.pipelines) >= limits.PIPELINE_DEPTH:
            raise RoundhouseError(f"Pipelines call each other more than {limits.PIPELINE_DEPTH} deep.")
        request, translation = replace(request, bulk=request.bulk or scope.bulk), None
        if isinstance(request, Call):
            request = (translation := Translation(request, await self.info(model, scope, caller=scope.caller))).request
        if isinstance(request, Generate):
            request = replace(request, cache_salt=request.cache_salt or scope.cache_salt)
        async with self.run(model, request, scope, caller=scope.caller, streamed=True) as (_, events):
            async for event in translation.answer(events) if translation else events:
                yield event

    def _ticket(
        self, model: str, scope: Scope | None, caller: Caller, bulk: bool, max_time: float | None, draw: float
    ) -> Ticket:
        name = self.named(model)

        def exact(version: str) -> ModelSpec:
            spec = name.version(version).spec
            if all(spec != each.spec for each in name.serving):
                self._fleet.deployment(spec).kept_until = time.monotonic() + _EARLIER_SECONDS
            return spec

        def routed() -> ModelSpec | None:
            if (versions := caller.versions) is None:
                return name.route(draw)
            if spec := exact(versions[name.name]) if name.name in versions else name.route(draw):
                versions[name.name] = spec.version
            return spec

        def pinned() -> ModelSpec | None:
            assert scope
            if name.name not in scope.versions and (spec := routed()):
                scope.versions[name.name] = spec, (deployment := self._fleet.deployment(spec))
                deployment.scopes += any(each.versions is scope.versions for each in self._scopes.values())
            return scope.versions[name.name][0] if name.name in scope.versions else None

        wants = partial(exact, model.partition("@")[2]) if model != name.name else pinned if scope else routed
        return Ticket(
            name.name, wants, bulk, callers=scope.pipelines if scope else (), patience=max_time or limits.QUEUE_SECONDS
        )


def _drawn(
    name: Name, model: str, request: Question | None, scope: Scope | None, caller: Caller
) -> tuple[float, Callable[[str], None] | None]:
    """Which says what version it gets; and during a split, what must be told its answer."""
    if model != name.name or (scope and model in scope.versions):
        return 1, None
    if not (trial := name.trial):
        return name.draw(), None
    messages = (isinstance(request, Generate) and request.messages) or ()
    draw = trial.draw(caller, messages, name.draw)
    return draw, partial(trial.remember, caller, messages, draw=draw) if messages else None


async def _remembered(events: Events, remember: Callable[[str], None]) -> Events:
    """A client may stop an answer, and go on with what it has."""
    pieces = []
    try:
        async for event in events:
            if isinstance(event, Delta) and not event.choice:
                pieces.append(event.text)
            elif isinstance(event, Finish) and not event.choice:
                remember("".join(pieces))
                pieces = []
            yield event
    finally:
        if pieces:
            remember("".join(pieces))
        await events.aclose()


def _within(pipeline: Deployment, caller: Caller) -> Caller:
    """A key that may ask a pipeline may ask, through it, the names that it declares. It cannot steer it to others."""
    if caller.models is not None and pipeline.info:
        return replace(caller, admin=True, models=[*dict.fromkeys([*caller.models, *pipeline.info.details["models"]])])
    return caller if caller.admin else replace(caller, admin=True)


def _max_time(request: Question) -> float | None:
    return (
        request.stops.max_time
        if isinstance(request, Generate)
        else request.max_time
        if isinstance(request, Call)
        else None
    )


def _with_time(request: Question, left: float) -> Question:
    if isinstance(request, Generate):
        return replace(request, stops=replace(request.stops, max_time=left))
    assert isinstance(request, Call)
    return replace(request, max_time=left)
