"""`/v1/responses`."""

import secrets

from fastapi import FastAPI, Request, Response

from roundhouse.api.dispatch import Json, ask, dump, reply
from roundhouse.api.http.body import read_json, validate
from roundhouse.api.openai.pages import Pages
from roundhouse.api.openai.responses.schema import CountBody, Item, ResponsesBody
from roundhouse.api.openai.responses.stored import Stored
from roundhouse.api.openai.responses.writer import ResponseWriter, response_of
from roundhouse.api.replies import converse
from roundhouse.core import limits
from roundhouse.core.errors import NotFound, TooLarge
from roundhouse.pool.pool import Pool

_CONVERSATION_BYTES = 4 * limits.BODY_BYTES


def add_routes(app: FastAPI, pool: Pool) -> None:
    responses = Stored(pool.instance.database)

    def owner(request: Request) -> str:
        return str(request.scope["caller"].owner)

    def referred(request: Request, identity: str) -> Item:
        for item in responses.find(owner(request), response_of(identity), "input")["output"]:
            if item["id"] == identity:
                return Item.model_validate(item)
        raise NotFound(f"There is no stored item {identity!r:.80}.", "input")

    def conversation(request: Request, body: CountBody) -> tuple[list[Json], list[Json], list[Item]]:
        """Its earlier items, the request's own as they are stored, and all of them."""
        earlier = list[Json]()
        if previous := body.previous_response_id:
            output = responses.find(owner(request), previous, "previous_response_id")["output"]
            earlier = [*responses.input_of(previous), *output]
        given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
        items, stored, size = list[Item](), list[Json](), len(dump(earlier))
        for item in given:
            items.append(referred(request, item.id or "") if item.kind == "item_reference" else item)
            stored.append(items[-1].model_dump(exclude_unset=True) | {"type": items[-1].kind})
            stored[-1].setdefault("id", f"item_{secrets.token_hex(12)}")
            if (size := size + len(dump(stored[-1]))) > _CONVERSATION_BYTES:
                raise TooLarge(f"The conversation is over the limit of {_CONVERSATION_BYTES} bytes.", "input")
        return earlier, stored, [*map(Item.model_validate, earlier), *items]

    @app.post("/v1/responses")
    async def create(request: Request) -> Response:
        body = validate(ResponsesBody, await read_json(request))
        earlier, own, items = conversation(request, body)

        async def keep(response: Json) -> None:
            if body.store:
                await responses.add(owner(request), response, own, earlier)

        writer = ResponseWriter(body, items, keep)
        return await converse(pool, request, body.model, body.generation(items), writer, body.stream)

    @app.post("/v1/responses/input_tokens")
    async def count(request: Request) -> Response:
        body = validate(CountBody, await read_json(request))
        counting = body.request(conversation(request, body)[2], max_tokens=1, only_count=True)
        events, headers = await ask(pool, request, body.model, counting)
        return reply({"object": "response.input_tokens", "input_tokens": events[-1].prompt_tokens}, headers)

    @app.get("/v1/responses/{identity}")
    async def retrieve(identity: str, request: Request) -> Response:
        return reply(responses.find(owner(request), identity, "id"))

    @app.get("/v1/responses/{identity}/input_items")
    async def input_items(identity: str, request: Request) -> Response:
        items = responses.input_of(responses.find(owner(request), identity, "id")["id"])
        return Pages().page(request, list(map(_listed, items)))

    @app.delete("/v1/responses/{identity}")
    async def delete(identity: str, request: Request) -> Response:
        await responses.remove(responses.find(owner(request), identity, "id")["id"])
        return reply({"id": identity, "object": "response", "deleted": True})


def _listed(item: Json) -> Json:
    """With the fields that a request may leave out."""
    if item["type"] != "message":
        return {"status": "completed", **item}
    content, answers = item.get("content", ""), item.get("role") == "assistant"
    text = {"type": "output_text", "annotations": []} if answers else {"type": "input_text"}
    parts = [
        {"detail": "auto", **each} if each["type"] == "input_image" else {"text": "", **each, **text}
        for each in ([{"type": "text", "text": content}] if isinstance(content, str) else content)
    ]
    return {"status": "completed", "role": "user", **item, "content": parts}
