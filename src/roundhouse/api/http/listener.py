"""Serves the app on a socket that is already bound."""

import contextlib
import socket
import time
from collections.abc import Iterator
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from roundhouse.api.http.connections import Connection, drop_stalled_readers, most_connections
from roundhouse.core import limits


class Listener(uvicorn.Server):
    def __init__(self, app: ASGIApp, drain_timeout: float, certificate: str | None, key: str | None) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=limits.IDLE_SECONDS,
            timeout_graceful_shutdown=max(1, round(drain_timeout)),
            ssl_certfile=certificate,
            ssl_keyfile=key,
        )
        super().__init__(config)

    async def listen(self, bound: socket.socket) -> None:
        most_connections()
        drop_stalled_readers(bound)
        await self.serve([bound])

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second."""
        for connection in list(self.server_state.connections) if counter % 10 == 0 else ():
            cast(Connection, connection).check(time.monotonic())
        return await super().on_tick(counter)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command does: uvicorn would raise the signal again before the workers are stopped
