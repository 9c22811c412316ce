"""A streamed answer that owns what it reads from."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from roundhouse.core import limits


class Stream(Response):
    """However it ends, `resources` are released at once: a lease must not wait for the garbage collector.

    Clients give up on a silent stream, and a long prompt can take minutes. So a `heartbeat` is sent meanwhile.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str] | None = None,
        resources: AsyncExitStack | None = None,
        heartbeat: Callable[[], bytes] | None = None,
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **(headers or {})})
        self._pieces, self._resources, self._heartbeat = pieces, resources or AsyncExitStack(), heartbeat
        self._silent = True  # since the last look

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._resources, aclosing(self._pieces):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            if self._heartbeat:
                self._resources.callback(asyncio.create_task(self._beat(send, self._heartbeat)).cancel)
            async for piece in self._pieces:
                self._silent = False
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    async def _beat(self, send: Send, heartbeat: Callable[[], bytes]) -> None:
        while True:
            self._silent = True
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            if self._silent:
                await send({"type": "http.response.body", "body": heartbeat(), "more_body": True})
