"""What runs on a node: an agent for its files, and a relay for each process."""

import asyncio
import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from roundhouse.core.system import machine
from roundhouse.core.system.files import rename, replacing
from roundhouse.core.system.release import VERSION
from roundhouse.store.files import blobs, trees
from roundhouse.store.home import Home
from roundhouse.workers.channel import ChildProcess

_FORSAKEN_SECONDS = 30  # without a call from the server, after which a relay ends; the server gives up sooner
_LOG_LINES = 1000  # that wait for the server; more are dropped


class NodeAgent:
    """Its methods block, and run in threads of their own."""

    def settle(self, server_home: str, identity: str, instance: str) -> dict[str, Any]:
        """Choose the folder for this server's files: its own home if that is here, else one inside the node's."""
        own = Home(Path(server_home))
        if own.known_as(identity):
            self._home = own
        else:
            (host := Home.find()).make_private()
            self._home = Home(host.path / "guests" / f"{identity}-{instance}")
            for folder in (self._home.blobs, self._home.cache, host.cache / "kernels"):
                folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # they depend on the machine alone
                (self._home.cache / "kernels").symlink_to(host.cache / "kernels", target_is_directory=True)
            for part in self._home.blobs.glob("*.part"):
                part.unlink(missing_ok=True)
            shutil.rmtree(self._home.cache / "runs", ignore_errors=True)
        facts = {"home": str(self._home.path), "shared": self._home == own, "cores": machine.cores()}
        return facts | {"version": VERSION}

    def ping(self) -> None:
        pass

    def missing(self, digests: Sequence[str]) -> list[str]:
        return [digest for digest in digests if not blobs.is_intact(self._home, digest)]

    def write(self, transfer: str, offset: int, data: bytes) -> None:
        with os.fdopen(os.open(self._part(transfer), os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.seek(offset)
            file.write(data)

    def finish(self, transfer: str, digest: str, sha256: str) -> bool:
        """Whether what has come has that SHA-256. Only then is it a blob, whose `digest` may be an alias."""
        with (part := self._part(transfer)).open("r+b") as file:
            whole = hashlib.file_digest(file, "sha256").hexdigest() == sha256
            os.fsync(file.fileno())
        if whole and digest != sha256:
            with replacing(self._home.aliases / digest) as alias:
                alias.write(sha256.encode())
        if whole:
            rename(part, blobs.path_of(self._home, digest))
        return whole

    def discard(self, transfer: str) -> None:
        self._part(transfer).unlink(missing_ok=True)

    def listing(self) -> list[str]:
        return [path.name.removeprefix("sha256-") for path in self._home.blobs.glob("sha256-*")]

    def remove(self, digests: Sequence[str]) -> None:
        """With all that was made from them."""
        made = [self._home.cache / "derived" / digest for digest in digests]
        for folder in (*made, *trees.outdated(self._home, set(digests).__contains__)):
            shutil.rmtree(folder, ignore_errors=True)
        for digest in digests:
            blobs.path_of(self._home, digest).unlink(missing_ok=True)

    def _part(self, transfer: str) -> Path:
        return self._home.blobs / f"{transfer}.part"


class Relay:
    """Passes bytes between the server and one process, which is the same as on a single machine and dies with it."""

    async def start(self, module: str, home: str, gpus: float, environment: dict[str, str]) -> int:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's guess; the pool grants the cores
        self._said: list[str] = []
        self._called = time.monotonic()
        environment |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
        self._child = await ChildProcess.start(module, Home(Path(home)), environment, self._say)
        self._guard = asyncio.create_task(self._end_if_forsaken())
        return self._child.pid

    async def write(self, data: bytes) -> None:
        self._child.write(data)

    async def read(self) -> tuple[bytes | None, list[str]]:
        """All that the process has written since the last call (None after a second of nothing), and its log."""
        data, self._called = None, time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                data = await self._child.read()
        return data, self._take_log()

    async def measure(self, mapped: int) -> int | None:
        return await self._child.measure(mapped)

    async def kill(self) -> None:
        self._child.kill()

    async def wait(self) -> tuple[int, list[str]]:
        status = await self._child.wait()
        await self._child.close()
        return status, self._take_log()

    async def ping(self) -> None:
        pass

    def _say(self, text: str, _: int) -> None:
        if len(self._said) < _LOG_LINES:
            self._said.append(text)

    def _take_log(self) -> list[str]:
        said, self._said = self._said, []
        return said

    async def _end_if_forsaken(self) -> None:
        """Behind a partition, nobody else can tell it to."""
        while time.monotonic() - self._called < _FORSAKEN_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(1)
        os._exit(1)
