"""`/v1/models`, `/v1/chat/completions` and `/v1/completions`."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from roundhouse.api.http.body import read_json, validate
from roundhouse.api.openai.replies import ChatWriter, CompletionWriter, Json
from roundhouse.api.openai.schema import ChatBody, CompletionBody
from roundhouse.api.replies import converse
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
        return await converse(pool, request, body.model, body.request(), ChatWriter(body), body.stream)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = validate(CompletionBody, await read_json(request))
        return await converse(pool, request, body.model, body.request(), CompletionWriter(body), body.stream)


def _model(name: Name) -> Json:
    created = name.serving[0].created if name.record else 0
    return {"id": name.name, "object": "model", "created": created, "owned_by": "roundhouse"}
