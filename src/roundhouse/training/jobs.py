"""A training job's record and events, as they are stored."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from roundhouse.core.spec import ModelSpec
from roundhouse.store.instance import Instance

Status = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]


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

    def save(self, job: Job) -> None:
        record = json.dumps({key: value for key, value in asdict(job).items() if key != "base"})
        self._database.query(
            "INSERT INTO jobs VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET status = excluded.status, record = excluded.record",
            *(job.id, self._instance.name, job.status, job.base.to_json(), record),
        )

    def delete(self, job: Job) -> None:
        self._database.query("DELETE FROM jobs WHERE id = ?", job.id)

    def note(self, job: Job, message: str, metrics: dict[str, Any] | None = None) -> None:
        row = (job.id, int(time.time()), message, metrics and metrics["step"], metrics and json.dumps(metrics))
        with self._database.transaction(durable=False):
            self._database.query("INSERT INTO job_events VALUES (NULL, ?, ?, ?, ?, ?)", *row)

    def forget_steps_after(self, job: Job, step: int) -> None:
        self._database.query("DELETE FROM job_events WHERE job = ? AND step > ?", job.id, step)

    def events(self, job: Job, after: int = 0) -> list[dict[str, Any]]:
        rows = self._database.query(
            "SELECT id, created, message, data FROM job_events WHERE job = ? AND id > ? ORDER BY id", job.id, after
        )
        return [
            {"id": id_, "created": at, "message": text, "metrics": data and json.loads(data)}
            for id_, at, text, data in rows
        ]
