"""The admin routes for training jobs, which the commands use."""

import asyncio
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from pydantic import Field

from roundhouse.api.admin.datasets import data_files
from roundhouse.api.admin.following import follow
from roundhouse.api.admin.models import Expecting
from roundhouse.api.http.body import AdminBody, read_json, validate
from roundhouse.core.checks import check_text
from roundhouse.core.errors import InvalidRequest, NotFound
from roundhouse.pool.pool import Pool
from roundhouse.store.files.holds import Hold
from roundhouse.training.jobs import Job
from roundhouse.training.kinds.kind import Draft, new_id
from roundhouse.training.queue import Queue


class Submission(AdminBody):
    base: str
    data: str | list[str] | None = None  # paths on the server, or datasets' ids on Hugging Face
    traffic: str | None = Field(default=None, alias="from")  # a name, whose recorded conversations are learned
    validation: str | None = None
    keep: str | None = None  # "none" makes the name forget its own
    name: str
    options: dict[str, Any] = Field(default_factory=dict)


class KohyaSubmission(AdminBody):
    config: dict[str, Any]
    folder: str = ""  # on the server, where its relative paths start


class Promotion(Expecting):
    split: float | None = None


def add_routes(app: FastAPI, queue: Queue, pool: Pool) -> None:
    def describe(job: Job) -> dict[str, Any]:
        return asdict(job) | {"base": job.base.version, "folder": str(queue.store.folder(job))}

    async def draft(given: dict[str, Any], hold: Hold) -> Draft:
        if "config" in given:
            kohya = validate(KohyaSubmission, given)
            check_text("folder", kohya.folder)
            return await queue.draft_kohya(kohya.config, Path.cwd() / kohya.folder, new_id(), hold)
        body = validate(Submission, given)
        check_text("base", body.base)
        if body.data is None and not body.traffic:
            raise InvalidRequest("data or from is required.", "data")
        data = {} if body.data is None else {"training": await data_files("data", body.data, ["train"])}
        if body.validation is not None:
            data["validation"] = await data_files("validation", body.validation, ["validation", "test"])
        if body.keep is not None:
            data["keep"] = [] if body.keep == "none" else await data_files("keep", body.keep, ["test", "train"])
        return await queue.text.draft(body.base, body.name, data, body.options, {}, hold, body.traffic)

    @app.post("/admin/jobs")
    async def submit(request: Request) -> Response:
        given = await read_json(request)

        async def submitted() -> dict[str, Any]:
            return describe(await queue.submit(partial(draft, given)))

        return await follow(
            request, submitted(), lambda: "Taking in the job's data", lambda: pool.progress, goes_on=False
        )

    @app.get("/admin/jobs")
    async def listing() -> Response:
        return JSONResponse({"jobs": [describe(job) for job in queue.jobs.values()]})

    @app.get("/admin/jobs/{job}")
    async def show(job: str, request: Request) -> Response:
        after = request.query_params.get("after", "")
        events = queue.store.events(queue.find(job), int(after) if after.isdecimal() and len(after) < 18 else 0)
        return JSONResponse(describe(queue.find(job)) | {"events": events})

    @app.get("/admin/jobs/{job}/records")
    async def records(job: str) -> Response:
        path = queue.store.folder(queue.find(job)) / "records.json"
        return FileResponse(path, media_type="application/json") if path.is_file() else JSONResponse([])

    @app.get("/admin/jobs/{job}/samples/{name}")
    async def sample(job: str, name: str) -> Response:
        path = queue.store.folder(queue.find(job)) / "samples" / name
        if not (any(each["name"] == name for each in queue.find(job).samples) and path.is_file()):
            raise NotFound(f"The job has no sample {name!r:.80}.", "name")
        return FileResponse(path, media_type="image/png")

    @app.post("/admin/jobs/{job}/cancel")
    async def cancel(job: str) -> Response:
        await queue.cancel(queue.find(job))
        return JSONResponse(describe(queue.find(job)))

    @app.post("/admin/jobs/{job}/promote")
    async def promote(job: str, request: Request) -> Response:
        asked, found = validate(Promotion, await read_json(request)), queue.find(job)

        async def promoted() -> dict[str, Any]:
            await queue.promote(found, asked.split, asked.expect)
            return describe(found)

        return await follow(request, promoted(), lambda: f"Promoting it to {found.name}")

    @app.delete("/admin/jobs/{job}")
    async def remove(job: str) -> Response:
        await asyncio.shield(queue.remove(queue.find(job)))
        return JSONResponse({"id": job, "deleted": True})
