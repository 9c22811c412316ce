"""`/docs` and `/openapi.json`."""

import asyncio
from contextlib import suppress

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from roundhouse.api.admin import console
from roundhouse.api.http.access import Guard
from roundhouse.api.reference.description import with_inputs
from roundhouse.core.errors import RoundhouseError
from roundhouse.pool.pool import Pool


def add_routes(app: FastAPI, pool: Pool, guard: Guard) -> None:
    @app.get("/docs", include_in_schema=False)
    async def page(request: Request) -> Response:
        return await console.serve(request, "reference.html")

    @app.get("/openapi.json", include_in_schema=False)
    async def description(request: Request) -> Response:
        """Anyone may read it, but sees only the names that their key may ask."""
        scope, inputs = request.scope, {}
        with suppress(RoundhouseError):
            caller = guard.admit(scope["named_headers"], scope["scheme"], scope["facts"], inference=True)
            for name in pool.visible(caller):
                info = (version := pool.current(name)) and pool.fleet.deployment(version.spec).info
                if info and info.details.get("input"):
                    inputs[f"/{info.engine}s/{name}"] = info.details["input"]
        return JSONResponse(await asyncio.to_thread(with_inputs, inputs))
