"""`POST /admin/datasets/preview`: how an uploaded file would be read for training."""

import asyncio
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import Field

from roundhouse.api.http.body import AdminBody, read_json, validate
from roundhouse.core import limits
from roundhouse.core.checks import check_list, check_path, check_whole
from roundhouse.core.errors import InvalidRequest, Unavailable
from roundhouse.core.system.child import run_module
from roundhouse.pool.pool import Pool
from roundhouse.store import uploads
from roundhouse.training.data.sources import DataFile, files_of
from roundhouse.training.options import Options

_MOST_SHOWN = 100
_SECONDS = 600


class Preview(AdminBody):
    file: str  # an upload's id
    base: str | None = None  # a served name, whose tokenizer finds the examples that are too long
    count: int = 5
    needs_answers: bool = True  # an eval takes prompts alone
    options: dict[str, Any] = Field(default_factory=dict)


def add_routes(app: FastAPI, pool: Pool) -> None:
    database, turn = pool.instance.database, asyncio.Lock()

    @app.post("/admin/datasets/preview")
    async def preview(request: Request) -> Response:
        body = validate(Preview, await read_json(request))
        check_whole("count", body.count, 0, _MOST_SHOWN)
        Options.read(body.options)
        upload, spec = uploads.find(database, body.file, "file"), None
        if body.base is not None:
            serving = pool.find(body.base).serving
            if not serving or serving[0].spec.engine != "text":
                raise InvalidRequest(f"{body.base} is not served by the text engine.", "base")
            spec = asdict(serving[0].spec)
        order = {"path": str(uploads.path_of(database, upload.id)), "label": upload.filename, "spec": spec}
        order |= {"home": str(database.home.path)}
        async with turn:
            report = await read_with("preview", order | body.model_dump(include={"count", "options", "needs_answers"}))
        return Response(report, media_type="application/json")


async def data_files(field: str, given: str | list[str], splits: Sequence[str]) -> list[DataFile]:
    check_list(field, sources := [given] if isinstance(given, str) else given, 1, limits.DATASET_FILES)
    for source in sources:
        check_path(field, source)
    return await asyncio.to_thread(files_of, sources, splits)


async def read_with(module: str, order: dict[str, Any]) -> bytes:
    """In a process of its own: a large file takes much time and memory, and the server imports no tokenizer."""
    try:
        ended = await run_module([f"roundhouse.training.data.{module}"], _SECONDS, json.dumps(order).encode())
    except TimeoutError:
        raise InvalidRequest(f"Reading the file took over {_SECONDS} seconds. Give a part of it.", "file") from None
    if ended.returncode:
        logging.getLogger(__name__).error("Reading a file failed: %s", ended.stderr[-4000:].decode(errors="replace"))
        raise Unavailable(f"The process that read the file ended with status {ended.returncode}.")
    return ended.stdout.splitlines()[-1]
