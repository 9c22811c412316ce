"""Ties a worker's life to its parent's, even when the parent is killed.

Everywhere, a worker exits when its pipe closes. That needs the worker to run Python, so where the system can kill
it instead, it is asked to as well.
"""

import ctypes
import signal
import sys
from functools import cache

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, *([signal.SIGBREAK] if hasattr(signal, "SIGBREAK") else [])]


def die_with_parent() -> None:
    """Called in the worker. Linux sends the signal when the *thread* that started the worker ends."""
    if sys.platform == "linux":
        pr_set_pdeathsig = 1
        prctl(pr_set_pdeathsig, signal.SIGKILL)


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
