"""Names from what a Modelfile says, and the uploads that go before one."""

import asyncio
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from fastapi import Request

from roundhouse.api.ollama.schema import Create
from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest, TooLarge
from roundhouse.pool.names.changes import Change
from roundhouse.pool.pool import Pool
from roundhouse.pool.settings import in_place_of_all
from roundhouse.store.files import blobs
from roundhouse.store.home import Home
from roundhouse.store.resolving.blob_sets import read_blob_set

_PIECE = 2**22


async def create(pool: Pool, model: str, body: Create, change: Change) -> tuple[asyncio.Task[None], list[str]]:
    """The `change` adds what Ollama's body has no field for. Gives the task, and notes on what has no effect."""
    (settings, notes), stored = body.settings(), {}

    async def label_of(field: str, files: Mapping[str, str], given: str | None) -> str | None:
        if not files:
            return given
        found = await asyncio.to_thread(read_blob_set, pool.instance.database.home, field, files)
        stored[label := given or f"{min(files):.200} (uploaded {field})"] = found
        return label

    source = await label_of("files", body.files, body.source)
    adapter = await label_of("adapters", body.adapters, change.adapter)
    change = replace(change, adapter=adapter, settings=settings | dict(change.settings), stored=stored)
    if not source:
        raise InvalidRequest("from or files is required.", "from")
    if not body.files and (known := pool.resolved(source)) in pool.names:
        return pool.copy(pool.find(known), model, change), notes
    return pool.change(model, replace(change, source=source, settings=in_place_of_all(change.settings))), notes


async def receive(home: Home, request: Request, sha256: str) -> None:
    most = min(limits.BLOB_BYTES, shutil.disk_usage(home.path).free)
    too_large = TooLarge(f"The file has more than the {most} bytes that the server can store.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    pieces, waiting, size = aiter(request.stream()), bytearray(), 0
    with ExitStack() as stack:
        write = stack.enter_context(blobs.receiving(home, sha256))
        try:
            while piece := await asyncio.wait_for(anext(pieces, b""), limits.BODY_SECONDS):
                if (size := size + len(piece)) > most:
                    raise too_large
                waiting += piece
                if len(waiting) >= _PIECE:
                    await asyncio.to_thread(write, bytes(waiting))
                    waiting.clear()
        except TimeoutError:
            raise InvalidRequest(f"Nothing of the file arrived for {limits.BODY_SECONDS} seconds.") from None
        write(bytes(waiting))
        await asyncio.to_thread(stack.pop_all().close)  # which waits for the disk
