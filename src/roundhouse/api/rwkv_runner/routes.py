"""RWKV-Runner's routes. It has one model, which answers whatever name is sent."""

import asyncio
import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from fastapi import FastAPI, Request, Response

from roundhouse.api.dispatch import Json, ask, reply
from roundhouse.api.http.body import B, read_json, validate
from roundhouse.api.http.errors import error_body, headers_of, status_of
from roundhouse.api.openai.embeddings import embeddings_reply
from roundhouse.api.openai.replies import ChatWriter, CompletionWriter, OpenAIWriter
from roundhouse.api.openai.schema import CompletionBody
from roundhouse.api.replies import converse
from roundhouse.api.rwkv_runner.schema import DEFAULTS, RunnerChat, RunnerEmbeddings, Settings, Switch
from roundhouse.core.errors import Forbidden, InvalidRequest, NotFound, RoundhouseError
from roundhouse.core.requests import Generate, Tokenize
from roundhouse.core.tasks import Embed
from roundhouse.pool import status
from roundhouse.pool.names.changes import Change
from roundhouse.pool.names.name import Name
from roundhouse.pool.pool import Pool

NAME = "rwkv-runner"  # under which the switched model is known to the rest of the server
FOR_INFERENCE = ("/v1/", "/chat/", "/completions", "/embeddings", "/engines/", "/models", "/status", "/dashboard/")
_OFFLINE, _LOADING, _WORKING = 0, 2, 3


class Invalid(InvalidRequest):
    code = "invalid_body"


class Runner:
    def __init__(self, pool: Pool, first: str | None) -> None:
        """`first` is the name that answers until a model has been switched to."""
        self.pool, self._first = pool, first
        self.settings: Json = dict(DEFAULTS)
        self.salt: str | None = ""  # of the prefix cache; None while that is off
        self.deployed = False

    @property
    def name(self) -> Name | None:
        names = (self.pool.names.get(each) for each in (self._first, NAME) if each)
        return next((name for name in names if name and name.record), None)

    @property
    def loading(self) -> bool:
        return any(self.pool.names[each].changes for each in (self._first, NAME) if each in self.pool.names)

    def model(self) -> str:
        if not self.name:
            raise InvalidRequest("model not loaded")
        return self.name.name

    def label(self) -> str:
        source = PurePath(self.name.serving[0].source) if self.name else PurePath("rwkv")
        return source.stem if source.suffix in (".pth", ".gguf") else source.name

    async def change(self, change: Change, *, deploy: bool = False) -> None:
        def done(task: asyncio.Task[None]) -> None:  # also if the client has hung up
            if not task.cancelled() and not task.exception():
                self._first, self.deployed = None, self.deployed or deploy

        (task := self.pool.change(NAME, change)).add_done_callback(done)
        await asyncio.shield(task)

    async def unload(self) -> None:
        first, self._first = self._first, None
        if first in self.pool.names:
            await asyncio.shield(self.pool.unload(first))
        if NAME in self.pool.names:
            await self.pool.remove(NAME)

    def refuse_if_deployed(self) -> None:
        if self.deployed:
            raise Forbidden("The server is in deploy mode.")

    def with_settings(self, body: Json) -> Json:
        own = _valid(Settings, {key: body.pop(key) for key in Settings.model_fields if key in body}).model_dump(
            exclude_none=True
        )
        if own.pop("state", "") not in ("", self.name and self.name.serving[0].adapter):
            raise InvalidRequest("A state is a file on the server, so only /update-config can name one.")
        settings = self.settings | own
        if body.get("max_completion_tokens") and "max_tokens" not in own:
            del settings["max_tokens"]
        return body | settings | {"model": self.label(), "temperature": max(0.1, settings["temperature"])}

    def tuned(self, request: Generate) -> Generate:
        salt = secrets.token_hex(8) if self.salt is None else self.salt + request.cache_salt
        return replace(request, cache_salt=salt, sampling=replace(request.sampling, temperature_last=True))


def add_routes(app: FastAPI, pool: Pool, first: str | None, stop: Callable[[], None]) -> None:
    runner = Runner(pool, first)
    _add_management(app, runner, stop)
    for prefix in ("", "/v1"):
        _add_inference(app, runner, prefix)

    @app.exception_handler(RoundhouseError)
    async def refused(request: Request, error: RoundhouseError) -> Response:
        request.scope["facts"]["error"] = error.code
        if isinstance(error, Invalid):
            return reply(
                {"detail": [{"loc": ["body", error.field], "msg": error.message, "type": "value_error"}]}, None, 422
            )
        code = status_of(error)
        return reply({"detail": error_body(error)["error"]["message"]}, headers_of(error, code), code)


def _valid(kind: type[B], body: Json) -> B:
    try:
        return validate(kind, body)
    except InvalidRequest as error:
        shown = error_body(error)["error"]
        raise Invalid(shown["message"], shown["param"]) from None


def _add_management(app: FastAPI, runner: Runner, stop: Callable[[], None]) -> None:
    @app.get("/")
    async def root() -> Response:
        return reply({"Hello": "World!"})

    @app.get("/status")
    async def state() -> Response:
        facts = status.describe(runner.pool, runner.name) if runner.name else {}
        gpu = next((each for each in facts.get("memory", ()) if each != "ram"), "CPU")
        return reply(
            {
                "status": _LOADING if runner.loading else _WORKING if facts else _OFFLINE,
                "pid": os.getpid(),
                "device_name": gpu,
            }
        )

    @app.post("/switch-model")
    async def switch(request: Request) -> Response:
        runner.refuse_if_deployed()
        body = _valid(Switch, await read_json(request))
        if runner.loading:
            return Response(status_code=304)
        if not body.model:
            await runner.unload()
            return reply("success")
        change, old = _change(body), runner.name and runner.name.serving[0]
        if old and old.source == change.source and (old.adapter or "").endswith(".pth"):
            change = replace(change, adapter=old.adapter)  # a tuned state stays with its model
        try:
            await runner.change(change, deploy=body.deploy)
        except RoundhouseError as error:
            raise RoundhouseError(f"failed to load: {error.message}") from None
        return reply("success")

    @app.post("/update-config")
    async def update(request: Request) -> Response:
        given = _valid(Settings, await read_json(request)).model_dump(exclude_none=True)
        state = given.pop("state", None)
        if state or (state == "" and runner.name and (runner.name.serving[0].adapter or "").endswith(".pth")):
            version = runner.pool.find(runner.model()).serving[0]
            try:
                await runner.change(Change(version.source, state or None, base=version.spec.base))
            except RoundhouseError as error:
                raise InvalidRequest(f"failed to load the state: {error.message}") from None
        runner.settings |= given
        return reply("success")

    @app.post("/exit")
    async def leave() -> Response:
        runner.refuse_if_deployed()
        stop()
        return reply("success")

    @app.post("/enable-state-cache")
    @app.post("/disable-state-cache")
    @app.post("/reset-state")
    async def cache(request: Request) -> Response:
        runner.refuse_if_deployed()
        if runner.salt is None and request.scope["path"] == "/reset-state":
            raise InvalidRequest("trie not loaded")
        runner.salt = None if "disable" in request.scope["path"] else secrets.token_hex(8)
        return reply("success")

    @app.get("/dashboard/billing/credit_grants")
    async def credit() -> Response:
        totals = {"total_granted": 10_000, "total_used": 0, "total_available": 10_000}
        grant = {
            "object": "credit_grant",
            "grant_amount": 10_000,
            "used_amount": 0,
            "effective_at": 0,
            "expires_at": 2**31 - 1,
        }
        return reply({"object": "credit_summary", **totals, "grants": {"object": "list", "data": [grant]}})


def _change(body: Switch) -> Change:
    options: Json = {"custom_cuda": True} if body.customCuda else {}
    options |= {"tokenizer": body.tokenizer} if body.tokenizer else {}
    source, strategy = body.model, body.strategy
    if source.endswith(".gguf"):  # whose strategy is a device and a context
        device, _, context = strategy.strip().partition(" ")
        options = {"context": int(context)} if context.isdecimal() and len(context) < 10 else {}
        if options or not context:  # on a CPU, the file says what its precision is
            return Change(source, settings={"strategy": None if device == "cpu" else f"{device} fp32"}, options=options)
    elif not os.path.exists(source) and os.path.exists(f"{source}.pth"):
        source += ".pth"
    return Change(source, settings={"strategy": strategy}, options=options)


def _add_inference(app: FastAPI, runner: Runner, prefix: str) -> None:
    pool = runner.pool

    def models() -> list[Json]:
        return [
            {"id": name, "object": "model", "created": 0, "owned_by": "rwkv", "root": name, "parent": None}
            for name in (runner.label(), "gpt-3.5-turbo", "text-davinci-003")
        ]

    async def generate(http: Request, model: str, body: Any, request: Generate, kind: type[OpenAIWriter]) -> Response:
        is_rwkv = "rwkv" in (await pool.info(model, caller=http.scope["caller"])).details
        request = replace(request, as_rwkv_runner=is_rwkv)
        return await converse(pool, http, model, runner.tuned(request), kind(body), body.stream)

    @app.get(f"{prefix}/models")
    async def listing() -> Response:
        return reply({"object": "list", "data": models()})

    @app.get(prefix + "/models/{name}")
    async def one(name: str) -> Response:
        for model in (each for each in models() if each["id"] == name):
            return reply(model)
        raise NotFound("model not found")

    @app.post(f"{prefix}/chat/completions")
    async def chat(request: Request) -> Response:
        body, model = _valid(RunnerChat, runner.with_settings(await read_json(request))), runner.model()
        if not body.messages:
            raise InvalidRequest("messages not found")
        body.continue_final_message |= body.messages[-1].prefix and body.messages[-1].role == "assistant"
        details, asked = (await pool.info(model, caller=request.scope["caller"])).details, body.request()
        if "rwkv" in details and not (asked.tools.offered or any(each.tool_calls for each in body.messages)):
            named = (Tokenize(each) for each in (body.user_name, body.assistant_name) if each)
            pieces = [(await ask(pool, request, model, each))[0][0].pieces[0] for each in named]
            asked = body.as_completion(details, [each.decode(errors="replace") for each in pieces]).request()
        return await generate(request, model, body, asked, ChatWriter)

    @app.post(f"{prefix}/completions")
    async def complete(request: Request) -> Response:
        fields = runner.with_settings(await read_json(request))
        prompt = fields.get("prompt")
        prompt = prompt[0] if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else prompt
        body = _valid(CompletionBody, fields | {"prompt": prompt or "\n"})
        return await generate(request, runner.model(), body, body.request(), CompletionWriter)

    @app.post(f"{prefix}/embeddings")
    @app.post(f"{prefix}/engines/text-embedding-ada-002/embeddings")
    async def embeddings(request: Request) -> Response:
        body, model = _valid(RunnerEmbeddings, await read_json(request)), runner.model()
        if not body.input:
            raise InvalidRequest("input not found")
        inputs = body.input if isinstance(body.input, list) else [body.input]
        if any(isinstance(each, int | list) for each in inputs):
            raise InvalidRequest("Send text, not tiktoken's ids. In LangChain, set check_embedding_ctx_length=False.")
        (vectors, usage), headers = await ask(pool, request, model, Embed(inputs))
        return reply(embeddings_reply(runner.label(), vectors, usage, body.encoding_format), headers)
