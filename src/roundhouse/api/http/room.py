"""Memory for the large bodies of open requests. One that finds none is left unread until others have ended."""

import asyncio
import time
from weakref import WeakValueDictionary

from starlette.types import Scope

from roundhouse.core import limits
from roundhouse.core.errors import Overloaded
from roundhouse.core.fairness import Capacity

SMALL = 2**16  # bytes that need none


class Room:
    def __init__(self) -> None:
        self._capacity = Capacity(limits.OPEN_BODY_BYTES, "bytes")
        self._queues = WeakValueDictionary[str, asyncio.Lock]()

    async def take(self, scope: Scope, size: int) -> None:
        owner, deadline = scope["caller"].owner, time.monotonic() + limits.QUEUE_SECONDS
        async with self._queues.setdefault(owner, asyncio.Lock()):
            while not self._capacity.has_room(owner, size):
                if time.monotonic() > deadline:
                    raise Overloaded(f"Open requests have their limit of {limits.OPEN_BODY_BYTES} bytes. Try again.")
                await asyncio.sleep(0.02)
            self.keep(scope, size)

    def keep(self, scope: Scope, size: int) -> None:
        self._capacity.add(scope["caller"].owner, size - scope.get("held", 0))
        scope["held"] = size
