"""Gathers the items of many requests into batches, which one thread works through."""

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from roundhouse.core import callers, limits
from roundhouse.core.fairness import Capacity

Item = TypeVar("Item")
Answer = TypeVar("Answer")


@dataclass(eq=False)
class _Job(Generic[Item, Answer]):
    items: Sequence[Item]
    left: list[int]  # the items not yet taken, the next one last
    group: object
    bulk: bool
    owner: str
    done: "asyncio.Future[None]" = field(default_factory=asyncio.Future)
    arrived: float = field(default_factory=time.monotonic)
    answers: dict[int, Answer] = field(default_factory=dict)


class Batcher(Generic[Item, Answer]):
    """Keys, and then their requests, take turns item by item, so a query never waits behind a whole re-index.

    A batch has at most `limit` items, whose `size`s add up to at most `capacity` unless one alone is larger.
    """

    def __init__(
        self,
        work: Callable[[list[Item]], Sequence[Answer]],
        working: Callable[[], AbstractContextManager[None]],
        limit: int,
        *,
        wait: float = 0,
        size: Callable[[Item], int] = lambda _: 0,
        capacity: int = 0,
    ) -> None:
        self._work, self._working, self._limit, self._wait = work, working, limit, wait
        self._size, self._capacity = size, capacity
        self._jobs: list[_Job[Item, Answer]] = []
        self._served: dict[str, None] = {}  # keys, the latest last
        self._changed = threading.Condition()
        self._open = Capacity(limits.OPEN_ITEMS, "items")
        threading.Thread(target=self._serve, name="batches", daemon=True).start()

    async def run(self, items: Sequence[Item], *, group: object = None, bulk: bool = False) -> list[Answer]:
        """Only items of equal `group`s share a batch. `bulk` ones get the room that others leave."""
        order = sorted(range(len(items)), key=lambda index: self._size(items[index]))
        job = _Job[Item, Answer](items, order[::-1], group, bulk, callers.current.get().owner)
        with self._open.taken(job.owner, len(items)):
            try:
                with self._changed:
                    self._jobs.append(job)
                    self._changed.notify()
                await job.done
            finally:
                self._drop(job)
        return [job.answers[index] for index in range(len(items))]

    def _drop(self, job: _Job[Item, Answer]) -> None:
        with self._changed:
            if job.left:
                job.left.clear()
                self._jobs.remove(job)

    def _serve(self) -> None:
        while True:
            with self._changed:
                while (delay := self._delay()) != 0:
                    self._changed.wait(delay)
                batch = self._take()
            ended = self._answer(batch)
            if ended:  # the loop is woken once for a whole batch
                ended[0][0].done.get_loop().call_soon_threadsafe(_settle, ended)

    def _delay(self) -> float | None:
        if not self._jobs:
            return None
        if not self._wait or sum(len(job.left) for job in self._jobs) >= self._limit:
            return 0
        return max(0, min(job.arrived for job in self._jobs) + self._wait - time.monotonic())

    def _take(self) -> list[tuple[_Job[Item, Answer], int]]:
        batch, total = list[tuple[_Job[Item, Answer], int]](), 0
        places = {owner: place for place, owner in enumerate(self._served)}
        jobs = sorted(self._jobs, key=lambda job: (job.bulk, places.get(job.owner, -1)))
        for bulk in (False, True):
            by_key = defaultdict[str, deque[_Job[Item, Answer]]](deque)
            for job in (job for job in jobs if job.bulk == bulk and job.group == jobs[0].group):
                by_key[job.owner].append(job)
            turn = list(by_key.values())
            for own in turn:  # which grows: a key with more to give queues again, and so does its job
                size = self._size((job := own.popleft()).items[job.left[-1]])
                if len(batch) == self._limit or (batch and total + size > self._capacity):
                    break
                batch.append((job, job.left.pop()))
                total += size
                self._served[job.owner] = self._served.pop(job.owner, None)
                self._jobs.remove(job)
                if job.left:
                    self._jobs.append(job)
                    own.append(job)
                if own:
                    turn.append(own)
        return batch

    def _answer(self, batch: list[tuple[_Job[Item, Answer], int]]) -> list[tuple[_Job[Item, Answer], Exception | None]]:
        """The jobs that have ended. A batch that fails is tried again request by request, to find whose fault it is."""
        jobs = dict.fromkeys(job for job, _ in batch)
        try:
            with self._working():
                answers = self._work([job.items[index] for job, index in batch])
            for (job, index), answer in zip(batch, answers, strict=True):
                job.answers[index] = answer
        except Exception as error:
            if len(jobs) > 1:
                return [end for job in jobs for end in self._answer([each for each in batch if each[0] is job])]
            self._drop(batch[0][0])
            return [(batch[0][0], error)]
        return [(job, None) for job in jobs if len(job.answers) == len(job.items)]


def _settle(ended: Sequence[tuple[_Job[Item, Answer], Exception | None]]) -> None:
    for job, error in ended:
        if not job.done.done():
            job.done.set_exception(error) if error else job.done.set_result(None)
