"""`/v1/responses`."""

import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field

from roundhouse.api.dispatch import Json, dump, named_event, reply
from roundhouse.api.http.body import Body, only, read_json, validate
from roundhouse.api.openai.schema import Function, MessageBody, Schema, ServiceTier, thinking_options
from roundhouse.api.replies import Writer, converse
from roundhouse.core import limits
from roundhouse.core.checks import check_text, check_whole
from roundhouse.core.errors import InvalidRequest, RoundhouseError, TooLarge
from roundhouse.core.events import Accepted, Delta, Event, ToolCall, Usage
from roundhouse.core.formats.uris import read_data_uri
from roundhouse.core.messages import FunctionCall, Image, Message, Part
from roundhouse.core.requests import Generate, Sampling
from roundhouse.core.tools import Shape, Tools
from roundhouse.pool.pool import Pool
from roundhouse.store import responses


class PartBody(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "input_image"]
    text: str = ""
    image_url: str = ""
    detail: str = "auto"
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None  # the SDK's own addition to what it is given back

    def read(self) -> Part:
        return Image(read_data_uri("input's image_url", self.image_url)) if self.type == "input_image" else self.text


Content = str | Annotated[list[PartBody], Field(fail_fast=True)]


class Item(Body):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant", "tool"] = "user"
    content: Content = ""
    summary: Any = None
    phase: str | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    parsed_arguments: Any = None
    output: Content = ""


class ToolBody(Function):
    type: Literal["function"]


class ToolChoice(Body):
    type: Literal["function"]
    name: str


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"]


class Text(Body):
    format: Format = Field(default_factory=lambda: Format(type="text"))
    verbosity: str | None = None


class Reasoning(Body):
    effort: str | None = None
    summary: str | None = None


class ResponsesBody(Body):
    model: str
    input: str | Annotated[list[Item], Field(fail_fast=True, max_length=limits.MESSAGES)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[ToolBody] = Field(default_factory=list, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Field(default_factory=Text)
    reasoning: Reasoning | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    service_tier: ServiceTier = "auto"
    include: Annotated[Any, only([], ["reasoning.encrypted_content"])] = None
    background: Annotated[bool, only(False)] = False
    metadata: dict[str, Any] = Field(default_factory=dict)
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    client_metadata: dict[str, Any] | None = None
    stream_options: dict[str, Any] | None = None

    def request(self, messages: list[Message]) -> Generate:
        choice, form = self.tool_choice, self.text.format
        schema = {"type": "object"} if form.type == "json_object" else form.shape
        if form.type != "text" and schema is None:
            raise InvalidRequest("text.format.schema is required.", "text.format")
        check_whole("max_output_tokens", self.max_output_tokens, 1, limits.TOKENS)
        return Generate(
            [*([Message("system", [self.instructions])] if self.instructions else []), *messages],
            template_options=thinking_options(self.reasoning.effort if self.reasoning else None),
            max_tokens=self.max_output_tokens,
            sampling=Sampling(temperature=self.temperature, top_p=self.top_p),
            truncate_prompt_tokens=-1 if self.truncation == "auto" else None,
            bulk=self.service_tier == "flex",
            tools=Tools(
                [] if choice == "none" else [each.tool() for each in self.tools],
                required=choice == "required",
                only=None if isinstance(choice, str) else choice.name,
                parallel=self.parallel_tool_calls,
            ),
            shape=None if form.type == "text" else Shape("json", json.dumps(schema), "text.format"),
        )


def add_routes(app: FastAPI, pool: Pool) -> None:
    database = pool.instance.database

    def owner(request: Request) -> str:
        return str(request.scope["caller"].owner)

    @app.post("/v1/responses")
    async def create(request: Request) -> Response:
        body, messages = validate(ResponsesBody, await read_json(request)), list[Message]()
        check_text("The body", json.dumps(body.model_dump(exclude={"input"}), ensure_ascii=False))  # it is sent back
        if body.previous_response_id:
            _, stored = responses.find(database, owner(request), body.previous_response_id, "previous_response_id")
            messages = [validate(MessageBody, each).read("previous_response_id") for each in stored]
        _extend(messages, [Item(content=body.input)] if isinstance(body.input, str) else body.input)
        generate = body.request(messages)
        if body.previous_response_id and len(dump(_stored(messages))) > 4 * limits.BODY_BYTES:
            raise TooLarge(f"The conversation is over the limit of {4 * limits.BODY_BYTES} bytes.", "input")

        def keep(response: Json) -> None:
            if body.store:
                _extend(messages, [validate(Item, each) for each in response["output"]])
                responses.add(database, owner(request), response, _stored(messages))

        return await converse(pool, request, body.model, generate, ResponseWriter(body, keep), body.stream)

    @app.get("/v1/responses/{identity}")
    async def retrieve(identity: str, request: Request) -> Response:
        return reply(responses.find(database, owner(request), identity, "id")[0])

    @app.delete("/v1/responses/{identity}")
    async def delete(identity: str, request: Request) -> Response:
        responses.remove(database, responses.find(database, owner(request), identity, "id")[0]["id"])
        return reply({"id": identity, "object": "response", "deleted": True})


def _stored(messages: list[Message]) -> list[Json]:
    return [each.as_openai() for each in messages]


def _extend(messages: list[Message], items: Iterable[Item]) -> None:
    """An assistant's reasoning, text and calls are items of their own, and one message."""
    for item in items:
        if item.type == "function_call_output":
            messages.append(Message("tool", _parts(item.output), tool_call_id=item.call_id))
        elif item.type == "message" and item.role != "assistant":
            messages.append(Message("system" if item.role == "developer" else item.role, _parts(item.content)))
        else:
            is_open = messages and messages[-1].role == "assistant"
            if not is_open or (item.type != "function_call" and any(messages[-1].parts)):
                messages.append(Message("assistant"))
            messages[-1] = _with_item(messages[-1], item)


def _with_item(answer: Message, item: Item) -> Message:
    if item.type == "function_call":
        call = FunctionCall(item.call_id, item.name, item.arguments or "{}")
        return replace(answer, tool_calls=[*answer.tool_calls, call])
    if item.type == "message":
        return replace(answer, parts=_parts(item.content))
    return replace(answer, reasoning="".join(each for each in _parts(item.content) if isinstance(each, str)))


def _parts(content: Content) -> list[Part]:
    return [content] if isinstance(content, str) else [part.read() for part in content]


class ResponseWriter(Writer):
    def __init__(self, body: ResponsesBody, keep: Callable[[Json], None]) -> None:
        hidden = {"input", "stream", "include", "client_metadata", "stream_options"}
        self._head = {"id": f"resp_{secrets.token_hex(24)}", "object": "response", "created_at": int(time.time())}
        self._head |= body.model_dump(exclude=hidden, by_alias=True) | {"error": None, "incomplete_details": None}
        self._keep, self._numbers, self._items = keep, itertools.count(), list[Json]()

    def pieces(self, event: Event) -> Iterable[Json]:
        if isinstance(event, Accepted):
            for kind in ("created", "in_progress"):
                yield {"type": f"response.{kind}", "response": {**self._head, "status": "in_progress", "output": []}}
        elif isinstance(event, Delta):
            yield from self._write("reasoning", "reasoning_text", event.reasoning)
            yield from self._write("message", "output_text", event.text)
        elif isinstance(event, ToolCall):
            yield from self._begin("function_call", call_id=f"call_{event.id}", name=event.name, arguments="")
            self._items[-1]["arguments"] = event.arguments
            yield self._about("function_call_arguments.delta", delta=event.arguments)
        elif isinstance(event, Usage):
            yield from self._end("incomplete" if self.answer.cut else "completed")
            self._keep(response := self.whole())  # before the client can know that it is done
            yield {"type": f"response.{response['status']}", "response": response}

    def whole(self) -> Json:
        usage, cut = self.usage, self.answer.cut
        counts = {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
        counts["total_tokens"] = sum(counts.values())
        details = {
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "truncated_tokens": usage.truncated_tokens},
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        ending = (
            {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
            if cut
            else {"status": "completed"}
        )
        return {**self._head, **ending, "output": self._items, "usage": counts | details}

    def failure(self, error: RoundhouseError) -> Json:
        problem = {"code": "server_error", "message": error.message}
        return {
            "type": "response.failed",
            "response": {**self._head, "status": "failed", "output": self._items, "error": problem},
        }

    def framed(self, piece: Json) -> bytes:
        return named_event({**piece, "sequence_number": next(self._numbers)})

    def _write(self, kind: str, part: str, text: str) -> Iterator[Json]:
        if not text:
            return
        if not self._items or self._items[-1]["type"] != kind:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._begin(kind, content=[], **own)
            empty: Json = {"type": part, "text": "", **({"annotations": []} if kind == "message" else {})}
            self._items[-1]["content"] = [dict(empty)]
            yield self._about("content_part.added", content_index=0, part=empty)
        self._items[-1]["content"][0]["text"] += text
        yield self._about(f"{part}.delta", content_index=0, delta=text, logprobs=[])

    def _begin(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._end("completed")
        prefix = {"message": "msg", "reasoning": "rs", "function_call": "fc"}[kind]
        self._items.append({"type": kind, "id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **fields})
        yield self._about("output_item.added", item=dict(self._items[-1]))

    def _end(self, status: str) -> Iterator[Json]:
        for item in self._items[-1:]:
            if item["type"] == "function_call":
                item["status"] = "completed"
                yield self._about("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
            else:
                item["status"], [part] = status, item["content"]
                yield self._about(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
                yield self._about("content_part.done", content_index=0, part=part)
            yield self._about("output_item.done", item=item)

    def _about(self, what: str, **fields: Any) -> Json:
        return {
            "type": f"response.{what}",
            "output_index": len(self._items) - 1,
            "item_id": self._items[-1]["id"],
            **fields,
        }
