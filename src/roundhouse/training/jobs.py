"""A training job's record and events, as they are stored."""

import json
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from roundhouse.core.spec import ModelSpec
from roundhouse.store.instance import Instance

Status = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]

_NOTE = "INSERT INTO job_events VALUES (NULL, ?, ?, ?, ?, ?)"


@dataclass
class Job:
    id: str
    name: str
    source: str
    base: ModelSpec
    options: dict[str, Any]  # as they were given
    created: int
    labels: dict[str, Any] = field(default_factory=dict)  # what a dialect wants back
    status: Status = "queued"
    phase: str | None = "checking the data"
    summary: dict[str, Any] | None = None  # from `prepare`
    progress: dict[str, Any] | None = None  # the latest step
    gate: dict[str, Any] | None = None
    served_as: str | None = None
    promoted: bool = False
    error: str | None = None
    finished: int | None = None
    kind: Literal["text", "image", "script"] = "text"
    trained: bool = False  # its trainer has run to the end
    samples: list[dict[str, Any]] = field(default_factory=list)  # pictures: each one's `name`, `step` and `prompt`
    key: str | None = None  # that submitted it
    traffic: str | None = None  # the name whose records it learns from
    teacher: str | None = None  # as NAME@VERSION, or a URL

    @property
    def open(self) -> bool:
        return self.status in ("queued", "running", "paused")


class Jobs:
    def __init__(self, instance: Instance) -> None:
        self._instance, self._database = instance, instance.database

    def folder(self, job: Job) -> Path:
        return self._database.home.path / "jobs" / job.id

    def read(self) -> dict[str, Job]:
        rows = self._database.query(
            "SELECT base, record FROM jobs WHERE instance = ? ORDER BY rowid", self._instance.name
        )
        jobs = [Job(**json.loads(record), base=ModelSpec(**json.loads(base))) for base, record in rows]
        return {job.id: job for job in jobs}

    async def add(self, job: Job) -> None:
        await self._database.write(self._write, self._row(job), None)

    async def save(self, job: Job, message: str | None = None, **changes: Any) -> None:
        """The job has the changes only once they are on disk, which is waited for however long it takes."""
        await self._database.insist(self._write, self._row(replace(job, **changes)), message)
        vars(job).update(changes)

    async def check(self) -> None:
        """Before what cannot be undone: raises if it could not be recorded now."""
        await self._database.write(self._run, "SELECT 1")

    async def delete(self, job: Job) -> None:
        await self._database.write(self._run, "DELETE FROM jobs WHERE id = ?", job.id)

    async def note(self, job: Job, message: str, metrics: dict[str, Any] | None = None) -> None:
        row = (job.id, int(time.time()), message, metrics and metrics["step"], metrics and json.dumps(metrics))
        await self._database.insist(self._run, _NOTE, *row)

    async def forget_steps_after(self, job: Job, step: int) -> None:
        await self._database.insist(self._run, "DELETE FROM job_events WHERE job = ? AND step > ?", job.id, step)

    def _row(self, job: Job) -> tuple[str, ...]:
        record = json.dumps({key: value for key, value in asdict(job).items() if key != "base"})
        return job.id, self._instance.name, job.status, job.base.to_json(), record

    def _write(self, row: tuple[str, ...], message: str | None) -> None:
        with self._database.transaction():
            self._database.query(
                "INSERT INTO jobs VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT DO UPDATE SET status = excluded.status, record = excluded.record",
                *row,
            )
            if message is not None:
                self._database.query(_NOTE, row[0], int(time.time()), message, None, None)

    def _run(self, statement: str, *values: object) -> None:
        with self._database.transaction():
            self._database.query(statement, *values)

    def events(self, job: Job, after: int = 0) -> list[dict[str, Any]]:
        rows = self._database.query(
            "SELECT id, created, message, data FROM job_events WHERE job = ? AND id > ? ORDER BY id", job.id, after
        )
        return [
            {"id": id_, "created": at, "message": text, "metrics": data and json.loads(data)}
            for id_, at, text, data in rows
        ]
