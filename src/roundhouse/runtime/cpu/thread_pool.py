"""The threads that run a graph together."""

import threading
import time
import weakref
from dataclasses import dataclass
from queue import SimpleQueue

from roundhouse.runtime.cpu.kernel_cache import KernelLibrary


@dataclass(frozen=True, slots=True)
class Job:
    address: int  # of the step record
    ops: int
    memory: object  # whatever the record points to: a late helper still reads it after the step is over


class ThreadPool:
    """The caller is thread 0. Helpers start when they are first needed, and sleep between steps."""

    def __init__(self, library: KernelLibrary) -> None:
        self._library = library
        self._inboxes: list[SimpleQueue[Job | None]] = []
        weakref.finalize(self, _dismiss, self._inboxes)

    def run(self, job: Job, threads: int) -> None:
        while len(self._inboxes) < threads - 1:
            self._inboxes.append(SimpleQueue())
            arguments = (self._library, self._inboxes[-1], len(self._inboxes))
            threading.Thread(target=_help, args=arguments, name="kernels", daemon=True).start()
        for inbox in self._inboxes[: threads - 1]:
            inbox.put(job)
        _run_graph(self._library, job, 0)


def _run_graph(library: KernelLibrary, job: Job, thread: int) -> None:
    op = 0
    while (op := library.run_graph(job.address, thread, op)) < job.ops:
        time.sleep(50e-6)  # the thread that this one waits for may need its core


def _help(library: KernelLibrary, inbox: SimpleQueue[Job | None], thread: int) -> None:
    while job := inbox.get():
        _run_graph(library, job, thread)
        del job


def _dismiss(inboxes: list[SimpleQueue[Job | None]]) -> None:
    for inbox in inboxes:
        inbox.put(None)
