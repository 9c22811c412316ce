"""Takes jobs from checking their data to serving their result. One trains at a time, in order."""

import asyncio
import contextlib
import logging
import math
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from roundhouse.core import callers, limits
from roundhouse.core.callers import Caller
from roundhouse.core.errors import (
    DiskFull,
    InvalidRequest,
    NoRoom,
    NotFound,
    Overloaded,
    StorageError,
    fit_to_show,
    is_full,
)
from roundhouse.core.events import Footprint
from roundhouse.core.formats.sizes import show_size
from roundhouse.core.system import machine
from roundhouse.core.system.files import flush_tree, has_no_room, make_folder, writing_to
from roundhouse.pool.names.changes import Expected
from roundhouse.pool.pool import Pool
from roundhouse.pool.replicas import budget
from roundhouse.pool.replicas.budget import Need
from roundhouse.pool.replicas.tickets import Loan
from roundhouse.pool.settings import read_labels
from roundhouse.store.files.holds import Hold
from roundhouse.traffic.recorder import Recorder
from roundhouse.training.image.keys import flatten
from roundhouse.training.image.previews import without_form
from roundhouse.training.jobs import Job, Jobs, Status
from roundhouse.training.kinds.image import ImageKind
from roundhouse.training.kinds.kind import Draft, Kind
from roundhouse.training.kinds.script import ScriptKind, trainer_for
from roundhouse.training.kinds.text import TextKind
from roundhouse.training.nodes import remote
from roundhouse.training.processes import run
from roundhouse.training.processes.checkpoints import checkpoints_of
from roundhouse.training.processes.launch import Program

log = logging.getLogger(__name__)

_CRASHES = 3  # in a row without a new checkpoint, after which a job fails
_AFTER_RECALL_SECONDS = 60  # for which the model that took the memory must be idle before training takes it back
_BUSY_SECONDS = 3  # of requests without a break, after which a job says that it gives way
_NOTE_SECONDS = 600  # between two events that say so
_STEP_EVENTS = 1000  # kept for a job


class Queue:
    def __init__(self, pool: Pool, recorder: Recorder, trainers: Mapping[str, Program], cores: int) -> None:
        self.store = Jobs(pool.instance)
        self.jobs = self.store.read()
        self.text = TextKind(pool, self.store, trainers, recorder)
        self._image, self._script = ImageKind(pool, self.store, trainers), ScriptKind(pool, self.store, trainers)
        self._kinds: dict[str, Kind] = {"text": self.text, "image": self._image, "script": self._script}
        self._pool, self._cores = pool, cores
        self._home = pool.instance.database.home
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._checking, self._managing = asyncio.Lock(), asyncio.Lock()
        for job in self.jobs.values():
            if job.open and job.status != "paused":  # whatever was at work on it has ended
                job.status, job.phase = "queued", "waiting for a server"

    def resume(self) -> None:
        for job in self.jobs.values():
            if job.status == "queued":
                self._begin(job)

    async def close(self) -> None:
        """Open jobs stay so, and go on at the next start."""
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def find(self, job: str) -> Job:
        if job not in self.jobs:
            raise NotFound(f"There is no job {job!r:.80}.", "id")
        return self.jobs[job]

    async def draft_kohya(self, config: Mapping[str, Any], root: Path, identity: str, hold: Hold) -> Draft:
        """Relative paths start at `root`."""
        if trainer := trainer_for(values := without_form(flatten(config))):
            return await self._script.draft(trainer, values, root, identity)
        return await self._image.draft(values, root, identity, hold)

    async def submit(self, make_draft: Callable[[Hold], Awaitable[Draft]]) -> Job:
        """Each kind makes its own drafts. The base's files are held until the job's record refers to them."""
        with Hold(self._pool.instance.database) as hold:
            return await self._enqueue(await make_draft(hold))

    async def _enqueue(self, draft: Draft) -> Job:
        if sum(job.open for job in self.jobs.values()) >= limits.OPEN_JOBS:
            raise Overloaded(f"The queue is full: it holds {limits.OPEN_JOBS} jobs.")
        job, folder = draft.job, self.store.folder(draft.job)
        job.key = callers.current.get().key

        def fill() -> None:
            with writing_to(folder.parent):
                make_folder(folder)
                draft.fill(folder)
                flush_tree(folder)

        filling = asyncio.ensure_future(asyncio.to_thread(fill))
        try:
            await asyncio.shield(filling)
        except BaseException:  # also if the client hangs up, which does not stop the thread
            filling.add_done_callback(lambda _: shutil.rmtree(folder, ignore_errors=True))
            raise
        await asyncio.shield(self._add(job))
        return job

    async def _add(self, job: Job) -> None:
        try:
            await self.store.add(job)
        except StorageError:
            shutil.rmtree(self.store.folder(job), ignore_errors=True)
            raise
        self.jobs[job.id] = job
        self._begin(job)

    async def cancel(self, job: Job) -> None:
        """Returns once its processes are gone."""
        await asyncio.shield(self._cancel(job))

    async def _cancel(self, job: Job) -> None:
        async with self._interrupted(job):
            if job.open:
                await self._kinds[job.kind].withdraw(job)
                await self._finish(job, "cancelled", "Cancelled.")
            elif job.status != "cancelled":
                raise InvalidRequest(f"The job has already {job.status}.", "id")

    async def pause(self, job: Job) -> None:
        """It gives up its memory and its place, and stays paused through restarts."""
        if job.open and not self._kinds[job.kind].resumes:
            raise InvalidRequest("This job's script keeps no checkpoints, so it cannot be paused.", "id")
        async with self._interrupted(job):
            if not job.open:
                raise InvalidRequest(f"Only an open job can be paused, and this one's status is {job.status}.", "id")
            if job.status != "paused":
                await self.store.save(job, "Paused.", status="paused", phase="paused")

    async def unpause(self, job: Job) -> None:
        """It goes on from its last checkpoint, after the jobs that are open now."""
        async with self._managing:
            if not job.open:
                raise InvalidRequest(f"Only a paused job can be resumed, and this one's status is {job.status}.", "id")
            if job.status == "paused":
                await self.store.check()
                await self.store.save(job, "Resumed.", status="queued", phase="waiting for its turn")
                self._begin(job)

    @contextlib.asynccontextmanager
    async def _interrupted(self, job: Job) -> AsyncIterator[None]:
        async with self._managing:
            await self.store.check()
            if task := self._tasks.get(job.id):
                if job.id not in self._kinds[job.kind].committed:
                    task.cancel()
                await asyncio.wait([task])
            yield

    async def promote(self, job: Job, split: float | None, expect: Expected = None) -> None:
        if job.status != "succeeded":
            raise InvalidRequest("Only a job that has succeeded has a version to promote.", "id")
        await self._kinds[job.kind].promote(job, split, expect)
        await self.store.save(job)

    async def remove(self, job: Job) -> None:
        if job.open:
            raise InvalidRequest("Cancel the job first.", "id")
        await self.store.delete(job)
        self.jobs.pop(job.id, None)
        await asyncio.to_thread(shutil.rmtree, self.store.folder(job), ignore_errors=True)

    def _begin(self, job: Job) -> None:
        task = self._tasks[job.id] = asyncio.create_task(self._see_through(job, list(self._tasks.values())))
        task.add_done_callback(lambda _: self._tasks.pop(job.id))
        task.add_done_callback(lambda _: self._kinds[job.kind].committed.discard(job.id))

    async def _see_through(self, job: Job, earlier: list[asyncio.Task[None]]) -> None:
        kind, folder = self._kinds[job.kind], self.store.folder(job)
        callers.current.set(Caller(key=job.key))
        try:
            while job.summary is None:
                await self._enter(job, "queued", "checking the data")
                async with self._checking:
                    summary = await kind.prepare(job)
                if wanted := summary.get("unanswered"):
                    await kind.answer(job, wanted)
                    continue
                job.summary = summary
                for note in summary["notes"]:
                    await self.store.note(job, note)
            if earlier:
                await self._enter(job, "queued", "waiting for earlier jobs")
                await asyncio.wait(earlier)
            if not job.trained:
                await self._train(job, kind, job.summary)
                await asyncio.to_thread(flush_tree, folder)  # a script may not have
                job.trained = True
            await self._enter(job, "running", kind.last_phase)
            await self._finish(job, "succeeded", await kind.conclude(job))
        except Exception as error:
            is_out = has_no_room(folder) or (job.kind != "script" and is_full(error))  # a script may write elsewhere
            await self._finish(job, "failed", (DiskFull.under(folder) if is_out else fit_to_show(error)).message)

    async def _train(self, job: Job, kind: Kind, summary: Mapping[str, Any]) -> None:
        fleet, folder, options = self._pool.fleet, self.store.folder(job), summary["options"]
        program, heard = await kind.program(job), partial(self._heard, job)
        need, nodes = self._need(job, kind, summary, program)
        idle_seconds, crashes = 0, list[object]()
        while True:
            await self._enter(job, "queued", "waiting for memory")
            async with fleet.lend(loan := Loan(need, idle_seconds, nodes)) as reservations:
                await self._enter(job, "running", "training")
                if reservations:
                    await self.store.note(job, f"Running on {' and '.join(each.node.name for each in reservations)}.")
                training = asyncio.create_task(
                    remote.train(self._pool.instance, folder, job.base.files, options, program, reservations, heard)
                    if reservations
                    else run.train(self._home, folder, options, program, self._cores, heard)
                )
                recall = asyncio.create_task((loan.recalled if kind.resumes else asyncio.Event()).wait())
                watching = asyncio.create_task(self._watch(job, options))
                try:
                    await asyncio.wait([training, recall], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in (training, recall, watching):
                        task.cancel()
                    await asyncio.wait([training])
            if training.cancelled():
                await self.store.note(job, "Paused, since a request needs the memory.")
                idle_seconds = _AFTER_RECALL_SECONDS
                continue
            crashes.append(checkpoints_of(folder))
            if (
                not (kind.resumes and isinstance(training.exception(), run.Crash))
                or crashes.count(crashes[-1]) == _CRASHES
            ):
                return training.result()
            await self.store.note(job, f"{training.exception()} Starting again from the last checkpoint.")

    def _need(self, job: Job, kind: Kind, summary: Mapping[str, Any], program: Program) -> tuple[Need, int]:
        """What it takes of each node, and of how many. Refused if waiting would be in vain."""
        fleet, options = self._pool.fleet, summary["options"]
        for gpu, capacity in summary["capacity"].items():
            fleet.limits.setdefault(gpu, machine.default_budget(capacity))
        claims = {f"{job.id} {resource}": (resource, size) for resource, size in summary["memory"].items()}
        claims |= budget.claims_of(Footprint({}, shared=summary.get("shared", {})), job.id)
        need = Need(claims, read_labels(options.get("labels")) or {}, len(options["gpu_ids"]), bool(program.script))
        count, suited = options.get("nodes", 1), fleet.placement.suited(need)
        if len(suited) < count:
            why = f"only {len(suited)} could run it" if suited[0].id else "it can run only on the server's machine"
            raise NoRoom(f"The job asks for {count} nodes, but {why}.")
        if short := budget.short_of(fleet.limits, need.on(suited[count - 1].id)):
            resource = short.partition("@")[0]
            raise NoRoom(
                f"Training needs about {show_size(budget.usage(claims)[resource])} of {resource}, but the budget is "
                f"{show_size(fleet.limits[short])}. Raise --memory, or {kind.thrift}."
            )
        return need, count

    async def _heard(self, job: Job, facts: dict[str, Any]) -> None:
        if "start" in facts:
            await self.store.forget_steps_after(job, facts["start"])
            if job.progress:  # its rate, and the steps since the checkpoint, were an earlier run's
                job.progress = {key: job.progress[key] for key in ("total_steps", "loss")} | {"step": facts["start"]}
        if "message" in facts:
            await self.store.note(job, facts["message"])
        if "saved" in facts:
            await self._kinds[job.kind].collect(job)
        if {"step", "total_steps", "loss"} <= facts.keys():
            job.progress = facts | {"giving_way": bool(job.progress and job.progress.get("giving_way"))}
            if facts["step"] % max(1, facts["total_steps"] // _STEP_EVENTS) == 0:
                await self.store.note(job, "Step {step}/{total_steps}: training loss={loss:.4f}".format(**facts), facts)

    async def _watch(self, job: Job, options: Mapping[str, Any]) -> None:
        """Says so while requests keep the processor from it."""
        busy, noted = 0, -math.inf
        while not options["gpu_ids"]:
            await asyncio.sleep(1)
            deployments = self._pool.fleet.deployments.values()
            busy = busy + 1 if any(each.leases and not each.spec.url for each in deployments) else 0
            if job.progress:
                job.progress["giving_way"] = busy >= _BUSY_SECONDS
            if busy >= _BUSY_SECONDS and time.monotonic() - noted > _NOTE_SECONDS:
                noted = time.monotonic()
                await self.store.note(job, "It is giving way to requests, and goes on more slowly meanwhile.")

    async def _enter(self, job: Job, status: Status, phase: str | None) -> None:
        await self.store.save(job, status=status, phase=phase)

    async def _finish(self, job: Job, status: Status, message: str) -> None:
        ending = {"finished": int(time.time()), "error": message if status == "failed" else None}
        await self.store.save(job, message, status=status, phase=None, **ending)
        log.info("Job %s", status, extra={"job": job.id, "model": job.name})
        await asyncio.to_thread(self._kinds[job.kind].tidy, job)
        needless = ("base", "start", "pictures", "inputs", *(["checkpoints"] if status == "succeeded" else []))
        await asyncio.to_thread(_remove, [self.store.folder(job) / each for each in needless])


def _remove(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
