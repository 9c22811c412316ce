"""Puts many requests to one version, as bulk work, by the engine that serves it."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from roundhouse.core import callers
from roundhouse.core.callers import RequestInfo
from roundhouse.core.errors import Overloaded, RoundhouseError, Unavailable
from roundhouse.core.events import Delta, Event, Finish, Scored, ToolCall, Usage
from roundhouse.core.examples import Example, conversation_of
from roundhouse.core.messages import FunctionCall
from roundhouse.core.requests import Generate, Request, Score
from roundhouse.core.spec import CODE_ENGINES, ModelSpec
from roundhouse.pool.replicas.fleet import Fleet
from roundhouse.pool.replicas.tickets import Lease, Ticket
from roundhouse.pool.settings import Settings

T = TypeVar("T")

_AT_ONCE = 16
_DEATHS = 3  # of its workers, after which the work fails
_PAUSES = (1, 2, 4, 8, 16, 32)  # seconds, after a server has said that it is too busy
_REASONING_TOKENS = 1024  # that a model which thinks has beside its answer


@dataclass(frozen=True)
class Answer:
    text: str = ""
    calls: Sequence[FunctionCall] = ()
    cut: bool = False
    tokens: int = 0
    seconds: float = 0
    error: str | None = None

    @classmethod
    def recorded(cls, found: Mapping[str, Any]) -> "Answer":
        [message] = conversation_of([found["message"]])
        return cls(message.text, message.tool_calls, False, found["tokens"], found["seconds"], found.get("error"))

    @property
    def turn(self) -> dict[str, Any]:
        calls = [
            {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": each.arguments}}
            for each in self.calls
        ]
        return {"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {})


@dataclass
class Contestant:
    fleet: Fleet
    name: str
    spec: ModelSpec
    settings: Settings = field(default_factory=Settings)
    as_asked: bool = False  # a model that thinks gets no room for that beyond a request's own
    advance: Callable[[], None] = lambda: None  # after each request
    seconds: float = 0  # that it has spent on them, once loaded

    async def answers(self, requests: Sequence[Generate]) -> list[Answer]:
        return await self._each(requests, self._answer)

    async def losses(self, examples: Sequence[Example]) -> list[Scored | None]:
        """None for one that does not fit its context or its template. Only the text engine has any."""
        return await self._each(examples, self._loss) if self.spec.engine == "text" else [None] * len(examples)

    async def _answer(self, lease: Lease, request: Generate) -> Answer:
        request, began = self.spec.applied_to(self.settings.apply(request)), time.monotonic()
        is_told = request.thinking_budget is not None or request.template_options.get("enable_thinking") is False
        may_think = not (is_told or self.as_asked)
        if may_think and request.max_tokens and lease.deployment.info and "thinking" in lease.deployment.info.abilities:
            request = replace(
                request, max_tokens=request.max_tokens + _REASONING_TOKENS, thinking_budget=_REASONING_TOKENS
            )
        events = await _events(lease, replace(request, adapter=lease.adapter))
        if isinstance(events, str):
            return Answer(error=events)
        return Answer(
            "".join(each.text for each in events if isinstance(each, Delta)),
            [FunctionCall(each.id, each.name, each.arguments) for each in events if isinstance(each, ToolCall)],
            any(isinstance(each, Finish) and each.reason == "length" for each in events),
            sum(each.completion_tokens for each in events if isinstance(each, Usage)),
            time.monotonic() - began,
        )

    async def _loss(self, lease: Lease, example: Example) -> Scored | None:
        events = await _events(lease, Score(self.spec.as_served(example), lease.adapter))
        return next((each for each in events if isinstance(each, Scored)), None)

    async def _each(self, items: Sequence[Any], ask: Callable[[Lease, Any], Awaitable[T]]) -> list[T]:
        """Gives the lease back whenever another model waits for the memory, and takes a new one if a worker dies."""
        results, deaths = dict[int, T](), 0

        async def work(lease: Lease, left: deque[int]) -> None:
            while left:
                index = left.popleft()
                results[index] = await ask(lease, items[index])
                self.advance()
                if lease.deployment.yielding or lease.replica.retiring:
                    return

        while left := deque(index for index in range(len(items)) if index not in results):
            try:
                async with self.fleet.lease(Ticket(self.name, lambda: self.spec, bulk=True, swap=True)) as lease:
                    began = time.monotonic()
                    outcomes = await asyncio.gather(
                        *(work(lease, left) for _ in range(_AT_ONCE)), return_exceptions=True
                    )
                    self.seconds += time.monotonic() - began
                for error in filter(None, outcomes):
                    raise error
            except Unavailable:
                if (deaths := deaths + 1) == _DEATHS:
                    raise
        return [results[index] for index in range(len(items))]


async def _events(lease: Lease, request: Request) -> list[Event] | str:
    """Or why it was refused."""
    assert lease.replica.worker
    info = RequestInfo("", callers.current.get().key, None, {}, None) if lease.spec.engine in CODE_ENGINES else None
    for pause in (*_PAUSES, None):
        try:
            return [event async for event in lease.replica.worker.run(request, info=info)]
        except Unavailable:
            raise
        except RoundhouseError as error:
            if pause is None or not isinstance(error, Overloaded):
                return error.message
            await asyncio.sleep(pause)
    raise AssertionError
