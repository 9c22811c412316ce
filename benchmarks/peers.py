"""Starting and stopping the servers that Roundhouse is compared with."""

import contextlib
import http.client
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence

import psutil

from tests.servers import wait_for


def answers(port: int, path: str) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        link.request("GET", path)
        return link.getresponse().status == 200
    return False


@contextlib.contextmanager
def started(command: Sequence[object], env: Mapping[str, str] | None = None) -> Iterator[psutil.Popen]:
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    process = psutil.Popen(list(map(str, command)), env={**os.environ, **(env or {})}, **quiet)
    try:
        yield process
    finally:
        family = [process, *process.children(recursive=True)] if process.poll() is None else []
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=5)


@contextlib.contextmanager
def serving(
    command: Sequence[object], port: int, path: str, env: Mapping[str, str] | None = None
) -> Iterator[psutil.Popen]:
    with started(command, env) as process:
        wait_for(lambda: process.poll() is not None or answers(port, path), 300)
        assert process.poll() is None, f"This ended with status {process.returncode}: {command}"
        yield process
