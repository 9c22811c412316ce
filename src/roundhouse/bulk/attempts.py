"""Sees one item through failures that are not its own."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

Answer = tuple[int, Any]  # an HTTP status, and its JSON

_DEATHS = 4  # of workers, after which an item is taken to be their cause
_REFUSALS = 600  # by a full queue, a second apart
_PASSING = ("worker_died", "model_unavailable", "node_lost")


class Attempts:
    """A worker that dies takes innocent items with it. So an item that has seen two die runs with no other."""

    def __init__(self) -> None:
        self._running, self._waiting_alone, self._alone = 0, 0, False
        self._changed = asyncio.Condition()

    async def answer(self, ask: Callable[[], Awaitable[Answer]]) -> Answer:
        deaths = refusals = 0
        while True:
            async with self._turn(alone=deaths >= 2):
                status, body = await ask()
            died = status != 200 and body["error"]["code"] in _PASSING
            full = status == 429 and body["error"]["code"] != "insufficient_quota"
            deaths, refusals = deaths + died, refusals + full
            if not (died or full) or deaths == _DEATHS or refusals == _REFUSALS:
                return status, body
            await asyncio.sleep(1 if full else 0.1 * deaths)

    @contextlib.asynccontextmanager
    async def _turn(self, alone: bool) -> AsyncIterator[None]:
        async with self._changed:
            self._waiting_alone += alone
            try:
                await self._changed.wait_for(
                    lambda: not self._running if alone else not (self._alone or self._waiting_alone)
                )
            finally:
                self._waiting_alone -= alone
            self._running, self._alone = self._running + 1, alone
        try:
            yield
        finally:
            self._running, self._alone = self._running - 1, False
            async with self._changed:
                self._changed.notify_all()
