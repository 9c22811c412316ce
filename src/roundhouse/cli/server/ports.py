"""The listeners that a name asks for beside the server's own: on the same address, under the same keys and TLS."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from roundhouse.cli.config import Config
from roundhouse.core.errors import ModelError
from roundhouse.pool.pool import Pool

log = logging.getLogger(__name__)


class Ports:
    def __init__(self, pool: Pool, config: Config, bound: socket.socket, guard: Callable[[], Awaitable[Any]]) -> None:
        self._pool, self._config, self._guard = pool, config, guard
        self._host, self._family = bound.getsockname()[0], bound.family
        self._open: dict[int, tuple[str, str, Callable[[], Awaitable[None]]]] = {}  # the name, protocol and closer
        self._closing: set[asyncio.Future[None]] = set()

    async def open(self, name: str, wanted: Mapping[str, int], app: Any = None) -> None:
        """Before a version serves, so that a port which is taken fails the swap."""
        for protocol, port in wanted.items():
            if port in self._open and self._open[port][:2] != (name, protocol):
                raise ModelError(f"Port {port} is in use by {self._open[port][0]}, for {self._open[port][1]}.")
            if port not in self._open:
                try:
                    closer = await (
                        self._grpc(name, port) if protocol == "grpc" else self._http(name, port, protocol, app)
                    )
                except (OSError, RuntimeError) as error:  # gRPC raises the second
                    cause = os.strerror(error.errno or 0) if isinstance(error, OSError) else "it is in use"
                    raise ModelError(f"Cannot listen on port {port}, for {protocol}: {cause}.") from None
                self._open[port] = name, protocol, closer
                log.info("Listening on port %d, for %s", port, protocol, extra={"model": name})

    def keep(self, name: str, wanted: Sequence[int]) -> None:
        """Close the name's other ports, once their requests have ended."""
        for port in [port for port, (owner, *_) in self._open.items() if owner == name and port not in wanted]:
            self._closing.add(closing := asyncio.ensure_future(self._open.pop(port)[2]()))
            closing.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        for name in {owner for owner, *_ in self._open.values()}:
            self.keep(name, [])
        await asyncio.gather(*self._closing, return_exceptions=True)

    async def _http(self, name: str, port: int, protocol: str, app: Any) -> Callable[[], Awaitable[None]]:
        guard, config = await self._guard(), self._config
        from roundhouse.api.app import create_side_app
        from roundhouse.api.http.listener import Listener

        bound = socket.create_server((self._host, port), family=self._family, backlog=2048)
        app = app or create_side_app(self._pool, guard, protocol, name)
        listener = Listener(app, config.drain_timeout, config.tls_cert, config.tls_key)
        listening = asyncio.create_task(listener.listen(bound))

        async def close() -> None:
            with bound:
                listener.should_exit = True
                await listening

        return close

    async def _grpc(self, name: str, port: int) -> Callable[[], Awaitable[None]]:
        guard, config = await self._guard(), self._config
        from roundhouse.api.paddle.pipeline import serve_grpc

        address = f"[{self._host}]:{port}" if ":" in self._host else f"{self._host}:{port}"
        server = await serve_grpc(self._pool, name, guard, address, _key_and_chain(config))
        return partial(server.stop, config.drain_timeout)


def _key_and_chain(config: Config) -> tuple[bytes, bytes] | None:
    if not config.tls_cert:
        return None
    return Path(config.tls_key or config.tls_cert).read_bytes(), Path(config.tls_cert).read_bytes()
