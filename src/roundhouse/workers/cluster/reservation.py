"""Room that Ray has set aside on a node, and the pipe to the process in it."""

import asyncio
import contextlib
import signal
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from roundhouse.core.errors import NodeLost, RoundhouseError
from roundhouse.workers.channel import PIECE, Channel, to_log
from roundhouse.workers.cluster.actors import Relay
from roundhouse.workers.cluster.file_transfer import FileTransfer
from roundhouse.workers.cluster.member import Member

_Relay = ray.remote(Relay)
_INLINE_BYTES = 2**16  # more goes through Ray's object store, and putting it there can block
_DYING_SECONDS = 0.5  # by which a node's processes may outlast each other
# A call takes milliseconds from the node's cores, too much for each token of a quick model. So a trickle gathers for
# this long between calls, but for the first few after anything is sent: a short answer or a first token does not wait.
_GATHER_SECONDS, _PROMPT_READS = 0.1, 3
_CREDIT_BYTES = 12  # so little is a stream's credit or its cancelling, not a request


class RayReservation:
    def __init__(self, member: Member, transfer: FileTransfer, group: Any, index: int, gpus: float) -> None:
        self.node, self.shares_disk = member.node, member.shares_disk
        self._member, self._transfer, self._group, self._index, self._gpus = member, transfer, group, index, gpus
        self._held = Counter[str]()
        self._released = False

    async def provide(self, files: Mapping[str, Path], report: Callable[[int, int], None] = lambda *_: None) -> None:
        new = Counter(files.keys() - self._held.keys())
        if not self._released:
            self._held += new
            self._transfer.held += new
        await self._transfer.provide(files, report)

    async def start(self, module: str, environment: Mapping[str, str]) -> Channel:
        place = PlacementGroupSchedulingStrategy(self._group, self._index)
        relay = _Relay.options(num_cpus=0, num_gpus=self._gpus, scheduling_strategy=place).remote()
        pid = await self._member.ask(relay.start.remote(module, self._member.home, self._gpus, dict(environment)))
        return RayChannel(self._member, relay, pid)

    async def release(self) -> None:
        """Ray ends the actors of a group that is removed. Berths that were placed together end together."""
        if not self._released:
            self._released = True
            self._transfer.held -= self._held
            await asyncio.to_thread(ray.util.remove_placement_group, self._group)


class RayChannel:
    """One call is under way in each direction, and carries all that has gathered: so a busy pipe costs few calls."""

    def __init__(self, member: Member, relay: Any, pid: int) -> None:
        self._member, self._relay, self.pid = member, relay, pid
        self.running, self._killed = True, False
        self._unsent = bytearray()
        self._writing: asyncio.Task[None] | None = None
        self._broken: NodeLost | None = None
        self._hurry, self._prompt_reads = asyncio.Event(), 0

    def write(self, data: bytes) -> None:
        if self.running:
            self._unsent += data
            self._prompt_reads = max(self._prompt_reads, _PROMPT_READS if len(data) > _CREDIT_BYTES else 1)
            self._hurry.set()
            self._writing = self._writing or asyncio.create_task(self._write())

    async def _write(self) -> None:
        with contextlib.suppress(RoundhouseError):  # the reader reports it
            while piece := bytes(self._unsent[:PIECE]):
                del self._unsent[:PIECE]
                send = self._relay.write.remote
                await self._ask(send(piece) if len(piece) < _INLINE_BYTES else await asyncio.to_thread(send, piece))
            self._writing = None

    async def read(self) -> bytes:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GATHER_SECONDS):
                await self._hurry.wait()
        data: bytes | None = None
        while data is None:
            data, said = await self._ask(self._relay.read.remote())
            self._log(said)
        self._prompt_reads = 1 if len(data) >= _INLINE_BYTES else self._prompt_reads - 1
        self._hurry.set() if self._prompt_reads > 0 else self._hurry.clear()
        return data

    async def measure(self, mapped: int) -> int | None:
        size: int | None = await self._ask(self._relay.measure.remote(mapped))
        return size

    def kill(self) -> None:
        if self.running and not self._killed:
            self._killed = True
            self._relay.kill.remote()

    async def wait(self) -> int:
        self.running = False
        status, said = await self._ask(self._relay.wait.remote())
        self._log(said)
        if status in (-signal.SIGKILL, -signal.SIGTERM) and not self._killed:  # by itself, or with its whole node?
            await asyncio.sleep(_DYING_SECONDS)
            await self._ask(self._relay.ping.remote())
        return int(status)

    async def close(self) -> None:
        if self._writing:
            self._writing.cancel()

    async def _ask(self, reference: Any) -> Any:
        """Bytes may have been lost with a failed call, so after one the pipe stays broken."""
        try:
            if not self._broken:
                return await self._member.ask(reference)
        except RoundhouseError as error:
            self._broken, self.running = NodeLost(error.message), False
        raise self._broken

    def _log(self, said: list[str]) -> None:
        for text in said:
            to_log(text, self.pid, node=self._member.node.name)
