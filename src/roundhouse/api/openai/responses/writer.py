"""Events as a response and its stream."""

import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any

from roundhouse.api.dispatch import Json, extra_of, named_event
from roundhouse.api.openai.responses.schema import Item, ResponsesBody
from roundhouse.api.openai.tools import free_form_input
from roundhouse.api.replies import Writer
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.events import Accepted, Delta, Event, ToolCall, Usage
from roundhouse.core.tools import is_json_object

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}  # with the field that grows
_ID_DIGITS = 48


def response_of(item: str) -> str:
    """An output item's id begins with its response's, so a request can refer to it by that alone."""
    return f"resp_{item.partition('_')[2][:_ID_DIGITS]}"


class ResponseWriter(Writer):
    on_overflow = 'Shorten it, or set truncation to "auto".'

    def __init__(self, body: ResponsesBody, items: Sequence[Item], keep: Callable[[Json], Awaitable[None]]) -> None:
        self._digits, self._tools = secrets.token_hex(_ID_DIGITS // 2), body.callable_tools(items)
        hidden = {"input", "stream", "conversation", "prompt", "thinking_budget"}
        self.identity = f"resp_{self._digits}"
        self._head = {"id": self.identity, "object": "response", "created_at": int(time.time())}
        self._head |= body.model_dump(exclude=hidden, by_alias=True) | {"error": None, "incomplete_details": None}
        self._head |= body.model_dump(include={"tool_choice"}, exclude_unset=True)
        self._head["tools"] = [each.echo() for each in body.tools if each.type in ("function", "custom", "namespace")]
        self._keep, self._numbers, self._items = keep, itertools.count(), list[Json]()

    def pieces(self, event: Event) -> Iterable[Json]:
        if isinstance(event, Accepted):
            yield from map(self._under_way, ("created", "in_progress"))
        elif isinstance(event, Delta):
            yield from self._write("reasoning", "reasoning_text", event.reasoning)
            yield from self._write("message", "output_text", event.text)
        elif isinstance(event, ToolCall):
            yield from self._call(event)
        elif isinstance(event, Usage):
            yield from self._end("incomplete" if self.answer.cut else "completed")
            response = self.whole()
            yield {"type": f"response.{response['status']}", "response": response}

    async def conclude(self) -> None:
        await self._keep(self.whole())

    def whole(self) -> Json:
        usage, cut = self.usage, self.answer.cut
        counts = {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
        counts["total_tokens"] = sum(counts.values())
        details = {
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": 0,
                "truncated_tokens": usage.truncated_tokens,
            },
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        ending = (
            {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
            if cut
            else {"status": "completed"}
        )
        return {
            **self._head,
            **ending,
            "output": self._items,
            "usage": counts | details,
            **extra_of(self.answer.finish),
        }

    def failure(self, error: RoundhouseError) -> Json:
        problem = {"code": "server_error", "message": error.message}
        return {
            "type": "response.failed",
            "response": {**self._head, "status": "failed", "output": self._items, "error": problem},
        }

    def framed(self, piece: Json) -> bytes:
        return named_event({**piece, "sequence_number": next(self._numbers)})

    def heartbeat(self) -> bytes:
        """Codex counts only events."""
        return self.framed(self._under_way("in_progress"))

    def _under_way(self, what: str) -> Json:
        return {"type": f"response.{what}", "response": {**self._head, "status": "in_progress", "output": []}}

    def _call(self, call: ToolCall) -> Iterator[Json]:
        namespace, tool = self._tools.get(call.name, (None, None))
        kind = "custom_tool_call" if tool and tool.type == "custom" else "function_call"
        key, so_far = _CALLS[kind], self.answer.calls[-1].arguments
        if self.begins_call:
            names = {"name": tool.name if tool else call.name, **({"namespace": namespace.name} if namespace else {})}
            yield from self._begin(kind, call_id=f"call_{call.id}", **names, **{key: ""})
        if delta := (so_far if key == "arguments" else free_form_input(so_far))[len(self._items[-1][key]) :]:
            self._items[-1][key] += delta
            yield self._about(f"{kind}_{key}.delta", delta=delta)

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
        identity = f"{_PREFIXES[kind]}_{self._digits}{len(self._items):x}"
        self._items.append({"type": kind, "id": identity, "status": "in_progress", **fields})
        yield self._about("output_item.added", item=dict(self._items[-1]))

    def _end(self, status: str) -> Iterator[Json]:
        for item in self._items[-1:]:
            if key := _CALLS.get(item["type"]):
                [call] = (each for each in self.answer.calls if item["call_id"] == f"call_{each.id}")
                item["status"] = "completed" if is_json_object(call.arguments) else "incomplete"
                if key == "input" and item["status"] == "incomplete":
                    item[key] = ""  # half of a text looks whole, and a client would run it
                yield self._about(f"{item['type']}_{key}.done", name=item["name"], **{key: item[key]})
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
