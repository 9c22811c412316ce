"""Counts each key's requests and tokens in memory, and writes them down once a second."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from operator import add
from typing import Any

from roundhouse.core.callers import Caller
from roundhouse.core.errors import QuotaSpent, StorageError
from roundhouse.store import usage
from roundhouse.store.database import Database
from roundhouse.store.usage import COUNTS, Label

_DAY = 86400


class Accounts:
    def __init__(self, database: Database) -> None:
        self._database, self._writing = database, asyncio.Lock()
        self._unwritten: dict[Label, list[int]] = {}
        self._day, self._midnight, self._spent = "", 0.0, Counter[str]()  # tokens today, in all of the home's servers

    def count(self, key: str | None, model: str | None, prompt: int, completion: int, *, failed: bool) -> None:
        label = (self._today(), key or "", model or "")
        _add(self._unwritten, label, [1, prompt, completion, int(failed)])
        self._spent[label[1]] += prompt + completion

    def check(self, caller: Caller) -> None:
        if caller.tokens_per_day and self._today() and self._spent[caller.key or ""] >= caller.tokens_per_day:
            error = QuotaSpent(
                f"This key has used its {caller.tokens_per_day} tokens for today, which ends at 0:00 UTC."
            )
            error.retry_after = int(self._midnight - time.time()) + 1
            raise error

    async def flush(self) -> None:
        """What cannot be written now is kept for the next time."""
        async with self._writing:
            if rows := dict(self._unwritten):
                with suppress(StorageError):
                    await self._database.write(usage.add, self._database, rows)
                    for label, counts in rows.items():
                        _add(self._unwritten, label, [-each for each in counts])
                    self._unwritten = {label: counts for label, counts in self._unwritten.items() if any(counts)}
            self._read_today()

    async def rows(self, since: str) -> list[dict[str, Any]]:
        async with self._writing:
            rows = await asyncio.to_thread(usage.read, self._database, since)
            for label, counts in self._unwritten.items():
                _add(rows, label, counts)
        return [
            {"key": key or None, "model": model or None, "day": day, **dict(zip(COUNTS, counts, strict=True))}
            for (day, key, model), counts in sorted(rows.items())
            if day >= since
        ]

    def _today(self) -> str:
        if time.time() >= self._midnight:
            self._read_today()
        return self._day

    def _read_today(self) -> None:
        now = time.time()
        self._day, self._midnight = time.strftime("%Y-%m-%d", time.gmtime(now)), now - now % _DAY + _DAY
        self._spent = Counter(usage.tokens_by_key(self._database, self._day))
        for (day, key, _), counts in self._unwritten.items():
            self._spent[key] += sum(counts[1:3]) * (day == self._day)


def _add(rows: dict[Label, list[int]], label: Label, counts: list[int]) -> None:
    """The row is replaced, so a copy of `rows` does not change."""
    rows[label] = list(map(add, rows[label], counts)) if label in rows else counts
