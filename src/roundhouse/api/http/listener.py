"""Serves the app on a socket that is already bound."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_SMALL = 2**14  # bytes
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so it is they who close it


class _Corked:
    """A transport that sends a small answer's head and body as one, which halves the system calls on both sides."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head, self._loop = transport, b"", asyncio.get_running_loop()
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._head and len(data) < _SMALL and data[:10] == b"HTTP/1.1 2":
            self._head = data
            self._loop.call_soon(self._flush)  # a stream's first piece may be long in coming
            return
        if len(data) < _SMALL:
            data, self._head = self._head + data, b""
        self._flush()
        self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head and not self.is_closing():
            self._transport.write(self._head)
        self._head = b""


class _Protocol(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _Corked(transport))


class Listener(uvicorn.Server):
    def __init__(self, app: ASGIApp, drain_timeout: float, certificate: str | None, key: str | None) -> None:
        config = uvicorn.Config(
            app,
            http=_Protocol,
            interface="asgi3",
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
