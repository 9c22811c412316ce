"""What the queue asks of each kind of job."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.spec import ModelSpec
from roundhouse.pool.names.changes import Change, Expected
from roundhouse.pool.pool import Pool
from roundhouse.pool.settings import Settings, read_labels
from roundhouse.store.files.holds import Hold
from roundhouse.store.instance import Version
from roundhouse.training.jobs import Job, Jobs
from roundhouse.training.processes import run
from roundhouse.training.processes.launch import NODE_GPUS, Program


@dataclass(frozen=True)
class Draft:
    """A job that has been checked, but is not queued yet."""

    job: Job
    fill: Callable[[Path], None]  # puts its inputs in its new folder; it runs in a thread


class Kind(ABC):
    last_phase: ClassVar[str]  # while `conclude` runs
    thrift: ClassVar[str]  # how to make do with less memory
    resumes: ClassVar[bool] = True  # from a checkpoint, so it can be paused, and started again after a crash

    def __init__(self, pool: Pool, store: Jobs, trainers: Mapping[str, Program]) -> None:
        self._pool, self._store, self._trainers = pool, store, trainers
        self._home = pool.instance.database.home
        self.committed: set[str] = set()  # jobs whose results have begun to take their names, which cannot be stopped

    @abstractmethod
    async def prepare(self, job: Job) -> dict[str, Any]:
        """Check the data, and write `job.toml`. The summary has `notes`, the `memory` that is needed, the GPUs'
        `capacity`, and `options` with `processes`, `gpu_ids` and `threads`."""

    async def answer(self, job: Job, wanted: Mapping[str, Any]) -> None:  # noqa: B027
        """Have a model answer what a summary says is `unanswered`. The job is then prepared again."""

    def tidy(self, job: Job) -> None:  # noqa: B027
        """Remove what a job that has ended must not keep. It runs in a thread."""

    @abstractmethod
    async def program(self, job: Job) -> Program:
        """What to launch, once the folder is ready for it."""

    async def collect(self, job: Job) -> None:  # noqa: B027
        """Take up what is new in the folder. A trainer asks for that by reporting `saved`."""

    @abstractmethod
    async def conclude(self, job: Job) -> str:
        """Put the result to use, and say what became of it. After a restart, this may run again."""

    async def withdraw(self, job: Job) -> None:  # noqa: B027
        """Stop serving what a job that was cancelled had begun to."""

    async def promote(self, job: Job, split: float | None, expect: Expected = None) -> None:
        raise InvalidRequest("This job has no version to promote.", "id")

    async def _base(self, hold: Hold, base: str, name: str, options: Mapping[str, Any] | None = None) -> Version:
        """A served name's own weights and strategy, so that the result shares its workers; or else a source's."""
        names = self._pool.names
        if not (version := self._pool.current(base)):
            settings = names[name].settings if name in names else Settings()
            version = await self._pool.resolve(hold, Change(base, options=options), settings)
        await hold.database.write(hold.keep, version.spec.digests)
        return version

    async def _serve(self, job: Job, adapter: Path, split: float | None, expect: Expected, **trial: Any) -> None:
        """Give the job's name to its result. A name's first version gets all of its requests."""
        trial = trial | {"split": split} if self._pool.current(job.name) else {}
        change = replace(self._change(job, adapter), expect=expect, **trial)
        await asyncio.shield(self._pool.change(job.name, change))

    def _change(self, job: Job, adapter: Path) -> Change:
        return Change(
            job.source, str(adapter), self._behaviour(job.name, job.base), base=job.base, reason=f"job {job.id}"
        )

    def _behaviour(self, name: str, base: ModelSpec) -> dict[str, Any]:
        """A name that is there keeps its own, and a new one gets its base's."""
        return (version.spec if (version := self._pool.current(name)) else base).behaviour | {"license": base.license}

    async def _check(self, module: str, job: Job) -> dict[str, Any]:
        """Run the module that prepares a built-in trainer's job, and tell it what GPUs that will find."""
        cluster, labels = self._pool.fleet.cluster, read_labels(job.options.get("labels")) or {}
        nodes = [each for each in cluster.nodes if labels.items() <= each.labels.items()] if cluster else []
        gpus = sum(each.gpus >= 1 for each in nodes) >= (job.options.get("nodes") or 1)
        on_nodes = {NODE_GPUS: "1" if gpus else "0"} if cluster and not job.options.get("trainer") else {}
        return await run.prepare(module, self._home, self._store.folder(job), on_nodes)

    def _script(self, trainer: str) -> Program:
        if trainer not in self._trainers:
            raise InvalidRequest(
                f"No trainer {trainer!r:.80} is registered under [trainers] in the server's config.", "trainer"
            )
        return self._trainers[trainer]


def new_id() -> str:
    return f"ftjob-{secrets.token_hex(6)}"
