"""What the dialects that are not OpenAI's own chat share: one choice's answer, as it grows."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from roundhouse.api.dispatch import begin, note, noted, reply
from roundhouse.api.http.streaming import Stream
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.events import Accepted, Delta, Event, Finish, ToolCall, Usage
from roundhouse.core.requests import Generate
from roundhouse.pool.pool import Pool


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    finish: Finish = field(default_factory=lambda: Finish(0, "end"))
    usage: Usage = field(default_factory=lambda: Usage(0, 0, 0, 0))

    def add(self, event: Event) -> None:
        if isinstance(event, Delta):
            self.text += event.text
            self.reasoning += event.reasoning
        elif isinstance(event, ToolCall):
            self.calls.append(event)
        elif isinstance(event, Finish):
            self.finish = event
        elif isinstance(event, Usage):
            self.usage = event
        elif isinstance(event, Accepted):
            self.usage = Usage(event.prompt_tokens, 0, 0, 0)

    @property
    def cut(self) -> bool:
        return self.finish.reason in ("length", "deadline")


class Writer:
    """A dialect's reply. It sees every event whether or not it streams, so the two forms cannot differ."""

    media_type = "text/event-stream"

    def __init__(self) -> None:
        self.answer = Answer()

    def pieces(self, event: Event) -> Iterable[Any]:
        """For an event that `answer` has just taken. `Usage` is the last."""
        raise NotImplementedError

    def whole(self) -> Any:
        raise NotImplementedError

    def failure(self, error: RoundhouseError) -> Any:
        raise NotImplementedError

    def framed(self, piece: Any) -> bytes:
        raise NotImplementedError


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
            writer.answer.add(event)
            note(http, event)
            for piece in writer.pieces(event):
                yield piece
            event = await anext(events, None)

    async def frames(first: Event) -> AsyncGenerator[bytes, None]:
        try:
            async for piece in pieces(first):
                yield writer.framed(piece)
        except Exception as error:
            yield writer.framed(writer.failure(noted(http, error)))

    async with AsyncExitStack() as resources:
        events, headers = await begin(pool, http, model, request, resources, streamed=stream)
        leased()
        first = await anext(events)  # until the engine accepts the request, a refusal can still be the answer's status
        if stream:
            return Stream(frames(first), writer.media_type, headers, resources.pop_all())
        async for _ in pieces(first):
            pass
    return reply(writer.whole(), headers)
