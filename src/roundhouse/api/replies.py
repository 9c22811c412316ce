"""The one path from a generation's events to a reply, streamed or not, for every dialect."""

import secrets
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from roundhouse.api import recording
from roundhouse.api.dispatch import begin, note, noted, reply
from roundhouse.api.http.streaming import Stream
from roundhouse.core.errors import ContextOverflow, RoundhouseError
from roundhouse.core.events import Accepted, Delta, Event, Finish, ToolCall, Usage
from roundhouse.core.messages import FunctionCall, Message
from roundhouse.core.requests import Generate
from roundhouse.pool.pool import Pool


@dataclass
class Answer:
    """One choice, as it grows."""

    deltas: list[Delta] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    finish: Finish = field(default_factory=lambda: Finish(0, "end"))

    @property
    def text(self) -> str:
        return "".join(each.text for each in self.deltas)

    @property
    def reasoning(self) -> str:
        return "".join(each.reasoning for each in self.deltas)

    @property
    def cut(self) -> bool:
        return self.finish.reason in ("length", "deadline")

    def as_choice(self) -> dict[str, Any]:
        calls = [FunctionCall(f"call_{each.id}", each.name, each.arguments) for each in self.calls]
        message = Message("assistant", [self.text], calls, self.reasoning).as_openai()
        return {"message": message, "finish_reason": "length" if self.cut else "tool_calls" if calls else "stop"}


class Writer:
    """A dialect's reply. It sees every event whether or not it streams, so the two forms cannot differ."""

    media_type = "text/event-stream"
    ending = b""  # of a stream
    streams_calls = True  # their arguments, as they are made
    on_overflow = "Shorten it."  # advice, which names only what this dialect has
    is_completion = False  # of OpenAI's chats, which `store: true` keeps
    identity = ""  # of the answer, if the dialect has one

    def begin(self, request: Generate, version: str, streamed: bool) -> None:
        self.request, self.version, self.streamed = request, version, streamed
        self.answers, self.usage = [Answer() for _ in range(request.choices)], Usage(0, 0, 0, 0)
        self.begins_call = False  # the `ToolCall` that was added last

    @property
    def answer(self) -> Answer:
        """For a dialect that has only one."""
        return self.answers[0]

    def add(self, event: Event) -> None:
        if isinstance(event, Delta):
            self.answers[event.choice].deltas.append(event)
        elif isinstance(event, ToolCall):
            calls = self.answers[event.choice].calls
            before = "".join(each.arguments for each in calls[event.index :])
            self.begins_call = event.index == len(calls)
            calls[event.index :] = [replace(event, arguments=before + event.arguments)]
        elif isinstance(event, Finish):
            self.answers[event.choice].finish = event
        elif isinstance(event, Usage):
            self.usage = event
        elif isinstance(event, Accepted):
            self.usage = Usage(event.prompt_tokens, 0, 0, 0)

    def pieces(self, event: Event) -> Iterable[Any]:
        """For an event that has just been added. `Usage` is the last."""
        raise NotImplementedError

    async def conclude(self) -> None:
        """The last pieces are made, and the client cannot yet know that it is done."""

    def whole(self) -> Any:
        raise NotImplementedError

    def failure(self, error: RoundhouseError) -> Any:
        raise NotImplementedError

    def framed(self, piece: Any) -> bytes:
        raise NotImplementedError

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"


async def converse(
    pool: Pool,
    http: Request,
    model: str,
    request: Generate,
    writer: Writer,
    stream: bool,
    leased: Callable[[], None] = lambda: None,
) -> Response:
    async def pieces(event: Event | None) -> AsyncGenerator[Any, None]:
        while event:
            writer.add(event)
            note(http, event)
            made = writer.pieces(event)
            if isinstance(event, Usage):
                made = list(made)
                await writer.conclude()
                if keep:
                    keep(lambda: [each.as_choice() for each in writer.answers], event)
            for piece in made:
                yield piece
            event = await anext(events, None)

    async def frames(first: Event) -> AsyncGenerator[bytes, None]:
        try:
            async for piece in pieces(first):
                yield writer.framed(piece)
        except Exception as error:
            yield writer.framed(writer.failure(noted(http, error)))
        if writer.ending:
            yield writer.ending

    if stream and writer.streams_calls and request.tools.offered:
        request = replace(request, streams_calls=True)
    async with AsyncExitStack() as resources:
        events, headers = await begin(pool, http, model, request, resources, streamed=stream)
        leased()
        writer.begin(request, http.scope["facts"]["version"], stream)
        headers[recording.HEADER] = identity = writer.identity or f"answer-{secrets.token_hex(12)}"
        keep = recording.keeper(pool, http, request, identity, is_completion=writer.is_completion)
        try:  # until the engine accepts the request, a refusal can still be the answer's status
            note(http, first := await anext(events))
        except ContextOverflow as error:
            raise ContextOverflow(f"{error.message} {writer.on_overflow}", error.field) from None
        if stream:
            return Stream(frames(first), writer.media_type, headers, resources.pop_all(), writer.heartbeat)
        async for _ in pieces(first):
            pass
    return reply(writer.whole(), headers)
