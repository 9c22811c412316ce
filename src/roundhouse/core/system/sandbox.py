"""Runs native code on a caller's input in a helper process, whose crash, hang or greed costs only that request.

It guards against faults, and is no barrier to an attacker: the helper has the rights of its worker.
"""

import faulthandler
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, BinaryIO, TypeVar

import psutil

from roundhouse.core.errors import InvalidRequest, fit_to_show, from_code
from roundhouse.core.system import lifetime, logs

T = TypeVar("T")

_STACK_BYTES = 2**22  # less than any of a worker's threads has, so what passes here passes there
_IDLE_SECONDS = 60  # after which a helper gives its memory back

_idle: dict["subprocess.Popen[bytes]", threading.Timer] = {}
_lock = threading.Lock()


def call(work: Callable[[], T], seconds: float, memory: int, failure: InvalidRequest) -> T:
    """`work` must be picklable. The `failure` is raised if it ends its process, or passes a limit."""
    helper = _take()
    assert helper.stdin and helper.stdout
    try:
        pickle.dump((work, seconds, memory), helper.stdin)
        helper.stdin.flush()
        result, error = pickle.load(helper.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        _end(helper)
        raise failure from None
    with _lock:
        _idle[helper] = timer = threading.Timer(_IDLE_SECONDS, _retire, [helper])
        timer.daemon = True
        timer.start()
    if error:
        raise from_code(*error)
    return result  # type: ignore[no-any-return]


def _take() -> "subprocess.Popen[bytes]":
    with _lock:
        while _idle:
            helper, timer = _idle.popitem()
            timer.cancel()
            if helper.poll() is None:
                return helper
            _end(helper)
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    helper = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
    lifetime.adopt(helper.pid)
    return helper


def _retire(helper: "subprocess.Popen[bytes]") -> None:
    with _lock:
        if _idle.pop(helper, None):
            _end(helper)


def _end(helper: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), helper:
        helper.kill()


def _limit_memory(more: int | None) -> None:
    if sys.platform == "linux":
        import resource

        most = resource.getrlimit(resource.RLIMIT_AS)[1]
        wanted = most if more is None else psutil.Process().memory_info().vms + more
        resource.setrlimit(resource.RLIMIT_AS, (wanted if most < 0 else min(wanted, most), most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _answer(outgoing: BinaryIO, nowhere: int, work: Callable[[], Any], seconds: float, memory: int) -> None:
    faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)  # which needs no GIL
    try:
        _limit_memory(memory)
        answer: tuple[Any, Any] = work(), None
    except (MemoryError, RecursionError):
        os._exit(1)
    except Exception as error:
        known = fit_to_show(error)
        answer = None, (known.code, known.message, known.field)
    faulthandler.cancel_dump_traceback_later()
    _limit_memory(None)
    pickle.dump(answer, outgoing)
    outgoing.flush()


def main() -> None:
    """It goes on reading while it works, and so ends with its worker."""
    lifetime.leave_stopping_to_parent()
    incoming, outgoing = lifetime.take_standard_streams()
    logs.start_in_worker()
    threading.stack_size(_STACK_BYTES)
    thread, calls, nowhere = ThreadPoolExecutor(1), os.fdopen(incoming, "rb"), os.open(os.devnull, os.O_WRONLY)
    while calls.peek(1):
        thread.submit(_answer, outgoing, nowhere, *pickle.load(calls)).add_done_callback(
            lambda done: done.exception() and os._exit(1)
        )


if __name__ == "__main__":
    try:
        main()
    finally:
        os._exit(0)
