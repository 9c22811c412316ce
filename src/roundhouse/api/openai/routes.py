"""`/v1/models`, `/v1/chat/completions` and `/v1/completions`."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from roundhouse.api.dispatch import begin, note, noted, server_event
from roundhouse.api.http.body import read_json, validate
from roundhouse.api.http.errors import error_body
from roundhouse.api.http.streaming import Stream
from roundhouse.api.openai.replies import ChatReply, CompletionReply, Json, Reply
from roundhouse.api.openai.schema import ChatBody, Common, CompletionBody
from roundhouse.core.engine import Events
from roundhouse.core.events import Delta, Finish, ToolCall, Usage
from roundhouse.core.requests import Generate
from roundhouse.pool.names.name import Name
from roundhouse.pool.pool import Pool


def add_routes(app: FastAPI, pool: Pool) -> None:
    @app.get("/v1/models")
    async def models() -> Response:
        usable = [name for _, name in sorted(pool.names.items()) if name.record or name.changes]
        return JSONResponse({"object": "list", "data": [_model(name) for name in usable]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(_model(pool.find(name)))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = validate(ChatBody, await read_json(request))
        return await answer(pool, request, body.model, body, body.request(), ChatReply)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = validate(CompletionBody, await read_json(request))
        return await answer(pool, request, body.model, body, body.request(), CompletionReply)


def _model(name: Name) -> Json:
    created = name.serving[0].created if name.record else 0
    return {"id": name.name, "object": "model", "created": created, "owned_by": "roundhouse"}


async def answer(pool: Pool, http: Request, model: str, body: Common, request: Generate, kind: type[Reply]) -> Response:
    async with AsyncExitStack() as resources:
        events, headers = await begin(pool, http, model, request, resources, streamed=body.stream)
        await anext(events)  # until the engine accepts the request, a refusal can still be the answer's status
        reply = kind(body.model, http.scope["facts"]["version"], request.choices, request.top_logprobs is not None)
        if body.stream:
            pieces = _server_events(reply, events, body.stream_options.include_usage, http)
            return Stream(pieces, "text/event-stream", headers, resources.pop_all())
        received = [event async for event in events]
    note(http, received[-1])
    return JSONResponse(reply.whole(received), headers=headers)


async def _server_events(reply: Reply, events: Events, with_usage: bool, http: Request) -> AsyncGenerator[bytes, None]:
    blank = {"usage": None} if with_usage else {}
    for chunk in reply.opening():
        yield server_event(chunk | blank)
    try:
        async for event in events:
            if isinstance(event, Delta | ToolCall | Finish):
                yield server_event(reply.chunk(event) | blank)
            elif isinstance(event, Usage):
                note(http, event)
                if with_usage or event.truncated_tokens:  # a cut prompt is reported whether or not usage was asked for
                    yield server_event(reply.chunk(event))
    except Exception as error:
        yield server_event(error_body(noted(http, error)))
    yield b"data: [DONE]\n\n"
