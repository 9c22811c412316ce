"""An engine in another process, on this machine or on a node, as the server sees it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.callers import RequestInfo
from roundhouse.core.engine import Events, Report
from roundhouse.core.errors import NodeLost, NotFound, Unavailable
from roundhouse.core.events import Footprint, ModelInfo, Progress
from roundhouse.core.requests import Request
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system import machine
from roundhouse.store.files import blobs
from roundhouse.store.home import Home
from roundhouse.workers.channel import Channel
from roundhouse.workers.link import Link
from roundhouse.workers.nodes import Here, Reservation
from roundhouse.workers.wire import Forward, Grant, Grow, Load, Ping, Plan, Scoped

Forwarder = Callable[[str, Request, int | None], Events]

# CTranslate2 allocates a Whisper layer's attention scores, 100 MB or more, anew each time. Unless glibc keeps those
# pages, which it does only in its first arena, faulting them in takes longer than the arithmetic.
_ENVIRONMENTS = {
    "whisper": {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
}
_SILENT_LOAD = 4  # times as long may pass without progress: a load may be waiting for another worker's packing


def _no_other_models(model: str, *_: object) -> Events:
    raise NotFound(f"There is no model {model!r} here.")


class Worker:
    """An `Engine`, once `plan` has made it and `load` has returned."""

    footprint: Footprint
    info: ModelInfo
    private_memory: int | None  # measured once it has loaded

    def __init__(
        self, channel: Channel, reservation: Reservation, home: Home, call: Forwarder, hang_timeout: float
    ) -> None:
        self._channel, self._reservation, self._home = channel, reservation, home
        self._hang_timeout, self._threads = hang_timeout, 0
        self._cause: Unavailable | None = None
        self.grow: Callable[[int, bool], bool] = lambda *_: True  # answers its `Host.grow`
        self._call, self._link = call, Link(channel.write, self._answer)
        self.exited = asyncio.create_task(self._listen())
        """Done once the process is gone, with the error that its calls got."""

    @classmethod
    async def plan(
        cls,
        spec: ModelSpec,
        home: Home,
        budget: Mapping[str, int],
        call: Forwarder = _no_other_models,
        hang_timeout: float = limits.HANG_SECONDS,
        replica: int = 0,
        cores: int | None = None,
        reservation: Reservation | None = None,
        report: Report = lambda _: None,
    ) -> "Worker":
        """Start a process that has checked and sized the model. The reservation is released when that ends."""
        reservation = reservation or Here(home)
        try:
            await _provide(reservation, home, spec.files, report)
            channel = await reservation.start("roundhouse.workers.child", _ENVIRONMENTS.get(spec.engine, {}))
            worker = cls(channel, reservation, home, call, hang_timeout)
        except BaseException:
            await reservation.release()
            raise
        if spec.origin and not reservation.shares_disk:
            spec = replace(spec, origin=Path(spec.origin).name)
        try:
            [worker.footprint] = [
                event async for event in worker._link.call(Plan(spec, dict(budget), replica, cores or machine.cores()))
            ]
        except BaseException:
            await worker.stop()
            raise
        return worker

    async def load(self, report: Report) -> None:
        patience, loop = _SILENT_LOAD * self._hang_timeout, asyncio.get_running_loop()
        try:
            async with asyncio.timeout(patience) as silence, contextlib.aclosing(self._link.call(Load())) as events:
                async for event in events:
                    silence.reschedule(loop.time() + patience)
                    if isinstance(event, ModelInfo):
                        self.info = event
                    else:
                        report(event)
                self.private_memory = await self._channel.measure(sum(self.footprint.shared.values()))
        except BaseException as error:
            await self.stop()
            if isinstance(error, TimeoutError):
                raise Unavailable(f"The model made no progress in loading for {patience:g} seconds.") from None
            raise

    @property
    def pid(self) -> int:
        return self._channel.pid

    @property
    def alive(self) -> bool:
        return self._cause is None and self._channel.running

    def run(
        self, request: Request, scope: int | None = None, owner: str = "", info: RequestInfo | None = None
    ) -> Events:
        return self._link.call(Scoped(scope, owner, request, info) if owner or info else request)

    async def provide(self, files: Mapping[str, str]) -> None:
        """Bring it stored files that a request is about to name."""
        await _provide(self._reservation, self._home, files, lambda _: None)

    def notify(self, request: Request) -> None:
        """Send a request whose answer does not matter."""
        self._link.notify(request)

    def grant(self, threads: int) -> None:
        if threads != self._threads:
            self._threads = threads
            self._link.notify(Grant(threads))

    async def stop(self) -> None:
        """Returns once the process is gone. A worker has nothing to save, so it is simply killed."""
        self._kill("The model was unloaded.")
        await asyncio.shield(self.exited)

    def _answer(self, message: Forward | Grow) -> AsyncGenerator[Any, None]:
        async def grow(size: int, needed: bool) -> AsyncGenerator[bool, None]:
            yield self.grow(size, needed)

        if isinstance(message, Grow):
            return grow(message.size, message.needed)
        return self._call(message.model, message.request, message.scope)

    def _kill(self, cause: str) -> None:
        self._cause = self._cause or Unavailable(cause)
        self._channel.kill()

    async def _listen(self) -> Unavailable:
        watching = asyncio.create_task(self._watch())
        try:
            status = await self._receive()
            how = "was killed, perhaps for lack of memory" if status == -9 else None
            how = how or f"ended with status {status}; the server's log may say why"
            self._cause = self._cause or Unavailable(f"The model's worker {how}.")
        except NodeLost as error:
            self._cause = error
        watching.cancel()
        self._link.close(self._cause)
        await self._channel.close()
        await self._reservation.release()
        return self._cause

    async def _receive(self) -> int:
        while data := await self._channel.read():
            try:
                self._link.receive(data)
            except Exception as error:
                self._kill(f"The model's worker sent what cannot be read ({type(error).__name__}).")
        return await self._channel.wait()

    async def _watch(self) -> None:
        """A worker has hung if it does not answer, or if it answers that one step is taking too long."""
        with contextlib.suppress(TimeoutError):
            stalled = 0.0
            while stalled < self._hang_timeout:
                await asyncio.sleep(min(5, self._hang_timeout / 4))
                async with asyncio.timeout(self._hang_timeout):
                    [stalled] = [seconds async for seconds in self._link.call(Ping())]
        self._kill(f"The model's worker hung for {self._hang_timeout:g} seconds, and was stopped.")


async def _provide(reservation: Reservation, home: Home, files: Mapping[str, str], report: Report) -> None:
    if not reservation.shares_disk:
        paths = {files[name]: path for name, path in blobs.locate(home, files).items()}
        await reservation.provide(paths, lambda done, total: report(Progress("Copying to its node", done, total)))
