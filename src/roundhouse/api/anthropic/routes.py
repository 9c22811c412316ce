"""`/v1/messages`."""

import json
import math
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import FastAPI, Request, Response

from roundhouse.api.anthropic.schema import CountBody, MessagesBody
from roundhouse.api.dispatch import Json, ask, extra_of, named_event, reply
from roundhouse.api.http.body import read_json, validate
from roundhouse.api.http.errors import anthropic_body
from roundhouse.api.replies import Writer, converse
from roundhouse.core.calls.translation import generate_fields
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.events import Accepted, Delta, Event, ToolCall, Usage
from roundhouse.pool.pool import Pool

_SIGNATURE = "roundhouse"  # clients send back only the thinking that has one


def add_routes(app: FastAPI, pool: Pool) -> None:
    @app.post("/v1/messages")
    async def messages(request: Request) -> Response:
        body = validate(MessagesBody, await read_json(request))
        settings = body.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
        generate = body.request(**generate_fields(settings | {"stop": body.stop_sequences}))
        return await converse(pool, request, body.model, generate, MessageWriter(body.model), body.stream)

    @app.post("/v1/messages/count_tokens")
    async def count(request: Request) -> Response:
        body = validate(CountBody, await read_json(request))
        events, headers = await ask(pool, request, body.model, body.request(max_tokens=1, only_count=True))
        return reply({"input_tokens": events[-1].prompt_tokens}, headers)


class MessageWriter(Writer):
    def __init__(self, model: str) -> None:
        self.identity = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": self.identity, "type": "message", "role": "assistant", "model": model}
        self._blocks: list[Json] = []

    def pieces(self, event: Event) -> Iterable[Json]:
        if isinstance(event, Accepted):
            yield {"type": "message_start", "message": self.whole() | {"content": [], "stop_reason": None}}
        elif isinstance(event, Delta):
            for kind, text in (("thinking", event.reasoning), ("text", event.text)):
                if text:
                    if not self._blocks or self._blocks[-1]["type"] != kind:
                        yield from self._begin(
                            {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
                        )
                    self._blocks[-1][kind] += text
                    yield self._about("delta", delta={"type": f"{kind}_delta", kind: text})
        elif isinstance(event, ToolCall):
            if self.begins_call:
                yield from self._begin({"type": "tool_use", "id": f"toolu_{event.id}", "name": event.name, "input": {}})
            if not self.streamed:
                self._blocks[-1]["input"] = json.loads(event.arguments)
            yield self._about("delta", delta={"type": "input_json_delta", "partial_json": event.arguments})
        elif isinstance(event, Usage):
            if extra := extra_of(self.answer.finish):  # of a stream, the SDK keeps only what a block begins with
                yield from self._begin({"type": "text", "text": "", **extra})
            yield from self._end()
            whole = self.whole()
            yield {
                "type": "message_delta",
                "delta": {key: whole[key] for key in ("stop_reason", "stop_sequence")},
                "usage": whole["usage"],
            }
            yield {"type": "message_stop"}

    def whole(self) -> Json:
        answer = self.answer
        stop = answer.finish.stop if isinstance(answer.finish.stop, str) and not answer.calls else None
        reason = "tool_use" if answer.calls else "stop_sequence" if stop else "end_turn"
        if answer.cut:
            wanted_more = self.usage.completion_tokens < (self.request.max_tokens or math.inf)
            reason = "model_context_window_exceeded" if wanted_more else "max_tokens"
        usage = {
            "input_tokens": self.usage.prompt_tokens - self.usage.cached_tokens,
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion_tokens,
        }
        return {**self._head, "content": self._blocks, "stop_reason": reason, "stop_sequence": stop, "usage": usage}

    def failure(self, error: RoundhouseError) -> Json:
        return anthropic_body(error)

    def framed(self, piece: Json) -> bytes:
        return named_event(piece)

    def heartbeat(self) -> bytes:
        return named_event({"type": "ping"})

    def _end(self) -> Iterator[Json]:
        for block in self._blocks[-1:]:
            if block["type"] == "thinking":
                block["signature"] = _SIGNATURE
                yield self._about("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
            yield self._about("stop")

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._end()
        self._blocks.append(dict(block))
        yield self._about("start", content_block=block)

    def _about(self, what: str, **fields: Any) -> Json:
        return {"type": f"content_block_{what}", "index": len(self._blocks) - 1, **fields}
