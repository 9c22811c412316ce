"""A process of Roundhouse's own, and the pipe to it."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import psutil

from roundhouse.core.errors import Unavailable
from roundhouse.core.system import lifetime, logs
from roundhouse.store.home import Home

log = logging.getLogger(__name__)

PIECE = 8 * 2**20  # the most bytes that are read, or sent to another machine, at once

_ENVIRONMENT = {
    # The engine decides how many threads run. These libraries would each start one for every core.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # glibc would otherwise map and fault in fresh pages for each short-lived array of 128 KiB or more.
    "MALLOC_MMAP_THRESHOLD_": str(4 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(8 * 2**20),
}


class Channel(Protocol):
    """Where the process is on another machine, whatever waits raises `NodeLost` if that cannot be reached."""

    @property
    def pid(self) -> int: ...

    @property
    def running(self) -> bool: ...

    def write(self, data: bytes) -> None: ...

    async def read(self) -> bytes:
        """What the process has written; nothing once it has closed its end."""

    async def measure(self, mapped: int) -> int | None:
        """Resident bytes of the process and of what it has started, without the files that they have `mapped`."""

    def kill(self) -> None: ...

    async def wait(self) -> int:
        """Close the pipe, and give the exit status."""

    async def close(self) -> None:
        """After `wait`: returns once all that the process started is gone too."""


class ChildProcess:
    def __init__(self, process: asyncio.subprocess.Process, say: Callable[[str, int], None]) -> None:
        self._process, self.pid = process, process.pid
        self._family: list[psutil.Process] = []
        self._relaying = asyncio.create_task(self._relay_log(say))

    @classmethod
    async def start(
        cls, module: str, home: Home, environment: Mapping[str, str], say: Callable[[str, int], None]
    ) -> "ChildProcess":
        """`say` gets what the process writes to its standard error, and its id."""
        command = [sys.executable, "-P", "-m", module, str(home.path)]
        pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], asyncio.subprocess.PIPE)
        try:
            process = await asyncio.create_subprocess_exec(
                *command, env={**os.environ, **_ENVIRONMENT, **environment}, limit=PIECE // 2, **pipes
            )
        except OSError as error:
            raise Unavailable(f"No worker could be started: {error.strerror}.") from error
        lifetime.adopt(process.pid)
        return cls(process, say)

    @property
    def running(self) -> bool:
        return self._process.returncode is None

    def write(self, data: bytes) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(data)

    async def read(self) -> bytes:
        assert self._process.stdout
        return await self._process.stdout.read(PIECE)

    async def measure(self, mapped: int) -> int | None:
        self._family = self._descendants()  # remembered, since they cannot be found once the process has died
        try:
            sizes = [each.memory_info() for each in (psutil.Process(self.pid), *self._family)]
        except psutil.Error:
            return None
        if sys.platform == "linux":
            return sum(each.rss - each.shared for each in sizes)
        return max(0, sum(each.rss for each in sizes) - mapped)

    def kill(self) -> None:
        self._family += self._descendants()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def wait(self) -> int:
        assert self._process.stdin
        self._process.stdin.close()
        return await self._process.wait()

    async def close(self) -> None:
        for member in reversed(
            self._family
        ):  # the youngest first, so that a supervisor sees its tree end before it does
            with contextlib.suppress(psutil.Error, TimeoutError):
                member.kill()
                async with asyncio.timeout(10):
                    while member.is_running() and member.status() != psutil.STATUS_ZOMBIE:  # noqa: ASYNC110
                        await asyncio.sleep(0.01)
        await asyncio.wait([self._relaying], timeout=1)

    def _descendants(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self.pid).children(recursive=True) if self.running else []
        except psutil.Error:
            return []

    async def _relay_log(self, say: Callable[[str, int], None]) -> None:
        assert self._process.stderr
        while data := await self._process.stderr.read(2**16):
            say(data.decode(errors="replace").rstrip(), self.pid)


def to_log(text: str, pid: int, **facts: str) -> None:
    for request_id, part in logs.relayed(text):
        log.warning("%s", part, extra={"request_id": request_id, "pid": pid, **facts})
