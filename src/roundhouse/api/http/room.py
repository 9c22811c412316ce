"""Memory and time for the large bodies of open requests. One that finds none is left unread until others have ended."""

import asyncio
import time
from weakref import WeakValueDictionary

from starlette.types import Scope

from roundhouse.core import limits
from roundhouse.core.errors import Overloaded
from roundhouse.core.fairness import Capacity, Turns

SMALL = 2**16  # bytes that need no room
_HUGE = 2**21  # such bodies have room of their own, so that a long chat never waits for a recording


class Room:
    def __init__(self) -> None:
        self._capacities = [Capacity(limits.OPEN_BODY_BYTES, "bytes") for _ in range(2)]
        self._queues = WeakValueDictionary[tuple[str, bool], asyncio.Lock]()
        self._parsing, self._next_parse = Turns(), 0.0

    async def take(self, scope: Scope, size: int) -> None:
        owner, deadline = scope["caller"].owner, time.monotonic() + limits.QUEUE_SECONDS
        capacity = self._capacities[size > _HUGE]
        async with self._queues.setdefault((owner, size > _HUGE), asyncio.Lock()):
            while not capacity.has_room(owner, size):
                if time.monotonic() > deadline:
                    raise Overloaded(f"Open requests have their limit of {limits.OPEN_BODY_BYTES} bytes. Try again.")
                await asyncio.sleep(0.02)
            scope["held"] = capacity, 0
            self.keep(scope, size)

    def keep(self, scope: Scope, size: int) -> None:
        capacity, before = scope["held"]
        capacity.add(scope["caller"].owner, size - before)
        scope["held"] = capacity, size

    async def pace(self, scope: Scope, size: int) -> None:
        """Parsing holds up every other request, so huge bodies leave gaps between them."""
        if size > _HUGE:
            async with self._parsing.turn(scope["caller"].owner):
                await asyncio.sleep(self._next_parse - time.monotonic())
                self._next_parse = time.monotonic() + size / limits.JSON_BYTES_A_SECOND
