"""`/v1/rerank`, in Cohere's shape, and `/v1/classify`."""

import secrets
from typing import Any

from fastapi import FastAPI, Request, Response

from roundhouse.api.dispatch import ask, reply
from roundhouse.api.http.body import read_json, validate
from roundhouse.api.openai.embeddings import EncoderBody, cut, usage_of
from roundhouse.core import limits
from roundhouse.core.checks import check_whole
from roundhouse.core.events import Relevance, Usage
from roundhouse.core.tasks import Classify, Rerank, classified
from roundhouse.pool.pool import Pool


class RerankBody(EncoderBody):
    query: str
    documents: list[Any]
    top_n: int | None = None
    return_documents: bool = False
    max_tokens_per_doc: int | None = None

    def request(self) -> Rerank:
        check_whole("top_n", self.top_n, 0, limits.TOKENS)
        texts = [each.get("text") if isinstance(each, dict) else each for each in self.documents]
        options = self.options(truncates=True)
        return Rerank(self.query, texts, document_tokens=self.max_tokens_per_doc or None, **options)  # type: ignore[arg-type]


class ClassifyBody(EncoderBody):
    input: Any
    top_k: int | None = None


def add_routes(app: FastAPI, pool: Pool) -> None:
    @app.post("/v1/rerank")
    @app.post("/v2/rerank")
    @app.post("/rerank")
    async def rerank(request: Request) -> Response:
        body = validate(RerankBody, await read_json(request))
        if body.documents:
            (relevance, usage), headers = await ask(pool, request, body.model, body.request())
        else:  # a search that found nothing
            pool.named(pool.resolved(body.model), request.scope["caller"])
            relevance, usage, headers = Relevance([], []), Usage(0, 0, 0, 0), {}
        results = []
        for index in sorted(range(len(body.documents)), key=lambda index: -relevance.scores[index])[
            : body.top_n or None
        ]:
            results.append(
                {"index": index, "relevance_score": relevance.scores[index], **cut(relevance.truncated[index])}
            )
            if body.return_documents:
                document = body.documents[index]
                results[-1]["document"] = {"text": document if isinstance(document, str) else document["text"]}
        answer = {"id": f"rerank-{secrets.token_hex(12)}", "model": body.model, "results": results}
        return reply(
            answer | {"usage": usage_of(usage), "meta": {"tokens": {"input_tokens": usage.prompt_tokens}}}, headers
        )

    @app.post("/v1/classify")
    async def classify(request: Request) -> Response:
        body = validate(ClassifyBody, await read_json(request))
        inputs = classified(body.input if isinstance(body.input, list) else [body.input])
        (labels, usage), headers = await ask(pool, request, body.model, Classify(inputs, body.top_k, **body.options()))
        data = [{"index": index, **item, **cut(labels.truncated[index])} for index, item in enumerate(labels.items)]
        return reply({"object": "list", "model": body.model, "data": data, "usage": usage_of(usage)}, headers)
