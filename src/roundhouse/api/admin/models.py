"""The routes that manage models."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from roundhouse.api.admin.following import follow
from roundhouse.api.http.body import AdminBody, parse_json, read_bytes, read_json, validate
from roundhouse.api.ollama import creating
from roundhouse.api.ollama.schema import Create
from roundhouse.core import limits
from roundhouse.core.checks import check_keys, check_text, check_whole
from roundhouse.core.errors import Unavailable
from roundhouse.pool import status
from roundhouse.pool.names.changes import Change, Expected
from roundhouse.pool.pool import Pool
from roundhouse.pool.settings import SETTING_KEYS

Task = Literal["generate", "embed", "rerank", "classify", "transcribe", "speak", "draw", "call"]


class Expecting(AdminBody):
    expect: Expected = None  # a version that the name must serve, or the list of all that it must


class Named(Expecting):
    name: str


class Cancel(AdminBody):
    name: str


class Rollback(Named):
    to: str | None = None  # a version


class Split(Named):
    weight: float | None = None
    auto: bool | None = None  # it ends by itself once the difference is clear


class Trial(Expecting):
    split: float | None = None


class Creation(Create):
    """With `files`, `from` only says where they came from, as `adapter` does for `adapters`."""

    model_config = AdminBody.model_config
    adapter: str | None = None
    truncate: bool | None = None
    load: bool = True
    expect: Expected = None


class Prune(AdminBody):
    keep: int | None = None


class Swap(Expecting):
    source: str
    adapter: str | None = None
    split: float | None = None
    shadow: bool = False
    auto: bool = False
    refresh: bool = False
    engine: str | None = None
    options: dict[str, Any] | None = None
    tasks: list[Task] | None = None  # the swap is refused unless the new version does one of these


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
            asked.shadow,
            asked.auto,
            asked.refresh,
            engine=asked.engine,
            options=asked.options,
            expect=asked.expect,
            tasks=asked.tasks or (),
        )
        return await _answer(pool, request, name, pool.change(name, change))

    @app.patch("/admin/models/{name:path}")
    async def configure(name: str, request: Request) -> Response:
        body = await read_json(request)
        trial = validate(Trial, {key: body.pop(key, None) for key in Trial.model_fields})
        change = Change(settings=body, split=trial.split, expect=trial.expect)
        return await _answer(pool, request, name, pool.change(name, change))

    @app.post("/admin/create")
    async def create(request: Request) -> Response:
        asked = validate(Creation, await read_json(request))
        more = Change(
            None, asked.adapter, {"truncate": True} if asked.truncate else {}, load=asked.load, expect=asked.expect
        )
        change, notes = await creating.create(pool, asked.name, asked, more)
        return await _answer(pool, request, asked.name, change, notes=notes)

    @app.delete("/admin/models/{name:path}")
    async def remove(name: str, request: Request) -> Response:
        body = parse_json(await read_bytes(request, limits.BODY_BYTES) or b"{}")
        expect, found = validate(Expecting, body | dict(request.query_params)).expect, pool.find(name)

        async def removed() -> dict[str, Any]:
            return {"name": name, "freed": await pool.remove(name, expect)}

        return await follow(request, removed(), partial(status.awaited, pool, found))

    @app.get("/admin/history/{name:path}")
    async def history(name: str) -> Response:
        return JSONResponse(status.history(pool, pool.find(pool.resolved(name))))

    def action(begin: Callable[[str, Expected], asyncio.Task[None]]) -> None:
        async def route(request: Request) -> Response:
            asked = validate(Named, await read_json(request))
            return await _answer(pool, request, asked.name, begin(asked.name, asked.expect))

        app.post(f"/admin/{begin.__name__}", name=begin.__name__)(route)

    for begin in (pool.load, pool.unload):
        action(begin)

    @app.post("/admin/cancel")
    async def cancel(request: Request) -> Response:
        """Each change's own answer says whether it was in time."""
        (name := pool.find(validate(Cancel, await read_json(request)).name)).cancel()
        return JSONResponse({"name": name.name, "changes": name.changes}, 202)

    @app.post("/admin/rollback")
    async def rollback(request: Request) -> Response:
        asked = validate(Rollback, await read_json(request))
        return await _answer(pool, request, asked.name, pool.rollback(asked.name, asked.to, asked.expect))

    @app.post("/admin/split")
    async def split(request: Request) -> Response:
        asked = validate(Split, await read_json(request))
        return await _answer(pool, request, asked.name, pool.split(asked.name, asked.weight, asked.expect, asked.auto))

    @app.post("/admin/prune")
    async def prune(request: Request) -> Response:
        keep = validate(Prune, await read_json(request)).keep
        check_whole("keep", keep, 0, limits.HISTORY)

        async def pruned() -> dict[str, int]:
            return {"freed": await pool.prune(keep)}

        return await follow(request, pruned(), lambda: "Removing files")

    @app.post("/admin/stop")
    async def shut_down() -> Response:
        stop()
        return JSONResponse({"status": "stopping"}, 202)


async def _answer(pool: Pool, request: Request, model: str, change: asyncio.Task[None], **more: Any) -> Response:
    name, result = pool.find(model), asyncio.Future[dict[str, Any]]()

    def ended(_: object) -> None:  # before the next change
        error = Unavailable("The server is stopping.") if change.cancelled() else change.exception()
        result.set_exception(error) if error else result.set_result(status.describe(pool, name) | more)

    change.add_done_callback(ended)
    return await follow(request, result, partial(status.awaited, pool, name), partial(status.progress_of, pool, name))
