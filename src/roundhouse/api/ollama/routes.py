"""Ollama's routes."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from typing import Any

from fastapi import FastAPI, Request, Response

from roundhouse.api.dispatch import begin, dump, iso_time, note, reply
from roundhouse.api.http.body import read_json, validate
from roundhouse.api.http.streaming import Stream
from roundhouse.api.ollama import creating
from roundhouse.api.ollama.descriptions import listed, shown
from roundhouse.api.ollama.schema import (
    Asking,
    Copy,
    Create,
    Generating,
    Named,
    OllamaChat,
    OllamaEmbed,
    OllamaEmbeddings,
    OllamaGenerate,
)
from roundhouse.api.ollama.writer import LINES, OllamaWriter
from roundhouse.api.replies import converse
from roundhouse.core import callers
from roundhouse.core.errors import Forbidden, NotFound
from roundhouse.core.events import Usage
from roundhouse.core.tasks import Embed
from roundhouse.pool import status
from roundhouse.pool.names.changes import Change
from roundhouse.pool.names.name import Name
from roundhouse.pool.pool import Pool
from roundhouse.pool.settings import plain_name
from roundhouse.store.files import blobs
from roundhouse.store.resolving import sources

_VERSION = "0.24.0"  # of Ollama's API. Clients compare it to decide what they may ask.
_FOR_EVER = 100 * 365 * 86400


def add_routes(app: FastAPI, pool: Pool) -> None:
    home = pool.instance.database.home

    def new(model: str) -> str:
        return known if (known := pool.resolved(model)) in pool.names else plain_name(model)

    def named(model: str) -> str:
        return pool.find(new(model), callers.current.get()).name

    def recorded() -> list[Name]:
        return [name for _, name in sorted(pool.visible(callers.current.get()).items()) if name.record]

    def asked(model: str) -> str:
        name, at, version = model.partition("@")
        return named(name) + at + version

    def keep_alive(http: Request, model: str, seconds: float | None) -> None:
        """Models are shared, so only an admin says how long they stay. Many clients send it with every request."""
        if http.scope["caller"].admin:
            pool.keep_alive(model, seconds)

    async def answer(http: Request, body: Generating, request: Any, key: str) -> Response:
        model, seconds = asked(body.model), body.seconds_alive()
        writer = OllamaWriter(body.model, key)
        return await converse(pool, http, model, request, writer, body.stream, lambda: keep_alive(http, model, seconds))

    async def only_load(http: Request, body: Asking, key: str) -> Response:
        """A request with nothing in it loads or unloads its model."""
        model, seconds = named(body.model), body.seconds_alive()
        if seconds == 0 and not http.scope["caller"].admin:
            raise Forbidden("Only an admin key may unload a model.", "keep_alive")
        await asyncio.shield(pool.unload(model) if seconds == 0 else pool.load(model))
        if seconds != 0:
            keep_alive(http, model, seconds)
        return reply(
            OllamaWriter(body.model, key).part("", "", [])
            | {"done": True, "done_reason": "unload" if seconds == 0 else "load"}
        )

    async def vectors(http: Request, body: Asking, request: Embed) -> tuple[list[Any], Usage, dict[str, str]]:
        model, seconds = asked(body.model), body.seconds_alive()
        async with AsyncExitStack() as resources:
            events, headers = await begin(pool, http, model, request, resources)
            keep_alive(http, model, seconds)
            received: list[Any] = [event async for event in events]
        note(http, received[-1])
        return received[0].rows.tolist(), received[-1], headers

    @app.post("/api/chat")
    async def chat(request: Request) -> Response:
        body = validate(OllamaChat, await read_json(request))
        if not body.messages:
            return await only_load(request, body, "message")
        return await answer(request, body, body.request(), "message")

    @app.post("/api/generate")
    async def generate(request: Request) -> Response:
        body = validate(OllamaGenerate, await read_json(request))
        if not (body.prompt or body.images or body.suffix):
            return await only_load(request, body, "response")
        info = await pool.info(asked(body.model), caller=request.scope["caller"])
        return await answer(request, body, body.request(info.chat), "response")

    @app.post("/api/embed")
    async def embed(request: Request) -> Response:
        body, began = validate(OllamaEmbed, await read_json(request)), time.monotonic_ns()
        if not body.input:
            await only_load(request, body, "response")
            return reply({"model": body.model, "embeddings": []})
        inputs = [body.input] if isinstance(body.input, str) else body.input
        rows, usage, headers = await vectors(
            request,
            body,
            Embed(inputs, body.dimensions or None, None, -1 if body.truncate else None, stays_whole=not body.truncate),
        )
        counts = {"prompt_eval_count": usage.prompt_tokens, "truncated_tokens": usage.truncated_tokens}
        return reply(
            {
                "model": body.model,
                "embeddings": list(map(_unit, rows)),
                "total_duration": time.monotonic_ns() - began,
                **counts,
            },
            headers,
        )

    @app.post("/api/embeddings")
    async def embeddings(request: Request) -> Response:
        body = validate(OllamaEmbeddings, await read_json(request))
        [row], _, headers = await vectors(
            request,
            body,
            Embed([body.prompt], truncate=-1 if body.truncate else None, stays_whole=body.truncate is False),
        )
        return reply({"embedding": row}, headers)

    @app.get("/api/tags")
    async def tags() -> Response:
        return reply({"models": [listed(pool, name) for name in recorded()]})

    @app.get("/api/ps")
    async def running() -> Response:
        models = []
        for name in recorded():
            if (facts := status.describe(pool, name))["state"] == "ready":
                deployment = pool.fleet.deployment(name.serving[0].spec)
                left = deployment.idle_timeout - (0 if deployment.leases else time.monotonic() - deployment.last_used)
                memory = {
                    "size": sum(facts["memory"].values()),
                    "size_vram": sum(facts["memory"].values()) - facts["memory"].get("ram", 0),
                }
                expires = iso_time(time.time() + (_FOR_EVER if math.isinf(left) else min(left, _FOR_EVER)))
                models.append(listed(pool, name) | memory | {"expires_at": expires, "context_length": facts["context"]})
        return reply({"models": models})

    @app.post("/api/show")
    async def show(request: Request) -> Response:
        body = validate(Named, await read_json(request))
        name = pool.find(named(body.model or body.name))
        return reply(await shown(pool, name))

    @app.post("/api/pull")
    async def pull(request: Request) -> Response:
        body = validate(Named, await read_json(request))
        model = new(body.model or body.name)
        if (known := pool.names.get(model)) and known.record:
            change = pool.load(model)  # a name's source is changed by a swap, not by a client's habit of pulling
        elif sources.is_hub_id(model):
            change = pool.change(model, Change(model, refresh=True))
        else:
            raise NotFound(
                f"Roundhouse pulls from Hugging Face, not from Ollama's library. Write org/name or org/name:Q4_K_M, "
                f"not {model!r:.100}. 'roundhouse import ollama' takes over what Ollama has downloaded."
            )
        if body.stream:
            return Stream(_progress(pool, pool.find(model), change, ["pulling manifest"]), LINES)
        await asyncio.shield(change)
        return reply({"status": "success"})

    @app.post("/api/copy")
    async def copy(request: Request) -> Response:
        body = validate(Copy, await read_json(request))
        await asyncio.shield(pool.copy(pool.find(named(body.source)), new(body.destination)))
        return Response()

    @app.post("/api/create")
    async def create(request: Request) -> Response:
        body = validate(Create, await read_json(request))
        if body.source and not body.files and not sources.is_hub_id(body.source):
            named(body.source)
        change, notes = await creating.create(pool, model := new(body.model or body.name), body, Change())
        if body.stream:
            return Stream(_progress(pool, pool.find(model), change, notes), LINES)
        await asyncio.shield(change)
        return reply({"status": "success"})

    @app.head("/api/blobs/{digest}")
    async def has_blob(digest: str) -> Response:
        is_there = await asyncio.to_thread(blobs.is_intact, home, blobs.read_digest("digest", digest))
        return Response(status_code=200 if is_there else 404)

    @app.post("/api/blobs/{digest}")
    async def add_blob(digest: str, request: Request) -> Response:
        await creating.receive(home, request, blobs.read_digest("digest", digest))
        return Response(status_code=201)

    @app.delete("/api/delete")
    async def delete(request: Request) -> Response:
        body = validate(Named, await read_json(request))
        await pool.remove(named(body.model or body.name))
        return Response()

    @app.get("/api/version")
    async def version() -> Response:
        return reply({"version": _VERSION})


def _unit(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1
    return vector if abs(length - 1) < 1e-6 else [each / length for each in vector]


async def _progress(
    pool: Pool, name: Name, change: asyncio.Task[None], notes: list[str]
) -> AsyncGenerator[bytes, None]:
    for line in notes:
        yield dump({"status": line}) + b"\n"
    while not (await asyncio.wait([change], timeout=0.2))[0]:
        if each := status.progress_of(pool, name):
            yield dump({"status": each.task, "digest": each.task, "completed": each.done, "total": each.total}) + b"\n"
    yield dump({"error": str(error)} if (error := change.exception()) else {"status": "success"}) + b"\n"
