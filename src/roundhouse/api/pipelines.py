"""`POST /pipelines/{name}` and `/modules/{name}`, and what admins can see of a pipeline."""

import asyncio
import json
from collections import ChainMap
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from roundhouse.api.dispatch import begin, gather, plain, reply, stream_values
from roundhouse.api.http.body import parse_json, read_bytes, read_json
from roundhouse.api.http.errors import error_body
from roundhouse.api.http.streaming import Stream
from roundhouse.core import limits
from roundhouse.core.callers import VERSIONS
from roundhouse.core.calls.pieces import joined
from roundhouse.core.checks import check_keys
from roundhouse.core.errors import CodeFailed, Forbidden, InvalidRequest, WrongTask
from roundhouse.core.tasks import Call
from roundhouse.pool import status
from roundhouse.pool.pool import Pool

PREFIXES = ("/pipelines/", "/modules/")
_FILES = ("application/octet-stream", "application/pdf", "audio/", "image/", "video/")


class Runner:
    """Answers what is posted to a path that begins with one of the `PREFIXES`."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, (_, kind, name) = Request(scope, receive), scope["path"].split("/", 2)
        call = await _call(http, strict=kind == "modules")
        response = await (self._in_time(http, name, call) if call.strict else self._run(http, name, call))
        await response(scope, receive, send)

    async def _in_time(self, http: Request, name: str, call: Call) -> Response:
        """A pipeline keeps its own deadline, and a module does not."""
        try:
            async with asyncio.timeout(call.max_time):
                return await self._run(http, name, call)
        except TimeoutError:
            raise CodeFailed("The request's deadline passed.", None, {"code": "deadline"}) from None

    async def _run(self, http: Request, name: str, call: Call) -> Response:
        used = _keep_versions(http)
        async with AsyncExitStack() as resources:
            streamed = "text/event-stream" in http.scope["named_headers"].get("accept", "")
            events, headers = await begin(self._pool, http, name, call, resources, streamed=streamed)
            if streamed:
                first = await anext(events, None)  # until then, a failure can still be the answer's status
                values = stream_values(http, first, events, lambda value: value, error_body)
                return Stream(values, "text/event-stream", headers, resources.pop_all())
            result, pieces = await gather(events)
        if used:
            headers[VERSIONS] = json.dumps(used)
        return reply(plain(result.value) if result else pieces if call.strict else joined(pieces), headers)


def add_routes(app: FastAPI, pool: Pool) -> None:
    app.router.routes.extend(Route(f"{each}{{name:path}}", Runner(pool), methods=["POST"]) for each in PREFIXES)

    @app.get("/admin/pipelines/{name:path}")
    async def show(name: str) -> Response:
        if "ops" not in (graph := (await pool.info(name)).details):
            raise WrongTask(f"{name} is not a pipeline.", "name")
        model = (found := pool.named(name)).name
        live, timings = (await status.stations(pool, [model])).get(model, {}), pool.metrics.timings
        version = name.partition("@")[2] or found.serving[0].spec.version
        ops = [op | timings.means(model, version, op["name"]) | dict(live.get(op["name"], {})) for op in graph["ops"]]
        return reply({**graph, "ops": ops})

    @app.get("/admin/runs/{name:path}")
    async def runs(name: str) -> Response:
        return reply({"runs": pool.metrics.timings.runs(pool.find(name).name)})

    @app.get("/admin/traces/{name:path}")
    async def trace(name: str, request: Request) -> Response:
        return reply(pool.metrics.timings.chrome_trace(pool.find(name).name, request.query_params.get("request")))


def _keep_versions(http: Request) -> dict[str, str]:
    """Holds the request to the versions that its header names. What is returned comes to hold those that answer."""
    used: dict[str, str] = {}
    if given := http.scope["named_headers"].get(VERSIONS):
        if not http.scope["caller"].admin:
            raise Forbidden("Only an admin key may choose versions.", VERSIONS)
        wanted = parse_json(given.encode())
        if not (isinstance(wanted, dict) and all(isinstance(each, str) for each in wanted.values())):
            raise InvalidRequest(f"{VERSIONS} must be a JSON object of names and their versions.", VERSIONS)
        http.scope["caller"] = replace(http.scope["caller"], versions=ChainMap(used, wanted))
    return used


async def _call(http: Request, *, strict: bool) -> Call:
    query: dict[str, Any] = {}
    if http.scope["query_string"]:
        check_keys("", query := dict(http.query_params), ["timeout", "priority", "name"])
        if query.get("priority", "bulk") != "bulk":
            raise InvalidRequest("priority can only be 'bulk'.", "priority")
        with suppress(KeyError, ValueError):
            query["timeout"] = float(query["timeout"])
    if http.scope["named_headers"].get("content-type", "").lower().startswith(_FILES):
        values = {"data": await read_bytes(http, limits.AUDIO_BYTES), "name": query.get("name", "")}
    else:
        values = await read_json(http, any_fields=True)
    return Call(values, "priority" in query, max_time=query.get("timeout"), strict=strict)
