"""One call of an op: its three hooks over a batch, timed, with each failure given a code."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from roundhouse.core.callers import answering
from roundhouse.core.errors import OpFailed
from roundhouse.engines.user_code import message_of, place_of, refusal_of
from roundhouse.pipeline.context import Port, Values
from roundhouse.pipeline.ops import Item, Op
from roundhouse.pipeline.values import as_chunk, checked

_CODES = (
    (TimeoutError, "timeout"),
    (NotImplementedError, "not_implemented"),
    (TypeError, "type_error"),
)


class Abandoned(BaseException):
    """Raised where an op next reaches for the pipeline, once nobody waits for it."""


@dataclass(slots=True)
class Outcome:
    """For each item: its values, None if they were streamed, or its failure."""

    results: list[Values | OpFailed | None]
    seconds: list[float] = field(default_factory=lambda: [0.0] * 3)  # in each hook
    whole: bool = False  # the batch failed as one, so it is not known whose fault that is


def failure(op: Op, error: BaseException) -> OpFailed:
    if isinstance(error, OpFailed):
        return (
            error if error.details["op"] else OpFailed.of(**{**error.details, "op": op.name, "place": place_of(error)})
        )
    if refusal := refusal_of(error):
        return OpFailed.of(op.name, refusal, message_of(error))
    code = next((code for kind, code in _CODES if isinstance(error, kind)), "op_error")
    text, kind = message_of(error), type(error).__name__
    return OpFailed.of(op.name, code, text if text == kind else f"{kind}: {text}", place=place_of(error))


class Performance:
    def __init__(self, op: Op, items: Sequence[Item]) -> None:
        self._op, self._items, self.outcome = op, items, Outcome([None] * len(items))
        self._live: list[int] = []
        self._clock = perf_counter()

    def run(self, port: Port) -> Outcome:
        op, data = self._op, self._begin()
        try:
            if data:
                if not op.times_all:
                    port.timed(True)
                result = op.work([self._items[index] for index in self._live], data)
                if not op.times_all:
                    port.timed(False)
                if inspect.isgenerator(result):
                    self._stream(result, port)
                else:
                    self._end(result)
        except (Exception, SystemExit) as error:
            self._fail(error)
        return self.outcome

    async def run_async(
        self, work: Callable[[Sequence[Item], list[Any]], Any], send: Callable[[Values], Awaitable[None]]
    ) -> Outcome:
        data = self._begin()
        try:
            if data:
                result = work([self._items[index] for index in self._live], data)
                result = await result if inspect.isawaitable(result) else result
                if inspect.isasyncgen(result):
                    await self._stream_async(result, send)
                else:
                    self._end(result)
        except (Exception, SystemExit) as error:
            self._fail(error)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self._fail(error)  # the op's own, from something that it awaited
        return self.outcome

    def _begin(self) -> list[Any]:
        data = []
        for index, item in enumerate(self._items):
            answering.set(item.info)
            try:
                data.append(self._op.begin(item))
                self._live.append(index)
            except (Exception, SystemExit) as error:
                self.outcome.results[index] = failure(self._op, error)
        if self._op.batch_size > 1:
            answering.set(None)
        self._lap(0)
        return data

    def _end(self, result: Any) -> None:
        self._lap(1)
        results = result if self._op.batch_size > 1 else [result]
        if not isinstance(results, list | tuple) or len(results) != len(self._live):
            raise TypeError(
                f"An op with a batch_size must return a list with a result for each of its {len(self._live)} items."
            )
        for index, each in zip(self._live, results, strict=True):
            answering.set(self._items[index].info)
            try:
                if isinstance(each, Exception):
                    raise each
                self.outcome.results[index] = checked(self._op.end(self._items[index], each))
            except (Exception, SystemExit) as error:
                self.outcome.results[index] = failure(self._op, error)
        self._lap(2)

    def _stream(self, pieces: Generator[Any, Any, Any], port: Port) -> None:
        with closing(pieces):
            for piece in pieces:
                port.chunk(self._chunk(piece))
                self._clock = perf_counter()
        self._lap(1)

    async def _stream_async(self, pieces: AsyncGenerator[Any, Any], send: Callable[[Values], Awaitable[None]]) -> None:
        async with aclosing(pieces):
            async for piece in pieces:
                await send(self._chunk(piece))
                self._clock = perf_counter()
        self._lap(1)

    def _chunk(self, piece: object) -> Values:
        if self._op.batch_size > 1:
            raise TypeError("An op with a batch_size must return a list, not a generator.")
        self._lap(1)
        chunk = as_chunk(self._op.end(self._items[0], piece))
        self._lap(2)
        return chunk

    def _fail(self, error: BaseException) -> None:
        self._lap(1)
        shown, self.outcome.whole = failure(self._op, error), len(self._live) > 1
        for index in self._live:
            self.outcome.results[index] = shown

    def _lap(self, hook: int) -> None:
        then, self._clock = self._clock, perf_counter()
        self.outcome.seconds[hook] += self._clock - then
