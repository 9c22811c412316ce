"""Slow, blocking work as a stream of its progress."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator, Callable

from roundhouse.core.engine import Report
from roundhouse.core.events import Progress


async def reporting(work: Callable[[Report], None]) -> AsyncGenerator[Progress, None]:
    """Run `work` in a thread, and yield up to ten reports a second. Once closed, its next report raises."""
    loop, closed, last = asyncio.get_running_loop(), False, 0.0
    news: asyncio.Queue[Progress | BaseException | None] = asyncio.Queue()

    def report(progress: Progress) -> None:
        nonlocal last
        if closed:
            raise asyncio.CancelledError
        if progress.done in (0, progress.total) or time.monotonic() - last > 0.1:
            last = time.monotonic()
            loop.call_soon_threadsafe(news.put_nowait, progress)

    def run() -> None:
        outcome = None
        try:
            work(report)
        except BaseException as error:
            outcome = error
        with contextlib.suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(news.put_nowait, outcome)

    threading.Thread(target=run, daemon=True).start()  # not the loop's executor, which would delay an exit
    try:
        while item := await news.get():
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        closed = True
