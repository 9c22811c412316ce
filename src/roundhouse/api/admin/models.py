"""The routes that manage models."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from roundhouse.api.dispatch import dump
from roundhouse.api.http.body import AdminBody, read_json, validate
from roundhouse.api.http.errors import error_body, error_response, status_of
from roundhouse.api.http.streaming import Stream
from roundhouse.api.ollama import creating
from roundhouse.api.ollama.schema import Create
from roundhouse.core import limits
from roundhouse.core.checks import check_keys, check_text, check_whole
from roundhouse.core.errors import ModelError, RoundhouseError
from roundhouse.pool import status
from roundhouse.pool.names.changes import Change
from roundhouse.pool.pool import Pool
from roundhouse.pool.settings import SETTING_KEYS

_LINES = "application/x-ndjson"


class Named(AdminBody):
    name: str


class Rollback(Named):
    to: str | None = None  # a version


class Split(Named):
    weight: float


class Trial(AdminBody):
    split: float | None = None


class Creation(Create):
    """With `files`, `from` only says where they came from, as `adapter` does for `adapters`."""

    model_config = AdminBody.model_config
    adapter: str | None = None
    truncate: bool | None = None
    load: bool = True


class Prune(AdminBody):
    keep: int | None = None


class Swap(AdminBody):
    source: str
    adapter: str | None = None
    split: float | None = None
    refresh: bool = False
    engine: str | None = None
    options: dict[str, Any] | None = None


def add_routes(app: FastAPI, pool: Pool, stop: Callable[[], None]) -> None:
    @app.get("/admin/models")
    async def overview() -> Response:
        return JSONResponse(status.overview(pool))

    @app.get("/admin/models/{name:path}")
    async def show(name: str) -> Response:
        return JSONResponse(status.describe(pool, pool.find(pool.resolved(name))))

    @app.put("/admin/models/{name:path}")
    async def swap(name: str, request: Request) -> Response:
        body = await read_json(request)
        check_keys("", body, [*Swap.model_fields, *SETTING_KEYS])
        settings = {key: body.pop(key) for key in SETTING_KEYS if key in body}
        asked = validate(Swap, body)
        check_text("source", asked.source)
        check_text("adapter", asked.adapter or "")
        change = Change(
            asked.source,
            asked.adapter,
            settings,
            asked.split,
            asked.refresh,
            engine=asked.engine,
            options=asked.options,
        )
        return await _answer(pool, request, name, pool.change(name, change))

    @app.patch("/admin/models/{name:path}")
    async def configure(name: str, request: Request) -> Response:
        body = await read_json(request)
        change = Change(settings=body, split=validate(Trial, {"split": body.pop("split", None)}).split)
        return await _answer(pool, request, name, pool.change(name, change))

    @app.post("/admin/create")
    async def create(request: Request) -> Response:
        asked = validate(Creation, await read_json(request))
        more = Change(None, asked.adapter, {"truncate": True} if asked.truncate else {}, load=asked.load)
        change, notes = await creating.create(pool, asked.name, asked, more)
        return await _answer(pool, request, asked.name, change, notes=notes)

    @app.delete("/admin/models/{name:path}")
    async def remove(name: str) -> Response:
        return JSONResponse({"name": name, "freed": await pool.remove(name)})

    def action(begin: Callable[[str], asyncio.Task[None]]) -> None:
        async def route(request: Request) -> Response:
            name = validate(Named, await read_json(request)).name
            return await _answer(pool, request, name, begin(name))

        app.post(f"/admin/{begin.__name__}", name=begin.__name__)(route)

    for begin in (pool.load, pool.unload):
        action(begin)

    @app.post("/admin/rollback")
    async def rollback(request: Request) -> Response:
        asked = validate(Rollback, await read_json(request))
        return await _answer(pool, request, asked.name, pool.rollback(asked.name, asked.to))

    @app.post("/admin/split")
    async def split(request: Request) -> Response:
        asked = validate(Split, await read_json(request))
        return await _answer(pool, request, asked.name, pool.split(asked.name, asked.weight))

    @app.post("/admin/prune")
    async def prune(request: Request) -> Response:
        keep = validate(Prune, await read_json(request)).keep
        check_whole("keep", keep, 0, limits.HISTORY)
        return JSONResponse({"freed": await pool.prune(keep)})

    @app.post("/admin/stop")
    async def shut_down() -> Response:
        stop()
        return JSONResponse({"status": "stopping"}, 202)


async def _answer(pool: Pool, request: Request, model: str, change: asyncio.Task[None], **more: Any) -> Response:
    """Wait for a change. It goes on if the client hangs up, so that none is left half made."""
    name = pool.find(model)
    result: asyncio.Future[dict[str, Any]] = asyncio.Future()
    change.add_done_callback(lambda _: result.set_result(status.describe(pool, name) | more))  # before the next change

    async def lines() -> AsyncGenerator[bytes, None]:
        shown = None
        while not (await asyncio.wait([result], timeout=0.1))[0]:
            if (progress := status.progress_of(pool, name)) and progress != shown:
                shown = progress
                yield dump({"progress": asdict(progress)}) + b"\n"
        error = change.exception()
        yield dump(error_body(error, _status(error)) if isinstance(error, RoundhouseError) else result.result()) + b"\n"

    if request.headers.get("accept") == _LINES:
        return Stream(lines(), _LINES)
    await asyncio.wait([result])
    if isinstance(error := change.exception(), RoundhouseError):
        return error_response(error, _status(error))
    return JSONResponse(result.result())


def _status(error: RoundhouseError) -> int:
    """To an admin, a model that cannot load is a fault of the request that named it."""
    return 400 if isinstance(error, ModelError) else status_of(error)
