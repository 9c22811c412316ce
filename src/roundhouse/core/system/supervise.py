"""Runs a command, and ends its whole tree when standard input closes.

Whoever starts it holds the other end of that pipe, so being asked to stop and losing that process are the same to it.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence

import psutil

from roundhouse.core.system import lifetime


def keeping(command: Sequence[str], *, gives_way: bool = False) -> list[str]:
    """The command line that runs `command` under a supervisor, at a low priority if it `gives_way`."""
    return [sys.executable, "-P", "-m", "roundhouse.core.system.supervise", "low" if gives_way else "usual", *command]


def _give_way() -> None:
    if sys.platform == "win32":
        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(15)  # Linux then weighs it 36 against a worker's 1,024, and gives it the worker's gaps too


def _end_tree() -> None:
    while family := psutil.Process().children(recursive=True):
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=1)


def main() -> None:
    if sys.argv[1] == "low":
        _give_way()
    if sys.platform == "linux":
        pr_set_child_subreaper = 36  # so that a process whose parent has died is still found below this one
        lifetime.prctl(pr_set_child_subreaper, 1)
    if sys.platform != "win32":
        os.setpgid(0, 0)  # out of Ctrl-C's reach; a new session would get its own share of the processor on Linux
    for number in lifetime.STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    process, over = subprocess.Popen(sys.argv[2:], stdin=subprocess.DEVNULL), threading.Event()
    for wait in (process.wait, lambda: os.read(0, 1)):
        threading.Thread(target=lambda wait=wait: (wait(), over.set()), daemon=True).start()  # type: ignore
    over.wait()
    status = process.returncode
    _end_tree()
    os._exit(1 if status is None else 128 - status if status < 0 else status)


if __name__ == "__main__":
    main()
