"""`/v1/files`."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.types import Message

from roundhouse.api.openai.pages import page
from roundhouse.core import limits
from roundhouse.core.checks import check_keys
from roundhouse.core.errors import InvalidRequest, TooLarge
from roundhouse.store import uploads
from roundhouse.store.database import Database


def add_routes(app: FastAPI, database: Database) -> None:
    @app.post("/v1/files")
    async def upload(request: Request) -> Response:
        too_large, received = TooLarge(f"The upload is over the limit of {limits.DATASET_BYTES} bytes.", "file"), 0
        if int(request.headers.get("content-length", 0)) > limits.DATASET_BYTES:
            raise too_large

        async def receive() -> Message:
            nonlocal received
            message = await request.receive()
            if (received := received + len(message.get("body", b""))) > limits.DATASET_BYTES:
                raise too_large
            return message

        try:
            async with Request(request.scope, receive).form(max_files=1, max_fields=8) as form:
                check_keys("", form, ["file", "purpose"])
                if not isinstance(file := form.get("file"), UploadFile):
                    raise InvalidRequest("Send the file as multipart/form-data, in the field 'file'.", "file")
                if form.get("purpose") != "fine-tune":
                    raise InvalidRequest("purpose must be 'fine-tune'.", "purpose")
                name = (file.filename or "upload").encode(errors="replace").decode()[-255:]
                return JSONResponse(_file(await asyncio.to_thread(uploads.add, database, file.file, name, "fine-tune")))
        except HTTPException as error:
            raise InvalidRequest(f"The form cannot be read: {error.detail}") from None

    @app.get("/v1/files")
    async def listing(request: Request) -> Response:
        purpose, step = request.query_params.get("purpose"), -1 if request.query_params.get("order") == "asc" else 1
        return page(
            request, [_file(each) for each in uploads.read(database)[::step] if purpose in (None, each.purpose)], 10_000
        )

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
        uploads.remove(database, uploads.find(database, identity))
        return JSONResponse({"id": identity, "object": "file", "deleted": True})


def _file(upload: uploads.Upload) -> dict[str, Any]:
    facts = {"id": upload.id, "filename": upload.filename, "purpose": upload.purpose, "bytes": upload.bytes}
    return facts | {"object": "file", "created_at": upload.created, "status": "processed"}
