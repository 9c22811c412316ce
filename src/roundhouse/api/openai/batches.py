"""`/v1/batches`. A line is answered by the very route that it names."""

import asyncio
import json
from dataclasses import replace
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from starlette.types import Message

from roundhouse.api.dispatch import reply
from roundhouse.api.http.access import Guard
from roundhouse.api.http.body import Body, parse_json, read_json, validate
from roundhouse.api.http.errors import error_body, status_of
from roundhouse.api.http.ignored import collect
from roundhouse.api.openai.files import Expiry
from roundhouse.api.openai.pages import Pages
from roundhouse.bulk.attempts import Answer
from roundhouse.bulk.batches import Batches
from roundhouse.core import limits
from roundhouse.core.callers import Caller
from roundhouse.core.errors import InvalidRequest, TooLarge, fit_to_show
from roundhouse.store import uploads
from roundhouse.store.database import Database


class BatchBody(Body):
    input_file_id: str
    endpoint: Literal[
        "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/rerank", "/v1/classify"
    ]
    completion_window: Literal["24h"] = "24h"
    metadata: dict[str, str] | None = None
    output_expires_after: Expiry | None = None


class Line(Body):
    custom_id: str
    method: Literal["POST"] = "POST"
    url: str | None = None
    body: dict[str, Any]


def add_routes(app: FastAPI, batches: Batches, database: Database) -> None:
    pages = Pages()

    @app.post("/v1/batches")
    async def create(request: Request) -> Response:
        body = validate(BatchBody, await read_json(request))
        upload = uploads.find(database, body.input_file_id, "input_file_id")
        fields = body.model_dump(exclude={"input_file_id"})
        return reply(await asyncio.shield(batches.create(upload, fields, request.scope["caller"].owner)))

    @app.get("/v1/batches")
    async def listing(request: Request) -> Response:
        return pages.page(request, list(batches.records.values()))

    @app.get("/v1/batches/{identity}")
    async def retrieve(identity: str) -> Response:
        return reply(batches.find(identity))

    @app.post("/v1/batches/{identity}/cancel")
    async def cancel(identity: str) -> Response:
        await asyncio.shield(batches.cancel(batch := batches.find(identity)))
        return reply(batch)


async def execute(app: FastAPI, guard: Guard, caller: Caller, route: str, line: bytes) -> Answer:
    async def receive() -> Message:
        return {"type": "http.request", "body": json.dumps({**asked.body, "service_tier": "flex"}).encode()}

    caller = replace(guard.caller_of(caller.owner), versions=caller.versions)
    ignored = collect()  # a line's answer has no headers
    try:
        if len(line) > limits.BODY_BYTES:
            raise TooLarge(f"It is over the limit of {limits.BODY_BYTES} bytes.")
        asked = validate(Line, parse_json(line))
        if asked.url not in (None, route) or asked.body.get("stream"):
            raise InvalidRequest(f"Its url must be the batch's endpoint, {route}, and it cannot stream.")
        posts = (each for each in app.routes if "POST" in getattr(each, "methods", ()))
        [endpoint] = [each.endpoint for each in posts if each.path == route]  # type: ignore[attr-defined]
        scope = {"type": "http", "headers": [], "named_headers": {}, "facts": {}, "caller": caller, "app": app}
        response = await endpoint(Request(scope, receive))
        return response.status_code, json.loads(response.body) | ({"ignored": list(ignored)[:100]} if ignored else {})
    except Exception as error:
        return status_of(shown := fit_to_show(error)), error_body(shown)
