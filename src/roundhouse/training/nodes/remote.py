"""One run of a built-in trainer on one or more nodes, as the server sees it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from roundhouse.core.errors import NodeLost, RoundhouseError
from roundhouse.store.files import blobs
from roundhouse.store.instance import Instance
from roundhouse.training.nodes.mirror import Receiver, listing
from roundhouse.training.processes.launch import Part, Program
from roundhouse.training.processes.run import Crash
from roundhouse.workers import wire
from roundhouse.workers.channel import Channel
from roundhouse.workers.nodes import NodeReservation

_INQUEST_SECONDS = 15  # in which a node's loss comes to light, after it has made the other nodes' trainers fail
_STOP_SECONDS = 10

Heard = Callable[[dict[str, Any]], Awaitable[None]]


class _Guest:
    def __init__(self, name: str, channel: Channel, folder: Path, report: Heard) -> None:
        self._name, self.channel, self._folder, self.report = name, channel, folder, report
        self.port = asyncio.Future[int]()
        self.ended = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        unpacker, receiver = wire.unpacker(), Receiver(self._folder)
        steps = {"begin": receiver.begin, "append": receiver.append, "commit": receiver.commit, "log": self._log}
        while data := await self.channel.read():
            unpacker.feed(data)
            for message in unpacker:
                match message:
                    case ["port", port]:
                        self.port.set_result(port)
                    case ["facts", facts]:
                        await self.report(facts)
                    case ["done"]:
                        return
                    case ["failed", crashed, words]:
                        raise (Crash if crashed else RoundhouseError)(f"On the node {self._name}: {words}")
                    case [step, *arguments]:
                        await asyncio.to_thread(steps[step], *arguments)  # type: ignore[arg-type]
        raise Crash(f"The trainer on the node {self._name} ended with status {await self.channel.wait()}.")

    def _log(self, text: bytes) -> None:
        with (self._folder / "log.txt").open("ab") as log:
            log.write(f"--- on the node {self._name} ---\n".encode() + text)

    async def stop(self) -> None:
        """It clears up if it can. Whatever is left of it ends with its reservation."""
        self.report = _ignore
        self.channel.write(wire.pack("stop"))
        with contextlib.suppress(TimeoutError, RoundhouseError):
            await asyncio.wait_for(self.ended, _STOP_SECONDS)
        await self.channel.close()


async def _ignore(_: dict[str, Any]) -> None:
    pass


async def train(
    instance: Instance,
    folder: Path,
    base: Mapping[str, str],
    options: Mapping[str, Any],
    program: Program,
    reservations: Sequence[NodeReservation],
    report: Heard,
) -> None:
    """Like `run.train`. The first reservation's trainer is the one that writes and reports."""
    home, guests = instance.database.home, list[_Guest]()
    files = dict.fromkeys(await asyncio.to_thread(listing, folder), "")
    try:
        if apart := [each for each in reservations if not each.shares_disk]:
            digests = await asyncio.to_thread(lambda: {name: blobs.digest(home, folder / name) for name in files})
            transfer = {digests[name]: folder / name for name in files}
            transfer |= {base[name]: path for name, path in blobs.locate(home, base).items()}
            await asyncio.gather(*(each.provide(transfer) for each in apart))
        for reservation in reservations:
            channel = await reservation.start("roundhouse.training.nodes.guest", {})
            guests.append(_Guest(reservation.node.name, channel, folder, _ignore if guests else report))
        first = guests[0]
        signs: list[asyncio.Future[Any]] = [first.port, first.ended]
        await asyncio.wait(signs, return_when=asyncio.FIRST_COMPLETED)
        if not first.port.done():
            await first.ended
        for rank, (reservation, guest) in enumerate(zip(reservations, guests, strict=True)):
            order = {"instance": instance.name, "job": folder.name, "folder": str(folder), "program": asdict(program)}
            part = asdict(Part(first.port.result(), reservations[0].node.address, rank, len(reservations)))
            place = {
                "part": part,
                "address": reservation.node.address,
                "cores": reservation.node.cores,
                "options": dict(options),
            }
            guest.channel.write(wire.pack(order | place | {"files": files if reservation.shares_disk else digests}))
        await _outcome([each.ended for each in guests])
    except NodeLost as error:
        raise Crash(error.message) from None
    finally:
        await asyncio.gather(*(each.stop() for each in guests))


async def _outcome(parts: Sequence[asyncio.Task[None]]) -> None:
    """When one fails, so do the rest. A death among them is the cause; otherwise the first failure is."""
    errors: list[BaseException] = []
    pending = set(parts)
    while pending:
        patience = _INQUEST_SECONDS if errors else None
        done, pending = await asyncio.wait(pending, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        errors += [error for each in done if (error := each.exception())]
        if death := next((each for each in errors if isinstance(each, Crash | NodeLost)), None):
            raise death
        if not done:
            break
    if errors:
        raise errors[0]
