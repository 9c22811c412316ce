"""OpenAI's stored chat completions, and `POST /v1/feedback`. A key sees its own records, and an admin all."""

import re
from typing import Any

from fastapi import FastAPI, Request, Response

from roundhouse.api.dispatch import Json, reply
from roundhouse.api.http.body import Body, read_json, validate
from roundhouse.api.openai.pages import Pages, limit_of
from roundhouse.api.openai.schema import MessageBody
from roundhouse.core import limits
from roundhouse.core.checks import check_number, check_text
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.examples import written
from roundhouse.core.messages import check_messages
from roundhouse.pool.pool import Pool
from roundhouse.store.traffic import GOOD, Filter, Record
from roundhouse.traffic.filters import checked_metadata
from roundhouse.traffic.recorder import Recorder, seen_by

_PATH = "/v1/chat/completions"


class Feedback(Body):
    id: str
    score: bool | float | None = None
    correction: str | dict[str, Any] | None = None  # a text, or an assistant's message with its tool calls
    comment: str | None = None

    def changes(self) -> dict[str, Any]:
        """A score that approves of the answer takes back an earlier correction."""
        if not self.model_fields_set - {"id"}:
            raise InvalidRequest("Give a score, a correction or a comment.", "score")
        changes: dict[str, Any] = {} if self.comment is None else {"comment": self.comment}
        if self.score is not None:
            check_number("score", score := float(self.score), 0, 1)
            changes |= {"score": score} | ({"correction": None} if score > GOOD else {})
        if self.correction is not None:
            changes["correction"] = self._turn() if self.correction else None
        for field, text in (
            ("comment", self.comment or ""),
            ("correction", written(changes.get("correction") or {"content": ""})),
        ):
            check_text(field, text)
            if len(text) > limits.FEEDBACK_CHARACTERS:
                raise InvalidRequest(f"A {field} may have {limits.FEEDBACK_CHARACTERS} characters.", field)
        return changes

    def _turn(self) -> dict[str, Any]:
        given = {"content": self.correction} if isinstance(self.correction, str) else self.correction or {}
        check_messages([message := validate(MessageBody, given | {"role": "assistant"}).read("correction")])
        if message.images or not (message.text.strip() or message.tool_calls):
            raise InvalidRequest(
                "A correction is a text, or an assistant's message with text or tool calls.", "correction"
            )
        return message.as_openai()


class Update(Body):
    metadata: dict[str, Any] | None = None


def add_routes(app: FastAPI, pool: Pool, recorder: Recorder) -> None:
    async def find(request: Request, identity: str, field: str = "id") -> Record:
        return await recorder.find(request.scope["caller"], identity, field)

    @app.post("/v1/feedback")
    async def feedback(request: Request) -> Response:
        changes = (body := validate(Feedback, await read_json(request))).changes()
        record = await recorder.change(await find(request, body.id), changes)
        correction = record.correction and written(record.correction)
        return reply(
            {
                "id": record.id,
                "object": "feedback",
                "score": record.score,
                "correction": correction,
                "comment": record.comment,
            }
        )

    @app.get(_PATH)
    async def listing(request: Request) -> Response:
        query = request.query_params
        asked = {found[1]: value for key, value in query.items() if (found := re.fullmatch(r"metadata\[(.*)]", key))}
        name = pool.resolved(query["model"]) if query.get("model") else None
        wanted = seen_by(
            request.scope["caller"], Filter(name=name, metadata=checked_metadata(asked), only_completions=True)
        )
        after = await recorder.number_of(request.scope["caller"], query["after"]) if query.get("after") else None
        limit = min(limit_of(request, 20), limits.TRAFFIC_PAGE)
        records, more = await recorder.page(wanted, limit, after, ascending=query.get("order") != "desc")
        ends = {"first_id": records[0].id if records else None, "last_id": records[-1].id if records else None}
        return reply({"object": "list", "data": list(map(_completion, records)), "has_more": more, **ends})

    @app.get(_PATH + "/{identity}")
    async def retrieve(identity: str, request: Request) -> Response:
        return reply(_completion(await find(request, identity)))

    @app.get(_PATH + "/{identity}/messages")
    async def messages(identity: str, request: Request) -> Response:
        turns = enumerate((await find(request, identity)).body["messages"])
        return Pages().page(
            request, [{"id": f"{identity}-{index}", **_listed(turn)} for index, turn in turns], order="asc"
        )

    @app.post(_PATH + "/{identity}")
    async def update(identity: str, request: Request) -> Response:
        metadata = checked_metadata(validate(Update, await read_json(request)).metadata or {})
        return reply(_completion(await recorder.change(await find(request, identity), {"metadata": metadata})))

    @app.delete(_PATH + "/{identity}")
    async def delete(identity: str, request: Request) -> Response:
        await recorder.delete_one(await find(request, identity))
        return reply({"object": "chat.completion.deleted", "id": identity, "deleted": True})


def _listed(turn: Json) -> Json:
    parts = turn["content"] if isinstance(turn["content"], list) else None
    return turn | {"content": None if parts else turn["content"], "content_parts": parts}


def _completion(record: Record) -> Json:
    usage = record.body["usage"]
    return {
        "id": record.id,
        "object": "chat.completion",
        "created": int(record.time - record.body["seconds"]),
        "model": record.name,
        "system_fingerprint": record.version,
        "choices": [{"index": index, "logprobs": None, **each} for index, each in enumerate(record.body["choices"])],
        "usage": {
            **{key: usage[key] for key in ("prompt_tokens", "completion_tokens")},
            "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
            "prompt_tokens_details": {"cached_tokens": usage["cached_tokens"]},
        },
        "metadata": record.metadata,
        "tools": record.body.get("tools"),
    }
