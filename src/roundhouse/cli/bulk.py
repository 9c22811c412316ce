"""Sends items to a pipeline's route."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from roundhouse.bulk.attempts import Answer, Attempts
from roundhouse.bulk.items import BulkItem
from roundhouse.bulk.ledger import Ledger
from roundhouse.cli.client import Client
from roundhouse.cli.display import Bars
from roundhouse.core import limits
from roundhouse.core.errors import RoundhouseError
from roundhouse.store.daemon import Daemon

_NOT_THE_ITEMS = ("model_not_found", "model_error", "insufficient_memory", "invalid_api_key")


def _send(client: Client, model: str, content: Path | bytes, name: str, bulk: bool) -> Answer:
    query = [f"name={quote(name, errors='replace')}"] * isinstance(content, Path) + ["priority=bulk"] * bulk
    kind, limit = ("octet-stream", limits.AUDIO_BYTES) if isinstance(content, Path) else ("json", limits.BODY_BYTES)
    try:
        if isinstance(content, Path):
            if not content.is_file():
                raise OSError(0, "it is not a regular file")
            with content.open("rb") as file:
                content = file.read(limit + 1)
    except OSError as error:
        return 400, {"error": {"code": "invalid_request", "message": f"It cannot be read: {error.strerror}."}}
    if len(content) > limit:  # the server would hang up before it was all sent
        return 413, {"error": {"code": "request_too_large", "message": f"It is over the limit of {limit} bytes."}}
    return client.post(f"/pipelines/{quote(model)}?{'&'.join(query)}", content, f"application/{kind}")


def run_one(server: Daemon, model: str, content: Path | bytes) -> Any:
    status, answer = _send(Client(server), model, content, content.name if isinstance(content, Path) else "", False)
    if status != 200:
        raise RoundhouseError(answer["error"]["message"])
    return answer


def run_all(
    server: Daemon, model: str, items: Iterator[BulkItem], ledger: Ledger, at_once: int, counts: tuple[int, int]
) -> None:
    """If the server or a model goes away, this stops with no row for what was under way: the next run does it."""
    (done, total), client, threads = counts, Client(server), ThreadPoolExecutor(at_once)

    undone: list[str] = []

    async def work(attempts: Attempts) -> None:
        nonlocal done
        for item in items:
            send = partial(_send, client, model, item.content, str(item.id), True)
            status, answer = await attempts.answer(partial(asyncio.get_running_loop().run_in_executor, threads, send))
            if status == 200:
                ledger.add(item.id, item.fingerprint, "result", answer)
            elif (error := answer["error"])["code"] in _NOT_THE_ITEMS:
                undone.append(error["message"])
                if len(undone) >= at_once:
                    raise RoundhouseError(undone[0])
            else:
                ledger.add(
                    item.id, item.fingerprint, "error", {key: error.get(key) for key in ("op", "code", "message")}
                )
            bars.update("Items", done := done + 1, total)

    async def everything() -> None:
        attempts = Attempts()
        await asyncio.gather(*(work(attempts) for _ in range(at_once)))

    try:
        with Bars() as bars:
            bars.update("Items", done, total)
            asyncio.run(everything())
        if undone:
            raise RoundhouseError(f"{len(undone)} items are left for another run. {undone[0]}")
    except OSError as error:
        raise RoundhouseError(f"The results cannot be written: {error.strerror}. Run this again to go on.") from None
    finally:
        client.hang_up()
        threads.shutdown(cancel_futures=True)
