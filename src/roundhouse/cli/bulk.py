"""Sends items to a pipeline's route."""

import asyncio
import json
from collections.abc import Iterator, Mapping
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
from roundhouse.core.callers import VERSIONS
from roundhouse.core.errors import InvalidRequest, RoundhouseError, Unavailable
from roundhouse.store.daemon import Daemon

_NOT_THE_ITEMS = ("model_not_found", "model_error", "insufficient_memory", "invalid_api_key")


def _send(client: Client, model: str, content: Path | bytes, name: str, versions: Mapping[str, str]) -> Answer:
    """An item of a batch has `versions` to keep to. A result comes with those of them that made it."""
    query = [f"name={quote(name, errors='replace')}"] * isinstance(content, Path) + ["priority=bulk"] * bool(versions)
    kind, limit = ("octet-stream", limits.AUDIO_BYTES) if isinstance(content, Path) else ("json", limits.BODY_BYTES)
    try:
        if isinstance(content, Path):
            if not content.is_file():
                raise OSError(0, "it is not a regular file")
            with content.open("rb") as file:
                content = file.read(limit + 1)
    except OSError as error:
        return _refused(f"It cannot be read: {error.strerror}.")
    if len(content) > limit:  # the server would hang up before it was all sent
        return 413, {"error": {"code": "request_too_large", "message": f"It is over the limit of {limit} bytes."}}
    headers = {"Content-Type": f"application/{kind}", **({VERSIONS: json.dumps(versions)} if versions else {})}
    status, answer, given = client.post(f"/pipelines/{quote(model)}?{'&'.join(query)}", content, headers)
    return status, {"result": answer, "versions": json.loads(given.get(VERSIONS, "{}"))} if status == 200 else answer


def _refused(message: str) -> Answer:
    return 400, {"error": {"code": "invalid_request", "message": message}}


def run_one(server: Daemon, model: str, content: Path | bytes) -> Any:
    status, answer = _send(Client(server), model, content, content.name if isinstance(content, Path) else "", {})
    if status != 200:
        error = answer["error"]
        raise RoundhouseError(f"{error['place']}: {error['message']}" if "place" in error else error["message"])
    return answer["result"]


def input_schema(client: Client, model: str) -> Mapping[str, Any]:
    return client.call("GET", f"/admin/models/{quote(model)}")["input"] or {}


def versions_for(client: Client, model: str, ledger: Ledger, *, mixed: bool) -> dict[str, str]:
    """The version of each name that a run keeps to. Unless they may be `mixed`, those of its earlier rows."""
    versions = {}
    for each in (each for each in client.call("GET", "/admin/models")["models"] if each["version"]):
        serving = [each["version"], *([each["split"]["version"]] if each["split"] else [])]
        earlier = ledger.versions.get(label := ledger.pipeline if each["name"] == model else each["name"], serving[0])
        if earlier not in serving and not mixed:
            raise InvalidRequest(
                f"The results so far are of {label} in version {earlier}, and it is now {serving[0]}. "
                "Choose another --output, or keep them and go on with --mix-versions."
            )
        versions[each["name"]] = earlier if earlier in serving else serving[0]
    return versions


def run_all(
    server: Daemon,
    model: str,
    versions: Mapping[str, str],
    items: Iterator[BulkItem],
    ledger: Ledger,
    at_once: int,
    total: int,
) -> None:
    """If the server or a model goes away, this stops with no row for what was under way: the next run does it."""
    done, client, threads = ledger.rows, Client(server), ThreadPoolExecutor(at_once)

    undone: list[str] = []

    async def work(attempts: Attempts) -> None:
        nonlocal done
        for item in items:
            in_thread = partial(asyncio.get_running_loop().run_in_executor, threads)
            digest = await in_thread(item.sha256) if isinstance(item.content, Path) else None
            ask = partial(in_thread, _send, client, model, item.content, str(item.id), versions)
            status, answer = _refused(item.problem) if item.problem else await attempts.answer(ask)
            used = {ledger.pipeline: versions[model]}
            used |= {name: version for name, version in answer.get("versions", {}).items() if name != model}
            if status == 200:
                ledger.add(item, digest, used, "result", answer["result"])
            elif (error := answer["error"])["code"] in _NOT_THE_ITEMS:
                undone.append(error["message"])
                if len(undone) >= at_once:
                    raise RoundhouseError(undone[0])
            else:
                ledger.add(item, digest, used, "error", {key: error.get(key) for key in ("op", "code", "message")})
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
    except Unavailable as error:
        raise Unavailable(f"{error.message} {done} items are done. Run this again to go on.") from None
    except OSError as error:
        raise RoundhouseError(f"The results cannot be written: {error.strerror}. Run this again to go on.") from None
    finally:
        client.hang_up()
        threads.shutdown(cancel_futures=True)
