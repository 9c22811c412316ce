"""`/v1/files`."""

import asyncio
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from roundhouse.api.http.body import Body, validate
from roundhouse.api.http.forms import read_form
from roundhouse.api.openai.pages import Pages
from roundhouse.core import limits
from roundhouse.store import uploads
from roundhouse.store.database import Database


class UploadForm(Body):
    purpose: Literal["fine-tune", "batch"]


def add_routes(app: FastAPI, database: Database) -> None:
    pages = Pages()

    @app.post("/v1/files")
    async def upload(request: Request) -> Response:
        async with read_form(request, limits.DATASET_BYTES) as (file, form):
            purpose = validate(UploadForm, {key: value for key, value in form.items() if key != "file"}).purpose
            name = (file.filename or "upload").encode(errors="replace").decode()[-255:]
            return JSONResponse(_file(await asyncio.to_thread(uploads.add, database, file.file, name, purpose)))

    @app.get("/v1/files")
    async def listing(request: Request) -> Response:
        purpose, files = request.query_params.get("purpose"), list(map(_file, reversed(uploads.read(database))))
        return pages.page(request, files, 10_000, lambda file: purpose in (None, file["purpose"]))

    @app.get("/v1/files/{identity}")
    async def retrieve(identity: str) -> Response:
        return JSONResponse(_file(uploads.find(database, identity)))

    @app.get("/v1/files/{identity}/content")
    async def content(identity: str) -> Response:
        return FileResponse(
            uploads.path_of(database, uploads.find(database, identity).id), media_type="application/octet-stream"
        )

    @app.delete("/v1/files/{identity}")
    async def delete(identity: str) -> Response:
        pages.remember(each.id for each in reversed(uploads.read(database)))
        uploads.remove(database, uploads.find(database, identity))
        return JSONResponse({"id": identity, "object": "file", "deleted": True})


def _file(upload: uploads.Upload) -> dict[str, Any]:
    facts = {"id": upload.id, "filename": upload.filename, "purpose": upload.purpose, "bytes": upload.bytes}
    return facts | {"object": "file", "created_at": upload.created, "status": "processed"}
