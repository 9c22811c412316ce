"""The answer to a slow request: for a client that asks for lines, its progress comes first."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import Any

from fastapi import Request, Response

from roundhouse.api.dispatch import dump, noted, reply
from roundhouse.api.http.errors import error_body, error_response, status_of
from roundhouse.api.http.streaming import Stream
from roundhouse.core.errors import ModelError, RoundhouseError
from roundhouse.core.events import Progress

_LINES = "application/x-ndjson"
_QUIET_SECONDS = 2  # after which work that reports no progress says what it waits for


async def follow(
    request: Request,
    work: Awaitable[Any],
    awaited: Callable[[], str],
    progress: Callable[[], Progress | None] = lambda: None,
    *,
    goes_on: bool = True,
) -> Response:
    """A change `goes_on` if the client hangs up, so that nothing is left half made."""
    result = asyncio.ensure_future(work)
    result.add_done_callback(lambda _: result.cancelled() or result.exception())  # which nobody may be left to see

    async def lines() -> AsyncGenerator[bytes, None]:
        shown, shown_at = None, time.monotonic()
        while not (await asyncio.wait([result], timeout=0.1))[0]:
            is_due = time.monotonic() - shown_at > _QUIET_SECONDS
            if (latest := progress() or (Progress(awaited(), 0, 0) if is_due else shown)) != shown or is_due:
                assert latest
                shown, shown_at = latest, time.monotonic()
                yield dump({"progress": asdict(latest)}) + b"\n"
        yield dump(error_body(*failure) if (failure := failed()) else result.result()) + b"\n"

    def failed() -> tuple[RoundhouseError, int] | None:
        """To an admin, a model that cannot load is a fault of the request that named it."""
        if not isinstance(error := result.exception(), Exception):
            return None
        shown = noted(request, error)
        return shown, 400 if isinstance(shown, ModelError) else status_of(shown)

    async with AsyncExitStack() as resources:
        if not goes_on:
            resources.callback(result.cancel)
        if request.headers.get("accept") == _LINES:
            return Stream(lines(), _LINES, None, resources.pop_all())
        await asyncio.wait([result])
    return error_response(*failure) if (failure := failed()) else reply(result.result())
