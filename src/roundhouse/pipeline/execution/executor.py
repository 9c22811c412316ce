"""Takes requests through a graph."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.callers import RequestInfo, answering
from roundhouse.core.calls.pieces import joined
from roundhouse.core.engine import Host
from roundhouse.core.errors import REFUSALS, OpFailed
from roundhouse.core.events import Piece, Result, Trace
from roundhouse.engines.user_code import loading
from roundhouse.pipeline.context import Values
from roundhouse.pipeline.execution.model_calls import ModelCalls, first_or_all
from roundhouse.pipeline.execution.op_queue import Job, OpQueue
from roundhouse.pipeline.execution.op_workers import ProcessWorker, TaskWorker, ThreadWorker
from roundhouse.pipeline.execution.perform import failure
from roundhouse.pipeline.execution.process import OpProcess
from roundhouse.pipeline.graph import Pipeline
from roundhouse.pipeline.loading import Code
from roundhouse.pipeline.ops import Item, ModelOp, Op, ReadOp
from roundhouse.pipeline.question import Asked
from roundhouse.pipeline.values import copied

_AHEAD = 16  # pieces that the last op may be ahead of the client
_HOPELESS = (
    *REFUSALS,
    "model_refused",
    "insufficient_quota",
    "not_implemented",
    "type_error",
    "stuck",
)  # on any attempt


class Executor:
    def __init__(self, pipeline: Pipeline, code: Code, host: Host) -> None:
        self.pipeline, self._code, self._host = pipeline, code, host
        self.ops = pipeline.ops()
        self.readers = [op for op in self.ops if isinstance(op, ReadOp)]
        self.consumers = {op: [each for each in self.ops if op in each.inputs] for op in self.ops}
        uses = Counter("" if isinstance(each, ReadOp) else each.name for op in self.ops for each in op.inputs)
        self.shared = {
            op: op.retry > 1
            or bool(op.map)
            or any(uses["" if isinstance(each, ReadOp) else each.name] > 1 for each in op.inputs)
            for op in self.ops
        }
        self.op_queues: dict[Op, OpQueue] = {}
        self.entrances: dict[Op, asyncio.Semaphore] = {}
        self.running = asyncio.Semaphore(pipeline.running)
        self._numbers = itertools.count()

    def start(self) -> None:
        """Blocks, so it is called off the loop."""
        self.pipeline.start()
        starting = asyncio.run_coroutine_threadsafe(self._start_workers(), self._host.loop()).result()
        for op in self.ops:
            if op.worker == "thread":
                with loading(f"init_op of {op.name}", Path(self._code.origin).parent):
                    op.init_op()
        for worker in starting:
            worker.ready.result()

    async def _start_workers(self) -> list[ProcessWorker]:
        starting = []
        for op in (each for each in self.ops if not isinstance(each, ReadOp)):
            op_queue = self.op_queues[op] = OpQueue(op)
            op_queue.before = [self.op_queues[each] for each in op.inputs if each in self.op_queues]
            for each in op_queue.before:
                each.after.append(op_queue)
            if not op_queue.before:
                self.entrances[op] = asyncio.Semaphore(op.queue_size + op.concurrency * op.batch_size)
            for number in range(op.concurrency):
                if op.worker == "process":
                    spawn = partial(OpProcess, self._code, self.pipeline.name, op.name, number)
                    starting.append(ProcessWorker(op_queue, spawn))
                elif op.is_async:
                    TaskWorker(op_queue, partial(self._work, op))
                else:
                    ThreadWorker(op_queue)
        return starting

    async def run(
        self, values: Values, label: int = 0, *, models: ModelCalls, bulk: bool = False, seconds: float | None = None
    ) -> AsyncGenerator[Piece | Result | Trace, None]:
        """The last op's `Result`, or its `Piece`s. Its `Trace` comes last, also before a failure."""
        seconds = self.pipeline.timeout if seconds is None else min(seconds, self.pipeline.timeout)
        if info := answering.get():
            answering.set(info := RequestInfo(*info[:-1], time.time() + seconds))
        request = _Request(self, Item([values], next(self._numbers), label, info), bulk, models)
        deadline = asyncio.get_running_loop().call_later(seconds, request.expire)
        try:
            request.spawn(request.enter())
            while not isinstance(news := await request.news.get(), Exception | None):
                if isinstance(news, Piece):
                    request.room.release()
                yield news
        finally:
            deadline.cancel()
            request.stop()
        yield Trace(request.began, request.spans, news.details if isinstance(news, OpFailed) else None)
        if news:
            raise news

    def _work(self, op: Op, job: Job, items: Sequence[Item], data: list[Any]) -> Any:
        if not isinstance(op, ModelOp):
            return op.work(items, data)
        request: _Request = job.request
        values = asked.carry_over(data[0]) if (asked := request.asked.get(op)) and not op.map else data[0]
        if op is not self.pipeline.last or op.map:
            return request.models.whole(op, op.model, values)
        return first_or_all(request.models.answer(op, op.model, values))


class _Request:
    """One request on its way. Every op leads to the last, so the first failure ends all of it."""

    def __init__(self, executor: Executor, item: Item, bulk: bool, models: ModelCalls) -> None:
        self._executor, self._item, self._bulk, self.models = executor, item, bulk, models
        self.news: asyncio.Queue[Any] = asyncio.Queue()
        self.room = asyncio.Semaphore(_AHEAD)
        self.began, self._clock = time.time(), time.perf_counter()
        self.spans: list[Sequence[Any]] = []
        self.asked: dict[Op, Asked | None] = {}
        self._results: dict[Op, Values | None] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._held: dict[Op | None, asyncio.Semaphore] = {}
        self._open: dict[Op, None] = {}
        self._loop = asyncio.get_running_loop()
        self._streamed = self._stopped = False

    def spawn(self, work: Any) -> None:
        if self._stopped:
            work.close()
        else:
            self._tasks.append(self._loop.create_task(work))

    def stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            if not task.done():
                self._loop.call_soon(task.cancel)  # once it has begun, or its coroutine would never be awaited
        while self._held:
            self._held.popitem()[1].release()

    def expire(self) -> None:
        op = next(iter(self._open), None) or next(iter(self._executor.entrances), self._executor.pipeline.last)
        self.news.put_nowait(OpFailed.of(op.name, "deadline", "The request's deadline passed before it had answered."))
        self.stop()

    async def enter(self) -> None:
        executor = self._executor
        for op, semaphore in ((None, executor.running), *executor.entrances.items()):
            await semaphore.acquire()
            if self._stopped:
                return semaphore.release()
            self._held[op] = semaphore
        for op in executor.readers[1:]:
            self.spawn(self._follow(op))
        return await self._follow(executor.readers[0])

    async def _follow(self, op: Op) -> None:
        """Run an op, and go on with one of those that it was the last input of."""
        executor, results = self._executor, self._results
        try:
            while True:
                self._open[op] = None
                results[op] = self._item.inputs[0] if isinstance(op, ReadOp) else await self._run(op)
                del self._open[op]
                if held := self._held.pop(op, None):
                    held.release()
                if not (
                    ready := [each for each in executor.consumers[op] if all(map(results.__contains__, each.inputs))]
                ):
                    break
                op = ready.pop()
                for each in ready:
                    self.spawn(self._follow(each))
        except Exception as error:
            self.news.put_nowait(failure(op, error))
        else:
            if op is executor.pipeline.last:
                if not self._streamed:
                    self.news.put_nowait(Result(results[op] or {}))
                self.news.put_nowait(None)

    async def _run(self, op: Op) -> Values | None:
        inputs = [self._results[each] for each in op.inputs]
        if all(each is None for each in inputs) or (op.when and not op.when(*copied(inputs))):
            return None
        if not op.map:
            asked = self.asked[op] = Asked.find(inputs)
            made = await self._attempts(op, inputs, is_last := op is self._executor.pipeline.last)
            return asked.carry_over(made) if asked and not is_last else made
        first, key = inputs[0] or {}, op.map
        if not isinstance(elements := first.get(key), list) or len(elements) > limits.OPEN_ITEMS:
            raise TypeError(
                f"To be mapped, {key!r} of {op.inputs[0].name} must be a list of up to {limits.OPEN_ITEMS} items."
            )
        results: list[Values | None] = [None] * len(elements)
        left = iter(enumerate(elements))

        async def work_through() -> None:
            for index, element in left:
                results[index] = await self._attempts(op, [{**first, key: element}, *inputs[1:]], False)

        width = min(len(elements), op.queue_size, 2 * op.concurrency * op.batch_size)  # so that others get turns
        count = len(self._tasks)
        for _ in range(width):
            self.spawn(work_through())
        await asyncio.gather(*self._tasks[count:])
        return {"results": results}

    async def _attempts(self, op: Op, inputs: list[Values | None], to_client: bool) -> Values:
        op_queue, item = (
            self._executor.op_queues[op],
            Item(inputs, self._item.number, self._item.label, self._item.info),
        )
        chunks: list[Values] = []

        async def send(chunk: Values) -> None:
            if to_client:
                self._streamed = True
                await self.room.acquire()
                self.news.put_nowait(Piece(chunk))
            elif len(chunks) < limits.JSON_VALUES:
                chunks.append(chunk)
                await asyncio.sleep(0)  # or an async generator that never waits would keep the loop to itself
            else:
                raise OpFailed.of(op.name, "op_error", f"It gave the next op more than {limits.JSON_VALUES} pieces.")

        for attempt in itertools.count(1):
            job = Job(item, self._executor.shared[op], self._bulk, send, self, self._loop.create_future())
            op_queue.submit(job)
            try:
                result = await job.result
            except asyncio.CancelledError:
                op_queue.cancel(job)
                raise
            code = result.details["code"] if isinstance(result, OpFailed) else None
            now = time.perf_counter()
            started = job.started or now
            handover = max(0.0, now - started - sum(job.seconds))
            self.spans.append((op.name, job.queued - self._clock, started - job.queued, *job.seconds, handover, code))
            if not isinstance(result, OpFailed):
                return joined(chunks) if result is None else result
            worth_it = code not in _HOPELESS and (op.retries_errors or code in ("timeout", "worker_died"))
            if attempt >= op.retry or not worth_it or chunks or (to_client and self._streamed):
                break
        assert isinstance(result, OpFailed)
        raise result
