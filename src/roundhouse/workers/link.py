"""Many streaming calls at once, in both directions, over one byte stream.

A frame is [kind, call id, payload]. The caller sends CALL, CREDIT and CANCEL; the callee sends EVENT, then END or
ERROR. Each side numbers its own calls. A callee may be `WINDOW` events ahead of its reader, so a slow reader
holds up only its own call.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from itertools import count
from typing import Any

from roundhouse.core.errors import InvalidRequest, RoundhouseError, fit_to_show, from_code, let_go
from roundhouse.workers import wire

CALL, CREDIT, CANCEL, EVENT, END, ERROR = range(6)
WINDOW = 64

Handler = Callable[[Any], AsyncGenerator[Any, None]]


class Link:
    def __init__(self, write: Callable[[bytes], None], handler: Handler) -> None:
        self._write, self._handler = write, handler
        self._loop = asyncio.get_running_loop()
        self._unpacker = wire.unpacker()
        self._unsent: list[bytes] = []
        self._ids = count()
        self._calling: dict[int, asyncio.Queue[tuple[int, Any]]] = {}
        self._answering: dict[int, tuple[asyncio.Task[None], asyncio.Semaphore]] = {}
        self._broken: tuple[str, str, str | None] | None = None

    async def call(self, message: object) -> AsyncGenerator[Any, None]:
        if self._broken:
            raise from_code(*self._broken)
        call, kind = next(self._ids), EVENT
        try:
            self._send(CALL, call, message)
        except (OverflowError, UnicodeError, TypeError) as error:  # msgpack reports a huge integer as the last
            raise InvalidRequest(
                f"The request has a number beyond 64 bits, or text that is not Unicode: {error!s:.100}"
            ) from None
        frames = self._calling[call] = asyncio.Queue[tuple[int, Any]]()
        try:
            for received in count(1):
                kind, payload = await frames.get()
                if kind == END:
                    return
                if kind == ERROR:
                    raise from_code(*payload)
                if received % (WINDOW // 2) == 0:
                    self._send(CREDIT, call, WINDOW // 2)
                yield payload
        finally:
            del self._calling[call]
            if kind == EVENT:
                self._send(CANCEL, call, None)

    def notify(self, message: object) -> None:
        """A call whose answer nobody waits for."""
        self._send(CALL, next(self._ids), message)

    def receive(self, data: bytes) -> None:
        self._unpacker.feed(data)
        for kind, call, payload in self._unpacker:
            if kind == CALL:
                credit = asyncio.Semaphore(WINDOW)
                self._answering[call] = self._loop.create_task(self._answer(call, payload, credit)), credit
            elif kind == CREDIT and call in self._answering:
                for _ in range(payload):
                    self._answering[call][1].release()
            elif kind == CANCEL and call in self._answering:
                self._answering.pop(call)[0].cancel()
            elif kind in (EVENT, END, ERROR) and call in self._calling:
                self._calling[call].put_nowait((kind, payload))

    def close(self, error: RoundhouseError) -> None:
        """The other side is gone: every call to it, now or later, fails with `error`."""
        self._broken = self._broken or (error.code, error.message, error.field)
        for frames in self._calling.values():
            frames.put_nowait((ERROR, self._broken))
        while self._answering:
            self._answering.popitem()[1][0].cancel()

    async def _answer(self, call: int, message: object, credit: asyncio.Semaphore) -> None:
        try:
            async with aclosing(self._handler(message)) as events:
                async for event in events:
                    await credit.acquire()
                    self._send(EVENT, call, event)
            self._send(END, call, None)
        except Exception as error:
            known = fit_to_show(error)
            self._send(ERROR, call, (known.code, known.message, known.field, known.details))
            let_go(error)
        finally:
            self._answering.pop(call, None)

    def _send(self, kind: int, call: int, payload: object) -> None:
        frame = wire.pack((kind, call, payload))
        if not self._unsent:
            self._loop.call_soon(self._flush)  # one write for all that this turn of the loop sends
        self._unsent.append(frame)

    def _flush(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        if not self._broken:
            self._write(data)
