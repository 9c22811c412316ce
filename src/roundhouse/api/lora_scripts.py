"""lora-scripts' routes. As there, the outcome is in the body, and HTTP's status is 200."""

import uuid
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from roundhouse.api.http.body import read_json
from roundhouse.api.http.errors import error_body
from roundhouse.core.errors import Overloaded, RoundhouseError
from roundhouse.store.home import Home
from roundhouse.training.jobs import Job
from roundhouse.training.processes import run
from roundhouse.training.queue import Queue

_STATUS = {
    "paused": "CREATED",
    "queued": "CREATED",
    "running": "RUNNING",
    "succeeded": "FINISHED",
    "failed": "FAILED",
    "cancelled": "TERMINATED",
}


def add_routes(app: FastAPI, queue: Queue, home: Home) -> None:
    known: list[list[dict[str, Any]]] = []

    @app.post("/api/run")
    async def submit(request: Request) -> Response:
        try:
            job = await queue.submit(
                partial(queue.draft_kohya, await read_json(request), Path.cwd(), str(uuid.uuid4()))
            )
        except RoundhouseError as error:
            return _answer("error" if isinstance(error, Overloaded) else "fail", error_body(error)["error"]["message"])
        return _answer("success", f"Training is queued. ID: {job.id}")

    @app.get("/api/tasks")
    async def tasks() -> Response:
        return _answer("success", data={"tasks": [_task(job) for job in queue.jobs.values() if job.kind != "text"]})

    @app.get("/api/tasks/terminate/{task}")
    async def terminate(task: str) -> Response:
        if not ((job := queue.jobs.get(task)) and job.open):
            return _answer("success", "No such task is queued or running.")
        await queue.cancel(job)
        return _answer("success")

    @app.get("/api/graphic_cards")
    async def cards() -> Response:
        if not known:
            known.append(await run.graphics_cards(home))
        names = [f"GPU {at}: {each['name']} ({round(each['bytes'] / 2**30)} GB)" for at, each in enumerate(known[0])]
        return _answer("success" if names else "pending", None if names else "No GPU was found.", {"cards": names})


def _answer(status: str, message: str | None = None, data: object = None) -> Response:
    return JSONResponse({"status": status, "message": message, "data": data})


def _task(job: Job) -> dict[str, Any]:
    more = {key: getattr(job, key) for key in ("phase", "progress", "error", "served_as")}
    return {"id": job.id, "status": _STATUS[job.status], **more}
