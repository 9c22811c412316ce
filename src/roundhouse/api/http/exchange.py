"""What happens around every request: an id, one log line, errors made fit to show, and cancelling on a hang-up."""

import asyncio
import random
import re
import time
from collections.abc import Callable

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from roundhouse.api.http.errors import error_response
from roundhouse.api.http.ignored import Reporter, collect
from roundhouse.core.errors import fit_to_show, let_go
from roundhouse.core.system import logs

_HUNG_UP = 499  # as nginx logs it
_POLLED = (
    "/health",
    "/ready",
    "/metrics",
    "/admin/models",
    "/admin/jobs",
    "/admin/pipelines",
    "/admin/runs",
    "/admin/split/",
    "/admin/history/",
    "/admin/keys",
    "/admin/usage",
    "/console/",
)
_BRIEF = 0.05  # seconds within which most small requests end, and so need no task to watch for a hang-up
_POLICY = b"default-src 'none'; frame-ancestors 'none'"  # unless a page puts its own in the scope


class Exchange:
    """`refused` is told of a request for inference that failed before it reached a model."""

    def __init__(self, app: ASGIApp, refused: Callable[[Scope], None]) -> None:
        self._refused = refused
        self._app, self._log, self._reporter = app, logs.Requests(), Reporter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The first of each name, for the guards too: Starlette's own headers raise and catch for each that is absent.
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in reversed(scope["headers"])}
        scope["named_headers"], given = headers, headers.get("x-request-id")
        logs.trace_parent.set(headers.get("traceparent", "")[:200])
        identity = given if given and re.fullmatch(r"[A-Za-z0-9._-]{1,64}", given) else random.randbytes(8).hex()
        logs.request_id.set(identity)
        facts = scope["facts"] = {"method": scope["method"], "path": scope["path"][:300]}  # routes add to these
        began, status, complete, ignored = time.monotonic(), None, False, collect()
        watcher: asyncio.Task[None] | asyncio.TimerHandle | None = None
        patience = asyncio.timeout(None)

        async def watch() -> None:
            await receive()  # after the body, the only message left is the disconnect
            if not complete:
                patience.reschedule(0)

        def begin_watching() -> None:
            nonlocal watcher
            watcher = asyncio.create_task(watch())

        async def receiving() -> Message:
            nonlocal watcher
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                watcher = asyncio.get_running_loop().call_later(_BRIEF, begin_watching)
            return message

        async def sending(message: Message) -> None:
            nonlocal status, complete
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", identity.encode()),
                    (b"x-content-type-options", b"nosniff"),
                    (b"content-security-policy", scope.get("policy", _POLICY)),
                    *([self._reporter.header(ignored, facts["path"])] if ignored else ()),
                ]
            else:
                complete = not message.get("more_body")
            await send(message)

        try:
            async with patience:
                try:
                    await self._app(scope, receiving, sending)
                finally:
                    if watcher:
                        watcher.cancel()
        except Exception as error:
            if patience.expired() or isinstance(error, ClientDisconnect):
                status = _HUNG_UP
            else:
                shown = fit_to_show(error)
                facts["error"] = shown.code
                if status is None:
                    await error_response(shown, None, scope["path"])(scope, receive, sending)
            let_go(error)
        finally:
            if (
                "model" not in facts
                and scope.get("is_inference")
                and status != _HUNG_UP
                and ("error" in facts or (status or 0) >= 400)
            ):
                self._refused(scope)
            if not (scope["method"] == "GET" and scope["path"].startswith(_POLLED) and status in (200, 304, 503)):
                seconds = round(time.monotonic() - began, 3)
                self._log.add({"request_id": identity, **facts, "status": status, "seconds": seconds})
