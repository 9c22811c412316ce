"""`/v1/fine_tuning/jobs`."""

import asyncio
import re
import time
from collections import defaultdict
from functools import partial
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from roundhouse.api.http.body import Body, read_json, validate
from roundhouse.api.http.errors import error_response
from roundhouse.api.openai.pages import Pages
from roundhouse.api.openai.replies import Json
from roundhouse.core.checks import check_text
from roundhouse.core.errors import ModelError
from roundhouse.pool.pool import Pool
from roundhouse.store import uploads
from roundhouse.training.data.sources import check_files
from roundhouse.training.jobs import Job
from roundhouse.training.processes.checkpoints import checkpoints_of
from roundhouse.training.queue import Queue

_JOBS = "/v1/fine_tuning/jobs"
_OPTIONS = {"n_epochs": "epochs", "batch_size": "batch_size", "learning_rate_multiplier": "learning_rate_multiplier"}


class Hyperparameters(Body):
    n_epochs: int | Literal["auto"] = "auto"
    batch_size: int | Literal["auto"] = "auto"
    learning_rate_multiplier: float | Literal["auto"] = "auto"


class Supervised(Body):
    hyperparameters: Hyperparameters = Field(default_factory=Hyperparameters)


class DpoHyperparameters(Hyperparameters):
    beta: float | Literal["auto"] = "auto"


class Dpo(Body):
    hyperparameters: DpoHyperparameters = Field(default_factory=DpoHyperparameters)


class Method(Body):
    type: Literal["supervised", "dpo"] = "supervised"
    dpo: Dpo = Field(default_factory=Dpo)
    supervised: Supervised = Field(default_factory=Supervised)


class JobBody(Supervised):
    model: str
    training_file: str
    validation_file: str | None = None
    suffix: str | None = None  # the name that the result competes for
    seed: int | None = None
    method: Method = Field(default_factory=Method)
    metadata: dict[str, str] = Field(default_factory=dict, max_length=16)
    # Beyond OpenAI's own
    options: dict[str, Any] = Field(default_factory=dict)
    keep_file: str | None = None


def add_routes(app: FastAPI, queue: Queue, pool: Pool) -> None:
    database, pages = pool.instance.database, defaultdict[str, Pages](Pages)  # by path

    def page(request: Request, items: list[Json], usual: int = 20) -> Response:
        return pages[request.scope["path"]].page(request, items, usual)

    @app.post(_JOBS)
    async def create(request: Request) -> Response:
        body = validate(JobBody, await read_json(request))
        check_text("model", body.model)
        check_text("metadata", "".join([*body.metadata, *body.metadata.values()]))
        options: dict[str, Any] = {"seed": body.seed} if body.seed is not None else {}
        options |= {"method": "dpo"} if body.method.type == "dpo" else {}
        for each in (body.hyperparameters, getattr(body.method, body.method.type).hyperparameters):
            options |= {_OPTIONS.get(key, key): value for key, value in each.model_dump().items() if value != "auto"}
        given = {"training": body.training_file, "validation": body.validation_file, "keep": body.keep_file}
        files = {part: uploads.find(database, each, f"{part}_file") for part, each in given.items() if each is not None}
        data = {part: [(uploads.path_of(database, each.id), each.filename)] for part, each in files.items()}
        for part in data.values():
            check_files(part)
        labels = body.model_dump(include={"model", "training_file", "validation_file", "metadata"})
        try:
            draft = partial(
                queue.text.draft, pool.resolved(body.model), body.suffix, data, options | body.options, labels
            )
            return JSONResponse(_job(await queue.submit(draft)))
        except ModelError as error:
            return error_response(error, 400)

    @app.get(_JOBS)
    async def listing(request: Request) -> Response:
        query = request.query_params
        asked = {found[1]: value for key, value in query.items() if (found := re.fullmatch(r"metadata\[(.*)]", key))}

        def wanted(job: Json) -> bool:
            metadata = job.get("metadata") or {}
            return asked.items() <= metadata.items() and not (metadata and query.get("metadata") == "null")

        jobs = [_job(job) for job in queue.jobs.values() if job.kind == "text"]
        return pages[_JOBS].page(request, jobs, wanted=wanted)

    @app.get(_JOBS + "/{job}")
    async def retrieve(job: str) -> Response:
        return JSONResponse(_job(queue.find(job)))

    @app.post(_JOBS + "/{job}/cancel")
    async def cancel(job: str) -> Response:
        await queue.cancel(queue.find(job))
        return JSONResponse(_job(queue.find(job)))

    @app.post(_JOBS + "/{job}/pause")
    async def pause(job: str) -> Response:
        await asyncio.shield(queue.pause(queue.find(job)))
        return JSONResponse(_job(queue.find(job)))

    @app.post(_JOBS + "/{job}/resume")
    async def resume(job: str) -> Response:
        await asyncio.shield(queue.unpause(queue.find(job)))
        return JSONResponse(_job(queue.find(job)))

    @app.get(_JOBS + "/{job}/events")
    async def events(job: str, request: Request) -> Response:
        return page(request, [_event(each) for each in queue.store.events(queue.find(job))])

    @app.get(_JOBS + "/{job}/checkpoints")
    async def checkpoints(job: str, request: Request) -> Response:
        return page(request, _checkpoints(queue, queue.find(job)), 10)


def _job(job: Job) -> Json:
    options = job.summary["options"] if job.summary else job.options
    hyperparameters = {key: options.get(name, "auto") for key, name in _OPTIONS.items()}
    hyperparameters["learning_rate_multiplier"] = job.options.get("learning_rate_multiplier", "auto")
    method, beta = (
        ("dpo", {"beta": options.get("beta", "auto")}) if options.get("method") == "dpo" else ("supervised", {})
    )
    left = job.progress.get("seconds_left") if job.progress and job.phase == "training" else None
    return {
        "id": job.id,
        "object": "fine_tuning.job",
        "model": job.source,
        "training_file": "",
        "validation_file": None,
        **job.labels,
        "organization_id": "roundhouse",
        "created_at": job.created,
        "finished_at": job.finished,
        "estimated_finish": None if left is None else int(time.time() + left),
        "status": "validating_files" if job.status == "queued" and not job.summary else job.status,
        "error": job.error and {"code": "training_failed", "message": job.error, "param": None},
        "fine_tuned_model": job.served_as if job.status == "succeeded" else None,
        "trained_tokens": job.summary.get("trained_tokens") if job.summary and job.status == "succeeded" else None,
        "hyperparameters": hyperparameters,
        "method": {"type": method, method: {"hyperparameters": hyperparameters | beta}},
        "seed": options.get("seed", 0),
        "result_files": [],
        "promoted": job.promoted,
        "gate": job.gate,
    }


def _event(event: Json) -> Json:
    metrics = event["metrics"] and {**event["metrics"], "train_loss": event["metrics"]["loss"]}
    facts = {
        "id": f"ftevent-{event['id']}",
        "created_at": event["created"],
        "message": event["message"],
        "level": "info",
    }
    return facts | {
        "object": "fine_tuning.job.event",
        "type": "metrics" if metrics else "message",
        "data": metrics or {},
    }


def _checkpoints(queue: Queue, job: Job) -> list[Json]:
    """The result, by its name; or until then the folders that the job would resume from, which are valid sources."""
    losses = {each["metrics"]["step"]: each for each in queue.store.events(job) if each["metrics"]}
    found = {step: str(path) for step, path in checkpoints_of(queue.store.folder(job)).items()}
    if job.status == "succeeded" and job.summary and job.served_as:
        found = {job.summary["steps"]: job.served_as}
    return [
        {
            "id": f"ftckpt-{job.id}-{step}",
            "object": "fine_tuning.job.checkpoint",
            "fine_tuning_job_id": job.id,
            "fine_tuned_model_checkpoint": where,
            "step_number": step,
            "created_at": losses[step]["created"] if step in losses else job.created,
            "metrics": {"step": step, "train_loss": losses[step]["metrics"]["loss"] if step in losses else None},
        }
        for step, where in sorted(found.items())
    ]
