"""An op at run time: its queue, from which its workers take batches. All of it runs on the event loop."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol

from roundhouse.core.errors import OpFailed
from roundhouse.pipeline.context import Values
from roundhouse.pipeline.execution.perform import Outcome
from roundhouse.pipeline.ops import Item, Op
from roundhouse.pipeline.values import copied


@dataclass(eq=False, slots=True)
class Job:
    """One attempt at one item. It is cancelled by cancelling its `result`."""

    item: Item
    shared: bool  # whether anything else may yet see its inputs
    bulk: bool
    send: Callable[[Values], Awaitable[None]]  # takes the pieces of a stream
    request: Any
    result: "asyncio.Future[Values | OpFailed | None]"
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    queued: float = field(default_factory=perf_counter)
    started: float = 0
    seconds: list[float] = field(default_factory=lambda: [0.0] * 3)
    alone: bool = False

    def own_item(self, batched: bool) -> Item:
        item = self.item
        return Item(copied(item.inputs), item.number, item.label, item.info) if self.shared or batched else item


class OpWorker(Protocol):
    """One worker. It is given a batch only after `OpQueue.offer`, and ends each with `OpQueue.settle`."""

    def start(self, jobs: list[Job]) -> None: ...

    def abandon(self, job: Job) -> None:
        """Nobody waits for this job any more, which may be one of this worker's."""


class OpQueue:
    """While its queue is full, the ops before it take no new work: so pressure goes back to the entrance."""

    def __init__(self, op: Op) -> None:
        self.op, self.loop = op, asyncio.get_running_loop()
        self.before: list[OpQueue] = []
        self.after: list[OpQueue] = []
        self.stuck = self.restarts = 0
        self.broken: dict[OpWorker, OpFailed] = {}  # workers that cannot work for now, and why
        self._queues: tuple[deque[Job], deque[Job]] = (deque(), deque())  # bulk work second
        self._idle: list[OpWorker] = []
        self._running: dict[Job, OpWorker] = {}
        self._timer: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return len(self._queues[0]) + len(self._queues[1])

    def status(self) -> dict[str, int]:
        return {"waiting": self.waiting, "running": len(self._running), "stuck": self.stuck, "restarts": self.restarts}

    def submit(self, job: Job) -> None:
        self._queues[job.bulk].append(job)
        self._dispatch()

    def cancel(self, job: Job) -> None:
        if worker := self._running.get(job):
            worker.abandon(job)
        elif job in self._queues[job.bulk]:
            self._queues[job.bulk].remove(job)
            self._relieve()

    def offer(self, worker: OpWorker) -> None:
        self.broken.pop(worker, None)
        self._idle.append(worker)
        self._dispatch()

    def disable(self, worker: OpWorker, cause: OpFailed) -> None:
        self.broken[worker] = cause
        self._dispatch()

    def settle(self, jobs: list[Job], outcome: Outcome | None) -> None:
        """A batch that failed as one is tried again item by item, which costs none of them an attempt."""
        for job in jobs:
            del self._running[job]
        if outcome and not (outcome.whole and len(jobs) > 1):
            for job, result in zip(jobs, outcome.results, strict=True):
                if not job.result.done():
                    job.seconds = outcome.seconds
                    job.result.set_result(result)
            return
        for job in reversed(jobs):
            if not job.result.done():
                job.alone |= outcome is not None
                self._queues[job.bulk].appendleft(job)
        self._dispatch()

    def _dispatch(self) -> None:
        if not self.waiting:
            return
        was_full = self.waiting >= self.op.queue_size
        if len(self.broken) >= self.op.concurrency:
            for queue in self._queues:
                while queue:
                    if not (job := queue.popleft()).result.done():
                        job.result.set_result(next(iter(self.broken.values())))
        while self._idle and self.waiting and not self._held_back() and (jobs := self._batch()):
            worker, now = self._idle.pop(), perf_counter()
            for job in jobs:
                job.started, self._running[job] = now, worker
            worker.start(jobs)
        if was_full:
            self._relieve()

    def _held_back(self) -> bool:
        return any(each.waiting >= each.op.queue_size for each in self.after)

    def _relieve(self) -> None:
        for each in self.before:
            self.loop.call_soon(each._dispatch)

    def _batch(self) -> list[Job]:
        """None yet, if it is worth waiting for more."""
        op, (first, second) = self.op, self._queues
        head = (first or second)[0]
        if op.batch_size == 1 or head.alone:
            return [(first or second).popleft()]
        if (
            self.waiting < min(op.batch_size, op.queue_size)
            and (left := head.queued + op.batch_wait - perf_counter()) > 0
        ):
            if self._timer:
                self._timer.cancel()
            self._timer = self.loop.call_later(max(left, 0.001), self._dispatch)
            return []
        jobs: list[Job] = []
        for queue in self._queues:
            while queue and len(jobs) < op.batch_size and not queue[0].alone:
                jobs.append(queue.popleft())
        return jobs
