"""Events as OpenAI's replies. A whole reply is its chunks joined, so the two cannot differ."""

import codecs
import secrets
import time
from collections.abc import Iterable
from typing import Any

from roundhouse.api.dispatch import extra_of, server_event
from roundhouse.api.http.errors import error_body
from roundhouse.api.openai.schema import ChatBody, Common
from roundhouse.api.openai.tools import free_form_input
from roundhouse.api.replies import Writer
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.events import Accepted, Delta, Event, Finish, Logprob, ToolCall, Usage
from roundhouse.core.requests import Generate

Json = dict[str, Any]

_REASONS = {"end": "stop", "stop": "stop", "length": "length", "deadline": "length", "tools": "tool_calls"}
_IMPOSSIBLE = -9999.0  # JSON has no infinity


class OpenAIWriter(Writer):
    prefix: str
    whole_object: str
    chunk_object: str
    ending = b"data: [DONE]\n\n"

    def __init__(self, body: Common) -> None:
        self.identity = f"{self.prefix}-{secrets.token_hex(12)}"
        self._head = {"id": self.identity, "created": int(time.time()), "model": body.model}
        self._with_usage = body.stream_options.include_usage
        tools = body.tools if isinstance(body, ChatBody) else ()
        self._free_form = {each.custom.name for each in tools if each.custom}

    def begin(self, request: Generate, version: str, streamed: bool) -> None:
        super().begin(request, version, streamed)
        if request.suffix is None and not request.pictures:
            self.on_overflow = "Shorten it, or set truncate_prompt_tokens to -1 to drop its start."

    def pieces(self, event: Event) -> Iterable[Json]:
        if not self.streamed:
            return
        blank = {"usage": None} if self._with_usage else {}
        for choice in self._streamed_choices(event):
            yield self._wrap(self.chunk_object, [choice], **blank)
        # A cut prompt is reported whether or not usage was asked for.
        if isinstance(event, Usage) and (self._with_usage or event.truncated_tokens):
            yield self._wrap(self.chunk_object, [], usage=_usage(event))

    def _streamed_choices(self, event: Event) -> Iterable[Json]:
        if isinstance(event, Delta):
            yield self._choice(event, None, streamed=True)
        elif isinstance(event, Finish):
            yield self._choice(Delta(event.choice, ""), event, streamed=True)

    def whole(self) -> Json:
        choices = []
        for index, answer in enumerate(self.answers):
            logprobs = [each for delta in answer.deltas for each in delta.logprobs]
            choices.append(
                self._choice(Delta(index, answer.text, logprobs, answer.reasoning), answer.finish, streamed=False)
            )
            if answer.calls:
                choices[-1]["message"] |= {
                    "content": answer.text or None,
                    "tool_calls": list(map(self._call, answer.calls)),
                }
        return self._wrap(self.whole_object, choices, usage=_usage(self.usage))

    def failure(self, error: RoundhouseError) -> Json:
        return error_body(error)

    def framed(self, piece: Json) -> bytes:
        return server_event(piece)

    def _call(self, call: ToolCall) -> Json:
        kind, given = "function", {"arguments": call.arguments}
        if call.name in self._free_form:
            kind, given = "custom", {"input": free_form_input(call.arguments)}
        return {"id": f"call_{call.id}", "type": kind, kind: {"name": call.name, **given}}

    def _wrap(self, kind: str, choices: list[Json], **more: Any) -> Json:
        return {**self._head, "system_fingerprint": self.version, "object": kind, "choices": choices, **more}

    def _choice(self, delta: Delta, finish: Finish | None, *, streamed: bool) -> Json:
        scored = self.request.top_logprobs is not None and (delta.logprobs or not streamed)
        choice = {"index": delta.choice, **self._text(delta, streamed), "finish_reason": None}
        choice["logprobs"] = self._logprobs(delta) if scored else None
        if finish:
            choice["finish_reason"] = _REASONS[finish.reason]
            choice["stop_reason"] = "deadline" if finish.reason == "deadline" else finish.stop
            choice.get("delta" if streamed else "message", choice).update(extra_of(finish))
        return choice

    def _text(self, delta: Delta, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, delta: Delta) -> Json:
        raise NotImplementedError


class ChatWriter(OpenAIWriter):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    is_completion = True

    def _streamed_choices(self, event: Event) -> Iterable[Json]:
        unfinished = {"logprobs": None, "finish_reason": None}
        if isinstance(event, Accepted):
            for index in range(len(self.answers)):
                yield {"index": index, "delta": {"role": "assistant", "content": ""}, **unfinished}
        elif isinstance(event, ToolCall):
            piece = self._call(event) if self.begins_call else self._more_of(event)
            yield {"index": event.choice, "delta": {"tool_calls": [{"index": event.index, **piece}]}, **unfinished}
        yield from super()._streamed_choices(event)

    def _more_of(self, call: ToolCall) -> Json:
        if call.name not in self._free_form:
            return {"function": {"arguments": call.arguments}}
        so_far = self.answers[call.choice].calls[call.index].arguments
        before = free_form_input(so_far.removesuffix(call.arguments))
        return {"custom": {"input": free_form_input(so_far)[len(before) :]}}

    def _text(self, delta: Delta, streamed: bool) -> Json:
        reasoning = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        if streamed:
            return {"delta": reasoning | ({"content": delta.text} if delta.text else {})}
        return {"message": {"role": "assistant", "content": delta.text, "refusal": None, **reasoning}}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(each: Logprob) -> Json:
            return {"token": _spelling(each), "logprob": finite(each), "bytes": list(each.piece)}

        content = [{**entry(each), "top_logprobs": [entry(top) for top in each.top]} for each in delta.logprobs]
        return {"content": content, "refusal": None}


class CompletionWriter(OpenAIWriter):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def begin(self, request: Generate, version: str, streamed: bool) -> None:
        super().begin(request, version, streamed)
        self._offsets = [0] * request.choices
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(request.choices)]

    def _text(self, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        offsets = []
        for each in delta.logprobs:
            offsets.append(self._offsets[delta.choice])
            self._offsets[delta.choice] += len(self._decoders[delta.choice].decode(each.piece))
        return {
            "tokens": [_spelling(each) for each in delta.logprobs],
            "token_logprobs": [finite(each) for each in delta.logprobs],
            "top_logprobs": [
                None if each.logprob is None else {_spelling(top): finite(top) for top in (*each.top, each)}
                for each in delta.logprobs
            ],
            "text_offset": offsets,
        }


def _spelling(logprob: Logprob) -> str:
    try:
        return logprob.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.piece)


def finite(logprob: Logprob) -> float | None:
    return None if logprob.logprob is None else max(_IMPOSSIBLE, logprob.logprob)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "truncated_tokens": usage.truncated_tokens},
        **(
            {"completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens}}
            if usage.reasoning_tokens
            else {}
        ),
    }
