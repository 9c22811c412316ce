"""`/v1/responses`. A request is put as a chat, which checks it."""

import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field

from roundhouse.api.dispatch import Json, dump, named_event, reply
from roundhouse.api.http.body import Body, only, read_json, validate
from roundhouse.api.openai.schema import ChatBody, Function, Schema
from roundhouse.api.replies import Writer, converse
from roundhouse.core import limits
from roundhouse.core.checks import check_text
from roundhouse.core.errors import RoundhouseError, TooLarge
from roundhouse.core.events import Accepted, Delta, Event, ToolCall, Usage
from roundhouse.pool.pool import Pool
from roundhouse.store import responses


class Part(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "input_image"]
    text: str = ""
    image_url: str = ""
    detail: str = "auto"
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None  # the SDK's own addition to what it is given back

    def plain(self) -> Json:
        return (
            {"type": "image_url", "image_url": {"url": self.image_url}}
            if self.type == "input_image"
            else {"type": "text", "text": self.text}
        )


Content = str | Annotated[list[Part], Field(fail_fast=True)]


class Item(Body):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    id: str | None = None
    status: str | None = None
    role: str = "user"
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
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: Text = Field(default_factory=Text)
    reasoning: Reasoning | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    service_tier: str = "auto"
    include: Annotated[Any, only([], ["reasoning.encrypted_content"])] = None
    background: Annotated[bool, only(False)] = False
    metadata: dict[str, Any] = Field(default_factory=dict)
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    client_metadata: dict[str, Any] | None = None
    stream_options: dict[str, Any] | None = None

    def chat(self, messages: list[Json]) -> ChatBody:
        choice, shape = self.tool_choice, self.text.format
        schema = (
            {"json_schema": shape.model_dump(by_alias=True, exclude={"type"})} if shape.type == "json_schema" else {}
        )
        fields = self.model_dump(include={"model", "temperature", "top_p", "parallel_tool_calls", "service_tier"}) | {
            "messages": [*([{"role": "system", "content": self.instructions}] if self.instructions else []), *messages],
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            "tool_choice": choice
            if isinstance(choice, str)
            else {"type": choice.get("type"), "function": {"name": choice.get("name")}},
            "response_format": {"type": shape.type, **schema},
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "truncate_prompt_tokens": -1 if self.truncation == "auto" else None,
        }
        return validate(ChatBody, fields)


def add_routes(app: FastAPI, pool: Pool) -> None:
    database = pool.instance.database

    def owner(request: Request) -> str:
        return str(request.scope["caller"].owner)

    @app.post("/v1/responses")
    async def create(request: Request) -> Response:
        body, messages = validate(ResponsesBody, await read_json(request)), list[Json]()
        check_text("The body", json.dumps(body.model_dump(exclude={"input"}), ensure_ascii=False))  # it is sent back
        if body.previous_response_id:
            _, messages = responses.find(database, owner(request), body.previous_response_id, "previous_response_id")
        _extend(messages, [Item(content=body.input)] if isinstance(body.input, str) else body.input)
        generate = body.chat(messages).request()
        if body.previous_response_id and len(dump(messages)) > 4 * limits.BODY_BYTES:
            raise TooLarge(f"The conversation is over the limit of {4 * limits.BODY_BYTES} bytes.", "input")

        def keep(response: Json) -> None:
            if body.store:
                _extend(messages, [validate(Item, each) for each in response["output"]])
                responses.add(database, owner(request), response, messages)

        return await converse(pool, request, body.model, generate, ResponseWriter(body, keep), body.stream)

    @app.get("/v1/responses/{identity}")
    async def retrieve(identity: str, request: Request) -> Response:
        return reply(responses.find(database, owner(request), identity, "id")[0])

    @app.delete("/v1/responses/{identity}")
    async def delete(identity: str, request: Request) -> Response:
        responses.remove(database, responses.find(database, owner(request), identity, "id")[0]["id"])
        return reply({"id": identity, "object": "response", "deleted": True})


def _extend(messages: list[Json], items: Iterable[Item]) -> None:
    """An assistant's reasoning, text and calls are items of their own, and one message of a chat."""

    def parts(content: Content) -> Any:
        return content if isinstance(content, str) else [part.plain() for part in content]

    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": parts(item.output)})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": parts(item.content)})
        else:
            if (
                not messages
                or messages[-1]["role"] != "assistant"
                or (item.type != "function_call" and messages[-1]["content"])
            ):
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            if item.type == "function_call":
                messages[-1]["tool_calls"].append(
                    {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                )
            elif item.type == "message":
                messages[-1]["content"] = parts(item.content)
            else:
                messages[-1]["reasoning_content"] = (
                    item.content if isinstance(item.content, str) else "".join(each.text for each in item.content)
                )


class ResponseWriter(Writer):
    def __init__(self, body: ResponsesBody, keep: Callable[[Json], None]) -> None:
        super().__init__()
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
        usage, cut = self.answer.usage, self.answer.cut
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
