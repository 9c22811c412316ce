"""What this process may use of its machine: cores and memory within a container's limits, a GPU, a port."""

import math
import os
import platform
import shutil
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


def cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the CPU quota; sibling threads only fight over vector units."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    if allowed is None:
        count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
        if hasattr(psutil.Process, "cpu_affinity"):
            count = min(count, len(psutil.Process().cpu_affinity()))
    else:
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({_read(root / topology.format(cpu)) or cpu for cpu in allowed})
    for group in _cgroups(root, "cpu"):
        words = (_read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")).split()
        if len(words) == 2 and words[0].isdigit():
            count = min(count, math.floor(int(words[0]) / int(words[1])))
    return max(1, count)


def memory(root: Path = Path("/")) -> int:
    total = psutil.virtual_memory().total
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            total = min(total, int(limit))
    return total


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups (version 1 or 2) and their ancestors, any of which may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(*paths: Path) -> str:
    try:
        return " ".join(path.read_text().strip() for path in paths)
    except OSError:
        return ""


def default_budget(capacity: int) -> int:
    """Leave a fifth to the system, to other programs, and to what no estimate foresees."""
    return capacity * 4 // 5


def gpu_is_likely() -> bool:
    """A guess that needs no PyTorch."""
    return bool(shutil.which("nvidia-smi")) or (platform.system(), platform.machine()) == ("Darwin", "arm64")


def free_port(host: str = "127.0.0.1") -> int:
    """For a program that cannot be handed a bound socket."""
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


def lasting_fault() -> str | None:
    """After some errors, such as an illegal access, CUDA refuses all further work of the process."""
    torch = sys.modules.get("torch")
    if not (torch and hasattr(torch, "cuda") and torch.cuda.is_initialized()):
        return None
    try:
        for index in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(index):
                torch.cuda.synchronize(index)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None
