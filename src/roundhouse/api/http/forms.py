"""Reads a multipart form with one file, within a limit."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from roundhouse.core.errors import InvalidRequest, TooLarge


@asynccontextmanager
async def read_form(request: Request, limit: int) -> AsyncIterator[tuple[UploadFile, FormData]]:
    too_large, received = TooLarge(f"The upload is over the limit of {limit} bytes.", "file"), 0
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        if (received := received + len(message.get("body", b""))) > limit:
            raise too_large
        return message

    try:
        async with Request(request.scope, receive).form(max_files=1, max_fields=64) as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise InvalidRequest("Send the file as multipart/form-data, in the field 'file'.", "file")
            yield file, form
    except HTTPException as error:
        raise InvalidRequest(f"The form cannot be read: {error.detail}") from None
