"""Keeps one key from taking all of something that keys share."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from roundhouse.core.errors import Overloaded

T = TypeVar("T")


class Capacity:
    """A limit that refuses only those who would have more than an equal share of it.

    So the total can pass it, by a half for the second key, a third for the next, and so on.
    """

    def __init__(self, limit: int, unit: str) -> None:
        self._limit, self._unit, self._held = limit, unit, Counter[str]()
        self.total = 0

    def has_room(self, owner: str, amount: int) -> bool:
        """What is larger than a share fits its owner alone, while the others are within the limit."""
        own, holders = self._held[owner], len(self._held) + (owner not in self._held)
        if self.total + amount <= self._limit or (own + amount) * holders <= self._limit:
            return True
        return not own and self.total <= self._limit

    def check(self, owner: str, amount: int) -> None:
        if not self.has_room(owner, amount):
            raise Overloaded(f"The model's queue is full: it holds {self._limit} {self._unit}. Try again shortly.")

    def add(self, owner: str, amount: int) -> None:
        self.total += amount
        self._held[owner] += amount
        if not self._held[owner]:
            del self._held[owner]

    @contextmanager
    def taken(self, owner: str, amount: int) -> Iterator[None]:
        self.check(owner, amount)
        self.add(owner, amount)
        try:
            yield
        finally:
            self.add(owner, -amount)


class Turns:
    """Lets so many in at once. Each key has no more than that in the queue, so keys take turns."""

    def __init__(self, count: int = 1) -> None:
        self._count, self._all = count, asyncio.Semaphore(count)
        self._own = WeakValueDictionary[str, asyncio.Semaphore]()

    @asynccontextmanager
    async def turn(self, owner: str) -> AsyncIterator[None]:
        async with self._own.setdefault(owner, asyncio.Semaphore(self._count)), self._all:
            yield


async def to_the_end(work: Callable[..., T], *arguments: Any) -> T:
    """In a thread. A hang-up does not stop that, so it must not end the caller's turn either."""
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.gather(running, return_exceptions=True)
