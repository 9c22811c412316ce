"""An engine in a child process, seen from its parent."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import psutil

from roundhouse.core import lifetime, limits, machine
from roundhouse.core.engine import Events, Report
from roundhouse.core.errors import NotFound, Unavailable
from roundhouse.core.events import Footprint, ModelInfo
from roundhouse.core.requests import Request
from roundhouse.core.spec import ModelSpec
from roundhouse.store.home import Home
from roundhouse.workers.link import Link
from roundhouse.workers.wire import Grant, Load, Ping, Plan, Scoped

Caller = Callable[[str, Request, int | None], Events]
log = logging.getLogger(__name__)

_SILENT_LOAD = 4  # times as long may pass without progress: a load may be waiting for another worker's packing

_ENVIRONMENT = {
    # The engine decides how many threads run. These libraries would each start one for every core.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # glibc would otherwise map and fault in fresh pages for each short-lived array of 128 KiB or more.
    "MALLOC_MMAP_THRESHOLD_": str(4 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(8 * 2**20),
}


def _no_other_models(model: str, *_: object) -> Events:
    raise NotFound(f"There is no model {model!r} here.")


class Worker:
    """An `Engine`, once `plan` has made it and `load` has returned."""

    footprint: Footprint
    info: ModelInfo

    def __init__(self, process: asyncio.subprocess.Process, call: Caller, hang_timeout: float) -> None:
        self._process, self._hang_timeout, self._threads = process, hang_timeout, 0
        self._cause: str | None = None
        self._family: list[psutil.Process] = []  # what the worker had started: their memory is the model's too
        self._link = Link(self._write, lambda forward: call(forward.model, forward.request, forward.scope))
        self.exited = asyncio.create_task(self._listen())
        """Done once the process is gone, with a sentence on how."""

    @classmethod
    async def plan(
        cls,
        spec: ModelSpec,
        home: Home,
        budget: Mapping[str, int],
        call: Caller = _no_other_models,
        hang_timeout: float = limits.HANG_SECONDS,
        replica: int = 0,
        cores: int | None = None,
    ) -> "Worker":
        """Start a process that has checked and sized the model."""
        command = [sys.executable, "-P", "-m", "roundhouse.workers.child", str(home.path)]
        pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], asyncio.subprocess.PIPE)
        try:
            process = await asyncio.create_subprocess_exec(*command, env=os.environ | _ENVIRONMENT, **pipes)
        except OSError as error:
            raise Unavailable(f"No worker could be started: {error.strerror}.") from error
        lifetime.adopt(process.pid)
        worker = cls(process, call, hang_timeout)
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
                        self.info, self._family = event, self._descendants()
                    else:
                        report(event)
        except BaseException as error:
            await self.stop()
            if isinstance(error, TimeoutError):
                raise Unavailable(f"The model made no progress in loading for {patience:g} seconds.") from None
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._cause is None and self._process.returncode is None

    def run(self, request: Request, scope: int | None = None) -> Events:
        return self._link.call(request if scope is None else Scoped(scope, request))

    def notify(self, request: Request) -> None:
        """Send a request whose answer does not matter."""
        self._link.notify(request)

    def grant(self, threads: int) -> None:
        if threads != self._threads:
            self._threads = threads
            self._link.notify(Grant(threads))

    def private_memory(self) -> int | None:
        """Resident bytes that are not mapped files, of the worker and of what it has started."""
        try:
            sizes = [each.memory_info() for each in (psutil.Process(self.pid), *self._descendants())]
        except psutil.Error:
            return None
        if sys.platform == "linux":
            return sum(each.rss - each.shared for each in sizes)
        return max(0, sum(each.rss for each in sizes) - sum(self.footprint.shared.values()))

    def _descendants(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self.pid).children(recursive=True) if self._process.returncode is None else []
        except psutil.Error:
            return []

    async def stop(self) -> None:
        """Returns once the process is gone. A worker has nothing to save, so it is simply killed."""
        self._kill("The model was unloaded.")
        await asyncio.shield(self.exited)

    def _kill(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._family += self._descendants()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    def _write(self, data: bytes) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(data)

    async def _listen(self) -> str:
        assert self._process.stdout and self._process.stdin
        watching, relaying = asyncio.create_task(self._watch()), asyncio.create_task(self._relay_log())
        try:
            while data := await self._process.stdout.read(2**16):
                self._link.receive(data)
        except Exception as error:
            self._kill(f"The model's worker sent what cannot be read ({type(error).__name__}).")
        self._process.stdin.close()
        status = await self._process.wait()
        if status == -9:
            self._cause = self._cause or "The model's worker was killed, perhaps for lack of memory."
        self._cause = self._cause or f"The model's worker ended with status {status}; the server's log may say why."
        watching.cancel()
        self._link.close(Unavailable(self._cause))
        await self._end_family()
        await asyncio.wait([relaying], timeout=1)
        return self._cause

    async def _end_family(self) -> None:
        """The youngest first, so that a keeper sees its tree end before it does."""
        for member in reversed(self._family):
            with contextlib.suppress(psutil.Error, TimeoutError):
                member.kill()
                async with asyncio.timeout(10):
                    while member.is_running() and member.status() != psutil.STATUS_ZOMBIE:  # noqa: ASYNC110
                        await asyncio.sleep(0.01)

    async def _watch(self) -> None:
        """A worker has hung if it does not answer, or if it answers that one step is taking too long."""
        with contextlib.suppress(TimeoutError):
            stalled = 0.0
            while stalled < self._hang_timeout:
                await asyncio.sleep(min(5, self._hang_timeout / 4))
                async with asyncio.timeout(self._hang_timeout):
                    [stalled] = [seconds async for seconds in self._link.call(Ping())]
        self._kill(f"The model's worker hung for {self._hang_timeout:g} seconds, and was stopped.")

    async def _relay_log(self) -> None:
        assert self._process.stderr
        while data := await self._process.stderr.read(2**16):
            log.warning("%s", data.decode(errors="replace").rstrip(), extra={"pid": self.pid})
