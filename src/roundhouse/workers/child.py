"""The inside of a worker process: it loads one engine and answers calls on its standard streams."""

import asyncio
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, BinaryIO

from roundhouse.core import callers
from roundhouse.core.calls.progress import reporting
from roundhouse.core.engine import Blueprint, Engine, Events, Host, Planner, Report, check_task
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.requests import Request
from roundhouse.core.system import lifetime, logs
from roundhouse.core.system.machine import lasting_fault
from roundhouse.store.files import blobs, trees
from roundhouse.store.home import Home
from roundhouse.workers.link import Link
from roundhouse.workers.wire import Forward, Grant, Grow, Load, Ping, Plan, Scoped

_STACK_BYTES = 2**25  # of address space. Libraries recurse over what callers send, and far less is usual off Linux
_scope: ContextVar[int | None] = ContextVar("scope", default=None)


class Child:
    def __init__(self, home: Home, pipe: BinaryIO) -> None:
        self._home, self._pipe = home, pipe
        self._blueprint: Blueprint
        self._engine: Engine
        self._report: Report = lambda _: None
        self._threads, self._loop = 1, asyncio.get_running_loop()
        self._working_since: dict[int, float] = {}  # by thread
        self.link = Link(self._write, self._answer)

    def _answer(self, message: Plan | Load | Grant | Ping | Scoped | Request) -> AsyncGenerator[Any, None]:
        if isinstance(message, Scoped):
            _scope.set(message.scope)  # each call has a task, and so a context, of its own
            callers.current.set(callers.Caller(message.owner) if message.owner else callers.TRUSTED)
            callers.answering.set(callers.RequestInfo(*message.info) if message.info else None)
            return self._answer(message.request)
        if isinstance(message, Load):
            return self._load()
        if isinstance(message, Plan | Grant | Ping):
            return self._control(message)
        check_task(self._engine.info, message.task)
        return self._run(message)

    async def _run(self, request: Request) -> Events:
        try:
            async with aclosing(self._engine.run(request)) as events:
                async for event in events:
                    yield event
        except Exception:
            if "torch" in sys.modules and (fault := await asyncio.to_thread(lasting_fault)):
                logging.exception("The GPU refuses all further work of this worker, which ends: %s", fault)
                os._exit(1)
            raise
        except BaseException as error:
            if type(error).__name__ == "PanicException":  # of a library in Rust, each of which has its own class
                raise InvalidRequest(f"The model's tokenizer gave up on this text: {error!s:.200}") from None
            raise

    async def _control(self, message: Plan | Grant | Ping) -> AsyncGenerator[Any, None]:
        if isinstance(message, Grant):
            self._threads = message.threads
        elif isinstance(message, Ping):
            now = time.monotonic()
            yield now - min([now, *self._working_since.values()])
        else:
            await asyncio.to_thread(self._plan, message)
            yield self._blueprint.footprint

    def _plan(self, message: Plan) -> None:
        host = Host(
            locate=partial(blobs.verified, self._home),
            reread=lambda files: blobs.verified(self._home, files, reread=True, report=self._report),
            cache=self._home.cache,
            budget=message.budget,
            report=lambda progress: self._report(progress),
            threads=lambda: self._threads,
            call=self._call,
            working=self._working,
            folder=partial(trees.folder_of, self._home),
            replica=message.replica,
            cores=message.cores,
            loop=lambda: self._loop,
            grow=lambda *asked: asyncio.run_coroutine_threadsafe(self._grow(Grow(*asked)), self._loop).result(),
        )
        with self._working():
            self._blueprint = _find_planner(message.spec.engine)(message.spec, host)

    async def _load(self) -> Events:
        def load(report: Report) -> None:
            self._report = report
            self._engine = self._blueprint.load()

        async with aclosing(reporting(load)) as progress:
            async for event in progress:
                yield event
        yield self._engine.info

    @contextmanager
    def _working(self) -> Iterator[None]:
        self._working_since[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._working_since[threading.get_ident()]

    def _call(self, model: str, request: Request) -> Events:
        return self.link.call(Forward(model, request, _scope.get()))

    async def _grow(self, asked: Grow) -> bool:
        return all([granted async for granted in self.link.call(asked)])

    def _write(self, data: bytes) -> None:
        try:
            self._pipe.write(data)
            self._pipe.flush()
        except OSError:
            os._exit(0)


def _find_planner(engine: str) -> Planner:
    installed = entry_points(group="roundhouse.engines")
    if engine not in installed.names:
        raise ModelError(f"No engine named {engine!r} is installed; there is {', '.join(sorted(installed.names))}.")
    planner: Planner = installed[engine].load()
    return planner


async def _serve(home: Home, incoming: int, outgoing: BinaryIO) -> None:
    loop, child = asyncio.get_running_loop(), Child(home, outgoing)

    def listen() -> None:  # a thread, since Windows cannot wait on an inherited pipe in an event loop
        while data := os.read(incoming, 2**16):
            loop.call_soon_threadsafe(child.link.receive, data)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    await asyncio.Event().wait()


def main() -> None:
    gc.set_threshold(10_000)  # at the usual 700, collecting takes a sixth of importing PyTorch
    threading.stack_size(_STACK_BYTES)
    os.environ.setdefault("RUST_MIN_STACK", str(_STACK_BYTES))
    lifetime.die_with_parent()
    lifetime.leave_stopping_to_parent()
    incoming, outgoing = lifetime.take_standard_streams()
    logs.start_in_worker()
    lifetime.run_loop(_serve(Home(Path(sys.argv[1])), incoming, outgoing))


if __name__ == "__main__":
    main()
