"""Keeps conversations and their feedback. A request never waits for that, and never fails by it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from roundhouse.core import limits
from roundhouse.core.callers import Caller
from roundhouse.core.errors import NotFound, StorageError, fit_to_show
from roundhouse.pool.pool import Pool
from roundhouse.store.traffic import Filter, Record, Records

log = logging.getLogger(__name__)

_GATHERING_SECONDS, _EXPIRY_SECONDS = 0.25, 60
_REMEMBERED = 10_000  # ids that are gone


class Recorder:
    def __init__(self, pool: Pool) -> None:
        self.records, self._metrics = Records(pool.instance.database.home, pool.instance.name), pool.metrics
        self.dropped = Counter[str]()  # by name, since the server started
        self.ratings = Counter[str]()  # likewise
        self._unwritten: list[tuple[str, Callable[[], Record], int]] = []
        self._deleted: dict[str, tuple[str, int]] = {}
        self._bytes, self._writing, self._arrived = 0, asyncio.Lock(), asyncio.Event()
        self._task = asyncio.create_task(self._keep_writing())

    def add(self, name: str, make: Callable[[], Record], size: int) -> bool:
        """The record is made later, in a thread. Returns whether there is room for it to wait."""
        if self._bytes + size > limits.UNWRITTEN_TRAFFIC_BYTES:
            self._count(name, "dropped")
            return False
        self._unwritten.append((name, make, size))
        self._bytes += size
        self._arrived.set()
        return True

    def _count(self, name: str, outcome: str) -> None:
        self._metrics.series(self._metrics.records, name, outcome).inc()
        self.dropped[name] += outcome == "dropped"

    async def flush(self) -> None:
        """Afterwards, whatever was added before can be read, unless it was dropped."""
        await asyncio.shield(self._write())

    async def _write(self) -> None:
        async with self._writing:
            taken, self._unwritten, outcome = self._unwritten, [], "kept"
            try:
                if taken:
                    await asyncio.to_thread(self.records.add, (make() for _, make, _ in taken))
            except Exception as error:
                if not self.dropped.total():
                    log.warning("Conversations are not being recorded: %s", fit_to_show(error).message)
                outcome = "dropped"
            for name, _, size in taken:
                self._count(name, outcome)
                self._bytes -= size

    async def _keep_writing(self) -> None:
        expired = 0.0
        while True:
            if time.monotonic() > expired:
                expired = time.monotonic() + _EXPIRY_SECONDS
                try:
                    await asyncio.to_thread(self.records.expire)
                except Exception as error:
                    fit_to_show(error)
            await asyncio.wait([arrival := asyncio.create_task(self._arrived.wait())], timeout=_EXPIRY_SECONDS)
            arrival.cancel()
            await asyncio.sleep(_GATHERING_SECONDS)
            self._arrived.clear()
            await self.flush()

    async def close(self) -> None:
        self._task.cancel()
        self._arrived.set()
        await self.flush()
        if self.records.exists:
            await asyncio.to_thread(self.records.close)

    async def page(
        self, wanted: Filter, limit: int, after: int | None = None, *, ascending: bool = False
    ) -> tuple[list[Record], bool]:
        await self.flush()
        return await asyncio.to_thread(self.records.page, wanted, limit, after, ascending=ascending)

    async def find(self, caller: Caller, identity: str, field: str = "id") -> Record:
        for record in (await self.page(seen_by(caller, Filter(id=identity[:200])), 1))[0]:
            return record
        raise NotFound(
            f"No answer {identity!r:.80} is recorded. Its name needs the setting record, or it store: true.", field
        )

    async def change(self, record: Record, changes: Mapping[str, Any]) -> Record:
        """It is on the disk when this returns."""
        if not await _privately(self.records.update, record.id, changes):
            raise NotFound(f"The answer {record.id} has just been deleted.", "id")
        self.ratings[record.name] += 1
        return replace(record, **changes)

    async def number_of(self, caller: Caller, identity: str) -> int:
        """For a list that goes on after it, though the client may have deleted it meanwhile."""
        owner, number = self._deleted.get(identity, (None, 0))
        return (
            number
            if number and (caller.admin or owner == caller.owner)
            else (await self.find(caller, identity, "after")).number
        )

    async def delete_one(self, record: Record) -> None:
        await self.delete(Filter(id=record.id))
        self._deleted[record.id] = record.owner, record.number
        if len(self._deleted) > _REMEMBERED:
            del self._deleted[next(iter(self._deleted))]

    async def delete(self, wanted: Filter) -> int:
        await self.flush()
        return int(await _privately(self.records.delete, wanted))


def seen_by(caller: Caller, wanted: Filter) -> Filter:
    return wanted if caller.admin else replace(wanted, owner=caller.owner)


async def _privately(work: Callable[..., Any], *arguments: object) -> Any:
    try:
        return await asyncio.to_thread(work, *arguments)
    except StorageError:  # whose message names the server's folders
        raise StorageError("That cannot be stored now: the server's disk is full, or its database locked.") from None
