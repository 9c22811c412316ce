"""An op's workers: tasks on the event loop, threads, or processes that a thread drives."""

import asyncio
import concurrent.futures
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from roundhouse.core import limits
from roundhouse.core.errors import ModelError, OpFailed
from roundhouse.pipeline import context
from roundhouse.pipeline.context import Values
from roundhouse.pipeline.execution.model_calls import ModelCalls, Reading
from roundhouse.pipeline.execution.op_queue import Job, OpQueue
from roundhouse.pipeline.execution.perform import Abandoned, Outcome, Performance, failure
from roundhouse.pipeline.execution.process import OpProcess
from roundhouse.pipeline.ops import Item
from roundhouse.pipeline.values import checked

T = TypeVar("T")
log = logging.getLogger("roundhouse")

_AHEAD, _QUICK = 16, 200e-6  # items, and seconds for each
_readings = itertools.count()
_GRACE = 1.0  # seconds for a process to finish what nobody waits for: starting another costs an `init_op`


class _Turn:
    """One batch in one worker's hands, which ends once: with its outcome, or with its timeout."""

    def __init__(self, op_queue: OpQueue, jobs: list[Job], expired: Callable[["_Turn"], None]) -> None:
        self.op_queue, self.jobs, self.over = op_queue, jobs, False
        self._expired = expired
        self.readings: dict[int, Reading] = {}
        self._timer: asyncio.TimerHandle | None = None
        self.clock(op_queue.op.times_all)

    @property
    def cancelled(self) -> bool:
        return self.over or all(job.result.done() for job in self.jobs)

    def clock(self, on: bool) -> None:
        if self._timer:
            self._timer.cancel()
        if on and self.op_queue.op.timeout and not self.over:
            self._timer = self.op_queue.loop.call_later(self.op_queue.op.timeout, self._expire)

    async def send(self, values: Values) -> None:
        """The timeout is for each piece of a stream, and stands still while its reader is behind."""
        self.clock(False)
        await self.jobs[0].send(values)
        self.clock(True)

    def end(self, outcome: Outcome | None) -> None:
        """Without an outcome, whichever jobs are still wanted queue again."""
        if not self.over:
            self.over = True
            self.clock(False)
            while self.readings:
                self.stop_reading(next(iter(self.readings)))
            self.op_queue.settle(self.jobs, outcome)

    def stop_reading(self, number: int) -> None:
        if reading := self.readings.pop(number, None):
            self.op_queue.loop.call_soon(reading.task.cancel)  # once it has begun

    def _expire(self) -> None:
        op = self.op_queue.op
        late = OpFailed.of(op.name, "timeout", f"It did not answer within {op.timeout:g} seconds.")
        self.end(Outcome([late] * len(self.jobs), [0, op.timeout or 0, 0], whole=True))
        self._expired(self)


class TaskWorker:
    def __init__(self, op_queue: OpQueue, work: Callable[[Job, Sequence[Item], list[Any]], Any]) -> None:
        self._op_queue, self._work = op_queue, work
        op_queue.offer(self)

    def start(self, jobs: list[Job]) -> None:
        self._turn = turn = _Turn(self._op_queue, jobs, lambda _: self._stop())
        performance = Performance(self._op_queue.op, [job.own_item(len(jobs) > 1) for job in jobs])
        work = performance.run_async(lambda items, data: self._work(jobs[0], items, data), turn.send)
        self._task = self._op_queue.loop.create_task(work, context=jobs[0].context.copy())
        self._task.add_done_callback(self._done)

    def abandon(self, job: Job) -> None:
        if self._turn.cancelled:
            self._stop()

    def _stop(self) -> None:
        self._op_queue.loop.call_soon(self._task.cancel)  # once it has begun, or its coroutine would never be awaited

    def _done(self, task: asyncio.Task[Outcome]) -> None:
        self._turn.end(None if task.cancelled() else task.result())
        self._op_queue.offer(self)


class _Line:
    """The `Port` of a turn that runs off the loop."""

    def __init__(self, turn: _Turn) -> None:
        self.turn = turn
        self._waiting: concurrent.futures.Future[Any] | None = None

    @property
    def cancelled(self) -> bool:
        return self.turn.cancelled

    def chunk(self, values: Values) -> None:
        self._await(lambda: self.turn.send(values))

    def timed(self, on: bool) -> None:
        self.turn.op_queue.loop.call_soon_threadsafe(self.turn.clock, on)

    def call(self, model: str, values: Mapping[str, Any]) -> Values:
        return self._await(lambda: self._models.whole(self.turn.op_queue.op, model, values))

    def open(self, model: str, values: Mapping[str, Any]) -> int:
        async def begin() -> int:
            events = self._models.answer(self.turn.op_queue.op, model, values)
            self.turn.readings[number := next(_readings)] = Reading(events)
            return number

        values = checked(values)  # a copy, since the op goes on
        return self._await(begin)

    def read(self, number: int) -> Values | None:
        return self._await(lambda: self.turn.readings[number].read())

    def close(self, number: int) -> None:
        self.turn.op_queue.loop.call_soon_threadsafe(self.turn.stop_reading, number)

    @property
    def _models(self) -> ModelCalls:
        models: ModelCalls = self.turn.jobs[0].request.models
        return models

    def interrupt(self) -> None:
        for number in list(self.turn.readings):
            self.turn.stop_reading(number)
        if self._waiting:
            self._waiting.cancel()

    def _await(self, begin: Callable[[], Awaitable[T]]) -> T:
        async def unless_cancelled() -> T:
            if self.cancelled:
                raise asyncio.CancelledError
            return await begin()

        work: Coroutine[Any, Any, T] = unless_cancelled()
        self._waiting = waiting = (
            self.turn.jobs[0].context.copy().run(asyncio.run_coroutine_threadsafe, work, self.turn.op_queue.loop)
        )
        if self.cancelled:  # between the two looks
            waiting.cancel()
        try:
            return waiting.result()
        except concurrent.futures.CancelledError:
            raise Abandoned from None


class ThreadWorker:
    """A thread that overruns cannot be stopped. It counts as stuck until it returns, and another takes its place.

    Waking a thread costs more than a quick op does. So while its op is quick, a thread that is its op's only one and
    has no timeout to keep takes several items ahead.
    """

    def __init__(self, op_queue: OpQueue) -> None:
        self._op_queue, op = op_queue, op_queue.op
        self._inbox: SimpleQueue[_Line | None] = SimpleQueue()
        self._lines: deque[_Line] = deque()
        self._replaced = self._offered = False
        self._depth, self._deepest = 1, _AHEAD if op.concurrency == op.batch_size == 1 and not op.timeout else 1
        threading.Thread(target=self._serve, name=f"op {op.name}", daemon=True).start()
        self._offer()

    def start(self, jobs: list[Job]) -> None:
        self._lines.append(_Line(_Turn(self._op_queue, jobs, self._expired)))
        self._inbox.put(self._lines[-1])
        self._offered = False
        if not jobs[0].bulk:  # more of that would hold up whoever comes next
            self._offer()

    def abandon(self, job: Job) -> None:
        for line in self._lines:
            if line.cancelled:
                line.interrupt()

    def _offer(self) -> None:
        if not self._offered and len(self._lines) < self._depth:
            self._offered = True
            self._op_queue.offer(self)

    def _serve(self) -> None:
        op, loop = self._op_queue.op, self._op_queue.loop
        while line := self._inbox.get():
            context.port.set(line)
            jobs, outcome = line.turn.jobs, None
            try:
                if not line.cancelled:
                    outcome = Performance(op, [job.own_item(len(jobs) > 1) for job in jobs]).run(line)
            except Abandoned:
                pass
            except BaseException as error:
                outcome = Outcome([failure(op, error)] * len(jobs), whole=True)
            loop.call_soon_threadsafe(self._done, line.turn, outcome)
            context.port.set(None)  # type: ignore[arg-type]
            del line, jobs, outcome  # which may be large

    def _done(self, turn: _Turn, outcome: Outcome | None) -> None:
        self._op_queue.stuck -= turn.over
        self._lines.popleft()
        self._depth = min(self._deepest, self._depth + 1) if outcome and sum(outcome.seconds) < _QUICK else 1
        turn.end(outcome)
        self._inbox.put(None) if self._replaced else self._offer()

    def _expired(self, turn: _Turn) -> None:
        op_queue = self._op_queue
        op_queue.stuck += 1
        self._lines[0].interrupt()
        log.warning(
            "A thread of the op %r overran its timeout; %d of them are stuck.", op_queue.op.name, op_queue.stuck
        )
        if op_queue.stuck <= limits.STUCK_THREADS:
            self._replaced = True
            ThreadWorker(op_queue)
        else:
            cause = f"{op_queue.stuck} of its threads are stuck. With worker='process', a timeout would free them."
            op_queue.disable(self, OpFailed.of(op_queue.op.name, "stuck", cause))


class ProcessWorker:
    """A process that overruns or dies is started again; if that fails, with a back-off."""

    def __init__(self, op_queue: OpQueue, spawn: Callable[[], OpProcess]) -> None:
        self._op_queue, self._spawn = op_queue, spawn
        self._inbox: SimpleQueue[_Line] = SimpleQueue()
        self.ready: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._process: OpProcess | None = None
        self._killed = False
        threading.Thread(target=self._serve, name=f"op {op_queue.op.name}", daemon=True).start()

    def start(self, jobs: list[Job]) -> None:
        self._line: _Line | None = _Line(_Turn(self._op_queue, jobs, self._kill))
        self._inbox.put(self._line)

    def abandon(self, job: Job) -> None:
        if self._line and self._line.cancelled:
            self._line.interrupt()
            self._op_queue.loop.call_later(_GRACE, self._kill, self._line.turn)

    def _kill(self, turn: _Turn) -> None:
        if self._line and self._line.turn is turn and self._process:
            self._line.interrupt()
            self._process.kill()
            self._killed = True

    def _serve(self) -> None:
        later = self._op_queue.loop.call_soon_threadsafe
        self._start_process()
        while self._process:
            later(self._op_queue.offer, self)
            line, outcome, settled = self._inbox.get(), None, threading.Event()
            if self._process.alive:
                outcome = self._process.perform([job.item for job in line.turn.jobs], line)
            later(self._done, line.turn, outcome, settled)
            settled.wait()  # from then on, that turn cannot kill the process
            del line, outcome
            if self._killed or not self._process.alive:
                self._process.close()
                self._op_queue.restarts += 1
                self._start_process()

    def _done(self, turn: _Turn, outcome: Outcome | None, settled: threading.Event) -> None:
        """Without an outcome the process had died while idle, which costs the jobs no attempt."""
        turn.end(outcome)
        self._line = None
        settled.set()

    def _start_process(self) -> None:
        self._process, self._killed, delay, op = None, False, 0.25, self._op_queue.op
        while True:
            process = None
            try:
                (process := self._spawn()).wait_until_ready()
                break
            except (ModelError, OSError) as error:
                if process:
                    process.close()
                if not self.ready.done():
                    self.ready.set_exception(ModelError(str(error)))
                    return
                log.error("The op %r cannot start again: %s", op.name, error)
                cause = OpFailed.of(op.name, "worker_died", f"Its process cannot start again: {error}")
                self._op_queue.loop.call_soon_threadsafe(self._op_queue.disable, self, cause)
                time.sleep(delay := min(30, 2 * delay))
        self._process = process
        if not self.ready.done():
            self.ready.set_result(None)
