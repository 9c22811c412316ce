"""Stored responses, with those that still wait for the database: an answer does not."""

import asyncio
from dataclasses import dataclass

from roundhouse.api.dispatch import Json, dump
from roundhouse.core import limits
from roundhouse.core.errors import StorageError
from roundhouse.store import responses
from roundhouse.store.database import Database

_PATIENCE = 0.5  # seconds for which an answer waits to be stored


@dataclass(frozen=True)
class _Unwritten:
    owner: str
    response: Json
    items: list[Json]
    writing: asyncio.Task[None]


class Stored:
    def __init__(self, database: Database) -> None:
        self._database, self._unwritten, self._late = database, dict[str, _Unwritten](), 0

    async def add(self, owner: str, response: Json, own: list[Json], earlier: list[Json]) -> None:
        if self._late > limits.UNWRITTEN_RESPONSE_BYTES:
            raise StorageError("The response cannot be stored: the server's disk is full, or its database locked.")
        identity, size = response["id"], 0

        def written(_: object) -> None:
            del self._unwritten[identity]
            self._late -= size

        writing = asyncio.create_task(
            self._database.insist(responses.add, self._database, owner, response, own, earlier)
        )
        self._unwritten[identity] = _Unwritten(owner, response, [*earlier, *own], writing)
        writing.add_done_callback(written)
        try:
            await asyncio.wait([writing], timeout=0 if self._late else _PATIENCE)
        finally:
            if not writing.done():
                self._late += (size := len(dump([response, own, earlier])))
        if writing.done() and not writing.cancelled():
            writing.result()

    def find(self, owner: str, identity: str, field: str) -> Json:
        if (unwritten := self._unwritten.get(identity)) and unwritten.owner == owner:
            return unwritten.response
        return responses.find(self._database, owner, identity, field)

    def input_of(self, identity: str) -> list[Json]:
        unwritten = self._unwritten.get(identity)
        return unwritten.items if unwritten else responses.input_of(self._database, identity)

    async def remove(self, identity: str) -> None:
        if unwritten := self._unwritten.get(identity):
            unwritten.writing.cancel()
        try:
            await self._database.write(responses.remove, self._database, identity)
        except StorageError:  # whose message names the server's folders
            raise StorageError(
                "Nothing can be deleted now: the server's disk is full, or its database locked."
            ) from None
