"""`/v1/files`."""

import asyncio
import re
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from pydantic import Field
from starlette.datastructures import FormData

from roundhouse.api.http.body import Body, parse_json, validate
from roundhouse.api.http.forms import read_form
from roundhouse.api.openai.pages import Pages
from roundhouse.core import limits
from roundhouse.core.checks import check_whole
from roundhouse.store import uploads
from roundhouse.store.database import Database


class UploadForm(Body):
    purpose: Literal["fine-tune", "batch"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    seconds: str | None = Field(None, alias="expires_after[seconds]")


class Expiry(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Field(ge=1, le=limits.UPLOAD_SECONDS)]


def _seconds(form: FormData, given: UploadForm) -> int | None:
    """The SDKs send each key as a field of its own, and people write one field of JSON."""
    if isinstance(text := form.get("expires_after"), str) and text:
        return validate(Expiry, parse_json(text.encode())).seconds
    seconds = given.seconds and (int(given.seconds) if re.fullmatch(r"\d{1,18}", given.seconds) else given.seconds)
    check_whole(
        "expires_after[seconds]", seconds, 1, limits.UPLOAD_SECONDS, required="anchor" in given.model_fields_set
    )
    return int(seconds) if seconds else None


def add_routes(app: FastAPI, database: Database) -> None:
    pages = Pages()

    @app.post("/v1/files")
    async def upload(request: Request) -> Response:
        async with read_form(request, limits.DATASET_BYTES) as (file, form):
            given = validate(UploadForm, {key: form[key] for key in form if key not in ("file", "expires_after")})
            name = (file.filename or "upload").encode(errors="replace").decode()[-255:]
            adding = partial(uploads.add, database, file.file, name, given.purpose, seconds=_seconds(form, given))
            return JSONResponse(_file(await asyncio.to_thread(adding)))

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
        await database.write(uploads.remove, database, uploads.find(database, identity))
        return JSONResponse({"id": identity, "object": "file", "deleted": True})


def _file(upload: uploads.Upload) -> dict[str, Any]:
    facts = {"id": upload.id, "filename": upload.filename, "purpose": upload.purpose, "bytes": upload.bytes}
    return facts | {"object": "file", "created_at": upload.created, "expires_at": upload.expires, "status": "processed"}
