"""One node's part in a run. It trains in a copy of the job's folder, and sends back what the trainer says and writes.

On its pipe it offers a port, reads one order, and then ends the run when anything more comes or the pipe closes.
"""

import asyncio
import os
import shutil
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from roundhouse.core.errors import RoundhouseError
from roundhouse.core.system import lifetime, machine
from roundhouse.store.files import blobs
from roundhouse.store.home import Home
from roundhouse.training.nodes.mirror import Sender
from roundhouse.training.processes import run
from roundhouse.training.processes.checkpoints import checkpoints_of
from roundhouse.training.processes.launch import Part, Program
from roundhouse.workers import wire

_LOG_BYTES = 2**16  # of a log's end, which go to the server's


def _lay_out(home: Home, order: Mapping[str, Any], folder: Path) -> None:
    for earlier in folder.parent.glob("*"):  # of a run that was killed
        if earlier == folder or not earlier.name.startswith(order["job"]):
            shutil.rmtree(earlier, ignore_errors=True)
    for name, digest in order["files"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(blobs.path_of(home, digest) if digest else Path(order["folder"], name), folder / name)


def _use_interface_of(address: str) -> None:
    """Left to themselves, these libraries go by the host's name, which often stands for loopback."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, interface)


async def _train(home: Home, order: Mapping[str, Any], folder: Path, send: Callable[..., None]) -> None:
    part, options = Part(**order["part"]), order["options"]
    await asyncio.to_thread(_lay_out, home, order, folder)
    if options["gpu_ids"]:  # those that Ray has chosen
        options["gpu_ids"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    if part.nodes > 1:
        _use_interface_of(order["address"])
    sender, sent = Sender(folder, send), checkpoints_of(folder)

    async def report(facts: dict[str, Any]) -> None:
        nonlocal sent
        if (saved := checkpoints_of(folder)) != sent or "saved" in facts:
            sent = saved if await asyncio.to_thread(sender.send_changes) else {}
        send("facts", facts)

    try:
        await run.train(home, folder, options, Program(**order["program"]), order["cores"], report, part)
    except run.Crash:
        sender.send_changes()
        raise
    if not part.rank:
        sender.send_changes()


async def main() -> None:
    home, (incoming, outgoing) = Home(Path(sys.argv[1])), lifetime.take_standard_streams()

    def send(*message: object) -> None:
        outgoing.write(wire.pack(message))
        outgoing.flush()

    send("port", machine.free_port(""))
    unpacker = wire.unpacker()
    while not (order := next(unpacker, None)):
        if not (data := os.read(incoming, 2**20)):
            return
        unpacker.feed(data)
    folder = home.cache / "runs" / order["instance"] / f"{order['job']}-{order['part']['rank']}"
    training, loop = asyncio.create_task(_train(home, order, folder, send)), asyncio.get_running_loop()

    def stop_when_told() -> None:
        if next(unpacker, None) is None:
            os.read(incoming, 1)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(training.cancel)

    threading.Thread(target=stop_when_told, daemon=True).start()
    outcome: tuple[object, ...] = ("done",)
    try:
        await training
    except asyncio.CancelledError:
        pass
    except (RoundhouseError, OSError) as error:
        outcome = ("failed", isinstance(error, run.Crash), str(error))
    with suppress(FileNotFoundError):
        send("log", run.log_end(folder, _LOG_BYTES))
    shutil.rmtree(folder, ignore_errors=True)
    send(*outcome)


if __name__ == "__main__":
    lifetime.die_with_parent()
    lifetime.leave_stopping_to_parent()
    asyncio.run(main())
