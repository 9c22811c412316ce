"""Puts a request to a model, for any dialect, and writes JSON back."""

import base64
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from roundhouse.api.http.ignored import heed, ignore
from roundhouse.core import limits
from roundhouse.core.callers import ABOUT_CALLER
from roundhouse.core.engine import Events
from roundhouse.core.errors import CodeFailed, RoundhouseError, fit_to_show
from roundhouse.core.events import Accepted, Event, Finish, Piece, Result, Usage
from roundhouse.core.formats.arrays import Array
from roundhouse.core.messages import without_billing_line
from roundhouse.core.requests import Generate, Question
from roundhouse.core.spec import CODE_ENGINES
from roundhouse.pool.pool import Pool

Json = dict[str, Any]
Headers = dict[str, str]


async def begin(
    pool: Pool, http: Request, model: str, request: Question, resources: AsyncExitStack, *, streamed: bool = False
) -> tuple[Events, Headers]:
    """The events, which last as long as `resources`, and the headers for their answer."""
    facts, model = http.scope["facts"], pool.resolved(model)
    if (
        isinstance(request, Generate)
        and request.messages
        and (kept := without_billing_line(request.messages)) is not request.messages
    ):
        request = replace(request, messages=kept)
    running = pool.run(model, request, caller=http.scope["caller"], streamed=streamed, facts=facts)
    facts["version"], events = await resources.enter_async_context(running)
    if http.scope["caller"].metadata is not None and (now := pool.current(model)) and now.spec.engine in CODE_ENGINES:
        heed(*ABOUT_CALLER)
    return events, {"X-Roundhouse-Version": facts["version"]}


async def ask(pool: Pool, http: Request, model: str, request: Question) -> tuple[list[Any], Headers]:
    """All of the events."""
    async with AsyncExitStack() as resources:
        events, headers = await begin(pool, http, model, request, resources)
        received = [event async for event in events]
    for event in received[-1:]:
        note(http, event)
    return received, headers


async def gather(events: Events) -> tuple[Result | None, list[Any]]:
    """A call's one result, or else the pieces of its stream as JSON data."""
    result, pieces, size = None, list[Any](), 0
    async for event in events:
        if isinstance(event, Result):
            result = event
        elif isinstance(event, Piece):
            pieces.append(plain(event.value))
            if (size := size + 256 + len(dump(pieces[-1]))) > limits.RESULT_BYTES:
                raise CodeFailed(f"The results are over {limits.RESULT_BYTES} bytes. Ask for them as a stream.")
    return result, pieces


async def stream_values(
    http: Request,
    event: Event | None,
    events: Events,
    wrap: Callable[[Any], object],
    failure: Callable[[RoundhouseError], object],
) -> AsyncGenerator[bytes, None]:
    """A call's values as server-sent events, from the `event` that has already come."""
    try:
        while event:
            if isinstance(event, Piece | Result):
                yield server_event(wrap(plain(event.value)))
            event = await anext(events, None)
    except Exception as error:
        yield server_event(failure(noted(http, error)))
    yield b"data: [DONE]\n\n"


def note(http: Request, event: Event) -> None:
    """Put a request's usage in its log line, and report what its engine ignored."""
    if isinstance(event, Accepted):
        ignore(*event.ignored)
    elif isinstance(event, Usage):
        http.scope["facts"].update({name: getattr(event, name) for name in event.__match_args__ if "tokens" in name})


def noted(http: Request, error: Exception) -> RoundhouseError:
    """The error as it may be shown, for one that a route answers itself. Its code goes in the request's log line."""
    http.scope["facts"]["error"] = (shown := fit_to_show(error)).code
    return shown


def dump(data: object, *, ascii_only: bool = False) -> bytes:
    """JSON has no NaN, which becomes null."""
    return to_json(data, inf_nan_mode="null", ensure_ascii=ascii_only)


def plain(value: Any) -> Any:
    """A value of a user's code as JSON data: arrays as lists, and bytes in base64."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [plain(each) for each in value]
    if isinstance(value, Array):
        return value.tolist()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def extra_of(finish: Finish) -> Json:
    """The field for what a pipeline gave beside its text, which has one name in every dialect."""
    return {"extra": plain(finish.extra)} if finish.extra else {}


def reply(data: object, headers: Mapping[str, str] | None = None, status: int = 200) -> Response:
    return Response(dump(data), status, headers, "application/json")


def server_event(data: object) -> bytes:
    """In ASCII, since some clients also end a line at Unicode's other line breaks."""
    return b"data: " + dump(data, ascii_only=True) + b"\n\n"


def named_event(data: Json) -> bytes:
    return b"event: %s\n%s" % (data["type"].encode(), server_event(data))


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
