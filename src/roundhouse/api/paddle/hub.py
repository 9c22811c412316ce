"""PaddleHub Serving's `/predict/{module}`, and `bert_service`'s `/BertService/inference`."""

from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import Field

from roundhouse.api.dispatch import Json, ask, begin, gather, plain, reply, stream_values
from roundhouse.api.http.body import Body, read_json, validate
from roundhouse.api.http.errors import error_response, status_of
from roundhouse.api.http.streaming import Stream
from roundhouse.core import limits
from roundhouse.core.checks import check_keys, check_list
from roundhouse.core.errors import CodeFailed, InvalidRequest, NotFound, OpFailed, RoundhouseError
from roundhouse.core.formats.uris import read_base64
from roundhouse.core.tasks import Call, Classify, Embed, Pair, Tokens
from roundhouse.pool.pool import Pool
from roundhouse.pool.settings import BERT_SERVICE

_NOT_JSON = "The request must be JSON, with the header 'Content-Type: application/json'."


class Instance(Body):
    token_ids: list[int] = Field(fail_fast=True)
    sentence_type_ids: list[int] | None = Field(None, fail_fast=True)
    position_ids: list[int] | None = Field(None, fail_fast=True)
    input_masks: list[float] | None = Field(None, fail_fast=True)

    def tokens(self, where: str) -> Tokens:
        for name in ("sentence_type_ids", "position_ids", "input_masks"):
            if getattr(self, name) is not None:
                check_list(f"{where}.{name}", getattr(self, name), len(self.token_ids), len(self.token_ids))
        real = [index for index in range(len(self.token_ids)) if not self.input_masks or self.input_masks[index]]
        if self.position_ids and [self.position_ids[index] for index in real] != list(range(len(real))):
            raise InvalidRequest(f"{where}.position_ids must count from 0.", f"{where}.position_ids")
        types = self.sentence_type_ids and [self.sentence_type_ids[index] for index in real]
        return Tokens([self.token_ids[index] for index in real], types)


class BertBody(Body):
    instances: list[Instance] = Field(fail_fast=True, max_length=limits.ITEMS)
    max_seq_len: int | None = None  # these two describe the client's own padding and graph
    feed_var_names: Any = None


def add_routes(app: FastAPI, pool: Pool) -> None:
    @app.post("/predict/{module:path}")
    async def predict(module: str, request: Request) -> Response:
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind != "application/json" and not kind.endswith("+json"):
            return reply(_envelope("112", _NOT_JSON))
        try:
            arguments, name = await read_json(request, any_fields=True), _served_as(pool, module)
            if (versions := pool.find(name, request.scope["caller"]).serving) and versions[0].spec.engine == "encoder":
                return await _encode(pool, request, name, arguments)
            return await _call(pool, request, name, arguments)
        except NotFound:
            return reply(_envelope("111", f"Module {module:.{limits.NAME_LENGTH}} is not available."))
        except RoundhouseError as error:
            request.scope["facts"]["error"] = error.code
            retry = {name: value for name, value in error_response(error).headers.items() if "content" not in name}
            return reply(
                _envelope("101", error.message),
                retry,
                200 if isinstance(error, CodeFailed | OpFailed) else status_of(error),
            )

    @app.post("/BertService/inference")
    async def bert(request: Request) -> Response:
        instances = validate(BertBody, await read_json(request)).instances
        embed = Embed([each.tokens(f"instances[{index}]") for index, each in enumerate(instances)])
        (vectors, _), headers = await ask(pool, request, _bert_model(pool), embed)
        return reply({"instances": [{"instances": [{"values": row}]} for row in vectors.rows.tolist()]}, headers)


def _envelope(status: str, message: str = "", results: object = "") -> Json:
    return {"status": status, "msg": message.encode(errors="replace").decode(), "results": results}


def _served_as(pool: Pool, module: str) -> str:
    """`name==version` is whichever name serves that."""
    serving = (name.name for name in pool.names.values() if name.record and name.serving[0].source == module)
    return next(serving, module) if "==" in module else module


def _bert_model(pool: Pool) -> str:
    """The request names no model."""
    encoders = [name.name for name in pool.names.values() if name.record and name.serving[0].spec.engine == "encoder"]
    return encoders[0] if len(encoders) == 1 and BERT_SERVICE not in pool.names else BERT_SERVICE


async def _call(pool: Pool, http: Request, name: str, arguments: Json) -> Response:
    async with AsyncExitStack() as resources:
        streamed = "text/event-stream" in http.headers.get("accept", "")
        events, headers = await begin(pool, http, name, Call(arguments), resources, streamed=streamed)
        if streamed:
            first = await anext(events, None)
            values = stream_values(
                http, first, events, partial(_envelope, "000", ""), lambda error: _envelope("101", error.message)
            )
            return Stream(values, "text/event-stream", headers, resources.pop_all())
        result, pieces = await gather(events)
    return reply(_envelope("000", "", plain(result.value) if result else pieces), headers)


async def _encode(pool: Pool, http: Request, name: str, arguments: Json) -> Response:
    """A classifier or an embedder, asked as PaddleHub's own are."""
    check_keys("", arguments, ["images", "texts", "data", "top_k"])
    if len(given := arguments.keys() - {"top_k"}) != 1:
        raise InvalidRequest("Send one of images, texts and data.")
    check_list(key := given.pop(), arguments[key], 1, limits.ITEMS)
    inputs = [_input(key, each) for each in arguments[key]]
    if "embed" in (await pool.info(name, caller=http.scope["caller"])).tasks:
        (vectors, _), headers = await ask(pool, http, name, Embed(inputs))
        return reply(_envelope("000", "", vectors.rows.tolist()), headers)
    (labels, _), headers = await ask(pool, http, name, Classify(inputs, arguments.get("top_k", 1)))
    data = [
        {each["label"]: each["score"] for each in item["scores"]} if "scores" in item else item for item in labels.items
    ]
    return reply(_envelope("000", "", {"data": data}), headers)


def _input(key: str, given: Any) -> Any:
    if key == "images":
        return read_base64(key, given)
    if key == "data" and isinstance(given, list) and len(given) in (1, 2):
        return Pair(*given) if len(given) == 2 else given[0]
    return given
