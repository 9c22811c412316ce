"""One thread, on which requests take turns at blocking work."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from roundhouse.core.callers import RequestInfo, answering

T = TypeVar("T")

_END: Any = object()


class WorkerThread:
    def __init__(self, working: Callable[[], AbstractContextManager[None]]) -> None:
        self._thread, self._working = ThreadPoolExecutor(1, "engine"), working

    async def run(self, work: Callable[[], T]) -> T:
        """Cancelled before its turn, the work never starts."""
        return await asyncio.wrap_future(self._thread.submit(self._watched, work, answering.get()))

    def block(self, work: Callable[[], T]) -> T:
        """The same, for another thread that does its own watching."""
        return self._thread.submit(work).result()

    async def iterate(self, steps: Generator[T | None, None, None]) -> AsyncGenerator[T, None]:
        """Each step is a turn of its own, after which the work can be cancelled. One that yields None gives nothing."""
        try:
            while (value := await self.run(lambda: next(steps, _END))) is not _END:
                if value is not None:
                    yield value
        finally:
            self._thread.submit(self._watched, steps.close, answering.get())

    def _watched(self, work: Callable[[], T], info: RequestInfo | None) -> T:
        """The thread keeps its own context, in which code may have set NumPy's or `decimal`'s options."""
        answering.set(info)
        try:
            with self._working():
                return work()
        finally:
            answering.set(None)
