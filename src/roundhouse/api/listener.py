"""Serves the app on a socket that is already bound."""

import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so it is they who close it


class Listener(uvicorn.Server):
    def __init__(self, app: ASGIApp, drain_timeout: float, certificate: str | None, key: str | None) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=max(1, round(drain_timeout)),
            ssl_certfile=certificate,
            ssl_keyfile=key,
        )
        super().__init__(config)

    async def listen(self, bound: socket.socket) -> None:
        await self.serve([bound])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command does: uvicorn would raise the signal again before the workers are stopped
