"""Ollama's routes."""

import asyncio
import hashlib
import json
import math
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI, Request, Response

from roundhouse.api.dispatch import Json, begin, dump, note, reply
from roundhouse.api.http.body import read_json, validate
from roundhouse.api.http.streaming import Stream
from roundhouse.api.ollama.schema import (
    Asking,
    Copy,
    Generating,
    Named,
    OllamaChat,
    OllamaEmbed,
    OllamaEmbeddings,
    OllamaGenerate,
)
from roundhouse.api.replies import Writer, converse
from roundhouse.core.errors import Forbidden, InvalidRequest, NotFound, RoundhouseError
from roundhouse.core.events import Delta, Event, ToolCall, Usage
from roundhouse.core.tasks import Embed
from roundhouse.pool import status
from roundhouse.pool.names.changes import Change
from roundhouse.pool.names.name import Name
from roundhouse.pool.pool import Pool
from roundhouse.store.files import blobs

_LINES = "application/x-ndjson"
_VERSION = "0.12.0"  # of Ollama's API. Clients compare it to decide what they may ask.
_FOR_EVER = 100 * 365 * 86400


def _plain_name(model: str) -> str:
    return model.removesuffix(":latest").removeprefix("hf.co/").removeprefix("huggingface.co/")


def add_routes(app: FastAPI, pool: Pool) -> None:
    def named(model: str) -> str:
        return pool.find(model if model in pool.names else _plain_name(model)).name

    def asked(model: str) -> str:
        name, at, version = model.partition("@")
        return named(name) + at + version

    def keep_alive(http: Request, model: str, seconds: float | None) -> None:
        """Models are shared, so only an admin says how long they stay. Many clients send it with every request."""
        if http.scope["caller"].admin:
            pool.keep_alive(model, seconds)

    async def answer(http: Request, body: Generating, request: Any, key: str) -> Response:
        model, seconds = asked(body.model), body.seconds_alive()
        writer, request = OllamaWriter(body.model, key), replace(request, fits_answer=True)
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
        if not (body.prompt or body.images):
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
            request, body, Embed(inputs, body.dimensions, None, -1 if body.truncate else None)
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
        [row], _, headers = await vectors(request, body, Embed([body.prompt]))
        return reply({"embedding": row}, headers)

    @app.get("/api/tags")
    async def tags() -> Response:
        return reply({"models": [_listed(pool, name) for _, name in sorted(pool.names.items()) if name.record]})

    @app.get("/api/ps")
    async def running() -> Response:
        models = []
        for name in (name for _, name in sorted(pool.names.items()) if name.record):
            if (facts := status.describe(pool, name))["state"] == "ready":
                deployment = pool.fleet.deployment(name.serving[0].spec)
                left = deployment.idle_timeout - (0 if deployment.leases else time.monotonic() - deployment.last_used)
                memory = {
                    "size": sum(facts["memory"].values()),
                    "size_vram": sum(facts["memory"].values()) - facts["memory"].get("ram", 0),
                }
                expires = _time(time.time() + (_FOR_EVER if math.isinf(left) else min(left, _FOR_EVER)))
                models.append(
                    _listed(pool, name) | memory | {"expires_at": expires, "context_length": facts["context"]}
                )
        return reply({"models": models})

    @app.post("/api/show")
    async def show(request: Request) -> Response:
        body = validate(Named, await read_json(request))
        name = pool.find(named(body.model or body.name))
        info = await pool.info(name.name)
        listed, family = _listed(pool, name), info.engine
        offers = {"generate": ["completion", "tools"] if info.chat else ["completion"], "embed": ["embedding"]}
        facts = {"general.architecture": family, f"{family}.context_length": info.context}
        parameters = "\n".join(f"{key} {value}" for key, value in name.settings.sampling.items())
        shown = {key: listed[key] for key in ("details", "modified_at")} | {
            "modelfile": "",
            "template": "",
            "parameters": parameters,
        }
        return reply(
            shown
            | {"model_info": facts, "capabilities": [each for task in info.tasks for each in offers.get(task, ())]}
        )

    @app.post("/api/pull")
    async def pull(request: Request) -> Response:
        body = validate(Named, await read_json(request))
        given = body.model or body.name
        model = given if given in pool.names else _plain_name(given)
        if (known := pool.names.get(model)) and known.record:
            change = pool.load(model)  # a name's source is changed by a swap, not by a client's habit of pulling
        elif model.count("/") == 1 and ":" not in model and not model.startswith((".", "/", "~")):
            change = pool.change(model, Change(model, refresh=True))
        else:
            raise NotFound(
                f"Roundhouse pulls from Hugging Face, not from Ollama's library. Write org/name, not {model!r:.100}."
            )
        if body.stream:
            return Stream(_progress(pool, pool.find(model), change), _LINES)
        await asyncio.shield(change)
        return reply({"status": "success"})

    @app.post("/api/copy")
    async def copy(request: Request) -> Response:
        body = validate(Copy, await read_json(request))
        if not (source := pool.find(named(body.source))).record:
            raise InvalidRequest(f"{source.name} has no version yet.", "source")
        await asyncio.shield(pool.copy(source, body.destination.removesuffix(":latest")))
        return Response()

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


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _listed(pool: Pool, name: Name) -> Json:
    version, home = name.serving[0], pool.instance.database.home
    spec, facts = version.spec, status.describe(pool, name)
    paths = [blobs.path_of(home, digest) for digest in (*spec.files.values(), *(spec.adapter or {}).values())]
    details = {"parent_model": "", "format": "gguf" if spec.engine == "gguf" else "safetensors", "family": spec.engine}
    details |= {"families": [spec.engine], "parameter_size": "", "quantization_level": facts["strategy"] or ""}  # type: ignore[dict-item]
    return {
        **dict.fromkeys(["name", "model"], name.name),
        "modified_at": _time(version.created),
        "size": sum(path.stat().st_size for path in paths if path.exists()),
        "digest": hashlib.sha256(spec.to_json().encode()).hexdigest(),
        "details": details,
    }


async def _progress(pool: Pool, name: Name, change: asyncio.Task[None]) -> AsyncGenerator[bytes, None]:
    yield dump({"status": "pulling manifest"}) + b"\n"
    while not (await asyncio.wait([change], timeout=0.2))[0]:
        if each := status.progress_of(pool, name):
            yield dump({"status": each.task, "digest": each.task, "completed": each.done, "total": each.total}) + b"\n"
    yield dump({"error": str(error)} if (error := change.exception()) else {"status": "success"}) + b"\n"


class OllamaWriter(Writer):
    media_type = _LINES

    def __init__(self, model: str, key: str) -> None:
        self._model, self._key = model, key
        self._began, self._accepted, self._first = time.monotonic_ns(), 0, 0

    def part(self, text: str, thinking: str, calls: list[ToolCall]) -> Json:
        fields: Json = {"thinking": thinking} if thinking else {}
        if calls:
            fields["tool_calls"] = [
                {
                    "id": f"call_{each.id}",
                    "function": {"index": each.index, "name": each.name, "arguments": json.loads(each.arguments)},
                }
                for each in calls
            ]
        fields = (
            {"message": {"role": "assistant", "content": text, **fields}}
            if self._key == "message"
            else {"response": text, **fields}
        )
        return {"model": self._model, "created_at": _time(time.time()), **fields, "done": False}

    def pieces(self, event: Event) -> Iterable[Json]:
        now = time.monotonic_ns()
        self._first, self._accepted = self._first or (now if self._accepted else 0), self._accepted or now
        if isinstance(event, Delta):
            yield self.part(event.text, event.reasoning, [])
        elif isinstance(event, ToolCall):
            yield self.part("", "", [event])
        elif isinstance(event, Usage):
            yield self.part("", "", []) | self._ending()

    def whole(self) -> Json:
        return self.part(self.answer.text, self.answer.reasoning, self.answer.calls) | self._ending()

    def failure(self, error: RoundhouseError) -> Json:
        return {"error": error.message}

    def framed(self, piece: Json) -> bytes:
        return json.dumps(piece).encode() + b"\n"

    def _ending(self) -> Json:
        now, usage = time.monotonic_ns(), self.usage
        return {
            "done": True,
            "done_reason": "length" if self.answer.cut else "stop",
            "total_duration": now - self._began,
            "load_duration": self._accepted - self._began,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": max(1, self._first - self._accepted),
            "eval_count": usage.completion_tokens,
            "eval_duration": max(1, now - self._first),
        }
