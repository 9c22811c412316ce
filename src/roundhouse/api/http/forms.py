"""Reads a multipart form with one file, within a limit."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest, TooLarge
from roundhouse.core.system.files import writing_to


@asynccontextmanager
async def read_form(request: Request, limit: int) -> AsyncIterator[tuple[UploadFile, FormData]]:
    too_large, received = TooLarge(f"The upload is over the limit of {limit} bytes.", "file"), 0
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large

    async def receive() -> Message:
        nonlocal received
        try:
            message = await asyncio.wait_for(request.receive(), limits.BODY_SECONDS)
        except TimeoutError:
            raise InvalidRequest(f"Nothing of the upload arrived for {limits.BODY_SECONDS} seconds.") from None
        if (received := received + len(message.get("body", b""))) > limit:
            raise too_large
        return message

    try:
        with writing_to(Path(tempfile.gettempdir())):
            form = await Request(request.scope, receive).form(max_files=1, max_fields=64)
        try:
            if not isinstance(file := form.get("file"), UploadFile):
                raise InvalidRequest("Send the file as multipart/form-data, in the field 'file'.", "file")
            yield file, form
        finally:
            await form.close()
    except HTTPException as error:
        raise InvalidRequest(f"The form cannot be read: {error.detail}") from None
