"""Takes jobs from checking their data to serving their result. One trains at a time, in order."""

import asyncio
import contextlib
import json
import logging
import secrets
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roundhouse.core import limits, machine
from roundhouse.core.errors import InvalidRequest, NoRoom, NotFound, Overloaded, fit_to_show
from roundhouse.core.extras import require
from roundhouse.core.sizes import show_size
from roundhouse.core.spec import ModelSpec
from roundhouse.pool import budget
from roundhouse.pool.pool import Change, Pool
from roundhouse.pool.settings import Settings, check_name
from roundhouse.pool.tickets import Loan
from roundhouse.store import blobs, sources
from roundhouse.store.instance import Version
from roundhouse.training import gate, run
from roundhouse.training.jobs import Job, Jobs, Status
from roundhouse.training.options import Options

log = logging.getLogger(__name__)

_CRASHES = 3  # in a row without a new checkpoint, after which a job fails
_AFTER_RECALL_SECONDS = 60  # for which the model that took the memory must be idle before training takes it back
_STEP_EVENTS = 1000  # kept for a job


class Queue:
    def __init__(self, pool: Pool, trainers: Mapping[str, str], cores: int) -> None:
        self.store = Jobs(pool.instance)
        self.jobs = self.store.read()
        self._pool, self._trainers, self._cores = pool, trainers, cores
        self._home = pool.instance.database.home
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._checking = asyncio.Lock()
        for job in self.jobs.values():
            if job.open:  # whatever was at work on it has ended
                job.status, job.phase = "queued", "judging" if job.phase == "judging" else "waiting for a server"

    def resume(self) -> None:
        for job in self.jobs.values():
            if job.open:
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

    async def submit(
        self, base: str, name: str | None, data: Mapping[str, tuple[Path, str]], given: Mapping[str, Any], **labels: Any
    ) -> Job:
        """`data` has the `training` file and perhaps a `validation` one, each with the name that its owner knows."""
        options, identity = Options.read(given), f"ftjob-{secrets.token_hex(6)}"
        name = name or identity.replace("job", "")
        check_name(name)
        check_name(_kept_name(name, "0" * 12))
        for module in ("accelerate", "peft"):
            require(module, "train", "Training")
        if options.load_in_4bit:
            require("bitsandbytes", "qlora", "Training on a 4-bit base")
        self._script(options)
        if sum(job.open for job in self.jobs.values()) >= limits.OPEN_JOBS:
            raise Overloaded(f"The queue is full: it holds {limits.OPEN_JOBS} jobs.")
        for path, label in data.values():
            if not path.is_file() or path.stat().st_size > limits.DATASET_BYTES:
                raise InvalidRequest(f"{label} is not a file of at most {show_size(limits.DATASET_BYTES)}.", "data")
        version = await self._base(base, name)
        job = Job(identity, name, version.source, version.spec, dict(given), int(time.time()), labels)
        await asyncio.to_thread(self._write_order, job, data)
        self.store.save(job)
        self.jobs[job.id] = job
        self._begin(job)
        return job

    async def cancel(self, job: Job) -> None:
        """Returns once its processes are gone."""
        if task := self._tasks.get(job.id):
            task.cancel()
            await asyncio.wait([task])
        if job.open:
            self._finish(job, "cancelled", "Cancelled.")
        elif job.status != "cancelled":
            raise InvalidRequest(f"The job has already {job.status}.", "id")

    async def promote(self, job: Job, split: float | None) -> None:
        if job.status != "succeeded":
            raise InvalidRequest("Only a job that has succeeded has a version to promote.", "id")
        await self._promote(job, split)
        self.store.save(job)

    async def remove(self, job: Job) -> None:
        if job.open:
            raise InvalidRequest("Cancel the job first.", "id")
        self.store.delete(self.jobs.pop(job.id))
        await asyncio.to_thread(shutil.rmtree, self.store.folder(job), ignore_errors=True)

    async def _base(self, base: str, name: str) -> Version:
        """A served name's own weights and strategy, so that the result shares its workers; or else a source's."""
        names = self._pool.names
        if base in names and names[base].record:
            version = names[base].serving[0]
        else:
            version = await self._pool.resolve(
                Change(base), names[name].settings if name in names else Settings(), lambda _: None
            )
        if version.spec.engine != "text":
            raise InvalidRequest(
                f"{base} runs on the {version.spec.engine} engine, and only the text engine's models can be tuned.",
                "model",
            )
        if version.adapter:
            raise InvalidRequest(f"{base} is an adapter. Train on its base, {version.source}.", "model")
        return version

    def _script(self, options: Options) -> str | None:
        if options.trainer is not None and options.trainer not in self._trainers:
            raise InvalidRequest(
                f"No trainer {options.trainer!r:.80} is registered under [trainers] in the server's config.", "trainer"
            )
        return options.trainer and self._trainers[options.trainer]

    def _write_order(self, job: Job, data: Mapping[str, tuple[Path, str]]) -> None:
        (folder := self.store.folder(job)).mkdir(parents=True)
        for part, (path, label) in data.items():
            suffix = Path(label).suffix if Path(label).suffix[1:].isalnum() else ""
            shutil.copyfile(path, folder / f"{part}-data{suffix[:10]}")
        revision = sources.commit_of(self._pool.instance.database, job.base.files)
        order = {"files": job.base.files, "source": job.source, "revision": revision, "options": job.options}
        (folder / "order.json").write_text(
            json.dumps(order | {"data": {part: label for part, (_, label) in data.items()}})
        )

    def _begin(self, job: Job) -> None:
        task = self._tasks[job.id] = asyncio.create_task(self._see_through(job, list(self._tasks.values())))
        task.add_done_callback(lambda _: self._tasks.pop(job.id))

    async def _see_through(self, job: Job, earlier: list[asyncio.Task[None]]) -> None:
        folder = self.store.folder(job)
        try:
            if job.summary is None:
                self._enter(job, "queued", "checking the data")
                async with self._checking:
                    job.summary = await run.prepare(self._home, folder)
                counts = "{examples} examples to train on, in {steps} steps; {held_out} held out.".format(**job.summary)
                for note in (*job.summary["notes"], counts):
                    self.store.note(job, note)
            if earlier:
                self._enter(job, "queued", "waiting for earlier jobs")
                await asyncio.wait(earlier)
            if job.phase != "judging" or not (folder / "adapter").is_dir():
                await self._train(job, job.summary)
            self._enter(job, "running", "judging")
            self._finish(job, "succeeded", await self._judge(job))
        except Exception as error:
            job.error = fit_to_show(error).message
            self._finish(job, "failed", job.error)

    async def _train(self, job: Job, summary: Mapping[str, Any]) -> None:
        fleet, folder, options = self._pool.fleet, self.store.folder(job), summary["options"]
        for gpu, capacity in summary["capacity"].items():
            fleet.limits.setdefault(gpu, machine.default_budget(capacity))
        claims = {f"{job.id} {resource}": (resource, size) for resource, size in summary["memory"].items()}
        if short := budget.short_of(fleet.limits, claims):
            raise NoRoom(
                f"Training needs about {show_size(summary['memory'][short])} of {short}, but the budget is "
                f"{show_size(fleet.limits[short])}. Raise --memory, or lower max_length or pack_tokens."
            )
        await asyncio.to_thread(blobs.link_into, self._home, job.base.files, folder / "base")
        idle_seconds, crashes = 0, list[object]()
        while True:
            self._enter(job, "queued", "waiting for memory")
            async with fleet.lend(loan := Loan(claims, idle_seconds)):
                self._enter(job, "running", "training")
                script = self._script(Options.read(options))
                training = asyncio.create_task(
                    run.train(folder, options, script, self._cores, lambda facts: self._heard(job, facts))
                )
                recall = asyncio.create_task(loan.recalled.wait())
                try:
                    await asyncio.wait([training, recall], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in (training, recall):
                        task.cancel()
                    await asyncio.wait([training])
            if training.cancelled():
                self.store.note(job, "Paused, since a request needs the memory.")
                idle_seconds = _AFTER_RECALL_SECONDS
                continue
            crashes.append(sorted(folder.glob("checkpoints/*[0-9]")))
            if not isinstance(training.exception(), run.Crash) or crashes.count(crashes[-1]) == _CRASHES:
                return training.result()
            self.store.note(job, f"{training.exception()} Starting again from the last checkpoint.")

    def _heard(self, job: Job, facts: dict[str, Any]) -> None:
        if "start" in facts:
            self.store.forget_steps_after(job, facts["start"])
        if "message" in facts:
            self.store.note(job, facts["message"])
        if {"step", "total_steps", "loss"} <= facts.keys():
            job.progress = facts
            if facts["step"] % max(1, facts["total_steps"] // _STEP_EVENTS) == 0:
                self.store.note(job, "Step {step}/{total_steps}: training loss={loss:.4f}".format(**facts), facts)

    async def _judge(self, job: Job) -> str:
        pool, options = self._pool, Options.read(job.options)
        held = [json.loads(line) for line in (self.store.folder(job) / "heldout.jsonl").read_bytes().splitlines()]
        candidate = (await pool.resolve(self._change(job), Settings(), lambda _: None)).spec
        job.served_as = _kept_name(job.name, candidate.version)
        await pool.change(job.served_as, self._change(job, load=False))

        def incumbent() -> ModelSpec:
            name = pool.names.get(job.name)
            return name.serving[0].spec if name and name.record else job.base

        if incumbent() == candidate:  # the server was killed just after promoting it
            job.served_as, job.promoted = job.name, True
            return f"It is served as {job.name}."
        while (
            not job.gate or job.gate["incumbent"]["version"] != incumbent().version
        ):  # the name may be swapped meanwhile
            replacing = incumbent() != job.base
            job.gate = await gate.compare(pool.fleet, job.name, candidate, incumbent(), held, replacing=replacing)
        if not (job.gate["better"] or options.force):
            kept = f"It is kept as {job.served_as}; 'roundhouse jobs promote {job.id}' overrides."
            return f"Not promoted: {job.gate['reason']}. {kept}"
        await self._promote(job, options.split)
        return f"Promoted to {job.name}{':' if job.gate['better'] else ' by force, although'} {job.gate['reason']}."

    async def _promote(self, job: Job, split: float | None) -> None:
        pool = self._pool
        has_version = job.name in pool.names and pool.names[job.name].record
        await asyncio.shield(pool.change(job.name, self._change(job, split=split if has_version else None)))
        if job.served_as and job.served_as != job.name:
            with contextlib.suppress(NotFound):
                await pool.remove(job.served_as)
        job.served_as, job.promoted = job.name, True

    def _change(self, job: Job, **more: Any) -> Change:
        return Change(job.source, str(self.store.folder(job) / "adapter"), base=job.base, **more)

    def _enter(self, job: Job, status: Status, phase: str | None) -> None:
        job.status, job.phase = status, phase
        self.store.save(job)

    def _finish(self, job: Job, status: Status, message: str) -> None:
        job.finished = int(time.time())
        self.store.note(job, message)
        self._enter(job, status, None)
        log.info("Job %s", status, extra={"job": job.id, "model": job.name})
        for needless in ("base", *(["checkpoints"] if status == "succeeded" else [])):
            shutil.rmtree(self.store.folder(job) / needless, ignore_errors=True)


def _kept_name(name: str, version: str) -> str:
    return f"{name}{'-' if ':' in name else ':'}{version}"
