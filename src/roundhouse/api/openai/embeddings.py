"""`/v1/embeddings`."""

import base64
from typing import Any, Literal

from fastapi import FastAPI, Request, Response

from roundhouse.api.dispatch import Json, ask, reply
from roundhouse.api.http.body import Body, read_json, validate
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import Usage, Vectors
from roundhouse.core.tasks import Embed, Tokens
from roundhouse.pool.pool import Pool


class EncoderBody(Body):
    """What embeddings, reranking and classification share."""

    model: str
    truncate: bool | None = None
    truncate_prompt_tokens: int | None = None
    service_tier: str = "auto"

    def options(self, *, truncates: bool = False) -> Json:
        keep = self.truncate_prompt_tokens
        if keep is not None and self.truncate is False:
            raise InvalidRequest("truncate is false, but truncate_prompt_tokens asks for it.", "truncate")
        if keep is None and (truncates if self.truncate is None else self.truncate):
            keep = -1
        return {"truncate": keep, "bulk": self.service_tier == "flex"}


class EmbeddingsBody(EncoderBody):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    own_token_ids: bool = False

    def request(self) -> Embed:
        several = isinstance(self.input, list) and not (self.input and isinstance(self.input[0], int))
        inputs = [
            Tokens(each) if isinstance(each, list) else each for each in (self.input if several else [self.input])
        ]
        if not self.own_token_ids and any(isinstance(each, Tokens) for each in inputs):
            raise InvalidRequest(
                "input has token ids, which clients make with OpenAI's tokenizer, not this model's. Send text: give "
                "LangChain's OpenAIEmbeddings check_embedding_ctx_length=False. If the ids are this model's own, "
                "set own_token_ids to true.",
                "input",
            )
        return Embed(
            inputs, self.dimensions or None, self.prompt_name, stays_whole=self.truncate is False, **self.options()
        )


def add_routes(app: FastAPI, pool: Pool) -> None:
    @app.post("/v1/embeddings")
    @app.post("/embeddings")
    async def embeddings(request: Request) -> Response:
        body = validate(EmbeddingsBody, await read_json(request))
        if body.input == []:
            pool.named(pool.resolved(body.model), request.scope["caller"])
            return reply({"object": "list", "model": body.model, "data": [], "usage": usage_of(Usage(0, 0, 0, 0))})
        (vectors, usage), headers = await ask(pool, request, body.model, body.request())
        return reply(embeddings_reply(body.model, vectors, usage, body.encoding_format), headers)


def embeddings_reply(model: str, vectors: Vectors, usage: Usage, encoding: str) -> Json:
    data, size = vectors.rows.data, 4 * vectors.rows.shape[1]
    rows = (
        [base64.b64encode(data[start : start + size]).decode() for start in range(0, len(data), size)]
        if encoding == "base64"
        else vectors.rows.tolist()
    )
    items = [
        {"object": "embedding", "index": index, "embedding": row, **cut(truncated)}
        for index, (row, truncated) in enumerate(zip(rows, vectors.truncated, strict=True))
    ]
    return {"object": "list", "model": model, "data": items, "usage": usage_of(usage)}


def cut(tokens: int) -> Json:
    return {"truncated_tokens": tokens} if tokens else {}


def usage_of(usage: Usage) -> Json:
    details = {"truncated_tokens": usage.truncated_tokens}
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens, "prompt_tokens_details": details}
