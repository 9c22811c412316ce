"""One HTTP connection, held to the limits on its headers, on its silence and on what it leaves unread."""

import asyncio
import socket
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from roundhouse.api.http.errors import error_response
from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest, Overloaded, RoundhouseError, TooLarge

_SMALL = 2**14  # bytes
_OWN_FILES = 256  # that are left for the server's pipes, locks and database
_TOO_LARGE = TooLarge(f"The headers are over the limit of {limits.HEADER_BYTES} bytes.")


@cache
def most_connections() -> int:
    """Most systems allow a process 1,024 open files until it asks for more."""
    if sys.platform == "win32":
        return limits.CONNECTIONS
    import resource

    usual, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * limits.CONNECTIONS if most < 0 else min(2 * limits.CONNECTIONS, most)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(usual, wanted), most))
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(limits.CONNECTIONS, max(allowed - _OWN_FILES, allowed // 2))


def drop_stalled_readers(bound: socket.socket) -> None:
    """The system's own buffer can take minutes of a stream, so only it knows in time that nothing is being read."""
    if sys.platform == "linux":
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.STALLED_CLIENT_SECONDS)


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


class Connection(HttpToolsProtocol):
    _count: ClassVar[int] = 0  # on all ports
    _unasked: ClassVar[dict["Connection", float]] = {}  # those with no whole request, by when they last sent anything

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _Corked(transport))
        self._unparsed, self._head_began, self._idle_since = 0, 0.0, time.monotonic()
        self._unread, self._read_at = 0, self._idle_since
        Connection._count += 1
        if self._count > most_connections():
            if not self._unasked:
                self._refuse(503, Overloaded(f"The server has its limit of {most_connections()} connections."))
                return
            del self._unasked[quietest := next(iter(self._unasked))]
            quietest.transport.abort()
        self._unasked[self] = self._idle_since

    def connection_lost(self, exc: Exception | None) -> None:
        Connection._count -= 1
        self._unasked.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._unasked.pop(self, None):
            self._unasked[self] = time.monotonic()
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > limits.HEADER_BYTES:  # of headers, or of the trailers after a body
            self._refuse(431, _TOO_LARGE)

    def on_message_begin(self) -> None:
        self._head_began = time.monotonic()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        suspect, self._unparsed, self._head_began = self._unparsed > limits.HEADER_BYTES, 0, 0
        if (
            suspect
            and len(self.url) + sum(len(key) + len(value) + 4 for key, value in self.headers) > limits.HEADER_BYTES
        ):
            self._refuse(431, _TOO_LARGE)
            raise TooLarge(_TOO_LARGE.message)  # which ends the parsing
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.scope["has_arrived"] = True  # type: ignore[typeddict-unknown-key]
        if not self.cycle.response_complete:
            self._unasked.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        if not (self.pipeline or self.transport.is_closing()):
            self._unasked[self] = self._idle_since
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, InvalidRequest("The request is not valid HTTP."))

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        super().resume_writing()

    def check(self, now: float) -> None:
        """Called each second."""
        before, self._unread = self._unread, self.transport.get_write_buffer_size()
        if not before or self._unread < before:
            self._read_at = now
        if now - self._read_at > limits.STALLED_CLIENT_SECONDS:
            self.transport.abort()  # closing would wait for it to read the rest
        elif self.cycle and not self.cycle.response_complete:
            return
        elif self._head_began and now - max(self._head_began, self._idle_since) > limits.HEADER_SECONDS:
            self._refuse(408, InvalidRequest(f"The headers did not arrive within {limits.HEADER_SECONDS} seconds."))
        elif not self._head_began and now - self._idle_since > limits.IDLE_SECONDS:
            self.transport.close()

    def _refuse(self, status: int, error: RoundhouseError) -> None:
        if not self.transport.is_closing():
            if not self.cycle or self.cycle.response_complete or not self.cycle.response_started:
                body = bytes(error_response(error, status).body)
                head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
                self.transport.write(STATUS_LINE[status] + head + body)
            self.transport.close()
