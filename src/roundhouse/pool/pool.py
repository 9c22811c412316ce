"""Names, and the changes that are made to them while they answer requests."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from roundhouse.core import limits
from roundhouse.core.callers import TRUSTED, Caller
from roundhouse.core.checks import check_number, check_text
from roundhouse.core.engine import Events
from roundhouse.core.errors import (
    Conflict,
    DatabaseBusy,
    Forbidden,
    InvalidRequest,
    ModelError,
    NotFound,
    RoundhouseError,
    fit_to_show,
)
from roundhouse.core.events import ModelInfo, Progress
from roundhouse.core.formats.gguf_header import gguf_names
from roundhouse.core.requests import Request
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system import machine
from roundhouse.pool.names import declarations
from roundhouse.pool.names.changes import Change, Expected, behaving, is_same_model, revised, store_version
from roundhouse.pool.names.declarations import Declaration
from roundhouse.pool.names.history import on_trial, rolled_back, trimmed, with_version
from roundhouse.pool.names.name import Name, settings_of
from roundhouse.pool.names.traits import Traits
from roundhouse.pool.replicas.fleet import Fleet
from roundhouse.pool.replicas.supervisor import Supervisor
from roundhouse.pool.routing.requests import Requests
from roundhouse.pool.settings import Settings, check_name, check_options, in_place_of_all, known_as
from roundhouse.pool.swaps import OWN_DEVICES, Swaps
from roundhouse.pool.telemetry.metrics import Metrics
from roundhouse.pool.telemetry.usage import Accounts
from roundhouse.store import garbage, uploads
from roundhouse.store.files.holds import Hold
from roundhouse.store.instance import Instance, NameRecord, Version
from roundhouse.store.resolving import sources
from roundhouse.workers.nodes import Cluster

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolOptions:
    memory: Mapping[str, int] = field(default_factory=dict)  # by resource; what is left out comes from the machine
    threads: int | None = None
    strategy: str | None = None
    idle_timeout: float = 0
    hang_timeout: float = limits.HANG_SECONDS
    max_queue: int = limits.OPEN_REQUESTS


class Ports(Protocol):
    """Listeners that a name has to itself, by protocol."""

    async def open(self, name: str, wanted: Mapping[str, int]) -> None: ...

    def keep(self, name: str, wanted: Sequence[int]) -> None: ...


class Pool:
    def __init__(self, instance: Instance, options: PoolOptions, cluster: Cluster | None = None) -> None:
        self.instance, self.metrics, self._options = instance, Metrics(), options
        memory = {"ram": machine.default_budget(machine.memory()), **options.memory}
        cores = options.threads or machine.cores()
        supervisor = Supervisor(
            instance.database.home, memory, options.hang_timeout, self._forward, self.metrics, cores, cluster
        )
        self.fleet = Fleet(instance, supervisor)
        self.names = {name: Name(name, record, options.max_queue) for name, record in instance.read_names().items()}
        self._tasks: set[asyncio.Task[Any]] = set()
        self.accounts = Accounts(instance.database)
        self.progress: Progress | None = None  # of files that are stored for no name
        self._requests = Requests(self.fleet, self.find, self.metrics, self.accounts)
        self.run, self.info, self.named = self._requests.run, self._requests.info, self._requests.named
        self.ports: Ports | None = None
        self.traits = Traits(instance, self.fleet.deployments, self.names)
        self._swaps = Swaps(instance, self.fleet, self.metrics, self.names, self._provide, options.idle_timeout)
        self._swaps.configure()
        self._closing = asyncio.Event()
        self._housekeeping = asyncio.create_task(self._keep_house())

    def visible(self, caller: Caller) -> dict[str, Name]:
        """The names that a key may ask."""
        if caller.models is None:
            return self.names
        allowed = (known_as(each, self.names) for each in caller.models)
        return {each: self.names[each] for each in allowed if each in self.names}

    def find(self, name: str, caller: Caller = TRUSTED) -> Name:
        if name not in (names := self.visible(caller)):
            if caller.models is not None and known_as(name, caller.models) not in caller.models:
                raise Forbidden(f"This key may ask only {', '.join(caller.models):.1000}.", "model")
            known = f"There is: {', '.join(sorted(names)[:20])}." if names else "This server has none yet."
            raise NotFound(f"There is no model {name!r:.{limits.NAME_LENGTH + 2}}. {known}", "model")
        return names[name]

    def resolved(self, model: str) -> str:
        """A client's `NAME` or `NAME@VERSION`, as it is known here."""
        name, at, version = model.partition("@")
        return known_as(name, self.names) + at + version

    def current(self, model: str) -> Version | None:
        """What a name serves, if it is there and has a version. During a split, the settled one."""
        return next(iter(self.names[model].serving), None) if model in self.names else None

    def change(self, model: str, change: Change) -> asyncio.Task[None]:
        """Create, swap or configure a name. The task ends once that serves, whether or not anyone waits for it."""
        check_name(model)
        Settings().changed(change.settings)
        check_text("engine", change.engine or "")
        check_options(change.options or {})
        check_number("split", change.split, 0, 1)
        if change.auto and (change.split is None or change.shadow):
            raise InvalidRequest(
                "auto needs a split, and no shadow: it goes by callers' feedback on both sides.", "auto"
            )
        if (change.split is not None or change.shadow) and not self.current(model):
            raise InvalidRequest("A split needs a version that already serves this name.", "split")
        if change.expect == [] and model in self.names and self.names[model].changes and not self.current(model):
            raise Conflict(f"{model} is being added already. Nothing was changed.", "expect")
        name = self.find(model) if change.source is None else self._name(model)
        work = self._enforce if change.enforced else self._declare if change.declared else self._apply
        reason = change.reason or ("set" if change.source is None else "pull" if change.refresh else "swap")
        return self._in_turn(name, lambda: work(name, change), reason, change.expect)

    def _name(self, model: str) -> Name:
        return self.names.setdefault(model, Name(model, None, self._options.max_queue))

    def copy(self, source: Name, model: str, change: Change | None = None) -> asyncio.Task[None]:
        """Give another name the version and the settings that `source` has, with a change's settings and adapter."""
        check_name(model)
        if not source.record:
            raise InvalidRequest(f"{source.name} has no version yet.", "source")
        change, version = change or Change(), source.serving[0]
        settings = source.settings.changed(change.settings)
        if change.adapter:
            whole = in_place_of_all(asdict(settings))
            return self.change(model, replace(change, source=version.source, base=version.spec.base, settings=whole))
        if (spec := behaving(version.spec, settings)) != version.spec:
            version = replace(version, spec=spec, created=int(time.time()))
        name = self._name(model)

        def take_over() -> Awaitable[None]:
            """What would take over requests, or may not load, is tried first."""
            record = replace(with_version(name.record, version, None), settings=settings.stored, made_for=())
            if self._swaps.is_loaded(name) or settings.template != source.settings.template:
                return self._swaps.swap(name, record)
            return self._swaps.record(name, record)

        return self._in_turn(name, take_over, f"copy of {source.name}", change.expect)

    def keep_alive(self, model: str, seconds: float | None) -> None:
        """Until it is next unloaded, a name's model idles for this long; with None, as its settings say."""
        for version in self.named(model).serving:
            self.fleet.deployment(version.spec).keep_alive = seconds

    def rollback(self, model: str, to: str | None = None, expect: Expected = None) -> asyncio.Task[None]:
        """To the version before the last, or to any that the name has kept."""
        name = self.find(model)

        async def go_back() -> None:
            if not name.record or (to is None and len(name.record.versions) < 2):
                raise InvalidRequest(f"{model} has no earlier version.", "name")
            await self._swaps.swap(
                name, rolled_back(name.record, name.record.versions[-2] if to is None else name.version(to))
            )

        return self._in_turn(name, go_back, "rollback", expect)

    def split(
        self,
        model: str,
        weight: float | None,
        expect: Expected = None,
        auto: bool | None = None,
        reason: str = "split",
    ) -> asyncio.Task[None]:
        """Move a split, which ends a shadow. At 1 the newer version has won, and at 0 it is dropped."""
        name = self.find(model)
        check_number("weight", weight, 0, 1, required=auto is None)

        async def move() -> None:
            if not (record := name.record) or record.split is None:
                raise InvalidRequest(f"{model} has no split. A swap with a split starts one.", "name")
            if weight is None and auto and not record.split:
                raise InvalidRequest(
                    "Callers see only one side, so there is no feedback to go by. Give a weight.", "auto"
                )
            if weight is not None:
                record = replace(record, split=weight if weight < 1 else None, shadow=None)
            moved = replace(record, auto=record.split is not None and (record.auto if auto is None else auto))
            await self._swaps.commit(name, rolled_back(moved, moved.versions[-2]) if weight == 0 else moved)

        return self._in_turn(name, move, reason, expect)

    def load(self, model: str, expect: Expected = None) -> asyncio.Task[None]:
        name = self.find(model)
        return self._in_turn(name, lambda: self._swaps.load(name), "load", expect)

    def unload(self, model: str, expect: Expected = None) -> asyncio.Task[None]:
        name = self.find(model)
        return self._in_turn(name, lambda: self._swaps.drain(name, name.serving), "unload", expect)

    async def remove(self, model: str, expect: Expected = None) -> int:
        """Forget a name once its running requests end. Returns the bytes freed on disk."""
        name, freed = self.find(model), list[int]()

        async def forget() -> None:
            serving, versions = name.serving, name.record.kept if name.record else ()
            await self._swaps.commit(name, None)
            name.error, name.required = None, False
            await self._swaps.drain(name, serving)
            freed.append(await self._remove_brought(model))
            freed.append(await self._collect(garbage.digests_of(version.spec for version in versions)))

        await asyncio.shield(self._in_turn(name, forget, "rm", expect))
        return sum(freed)

    async def prune(self, keep: int | None) -> int:
        """Free all that no name needs, after cutting each name's earlier and undone versions to `keep`."""
        for name in list(self.names.values()):
            if keep is not None and name.record and not name.changes:
                await self._edit(name, partial(trimmed, keep=keep))
        return await self._collect(None)

    def _edit(self, name: Name, edited: Callable[[NameRecord], NameRecord]) -> Awaitable[None]:
        """For what does not change who answers."""
        return asyncio.shield(
            self._in_turn(name, lambda: self._swaps.commit(name, name.record and edited(name.record)), "edit")
        )

    async def _remove_brought(self, pipeline: str) -> int:
        """The names that were made for a pipeline go with it, unless another has them too, or a person changed them."""

        def without(record: NameRecord) -> NameRecord:
            return replace(record, made_for=tuple(each for each in record.made_for if each != pipeline))

        freed = 0
        for name in list(self.names.values()):
            if name.record and name.record.made_for == (pipeline,):
                freed += await self.remove(name.name)
            elif name.record and pipeline in name.record.made_for:
                await self._edit(name, without)
        return freed

    async def _keep_house(self) -> None:
        """Each second, and once more at the end."""
        database = self.instance.database
        for second in itertools.count(1):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), 1)
            last = self._closing.is_set()
            try:
                await self.accounts.flush()
                await self.traits.flush()
                if second % 60 == 0:
                    await database.write(uploads.expire, database)
            except Exception as error:
                fit_to_show(error)
            if last:
                return

    async def _collect(self, among: set[str] | None) -> int:
        await self.fleet.finish_reading(among)
        freed = await asyncio.to_thread(garbage.collect, self.instance.database, among)
        if self.fleet.cluster:
            await self.fleet.cluster.sweep()
        return freed

    async def resolve(self, hold: Hold, change: Change, settings: Settings, name: Name | None = None) -> Version:
        """Store a change's files, and give the version that they make. A `name` shows the progress."""
        async with name.cancellable() if name else contextlib.nullcontext():
            version = await store_version(hold, change, partial(setattr, name or self, "progress"))
        return replace(
            version, spec=behaving(version.spec if change.base else self._placed(version.spec, settings), settings)
        )

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.fleet.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._closing.set()
        await self._housekeeping
        await asyncio.to_thread(self.metrics.timings.close)

    def _placed(self, spec: ModelSpec, settings: Settings) -> ModelSpec:
        """Code and other servers choose their own devices, so no strategy is part of their versions."""
        spec = replace(spec, labels=settings.labels, gpus=settings.gpus)
        if spec.engine in OWN_DEVICES:
            return spec
        strategy = settings.strategy or self._options.strategy
        if not strategy and spec.adapter and gguf_names(spec.files) and machine.gpu_is_likely():
            strategy = "cpu fp32i8"  # llama-server, which would have the GPU, is given no adapters
        return replace(spec, strategy=strategy, kv_cache=settings.kv_cache)

    def _forward(self, model: str, request: Request, scope: int | None) -> Events:
        return self._requests.forward(model, request, scope)

    async def _provide(self, name: Name, spec: ModelSpec, info: ModelInfo | None) -> None:
        """What a pipeline needs before it serves: its models' names, and its ports."""
        details = info.details if info else {}
        beside = Path(spec.origin or "").parent  # on a node, a pipeline's code cannot see what lies there
        wanted = {key: each and sources.anchored(each, beside) for key, each in details.get("models", {}).items()}
        absent = [
            each
            for each in wanted
            if each not in self.names or not (self.names[each].record or self.names[each].changes)
        ]
        for model in (each for each in absent if not wanted[each]):
            raise ModelError(
                f"The pipeline calls the unknown model {model!r:.{limits.NAME_LENGTH}}. "
                "Serve it first, or give its op a source=."
            )
        brought = Change(reason=f"pipeline {name.name}", made_for=name.name)
        await asyncio.gather(
            *(
                self.change(each, replace(brought, source=wanted[each], load=wanted[each].endswith(".py")))
                for each in absent
            )
        )
        for other in filter(None, map(self.names.get, wanted)):
            if other is not name and other.record and other.record.made_for and name.name not in other.record.made_for:
                await self._edit(other, lambda record: replace(record, made_for=(*record.made_for, name.name)))
        if self.ports:
            await self.ports.open(name.name, details.get("ports", {}))

    def _in_turn(
        self, name: Name, work: Callable[[], Awaitable[None]], reason: str, expect: Expected = None
    ) -> asyncio.Task[None]:
        async def take_turn(number: int) -> None:
            try:
                async with name.lock:
                    name.check_serves(expect)
                    name.reason, name.turn, name.changer = reason, number, asyncio.current_task()
                    await work()
            except Exception as error:
                shown = fit_to_show(error)
                if not isinstance(shown, InvalidRequest | NotFound | Conflict | DatabaseBusy):
                    name.error = shown
                raise shown from None
            finally:
                name.changes -= 1
                if self.ports:
                    infos = (self.fleet.deployment(version.spec).info for version in name.serving)
                    self.ports.keep(
                        name.name, [port for info in infos if info for port in info.details.get("ports", {}).values()]
                    )
                if not (name.record or name.changes or (name.error and name.required)):
                    del self.names[name.name]
                    self.metrics.forget(name.name)
                self.fleet.reconcile()

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                log.warning("Not changed: %s", error, extra={"model": name.name})

        name.changes, name.asked = name.changes + 1, name.asked + 1
        task = asyncio.create_task(take_turn(name.asked))
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    async def _apply(self, name: Name, change: Change) -> None:
        old, settings = name.record, name.settings.changed(change.settings)
        if change.source is None:
            if not old:
                raise InvalidRequest(f"{name.name} has no version yet. Give it a source.", "source")
            spec = old.versions[-1].spec
            spec = spec if settings.placement == name.settings.placement else self._placed(spec, settings)
            spec = spec if settings.behaviour == name.settings.behaviour else behaving(spec, settings)
            record = replace(old, settings=settings.stored, made_for=())
            return await self._reconfigure(name, record, spec, load=settings.pinned, split=change.split)
        async with self._storing(name, change) as hold:
            version = await self.resolve(hold, change, settings, name)
            same = old and is_same_model(old.versions[-1], version)
            if old and same and change.options is None and not change.base:
                version = replace(version, spec=replace(version.spec, options=old.versions[-1].spec.options))
            if not same and "license" not in change.settings:  # which was the other weights'
                version = replace(version, spec=replace(version.spec, license=None))
            if old:
                version = replace(version, spec=revised(version.spec, old.versions[-1].spec, self._swaps.has_workers))
            record = on_trial(old, version, change)
            declared = declarations.after_swap(record.declared, change, version.spec)
            made_for = (change.made_for,) if change.made_for else ()
            record = replace(record, settings=settings.stored, declared=declared, made_for=made_for)
            if change.load or self._swaps.is_loaded(name):
                return await self._swaps.swap(name, record, change.tasks)
            return await self._swaps.record(name, record)

    @contextlib.asynccontextmanager
    async def _storing(self, name: Name, change: Change) -> AsyncIterator[Hold]:
        """A new name that fails leaves nothing of what was copied or made for it."""
        try:
            with Hold(self.instance.database) as hold:
                yield hold
        except Exception as error:
            if not name.record and not isinstance(error, DatabaseBusy):
                given = (files.values() for files in change.stored.values())
                with contextlib.suppress(RoundhouseError):
                    await self._remove_brought(name.name)
                    await self.fleet.finish_reading(hold.digests)
                    await asyncio.to_thread(garbage.discard, hold.database, hold.digests.difference(*given))
            raise

    async def _declare(self, name: Name, change: Change) -> None:
        old, strategy, version = name.record, self._options.strategy, None
        before = declarations.read(stored := old.declared if old else None)
        with Hold(self.instance.database) as hold:
            if before and before.has_files_of(change):
                now = before.updated(change, strategy)
            else:
                version = await self.resolve(hold, change, Settings().changed(change.settings), name)
                now = Declaration.of(change, version.spec, strategy)
                before = before or declarations.recovered(stored, now, version.spec)
            settings = name.settings.changed(now.setting_edits(before))
            keys: dict[str, Any] = {"settings": settings.stored, "declared": asdict(now)}
            if not (old and before and now.names_model_of(before)):
                assert version
                version = replace(version, spec=behaving(self._placed(version.spec, settings), settings))
                return await self._swaps.swap(name, replace(with_version(old, version, None), **keys))
            spec = now.edited(before, old.versions[-1].spec)
            if settings.placement != name.settings.placement or strategy != before.strategy:
                spec = self._placed(spec, settings)
            spec = spec if settings.behaviour == name.settings.behaviour else behaving(spec, settings)
            return await self._reconfigure(name, replace(old, **keys), spec, load=True)

    async def declared_record(self, hold: Hold, name: Name, change: Change) -> NameRecord:
        """The name's record once all that the change declares holds."""
        version, old = await self.resolve(hold, change, Settings().changed(change.settings), name), name.record
        now = Declaration.of(change, version.spec, self._options.strategy)
        settings, spec = declarations.enforced(
            now, declarations.read(old.declared if old else None), version.spec, name
        )
        if spec is version.spec or settings.placement != name.settings.placement:
            spec = self._placed(spec, settings)
        spec = behaving(spec, settings)
        spec = revised(spec, old.versions[-1].spec, lambda _: False) if old else spec
        record = with_version(old, replace(version, spec=spec), None)
        return replace(record, settings=settings.stored, declared=asdict(now), made_for=())

    async def _enforce(self, name: Name, change: Change) -> None:
        async with self._storing(name, change) as hold:
            record = await self.declared_record(hold, name, change)
            is_same = name.record and record.serving[0].spec == name.serving[0].spec
            await (self._swaps.commit if is_same and not settings_of(record).pinned else self._swaps.swap)(name, record)

    async def _reconfigure(
        self, name: Name, record: NameRecord, spec: ModelSpec, *, load: bool, split: float | None = None
    ) -> None:
        """`spec` is the record's last version as its new settings have it."""
        if spec == (last := record.versions[-1]).spec:
            if split is not None:
                raise InvalidRequest("A split needs a new version, and these settings make none.", "split")
            await self._swaps.commit(name, record)
            return await self._swaps.load(name) if load else None
        if record.split is not None:
            raise InvalidRequest("End the split before changing what is part of a version.", "split")
        version = replace(last, spec=spec, created=int(time.time()), chosen_strategy=None)
        return await self._swaps.swap(name, with_version(record, version, None if split == 1 else split))
