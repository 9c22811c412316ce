"""Puts the routes and their guards together."""

from collections.abc import Awaitable, Callable, Collection

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from roundhouse.api import llama_server, lora_scripts, pipelines, recording, scoring
from roundhouse.api.admin import config, console, datasets, evals, first_models, jobs, keys
from roundhouse.api.admin import models as admin
from roundhouse.api.admin import traffic as admin_traffic
from roundhouse.api.anthropic import routes as anthropic
from roundhouse.api.http import ignored
from roundhouse.api.http.access import FOR_INFERENCE, Access, Guard
from roundhouse.api.http.errors import error_response
from roundhouse.api.http.exchange import Exchange
from roundhouse.api.ollama import routes as ollama
from roundhouse.api.openai import audio, batches, embeddings, files, fine_tuning, images, stored_completions
from roundhouse.api.openai import routes as openai
from roundhouse.api.openai.responses import routes as responses
from roundhouse.api.paddle import hub as paddlehub
from roundhouse.api.paddle import pipeline as paddle_pipeline
from roundhouse.api.reference import routes as reference
from roundhouse.api.rwkv_runner import routes as rwkv_runner
from roundhouse.bulk.batches import Batches
from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.pool import status
from roundhouse.pool.pool import Pool
from roundhouse.traffic.service import Traffic
from roundhouse.training.queue import Queue


def create_app(
    pool: Pool,
    traffic: Traffic,
    queue: Queue,
    bulk: Batches,
    guard: Guard,
    stop: Callable[[], None],
    reread: config.Reread,
) -> FastAPI:
    app = _guarded(pool, guard, FOR_INFERENCE, console.PAGES)
    app.state.traffic = traffic
    dialects = (openai, embeddings, scoring, audio, images, paddlehub, responses, anthropic, ollama, llama_server)
    for dialect in (pipelines, *dialects):
        dialect.add_routes(app, pool)
    files.add_routes(app, pool.instance.database)
    batches.add_routes(app, bulk, pool.instance.database)
    fine_tuning.add_routes(app, queue, pool)
    jobs.add_routes(app, queue, pool)
    lora_scripts.add_routes(app, queue, pool.instance.database.home)
    admin.add_routes(app, pool, stop)
    config.add_routes(app, pool, guard, reread)
    keys.add_routes(app, pool, guard)
    first_models.add_routes(app, pool)
    datasets.add_routes(app, pool)
    evals.add_routes(app, pool, traffic.recorder)
    admin_traffic.add_routes(app, pool, traffic)
    stored_completions.add_routes(app, pool, traffic.recorder)
    console.add_routes(app)
    reference.add_routes(app, pool, guard)
    _add_metrics(app, pool)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/ready")
    async def ready(request: Request) -> Response:
        if not (reasons := status.unready(pool)):
            return JSONResponse({"status": "ready"})
        shown = {"models": reasons} if request.scope["caller"].admin else {}
        return JSONResponse({"status": "not ready", **shown}, 503)

    return app


def with_short_cut(app: FastAPI, pool: Pool) -> ASGIApp:
    """Posts to users' code pass the same guards, but not FastAPI's own layers, which take longer than a small one."""
    handler: ASGIApp = pipelines.Runner(pool)
    for kind, arguments, options in reversed(app.user_middleware):
        handler = kind(handler, *arguments, **options)

    def route(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        short = scope["method"] == "POST" and scope["path"].startswith(pipelines.PREFIXES)
        return (handler if short else app)(scope, receive, send)

    return route


def create_side_app(pool: Pool, guard: Guard, protocol: str, model: str) -> FastAPI:
    """For a port that a Paddle Serving pipeline asks for."""
    app = _guarded(pool, guard, () if protocol == "metrics" else ("/",))
    _add_metrics(app, pool) if protocol == "metrics" else paddle_pipeline.add_routes(app, pool, model)
    return app


def create_runner_app(
    pool: Pool, traffic: Traffic, guard: Guard, first: str | None, stop: Callable[[], None]
) -> FastAPI:
    app = _guarded(pool, guard, rwkv_runner.FOR_INFERENCE)
    app.state.traffic = traffic
    rwkv_runner.add_routes(app, pool, first, stop)
    return app


def _add_metrics(app: FastAPI, pool: Pool) -> None:
    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await status.exposition(pool), media_type=CONTENT_TYPE_LATEST)


def _guarded(pool: Pool, guard: Guard, for_inference: tuple[str, ...], pages: Collection[str] = ()) -> FastAPI:
    def refused(scope: Scope) -> None:
        """A name that is not one is the client's own text, and is not kept."""
        asked = scope.get("asked")
        model = pool.resolved(asked[: 2 * limits.NAME_LENGTH]).partition("@")[0] if isinstance(asked, str) else None
        pool.accounts.count(scope["facts"].get("key"), model if model in pool.names else None, 0, 0, failed=True)

    guards = [Middleware(Exchange, refused), Middleware(Access, guard, for_inference, pages)]
    if origins := guard.options.allowed_origins:
        methods, exposed = (
            ["GET", "POST", "PUT", "PATCH", "DELETE"],
            ["X-Roundhouse-Version", "X-Request-Id", ignored.HEADER, recording.HEADER],
        )
        guards.insert(0, Middleware(CORSMiddleware, origins, methods, ["*"], expose_headers=exposed))
    app = FastAPI(title="Roundhouse", openapi_url=None, middleware=guards, redirect_slashes=False)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"There is no route {request.method} {request.scope['path']:.200}."
        response = error_response(InvalidRequest(message), error.status_code, request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    return app
