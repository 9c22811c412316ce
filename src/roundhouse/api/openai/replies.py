"""Events as OpenAI's replies. A whole reply is its chunks joined, so the two cannot differ."""

import codecs
import secrets
import time
from collections.abc import Sequence
from typing import Any

from roundhouse.core.events import Delta, Event, Finish, Logprob, ToolCall, Usage

Json = dict[str, Any]

_REASONS = {"end": "stop", "stop": "stop", "length": "length", "deadline": "length", "tools": "tool_calls"}
_IMPOSSIBLE = -9999.0  # JSON has no infinity


class Reply:
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, version: str, choices: int, logprobs: bool) -> None:
        self._choices, self._wants_logprobs = choices, logprobs
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": version,
        }

    def opening(self) -> list[Json]:
        return []

    def chunk(self, event: Delta | ToolCall | Finish | Usage) -> Json:
        if isinstance(event, Usage):
            return self._wrap(self.chunk_object, [], usage=_usage(event))
        if isinstance(event, ToolCall):
            delta = {"tool_calls": [{"index": event.index, **_call(event)}]}
            return self._wrap(
                self.chunk_object, [{"index": event.choice, "delta": delta, "logprobs": None, "finish_reason": None}]
            )
        if isinstance(event, Delta):
            return self._wrap(self.chunk_object, [self._choice(event, None, streamed=True)])
        return self._wrap(self.chunk_object, [self._choice(Delta(event.choice, ""), event, streamed=True)])

    def whole(self, events: Sequence[Event]) -> Json:
        deltas: list[list[Delta]] = [[] for _ in range(self._choices)]
        for event in events:
            if isinstance(event, Delta):
                deltas[event.choice].append(event)
        choices = []
        for finish in sorted((event for event in events if isinstance(event, Finish)), key=lambda each: each.choice):
            parts = deltas[finish.choice]
            joined = Delta(
                finish.choice,
                "".join(p.text for p in parts),
                [each for p in parts for each in p.logprobs],
                "".join(p.reasoning for p in parts),
            )
            choices.append(self._choice(joined, finish, streamed=False))
            if calls := [
                _call(event) for event in events if isinstance(event, ToolCall) and event.choice == finish.choice
            ]:
                choices[-1]["message"] |= {"content": joined.text or None, "tool_calls": calls}
        [usage] = [event for event in events if isinstance(event, Usage)]
        return self._wrap(self.whole_object, choices, usage=_usage(usage))

    def _wrap(self, kind: str, choices: list[Json], **more: Any) -> Json:
        return {**self._head, "object": kind, "choices": choices, **more}

    def _choice(self, delta: Delta, finish: Finish | None, *, streamed: bool) -> Json:
        scored = self._wants_logprobs and (delta.logprobs or not streamed)
        choice = {"index": delta.choice, **self._text(delta, streamed), "finish_reason": None}
        choice["logprobs"] = self._logprobs(delta) if scored else None
        if finish:
            choice["finish_reason"] = _REASONS[finish.reason]
            choice["stop_reason"] = "deadline" if finish.reason == "deadline" else finish.stop
        return choice

    def _text(self, delta: Delta, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, delta: Delta) -> Json:
        raise NotImplementedError


class ChatReply(Reply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._wrap(self.chunk_object, [{"index": index, **first}]) for index in range(self._choices)]

    def _text(self, delta: Delta, streamed: bool) -> Json:
        reasoning = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        if streamed:
            return {"delta": reasoning | ({"content": delta.text} if delta.text else {})}
        return {"message": {"role": "assistant", "content": delta.text, "refusal": None, **reasoning}}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(each: Logprob) -> Json:
            return {"token": _spelling(each), "logprob": _value(each), "bytes": list(each.piece)}

        content = [{**entry(each), "top_logprobs": [entry(top) for top in each.top]} for each in delta.logprobs]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, version: str, choices: int, logprobs: bool) -> None:
        super().__init__(model, version, choices, logprobs)
        self._offsets = [0] * choices
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(choices)]

    def _text(self, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        offsets = []
        for each in delta.logprobs:
            offsets.append(self._offsets[delta.choice])
            self._offsets[delta.choice] += len(self._decoders[delta.choice].decode(each.piece))
        return {
            "tokens": [_spelling(each) for each in delta.logprobs],
            "token_logprobs": [_value(each) for each in delta.logprobs],
            "top_logprobs": [
                None if each.logprob is None else {_spelling(top): _value(top) for top in (*each.top, each)}
                for each in delta.logprobs
            ],
            "text_offset": offsets,
        }


def _call(call: ToolCall) -> Json:
    return {"id": f"call_{call.id}", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _spelling(logprob: Logprob) -> str:
    try:
        return logprob.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.piece)


def _value(logprob: Logprob) -> float | None:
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
