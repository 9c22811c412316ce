"""A short-lived Python process, for work whose libraries or memory must stay out of the server."""

import asyncio
import contextlib
import sys
from collections.abc import Mapping, Sequence
from subprocess import PIPE, CompletedProcess

from roundhouse.core.system import lifetime


async def run_module(
    arguments: Sequence[str], seconds: float, given: bytes = b"", env: Mapping[str, str] | None = None
) -> CompletedProcess[bytes]:
    """As `python -m`. It is killed if the caller is cancelled, and after `seconds`, with a `TimeoutError`."""
    command = [sys.executable, "-P", "-m", *arguments]
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env)
    try:
        lifetime.adopt(process.pid)
        async with asyncio.timeout(seconds):
            output, errors = await process.communicate(given)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        status = await process.wait()
    return CompletedProcess(command, status, output, errors)
