"""Ties a worker's life to its parent's, even when the parent is killed.

Everywhere, a worker exits when its pipe closes. That needs the worker to run Python, so where the system can kill
it instead, it is asked to as well.
"""

import asyncio
import ctypes
import io
import os
import signal
import sys
from collections.abc import Coroutine
from functools import cache
from typing import Any, BinaryIO

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, *([signal.SIGBREAK] if hasattr(signal, "SIGBREAK") else [])]


def die_with_parent() -> None:
    """Called in the worker. Linux sends the signal when the *thread* that started the worker ends."""
    if sys.platform == "linux":
        pr_set_pdeathsig = 1
        prctl(pr_set_pdeathsig, signal.SIGKILL)


def leave_stopping_to_parent() -> None:
    """Ctrl-C and a service manager's SIGTERM reach the whole group; the parent drains first, then stops its workers.

    The signals are handled rather than ignored, or the processes that users' code starts could not be terminated.
    """

    def set_all(handler: Any) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, handler)

    set_all(lambda *_: None)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: set_all(signal.SIG_DFL))


def take_standard_streams() -> tuple[int, BinaryIO]:
    """Make the pipes to the parent private: whatever is printed goes to the log, and nothing can be read."""
    incoming, outgoing = os.dup(0), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # the process is killed rather than ended
    if sys.platform != "win32":  # a fork in a user's code must not keep the pipe open after this process has died
        os.register_at_fork(after_in_child=lambda: os.dup2(0, outgoing.fileno(), inheritable=False))
    return incoming, outgoing


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt(pid: int) -> None:
    """Called in the parent. Windows ends a job's processes when its last handle, which the parent holds, closes."""
    if sys.platform == "win32":
        set_quota_and_terminate = 0x0101
        kernel = ctypes.WinDLL("kernel32")
        kernel.OpenProcess.restype = ctypes.c_void_p
        process = ctypes.c_void_p(kernel.OpenProcess(set_quota_and_terminate, False, pid))
        kernel.AssignProcessToJobObject(_job(), process)
        kernel.CloseHandle(process)


if sys.platform == "win32":

    @cache
    def _job() -> ctypes.c_void_p:
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        extended_limits, kill_on_close = 9, 0x2000
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose LimitFlags are at byte 16
        limits[4] = kill_on_close
        kernel.SetInformationJobObject(job, extended_limits, limits, ctypes.sizeof(limits))
        return job


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    if sys.platform == "win32":
        asyncio.run(main)
    else:
        import uvloop

        uvloop.run(main)
