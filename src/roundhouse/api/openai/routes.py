"""`/v1/models`, `/v1/chat/completions` and `/v1/completions`."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from roundhouse.api.dispatch import iso_time
from roundhouse.api.http.body import read_json, validate
from roundhouse.api.openai.replies import ChatWriter, CompletionWriter, Json
from roundhouse.api.openai.schema import ChatBody, CompletionBody
from roundhouse.api.replies import converse
from roundhouse.pool import status
from roundhouse.pool.names.name import Name
from roundhouse.pool.pool import Pool


def add_routes(app: FastAPI, pool: Pool) -> None:
    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        data = [
            _model(pool, name)
            for _, name in sorted(pool.visible(request.scope["caller"]).items())
            if name.record or name.changes
        ]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return JSONResponse({"object": "list", "data": data, "has_more": False, **ends})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        return JSONResponse(_model(pool, pool.find(pool.resolved(name), request.scope["caller"])))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = validate(ChatBody, await read_json(request))
        return await converse(pool, request, body.model, body.request(), ChatWriter(body), body.stream)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = validate(CompletionBody, await read_json(request))
        return await converse(pool, request, body.model, body.request(), CompletionWriter(body), body.stream)


def _model(pool: Pool, name: Name) -> Json:
    """OpenAI's list and Anthropic's have one path. The context is known once the model has been loaded."""
    created = name.serving[0].created if name.record else 0
    facts = status.describe(pool, name)
    context, own = facts["context"] or None, {key: facts[key] for key in ("engine", "tasks", "abilities", "input")}
    openai = {"id": name.name, "object": "model", "created": created, "owned_by": "roundhouse"}
    anthropic = {"type": "model", "display_name": name.name, "created_at": iso_time(created), "lifecycle": "active"}
    return {**openai, **anthropic, "max_input_tokens": context, "max_tokens": context, **own}
