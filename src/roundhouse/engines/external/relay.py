"""Requests as OpenAI's, and that server's answers as events."""

import asyncio
import hashlib
import json
import math
import struct
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import asdict, replace
from typing import Any

from roundhouse.core.engine import Events
from roundhouse.core.errors import InvalidRequest, ModelError, Unavailable
from roundhouse.core.events import (
    Accepted,
    Delta,
    Event,
    Finish,
    Logprob,
    ModelInfo,
    Relevance,
    Tokenized,
    Usage,
    Vectors,
)
from roundhouse.core.formats.arrays import Array
from roundhouse.core.messages import Message
from roundhouse.core.requests import Generate, Request, Tokenize
from roundhouse.core.tasks import Embed, Rerank, Tokens
from roundhouse.engines.external.llama_slots import Slots
from roundhouse.engines.external.relayed_calls import RelayedCalls
from roundhouse.engines.external.upstream import Upstream
from roundhouse.generation.outputs.detokenizer import Detokenizer
from roundhouse.generation.stops import compile_stops

Json = dict[str, Any]

_BUDGET_FIELDS: dict[object, str] = {"llamacpp": "thinking_budget_tokens", "roundhouse": "thinking_budget"}


class Relay:
    """With `slots`, the server is our own `llama-server`, which passes over the fields that it does not know.

    `model` is its entry in that server's list. With `logits`, those are what it reranks by.
    """

    def __init__(
        self, upstream: Upstream, model: Json, info: ModelInfo, slots: Slots | None = None, *, logits: bool = False
    ) -> None:
        self._upstream, self._model, self.info = upstream, model["id"], info
        self._slots, self._llama = slots, slots is not None
        self._kind, self._logits = model.get("owned_by"), logits
        self._takes_salt = self._kind in ("vllm", "roundhouse")
        self._budget_field = _BUDGET_FIELDS.get("llamacpp" if self._llama else self._kind)

    def run(self, request: Request) -> Events:
        if isinstance(request, Generate):
            return self._generate(request)
        if isinstance(request, Embed):
            return self._embed(request)
        if isinstance(request, Tokenize):
            return self._tokenize(request)
        assert isinstance(request, Rerank)
        return self._rerank(request)

    async def _tokenize(self, request: Tokenize) -> Events:
        """Those routes lie beside `/v1`. The body has llama-server's names and vLLM's."""
        given, post = request.given, self._upstream.post
        if not isinstance(given, str | Generate):
            answer = await post("../detokenize", self._body(tokens=given))
            yield Tokenized(given, [], answer.get("content") or answer.get("prompt") or "")
            return
        if isinstance(given, str):
            body = {"content": given, "add_special": request.add_special, "parse_special": request.parse_special}
            body |= {"prompt": given, "add_special_tokens": request.add_special} if request.parse_special else {}
        elif self._llama or self._kind == "llamacpp":
            prompt = (await post("../apply-template", self._generation(given, 0)))["prompt"]
            body = {"content": prompt, "add_special": True}
        else:
            body = self._generation(given, 0)
        tokens = (await post("../tokenize", self._body(**body, with_pieces=True)))["tokens"]
        pieces = [each["piece"] for each in tokens if isinstance(each, dict)]
        ids = [each["id"] if isinstance(each, dict) else each for each in tokens]
        yield Tokenized(ids, [each.encode() if isinstance(each, str) else bytes(each) for each in pieces], "")

    async def _embed(self, request: Embed) -> Events:
        extras = {
            "dimensions": request.dimensions,
            "truncate_prompt_tokens": request.truncate,
            "prompt_name": request.prompt_name,
        }
        if self._llama and request.truncate == -1:  # Ollama's default. A text that does not fit is still refused.
            del extras["truncate_prompt_tokens"]
        self._refuse(extras if self._llama else {})
        inputs = [each.ids if isinstance(each, Tokens) else each for each in request.inputs]
        if self._kind == "roundhouse" and any(isinstance(each, Tokens) for each in request.inputs):
            extras["own_token_ids"] = True
        answer = await self._upstream.post("embeddings", self._body(input=inputs, encoding_format="float", **extras))
        items = sorted(answer["data"], key=lambda each: each["index"])
        data = b"".join(struct.pack(f"<{len(each['embedding'])}f", *each["embedding"]) for each in items)
        rows = Array("float32", (len(inputs), len(data) // 4 // len(inputs)), data)
        yield Vectors(rows, [each.get("truncated_tokens", 0) for each in items])
        yield _usage(answer.get("usage") or {})

    async def _rerank(self, request: Rerank) -> Events:
        extras = {"max_tokens_per_doc": request.document_tokens}
        self._refuse(extras if self._llama else {})
        body = self._body(query=request.query, documents=request.documents, **extras)
        answer = await self._upstream.post("rerank", body)
        items = sorted(answer["results"], key=lambda each: each["index"])
        scores = [each["relevance_score"] for each in items]
        if self._logits or not all(0 <= each <= 1 for each in scores):
            scores = [(1 + math.tanh(each / 2)) / 2 for each in scores]  # the sigmoid, which so cannot overflow
        yield Relevance(scores, [each.get("truncated_tokens", 0) for each in items])
        yield _usage(answer.get("usage") or {})

    async def _generate(self, request: Generate) -> Events:
        """Each choice is a request of its own, since not every server takes `n` or several prompts."""
        news: asyncio.Queue[Event | asyncio.Task[Usage]] = asyncio.Queue()
        bodies = [self._generation(request, index) for index in range(request.choices)]
        tasks = [asyncio.create_task(self._choice(request, *each, news.put_nowait)) for each in enumerate(bodies)]
        try:
            for task in tasks:
                task.add_done_callback(news.put_nowait)
            left, accepted = len(tasks), False
            while left:
                if isinstance(event := await news.get(), asyncio.Task):
                    event.result()
                    left -= 1
                elif not (accepted and isinstance(event, Accepted)):
                    accepted = True
                    yield event
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        firsts = [task.result() for task in tasks[:: request.n]]  # each prompt counts once
        shared = request.cache_owner and not (self._slots or self._takes_salt)  # so a hit may be another key's prompt
        yield Usage(
            prompt_tokens=sum(each.prompt_tokens for each in firsts),
            completion_tokens=sum(task.result().completion_tokens for task in tasks),
            cached_tokens=0 if shared else sum(each.cached_tokens for each in firsts),
            truncated_tokens=sum(each.truncated_tokens for each in firsts),
        )

    async def _choice(self, request: Generate, index: int, body: Json, emit: Callable[[Event], None]) -> Usage:
        route = "completions" if request.messages is None else "chat/completions"
        detokenizer = Detokenizer(compile_stops(request.stops, {})[0] if request.stops.encounters else (), ())
        finish, usage, pieces, logprobs = None, None, 0, list[Logprob]()
        timings: Json = {}
        calls = RelayedCalls(index, request.streams_calls, emit)
        try:
            async with asyncio.timeout(request.stops.max_time), aclosing(self._stream(request, route, body)) as chunks:
                async for chunk in chunks:
                    if not pieces:
                        unbudgeted = bool(request.thinking_budget and not self._budget_field)
                        emit(Accepted(ignored=["thinking_budget"] * unbudgeted))
                    usage, timings = chunk.get("usage") or usage, chunk.get("timings") or timings
                    if not chunk.get("choices"):
                        continue
                    choice = chunk["choices"][0]
                    text = choice.get("text") or (choice.get("delta") or {}).get("content") or ""
                    delta = choice.get("delta") or {}
                    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
                    pieces += bool(text or reasoning)
                    if reasoning:
                        emit(Delta(index, "", (), reasoning))
                    for call in delta.get("tool_calls") or ():
                        calls.add(call)
                    if stop := detokenizer.push(0, text.encode(errors="replace")):
                        finish = Finish(index, "stop", stop.stop)
                        break
                    logprobs += _logprobs(choice.get("logprobs") or {})
                    if (text := detokenizer.take()[0]) or (logprobs and not request.stops.encounters):
                        emit(Delta(index, text, logprobs))
                        logprobs = []
                    if choice.get("finish_reason"):
                        finish = _finish(index, choice)
        except TimeoutError:
            emit(Accepted())
            finish = finish or Finish(index, "deadline")
        if not finish:
            raise Unavailable("The model's server ended its answer before it was finished.")
        if text := detokenizer.take(final=True)[0]:
            emit(Delta(index, text, logprobs))
        if not calls.end() and finish.reason not in ("length", "deadline"):
            raise ModelError("The model's server sent a tool call whose arguments are not a JSON object.")
        emit(Finish(index, "tools") if calls.given and finish.reason in ("end", "stop") else finish)
        cached = timings.get("cache_n", 0)
        counted = Usage(cached + timings.get("prompt_n", 0), timings.get("predicted_n", pieces), cached, 0)
        return _usage(usage) if usage else counted

    async def _stream(self, request: Generate, route: str, body: Json) -> AsyncGenerator[Json, None]:
        async with AsyncExitStack() as held:
            slot, owner = None, _salt(request)
            if self._slots:
                prompt = json.dumps(body.get("messages") or body["prompt"])
                slot = await held.enter_async_context(self._slots.take(owner, prompt))
                body = body | {"id_slot": slot.number, "cache_prompt": slot.owner == owner}
            async for chunk in await held.enter_async_context(aclosing(self._upstream.stream(route, body))):
                if slot:
                    slot.owner = owner  # only now is what it held before surely gone
                yield chunk

    def _generation(self, request: Generate, index: int) -> Json:
        stops, sampling = request.stops, asdict(request.sampling)
        beyond = {"stop_token_ids": stops.token_ids, "stop_token_sequences": stops.sequences, "echo": request.echo}
        beyond |= {"truncate_prompt_tokens": request.truncate_prompt_tokens, "suffix": request.suffix}
        # llama-server's completions pass over a suffix, and others take an empty one for none.
        passed_over = request.suffix == "" or (request.suffix and self._kind == "llamacpp")
        self._refuse({"context": request.earlier_tokens, "suffix": passed_over})
        self._refuse(
            beyond if self._llama else {"encounters": stops.encounters and (stops.token_ids or stops.sequences)}
        )
        if sampling["seed"] is not None:
            sampling["seed"] = (sampling["seed"] + index % request.n) % (2**32 - 1 if self._llama else 2**63)
        if self._llama:
            sampling |= {"repeat_penalty": sampling.pop("repetition_penalty"), "timings_per_token": True}
        optional = {
            **beyond,
            "logit_bias": sampling.pop("logit_bias"),
            "stop": () if stops.encounters else stops.strings,
            "ignore_eos": stops.ignore_eos,
            "chat_template_kwargs": request.template_options,
        }
        fields = sampling | {name: value for name, value in optional.items() if value} | self._form(request)
        if request.messages is None:
            top = request.top_logprobs
            fields |= {
                "prompt": request.prompts[index // request.n],
                "logprobs": 1 if self._llama and top == 0 else top,
            }
        else:
            fields["messages"] = [_with_whole_calls(each).as_openai() for each in request.messages]
            if self._budget_field:
                fields[self._budget_field] = request.thinking_budget
            if request.top_logprobs is not None:
                fields |= {"logprobs": True, "top_logprobs": request.top_logprobs or (1 if self._llama else None)}
        beyond_context = self.info.context and (request.max_tokens or 0) >= self.info.context  # which vLLM refuses
        most = None if beyond_context else request.max_tokens
        return self._body(max_tokens=most, stream=True, stream_options={"include_usage": True}, **fields)

    def _form(self, request: Generate) -> Json:
        tools, shape, fields = request.tools, request.shape, dict[str, Any]()
        if tools.offered:
            offered = [tool.definition() for tool in tools.offered if tools.only in (None, tool.name)]
            fields = {"tools": offered, "tool_choice": "required" if tools.required or tools.only else "auto"}
            fields["parallel_tool_calls"] = tools.parallel and not tools.only
        if shape and shape.kind == "json":
            schema = json.loads(str(shape.value))
            named = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": shape.strict}}
            fields |= (
                {"json_schema": schema} if self._llama and request.messages is None else {"response_format": named}
            )
        elif shape:
            self._refuse({shape.field: self._llama})
            fields["structured_outputs"] = {shape.kind: shape.value}
        if request.continue_final and not self._llama:  # which does so by itself
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        salted = (request.cache_salt and not self._llama) or (request.cache_owner and self._takes_salt)
        return fields | ({"cache_salt": _salt(request)} if salted else {})

    def _body(self, **fields: Any) -> Json:
        return {"model": self._model, **{name: value for name, value in fields.items() if value is not None}}

    def _refuse(self, fields: Mapping[str, object]) -> None:
        for name, value in fields.items():
            if value:
                raise InvalidRequest(f"The server that runs this model does not implement {name} here.", name)


def _with_whole_calls(message: Message) -> Message:
    """Other servers refuse a conversation that has a broken one."""
    calls = [replace(each, arguments=json.dumps(each.values(), ensure_ascii=False)) for each in message.tool_calls]
    return replace(message, tool_calls=calls)


def _salt(request: Generate) -> str:
    both = repr((request.cache_owner, request.cache_salt)).encode()
    return hashlib.sha256(both).hexdigest() if request.cache_owner else request.cache_salt


def _finish(index: int, choice: Json) -> Finish:
    if choice["finish_reason"] == "length":
        return Finish(index, "length")
    stop = choice.get("stop_reason")
    return Finish(index, "end" if stop is None else "stop", stop)


def _logprobs(given: Json) -> list[Logprob]:
    def entry(each: Json) -> Logprob:
        piece = bytes(each["bytes"]) if each.get("bytes") else each["token"].encode(errors="replace")
        value = -math.inf if each["logprob"] is None else each["logprob"]
        return Logprob(each.get("id", -1), piece, value, list(map(entry, each.get("top_logprobs") or ())))

    if "tokens" not in given:
        return list(map(entry, given.get("content") or ()))
    tops = given.get("top_logprobs") or [None] * len(given["tokens"])
    return [
        Logprob(
            -1,
            token.encode(errors="replace"),
            value,
            [entry({"token": a, "logprob": b}) for a, b in (top or {}).items()],
        )
        for token, value, top in zip(given["tokens"], given["token_logprobs"], tops, strict=True)
    ]


def _usage(usage: Json) -> Usage:
    details = usage.get("prompt_tokens_details") or {}
    prompt = usage.get("prompt_tokens") or usage.get("total_tokens") or 0
    cached, truncated = (details.get(name) or 0 for name in ("cached_tokens", "truncated_tokens"))
    return Usage(prompt, usage.get("completion_tokens") or 0, cached, truncated)
