"""Which of `llama-server`'s slots takes a request. Left to itself, it would reuse one key's prompt for another."""

import asyncio
import bisect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

_SIMILAR = 0.1  # the share of a prompt that is worth another's place, as llama-server has it


@dataclass
class Slot:
    number: int
    owner: str | None = None  # of what it has cached; None while that is not known
    prompt: str = ""


class Slots:
    def __init__(self, count: int) -> None:
        self._free, self._turn = [Slot(number) for number in range(count)], asyncio.Semaphore(count)

    @asynccontextmanager
    async def take(self, owner: str, prompt: str) -> AsyncIterator[Slot]:
        """The owner's slot with most of the prompt, or else the one that was used longest ago."""
        async with self._turn:
            shared = [_shared(each.prompt, prompt) if each.owner == owner else 0 for each in self._free]
            slot = self._free.pop(shared.index(max(shared)) if max(shared) > _SIMILAR * len(prompt) else 0)
            slot.owner, slot.prompt = owner if slot.owner == owner else None, prompt
            try:
                yield slot
            finally:
                self._free.append(slot)


def _shared(one: str, other: str) -> int:
    return bisect.bisect(range(1, len(other) + 1), False, key=lambda length: not one.startswith(other[:length]))
