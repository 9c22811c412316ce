"""The ports of a Paddle Serving pipeline. Its worker reads and writes the messages, since its ops may override how."""

import logging
import time
from contextlib import aclosing
from typing import Any, cast

from fastapi import FastAPI, Request, Response

from roundhouse.api.dispatch import ask, noted, reply
from roundhouse.api.http.access import Guard
from roundhouse.api.http.body import read_bytes
from roundhouse.api.http.errors import status_of
from roundhouse.core import limits
from roundhouse.core.errors import RoundhouseError, fit_to_show
from roundhouse.core.events import Result
from roundhouse.core.tasks import Call
from roundhouse.pool.pool import Pool

log = logging.getLogger(__name__)

_SERVICE = "baidu.paddle_serving.pipeline_serving.PipelineService"
_CODES = {400: 5000, 404: 3002, 413: 5000, 429: 3001, 503: 3001}
_GRPC = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 429: "RESOURCE_EXHAUSTED"}


def add_routes(app: FastAPI, pool: Pool, model: str) -> None:
    @app.post("/{name}/{method}")
    async def predict(name: str, method: str, request: Request) -> Response:
        try:
            message = {"json": await read_bytes(request, limits.RESULT_BYTES), "name": name, "method": method}
            [result], headers = await ask(pool, request, model, Call(message, dialect="paddle"))
        except RoundhouseError as error:
            status = status_of(noted(request, error))
            return reply(
                {"err_no": _CODES.get(status, 10000), "err_msg": error.message, "key": [], "value": [], "tensors": []},
                None,
                status,
            )
        return Response(result.value, headers=headers, media_type="application/json")


async def serve_grpc(pool: Pool, model: str, guard: Guard, address: str, tls: tuple[bytes, bytes] | None) -> Any:
    """A started `grpc.aio.Server`. A call that is cancelled, or whose deadline passes, cancels its graph."""
    import grpc

    async def inference(message: bytes, context: Any) -> bytes:
        began, facts = time.monotonic(), {"method": "gRPC", "status": 200}
        try:
            headers = {key: value for key, value in context.invocation_metadata() if isinstance(value, str)}
            caller = guard.admit(headers, "http", facts, inference=True)
            async with (
                pool.run(model, Call({"proto": message}, dialect="paddle"), caller=caller, facts=facts) as (
                    version,
                    events,
                ),
                aclosing(events),
            ):
                context.set_trailing_metadata([("x-roundhouse-version", version)])
                [result] = [event.value async for event in events if isinstance(event, Result)]
            return bytes(result)
        except Exception as error:
            facts["status"] = status = status_of(shown := fit_to_show(error))
            if "model" not in facts:
                pool.accounts.count(cast(str | None, facts.get("key")), model, 0, 0, failed=True)
            await context.abort(
                grpc.StatusCode[_GRPC.get(status, "UNAVAILABLE" if status in (404, 503) else "INTERNAL")], shown.message
            )
            raise
        finally:
            log.info("Request", extra=facts | {"seconds": round(time.monotonic() - began, 3)})

    handler = grpc.method_handlers_generic_handler(
        _SERVICE, {"inference": grpc.unary_unary_rpc_method_handler(inference)}
    )
    server = grpc.aio.server(handlers=[handler], options=[*limits.GRPC_OPTIONS, ("grpc.so_reuseport", 0)])
    server.add_secure_port(address, grpc.ssl_server_credentials([tls])) if tls else server.add_insecure_port(address)
    await server.start()
    return server
