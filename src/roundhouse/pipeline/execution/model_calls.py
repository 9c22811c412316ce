"""What one request asks of served models, and the tokens that this takes."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from roundhouse.core import limits
from roundhouse.core.callers import answering
from roundhouse.core.calls.pieces import as_named, joined
from roundhouse.core.engine import Host
from roundhouse.core.errors import (
    Forbidden,
    InvalidRequest,
    ModelError,
    NotFound,
    OpFailed,
    Overloaded,
    QuotaSpent,
    RoundhouseError,
    Unavailable,
)
from roundhouse.core.events import Accepted, Finish, Piece, Result, Usage
from roundhouse.core.tasks import Call
from roundhouse.engines.user_values import from_wire, to_wire
from roundhouse.pipeline.context import Values
from roundhouse.pipeline.ops import ModelOp, Op
from roundhouse.pipeline.values import checked

Answer = AsyncGenerator[Piece | Result, None]

_AHEAD = 16  # pieces that a model may be ahead of the op that reads it
_OF_MODELS = (
    (QuotaSpent, "insufficient_quota"),
    ((Unavailable, Overloaded), "model_unavailable"),
    ((NotFound, ModelError), "model_error"),
    (Forbidden, "forbidden"),
    (InvalidRequest, "model_refused"),
    (RoundhouseError, "model_failed"),
)
_OF_CODE = {  # of a module or of another pipeline
    **dict.fromkeys(["worker_died", "model_unavailable"], "model_unavailable"),
    **dict.fromkeys(["invalid_request", "model_refused"], "model_refused"),
    **{code: code for code in ("forbidden", "not_found", "insufficient_quota")},
}
_SUMMED = [name for name in Usage.__match_args__ if name.endswith("_tokens")]


@dataclass
class _Tally:
    """Until a call's own usage comes, and if it is broken off, each piece counts as a token."""

    usage: Usage
    counts_pieces: bool = False


class ModelCalls:
    """`defaults` are for every language model, and `settings` for one that is the `last` op. Both are a chat's."""

    def __init__(
        self, host: Host, last: Op, defaults: Mapping[str, Any] | None, settings: Mapping[str, Any] = {}
    ) -> None:
        self._host, self._last, self._defaults, self._settings = host, last, defaults, settings
        self._tallies: list[_Tally] = []
        self.finish: Finish | None = None  # of the last op's latest answer, unless the op's own options ended that

    @property
    def usage(self) -> Usage | None:
        if not self._tallies:
            return None
        sums = {name: sum(getattr(each.usage, name) for each in self._tallies) for name in _SUMMED}
        return Usage(**sums) if any(sums.values()) else None

    @property
    def generated(self) -> bool:
        return any(each.usage.completion_tokens for each in self._tallies)

    async def whole(self, op: Op, model: str, values: Mapping[str, Any]) -> Values:
        events = [event async for event in self.answer(op, model, values)]
        return events[0].value if events and isinstance(events[0], Result) else joined(each.value for each in events)

    async def answer(self, op: Op, model: str, values: Mapping[str, Any]) -> Answer:
        is_reply = op is self._last and isinstance(op, ModelOp) and not op.map
        request = self._request(op, model, {**self._settings, **values} if is_reply else values)
        self._tallies.append(tally := _Tally(Usage(0, 0, 0, 0)))
        try:
            async with aclosing(self._host.call(model, request)) as events:
                async for event in events:
                    if isinstance(event, Piece | Result):
                        value = as_named(from_wire(event.value), streamed=isinstance(event, Piece))
                        if tally.counts_pieces and value["text"]:
                            tally.usage = replace(tally.usage, completion_tokens=tally.usage.completion_tokens + 1)
                        yield type(event)(value)
                    elif isinstance(event, Accepted):
                        tally.usage, tally.counts_pieces = Usage(event.prompt_tokens, 0, 0, 0), True
                    elif isinstance(event, Usage):
                        tally.usage = event
                    elif isinstance(event, Finish) and op is self._last:
                        own = "max_tokens" if event.reason == "length" else "stop"
                        is_callers = values.get(own) in (None, (self._defaults or {}).get(own))
                        self.finish = event if is_reply or is_callers else None
        except RoundhouseError as error:
            code = next(code for kind, code in _OF_MODELS if isinstance(error, kind))
            raise OpFailed.of("", _OF_CODE.get(error.details.get("code", ""), code), f"{model}: {error}") from None

    def _request(self, op: Op, model: str, values: Mapping[str, Any]) -> Call:
        """An op that batches works for several requests, so it takes the options and the deadline of none."""
        alone, info = op.batch_size == 1, answering.get()
        left = max(0, info.deadline - time.time()) + 0.1 if alone and info and info.deadline else None
        try:
            arguments, fixed = to_wire(checked(values)), to_wire(op.arguments) if isinstance(op, ModelOp) else {}
        except TypeError as error:
            raise OpFailed.of("", "type_error", f"{model} cannot be sent these values. {error}") from None
        left = left and min(left, limits.SECONDS)
        return Call(arguments, fixed=fixed, max_time=left, defaults=self._defaults if alone else None)


async def first_or_all(events: Answer) -> Any:
    """A model's one result, or a generator of its pieces."""

    async def pieces() -> AsyncGenerator[Values, None]:
        async with aclosing(events):
            if first:
                yield first.value
            async for event in events:
                yield event.value

    if not isinstance(first := await anext(events, None), Result):
        return pieces()
    async for _ in events:
        pass
    return first.value


class Reading:
    """An answer that an op reads from another thread. Cancelling its `task` stops the model."""

    def __init__(self, events: Answer) -> None:
        self._pieces = asyncio.Queue[Values | Exception | None](_AHEAD)
        self.task = asyncio.create_task(self._fetch(events))

    async def _fetch(self, events: Answer) -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    await self._pieces.put(event.value)
            await self._pieces.put(None)
        except Exception as error:
            await self._pieces.put(error)

    async def read(self) -> Values | None:
        if isinstance(piece := await self._pieces.get(), Exception):
            raise piece
        return piece
