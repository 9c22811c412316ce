"""Anthropic's `/v1/messages`."""

import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field

from roundhouse.api.dispatch import Json, ask, named_event, reply
from roundhouse.api.http.body import Body, only, read_json, validate
from roundhouse.api.http.errors import anthropic_body
from roundhouse.api.replies import Writer, converse
from roundhouse.core import limits
from roundhouse.core.calls.translation import generate_fields
from roundhouse.core.errors import InvalidRequest, RoundhouseError
from roundhouse.core.events import Accepted, Delta, Event, ToolCall, Usage
from roundhouse.core.formats.uris import read_base64
from roundhouse.core.messages import FunctionCall, Image, Message, Part
from roundhouse.core.requests import Generate
from roundhouse.core.tools import Shape, Tool, Tools
from roundhouse.pool.pool import Pool


class Cacheable(Body):
    cache_control: Any = None  # every prefix is cached


class Source(Body):
    type: Literal["base64"]
    media_type: str
    data: str


class Block(Cacheable):
    type: Literal["text", "image", "tool_use", "tool_result", "thinking"]
    text: str = ""
    source: Source | None = None
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: "str | list[Block]" = ""
    is_error: bool = False
    thinking: str = ""
    signature: str = ""
    citations: Annotated[Any, only([])] = None


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], Field(fail_fast=True)]


class ToolBody(Cacheable):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False
    eager_input_streaming: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class Format(Body):
    type: Literal["json_schema"]
    shape: dict[str, Any] = Field(alias="schema")


class Output(Body):
    format: Format | None = None
    effort: str | None = None


class CountBody(Cacheable):
    model: str
    messages: list[Turn] = Field(fail_fast=True, max_length=limits.MESSAGES)
    system: str | Annotated[list[Block], Field(fail_fast=True)] = ""
    tools: list[ToolBody] = Field(default_factory=list, fail_fast=True)
    tool_choice: ToolChoice = Field(default_factory=lambda: ToolChoice(type="auto"))
    thinking: Thinking | None = None
    output_config: Output = Field(default_factory=Output)
    context_management: dict[str, Any] | None = None  # which only ever saves tokens

    def request(self, **fields: Any) -> Generate:
        turns = [*([Turn(role="system", content=self.system)] if self.system else []), *self.messages]
        choice, shape = self.tool_choice, self.output_config.format
        offered = [Tool(each.name, each.description, json.dumps(each.input_schema), each.strict) for each in self.tools]
        return Generate(
            [message for turn in turns for message in _messages(turn)],
            tools=Tools(
                () if choice.type == "none" else offered,
                required=choice.type == "any",
                only=choice.name if choice.type == "tool" else None,
                parallel=not choice.disable_parallel_tool_use,
            ),
            template_options={"enable_thinking": self.thinking is not None and self.thinking.type != "disabled"},
            shape=Shape("json", json.dumps(shape.shape), "output_config.format") if shape else None,
            continue_final=bool(turns) and turns[-1].role == "assistant",
            fits_answer=True,
            **fields,
        )


class MessagesBody(CountBody):
    max_tokens: int
    stream: bool = False
    stop_sequences: list[str] = Field(default_factory=list, fail_fast=True)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    metadata: dict[str, Any] | None = None
    service_tier: Literal["auto", "standard_only"] = "auto"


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


def _messages(turn: Turn) -> Iterator[Message]:
    """A tool's result is a message of its own."""
    blocks = _blocks(turn.content)
    for block in (each for each in blocks if each.type == "tool_result"):
        parts = [*["Error:"] * block.is_error, *_parts(_blocks(block.content))]
        yield Message("tool", parts, tool_call_id=block.tool_use_id)
    if rest := [each for each in blocks if each.type != "tool_result"]:
        calls = [FunctionCall(each.id, each.name, json.dumps(each.input)) for each in rest if each.type == "tool_use"]
        yield Message(turn.role, list(_parts(rest)), calls, "".join(each.thinking for each in rest))


def _blocks(content: str | list[Block]) -> list[Block]:
    return [Block(type="text", text=content)] if isinstance(content, str) else content


def _parts(blocks: list[Block]) -> Iterator[Part]:
    for block in blocks:
        if block.type == "text":
            yield block.text
        elif block.type == "image":
            if not block.source:
                raise InvalidRequest("An image needs a source.", "messages")
            yield Image(read_base64("An image's source.data", block.source.data))


class MessageWriter(Writer):
    def __init__(self, model: str) -> None:
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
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
            yield from self._begin({"type": "tool_use", "id": f"toolu_{event.id}", "name": event.name, "input": {}})
            self._blocks[-1]["input"] = json.loads(event.arguments)
            yield self._about("delta", delta={"type": "input_json_delta", "partial_json": event.arguments})
        elif isinstance(event, Usage):
            yield from [self._about("stop")] if self._blocks else ()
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
        reason = "max_tokens" if answer.cut else "tool_use" if answer.calls else "stop_sequence" if stop else "end_turn"
        usage = {"input_tokens": self.usage.prompt_tokens, "output_tokens": self.usage.completion_tokens}
        return {**self._head, "content": self._blocks, "stop_reason": reason, "stop_sequence": stop, "usage": usage}

    def failure(self, error: RoundhouseError) -> Json:
        return anthropic_body(error)

    def framed(self, piece: Json) -> bytes:
        return named_event(piece)

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from [self._about("stop")] if self._blocks else ()
        self._blocks.append(dict(block))
        yield self._about("start", content_block=block)

    def _about(self, what: str, **fields: Any) -> Json:
        return {"type": f"content_block_{what}", "index": len(self._blocks) - 1, **fields}
