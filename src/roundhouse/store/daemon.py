"""Which server owns a port. The lock says whether one runs; the record beside it says how to reach it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from roundhouse.core.errors import RoundhouseError
from roundhouse.core.system.files import replacing
from roundhouse.store import locks
from roundhouse.store.home import Home


@dataclass(frozen=True)
class Daemon:
    host: str
    port: int
    instance: str
    pid: int
    started: float  # the process's creation time, which tells it from a later one with the same pid
    token: str  # gives whoever can read the home an admin's rights, until this server ends
    certificate: str | None = None
    temporary: bool = False  # it serves one command


@contextmanager
def owning(home: Home, daemon: Daemon) -> Iterator[None]:
    record = _path(home, daemon.port, "json")
    if not is_running(home, daemon.port):
        record.unlink(missing_ok=True)  # of a server that was killed; it must not be read under the new lock
    if not (lock := locks.take(_path(home, daemon.port, "lock"))):
        raise RoundhouseError(f"Another Roundhouse server of this home owns port {daemon.port}.")
    try:
        with replacing(record) as file:
            os.chmod(file.name, 0o600)
            file.write(json.dumps({"format": 1, **asdict(daemon)}).encode())
        yield
    finally:
        record.unlink(missing_ok=True)
        lock.release()


def is_running(home: Home, port: int) -> bool:
    lock = _path(home, port, "lock")
    return lock.exists() and locks.is_held(lock)


def find(home: Home, port: int) -> Daemon | None:
    if not is_running(home, port):
        return None
    try:
        values = json.loads(_path(home, port, "json").read_bytes())
    except FileNotFoundError:  # it is just starting or ending
        return None
    return Daemon(**{name: values[name] for name in Daemon.__match_args__})


def holder_of(home: Home, instance: str) -> Daemon | None:
    servers = (find(home, port) for port in running_ports(home))
    return next((server for server in servers if server and server.instance == instance), None)


def running_ports(home: Home) -> list[int]:
    ports = [int(path.stem.removeprefix("port-")) for path in (home.path / "run").glob("port-[0-9]*.lock")]
    return sorted(port for port in ports if is_running(home, port))


def _path(home: Home, port: int, suffix: str) -> Path:
    return home.path / "run" / f"port-{port}.{suffix}"
