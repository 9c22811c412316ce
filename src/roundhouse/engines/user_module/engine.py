"""The `module` engine. A module's code runs on one thread, so it need not be thread-safe."""

import inspect
import os
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self

from roundhouse.core import environments, limits
from roundhouse.core.engine import Events, Host
from roundhouse.core.errors import CodeFailed, InvalidRequest, ModelError
from roundhouse.core.events import Footprint, ModelInfo, Piece, Result
from roundhouse.core.requests import Request
from roundhouse.core.spec import ModelSpec
from roundhouse.core.tasks import Call
from roundhouse.engines.batching import Batcher
from roundhouse.engines.options import WORKER_BYTES, declared_memory
from roundhouse.engines.user_code import loading, message_of, place_of, refusal_of
from roundhouse.engines.user_module.loading import INFO, SERVING, Serving, find_class, make, marked_method
from roundhouse.engines.user_types import Arguments
from roundhouse.engines.user_values import from_wire, to_wire
from roundhouse.engines.worker_thread import WorkerThread
from roundhouse.weights.json_config import Config, read_options

_OPTIONS = ("init_args", "predict_args", "gpus", "memory", "batch", "batch_size", "batch_wait")


class ModuleEngine:
    info: ModelInfo

    def __init__(self, spec: ModelSpec, host: Host) -> None:
        """No code runs until `load`, when the pool has made room for what it may take."""
        self._host, self._options = host, read_options(spec, *_OPTIONS)
        self._init_args, self._predict_args = (
            Config(key, self._options.get(key, {})).values for key in ("init_args", "predict_args")
        )
        gpus = self._options.get("gpus", [])
        if not isinstance(gpus, list) or any(type(each) is not int or each < 0 for each in gpus):
            raise self._options.wrong("gpus", "a list of GPU numbers")
        self._gpu = gpus[host.replica % len(gpus)] if gpus else None
        self._folder = host.folder(spec.files) / next(iter(spec.files), "").partition("/")[0]
        size = sum(path.stat().st_size for path in host.locate(spec.files).values())
        self.footprint = declared_memory(self._options, host, Footprint({"ram": WORKER_BYTES + size}))
        self._thread = WorkerThread(host.working)

    def load(self) -> Self:
        if self._gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = str(self._gpu)
        environments.activate(environments.of_version(self._folder, self._host.cache, self._host.report))
        kind = self._thread.block(partial(find_class, self._folder))
        name, serving = marked_method(kind, SERVING)
        with loading(f"{kind.__name__}(**init_args)", self._folder):
            self._method = getattr(self._thread.block(partial(make, kind, self._init_args)), name)
        parameters = inspect.signature(self._method).parameters
        if self._gpu is not None and "use_gpu" in parameters:
            self._predict_args = {"use_gpu": True, **self._predict_args}
        with loading(f"The annotations of {name}", self._folder):
            self._arguments = Arguments(self._method, self._predict_args)
            details = {"input": self._arguments.schema()}
        self._is_async = inspect.iscoroutinefunction(self._method) or inspect.isasyncgenfunction(self._method)
        self._serving = serving = self._batching(serving)
        if serving.batch:
            if serving.batch not in parameters or self._is_async or inspect.isgeneratorfunction(self._method):
                raise ModelError(f"To batch {serving.batch!r}, {name} must be a plain method with that argument.")
            self._batcher = Batcher(self._predict_all, self._host.working, serving.batch_size, wait=serving.batch_wait)
        device = "cpu" if self._gpu is None else f"cuda:{self._gpu}"
        backend = "{name} {version}".format_map(getattr(kind, INFO))
        self.info = ModelInfo("module", device, backend, 0, False, "its code chooses", {}, ["call"], details)
        return self

    def _batching(self, marked: Serving) -> Serving:
        options = self._options
        return replace(
            marked,
            batch=options.get("batch", marked.batch) and str(options.get("batch", marked.batch)),
            batch_size=options.count("batch_size", marked.batch_size, most=limits.ITEMS),
            batch_wait=options.number("batch_wait") if options.get("batch_wait") else marked.batch_wait,
        )

    async def run(self, request: Request) -> Events:
        assert isinstance(request, Call)
        given = {**self._predict_args, **request.arguments, **request.fixed}
        with _theirs():
            arguments = self._arguments.read(from_wire(given), strict=request.strict)  # a copy, which it may change
        if self._serving.batch and isinstance(items := arguments.get(self._serving.batch), list) and items:
            if len(items) > limits.ITEMS:
                raise InvalidRequest(f"{self._serving.batch} has {len(items)} items; the limit is {limits.ITEMS}.")
            others = {name: value for name, value in arguments.items() if name != self._serving.batch}
            group = repr([(name, given[name]) for name in others]), request.strict
            yield Result(await self._batcher.run([(each, others) for each in items], group=group, bulk=request.bulk))
            return
        events = self._await(arguments) if self._is_async else self._thread.iterate(self._predict(arguments))
        async with aclosing(events):
            async for event in events:
                yield event
                if isinstance(event, Result):
                    return

    def _predict(self, arguments: dict[str, Any]) -> Generator[Result | Piece, None, None]:
        with _theirs():
            if not inspect.isgenerator(result := self._method(**arguments)):
                yield Result(to_wire(result))
                return
            with closing(result):
                yield from (Piece(to_wire(each)) for each in result)

    async def _await(self, arguments: dict[str, Any]) -> AsyncGenerator[Result | Piece, None]:
        with _theirs():
            if not inspect.isasyncgen(result := self._method(**arguments)):
                yield Result(to_wire(await result))
                return
            async with aclosing(result):
                async for each in result:
                    yield Piece(to_wire(each))

    def _predict_all(self, items: list[tuple[Any, dict[str, Any]]]) -> list[Any]:
        arguments = deepcopy({**items[0][1], self._serving.batch: [item for item, _ in items]})  # it may be tried again

        def predict() -> list[Any]:
            with _theirs():
                results = self._method(**arguments)
                if isinstance(results, dict | str) or len(results) != len(items):
                    raise ValueError(
                        f"A batched method must return a list with a result for each of its {len(items)} items."
                    )
                return [to_wire(each) for each in results]

        return self._thread.block(predict)


@contextmanager
def _theirs() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        details = {"code": code} if (code := refusal_of(error)) else {"place": place_of(error)}
        raise CodeFailed(message_of(error), getattr(error, "field", None) if code else None, details) from None
