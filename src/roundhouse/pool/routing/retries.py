"""A request outlives its node, unless its client has been given part of the answer."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing

from roundhouse.core import limits
from roundhouse.core.engine import Events
from roundhouse.core.errors import NodeLost
from roundhouse.core.events import Accepted, Event, Piece

_HELD_PIECES = 64  # a user's code may yield without end


async def retried(events: Events, again: Callable[[], Awaitable[Events]], streamed: bool) -> Events:
    """`again` puts the request to another replica. An answer that is not streamed is held back until it is whole."""
    accepted = answering = False
    for attempt in range(limits.RETRIES + 1):
        held, pieces = list[Event](), 0
        try:
            async with aclosing(await again() if attempt else events) as current:
                async for event in current:
                    if isinstance(event, Accepted):
                        if not accepted:
                            accepted = True
                            yield event
                        continue
                    held.append(event)
                    pieces += isinstance(event, Piece)
                    if streamed or pieces > _HELD_PIECES:
                        answering = True
                        for each in held:
                            yield each
                        held.clear()
        except NodeLost:
            if answering or attempt == limits.RETRIES:
                raise
        else:
            for each in held:
                yield each
            return
