"""A job's processes: the check of its data, and one run of its trainer."""

import asyncio
import contextlib
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from roundhouse.core.errors import RoundhouseError, from_code
from roundhouse.core.system import lifetime, machine
from roundhouse.core.system.supervise import keeping
from roundhouse.store.home import Home
from roundhouse.training.processes.launch import Part, Program, launch_command

_PYTHON = (sys.executable, "-P")
_NEW_RUN = b"--- a new run ---\n"
_SIGNAL = r"died with <Signals\.\w+|Signal \d+ \(SIG(?!TERM)\w+\) received"  # in accelerate's words, or torchrun's


class Crash(RoundhouseError):
    """The trainer died without saying why, so another run may well succeed."""

    code = "trainer_crashed"


@contextlib.asynccontextmanager
async def _kept(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], stdout: int | None = None
) -> AsyncIterator[asyncio.subprocess.Process]:
    """When the block ends, the process and all that it started are gone."""
    with (folder / "log.txt").open("ab", buffering=0) as log:
        log.write(_NEW_RUN)
        process = await asyncio.create_subprocess_exec(
            *keeping(command, gives_way=True),
            stdin=asyncio.subprocess.PIPE,
            stdout=stdout or log,
            stderr=log,
            env={**os.environ, **environment},
            cwd=folder,
        )
    lifetime.adopt(process.pid)
    try:
        yield process
    finally:
        assert process.stdin
        process.stdin.close()
        await process.wait()


async def prepare(
    module: str, home: Home, folder: Path, environment: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """The module prints a summary or an error as JSON."""
    command = [*_PYTHON, "-m", module, str(home.path), str(folder)]
    async with _kept(command, folder, environment or {}, asyncio.subprocess.PIPE) as process:
        assert process.stdout
        output = await process.stdout.read()
    if not output:
        raise RoundhouseError(f"The check of the data ended with: {_last_words(folder)}")
    summary: dict[str, Any] = json.loads(output.splitlines()[-1])
    if "error" in summary:
        raise from_code(*summary["error"])
    return summary


async def graphics_cards(home: Home) -> list[dict[str, Any]]:
    """Each one's `name` and `bytes`."""
    with tempfile.TemporaryDirectory(dir=home.path) as scratch:
        return list((await prepare("roundhouse.training.processes.devices", home, Path(scratch)))["cards"])


async def train(
    home: Home,
    folder: Path,
    options: Mapping[str, Any],
    program: Program,
    cores: int,
    report: Callable[[dict[str, Any]], Awaitable[None]],
    part: Part | None = None,
) -> None:
    launch = launch_command(
        config=str(folder / "job.toml"),
        home=str(home.path),
        program=program,
        processes=options["processes"],
        gpu_ids=options["gpu_ids"],
        threads=options["threads"] or cores,
        part=part or Part(machine.free_port()),
        platform=sys.platform,
    )
    # A user's own accelerate settings (DeepSpeed, say) are looked for in HF_HOME, and must not apply here.
    environment = launch.environment | ({} if program.script else {"HF_HOME": str(folder), "HF_HUB_OFFLINE": "1"})
    command = [*([program.python] if program.python else _PYTHON), *launch.arguments]
    cause, unread = None, b""
    with (folder / "progress.jsonl").open("w+b", buffering=0) as progress:
        async with _kept(command, folder, environment) as process:
            ended, running = asyncio.ensure_future(process.wait()), True
            while running:
                running = not (await asyncio.wait([ended], timeout=0.25))[0]
                *lines, unread = (unread + progress.read()).split(b"\n")
                for facts in filter(None, map(_facts, lines)):
                    cause = cause or facts.get("error")
                    await report(facts)
    if cause:
        raise RoundhouseError(f"The trainer failed with {cause}")
    if process.returncode:
        words = _last_words(folder)
        killed = not 0 < process.returncode <= 128 or re.match(_SIGNAL, words)
        raise (Crash if killed else RoundhouseError)(f"The trainer ended with status {process.returncode}: {words}")


def _facts(line: bytes) -> dict[str, Any] | None:
    """A registered trainer may write anything."""
    with contextlib.suppress(ValueError, AttributeError):
        facts = json.loads(line)
        texts = {key: str(facts[key])[:2000] for key in ("message", "error") if facts.get(key)}
        return texts | {
            key: value for key, value in facts.items() if type(value) in (int, float) and math.isfinite(value)
        }
    return None


def log_end(folder: Path, size: int) -> bytes:
    with (folder / "log.txt").open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - size))
        return log.read()


def _last_words(folder: Path) -> str:
    """The signal that ended the last run, or its first exception, which is the trainer's rather than the launcher's."""
    text = log_end(folder, 16_000).rpartition(_NEW_RUN)[2].decode(errors="replace")
    found = re.search(_SIGNAL, text) or re.search(r"^[\w.]*(Error|Exception): .*", text, re.MULTILINE)
    return (found[0] if found else text.strip().rpartition("\n")[2] or "no message")[:500]
