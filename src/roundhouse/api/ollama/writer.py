"""Events as Ollama's replies."""

import json
import time
from collections.abc import Iterable, Sequence

from roundhouse.api.dispatch import Json, dump, extra_of, iso_time
from roundhouse.api.openai.replies import finite
from roundhouse.api.replies import Writer
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.events import Delta, Event, Logprob, ToolCall, Usage

LINES = "application/x-ndjson"


class OllamaWriter(Writer):
    media_type = LINES
    streams_calls = False  # its arguments are an object

    def __init__(self, model: str, key: str) -> None:
        self._model, self._key = model, key
        self._began, self._accepted, self._first = time.monotonic_ns(), 0, 0

    def part(self, text: str, thinking: str, calls: list[ToolCall], logprobs: Sequence[Logprob] = ()) -> Json:
        fields: Json = {"thinking": thinking} if thinking else {}
        if calls:
            fields["tool_calls"] = [
                {
                    "id": f"call_{each.id}",
                    "function": {"index": each.index, "name": each.name, "arguments": json.loads(each.arguments)},
                }
                for each in calls
            ]
        fields = (
            {"message": {"role": "assistant", "content": text, **fields}}
            if self._key == "message"
            else {"response": text, **fields}
        )
        if logprobs:
            fields["logprobs"] = [
                {**_logprob(each), "top_logprobs": list(map(_logprob, each.top))} for each in logprobs
            ]
        return {"model": self._model, "created_at": iso_time(time.time()), **fields, "done": False}

    def pieces(self, event: Event) -> Iterable[Json]:
        now = time.monotonic_ns()
        self._first, self._accepted = self._first or (now if self._accepted else 0), self._accepted or now
        if isinstance(event, Delta):
            yield self.part(event.text, event.reasoning, [], event.logprobs)
        elif isinstance(event, ToolCall):
            yield self.part("", "", [event])
        elif isinstance(event, Usage):
            yield self._ended(self.part("", "", []))

    def whole(self) -> Json:
        logprobs = [each for delta in self.answer.deltas for each in delta.logprobs]
        return self._ended(self.part(self.answer.text, self.answer.reasoning, self.answer.calls, logprobs))

    def failure(self, error: RoundhouseError) -> Json:
        return {"error": error.message}

    def framed(self, piece: Json) -> bytes:
        return dump(piece, ascii_only=True) + b"\n"

    def heartbeat(self) -> bytes:
        return self.framed(self.part("", "", []))

    def _ended(self, part: Json) -> Json:
        now, usage = time.monotonic_ns(), self.usage
        part.get("message", part).update(extra_of(self.answer.finish))
        return part | {
            "done": True,
            "done_reason": "length" if self.answer.cut else "stop",
            "total_duration": now - self._began,
            "load_duration": self._accepted - self._began,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": max(1, self._first - self._accepted),
            "eval_count": usage.completion_tokens,
            "eval_duration": max(1, now - self._first),
            **({"truncated_tokens": usage.truncated_tokens} if usage.truncated_tokens else {}),
            **({"context": self.answer.finish.tokens} if self.answer.finish.tokens else {}),
        }


def _logprob(each: Logprob) -> Json:
    return {"token": each.piece.decode(errors="replace"), "logprob": finite(each), "bytes": list(each.piece)}
