"""`/docs` and `/openapi.json`."""

import asyncio

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from roundhouse.api.admin import console
from roundhouse.api.reference.description import describe


def add_routes(app: FastAPI) -> None:
    @app.get("/docs", include_in_schema=False)
    async def page(request: Request) -> Response:
        return await console.serve(request, "reference.html")

    @app.get("/openapi.json", include_in_schema=False)
    async def description() -> Response:
        return JSONResponse(await asyncio.to_thread(describe))
