"""A text model's adapter: from a table of examples, through the gate, to a name."""

import asyncio
import contextlib
import json
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from roundhouse.core.errors import InvalidRequest, NotFound, RoundhouseError
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.extras import require
from roundhouse.evals.asking import Contestant
from roundhouse.evals.contestants import contestant_of
from roundhouse.pool.names.changes import Expected
from roundhouse.pool.pool import Pool
from roundhouse.pool.settings import Settings, check_name
from roundhouse.store.files import blobs
from roundhouse.store.files.holds import Hold
from roundhouse.store.resolving import sources
from roundhouse.store.resolving.model_files import ADAPTER_CONFIG
from roundhouse.store.resolving.sources import is_url
from roundhouse.traffic.filters import read_filter
from roundhouse.traffic.recorder import Recorder
from roundhouse.training.data.sources import DataFile
from roundhouse.training.jobs import Job, Jobs
from roundhouse.training.kinds.kind import Draft, Kind, new_id
from roundhouse.training.options import Options
from roundhouse.training.processes.launch import Program
from roundhouse.training.text import drift, gate, preferences, traffic_data
from roundhouse.training.text.job_files import read_lines, write_lines
from roundhouse.training.text.mix import mix_of
from roundhouse.training.text.teaching import teach

Data = Mapping[str, Sequence[DataFile]]
"""The files for `training`, and perhaps for `validation` and to `keep`. With none to keep, the name forgets its own."""

_CAN_CHAT = ("text", "transformers", "gguf", "external", "pipeline")


class TextKind(Kind):
    last_phase = "judging"
    thrift = "lower max_length or pack_tokens"

    def __init__(self, pool: Pool, store: Jobs, trainers: Mapping[str, Program], recorder: Recorder) -> None:
        super().__init__(pool, store, trainers)
        self._recorder = recorder

    async def draft(
        self,
        base: str,
        name: str | None,
        data: Data,
        given: Mapping[str, Any],
        labels: dict[str, Any],
        hold: Hold,
        traffic: str | None = None,
    ) -> Draft:
        """`traffic` is a name whose records are data too."""
        options, identity = Options.read(given), new_id()
        name = name or identity.replace("job", "")
        check_name(name)
        check_name(_kept_name(name, "0" * 12))
        self._check_replaceable(name)
        for module in ("accelerate", "peft") if options.backend == "torch" else ():
            require(module, "train", "Training")
        if options.load_in_4bit:
            require("bitsandbytes", "qlora", "Training on a 4-bit base")
        if options.trainer is not None:
            self._script(options.trainer)
        version = await self._base(hold, base, name)
        if version.spec.engine != "text":
            raise InvalidRequest(
                f"{base} runs on the {version.spec.engine} engine, and only the text engine's models can be tuned.",
                "model",
            )
        if version.spec.adapter and ADAPTER_CONFIG not in version.spec.adapter:
            raise InvalidRequest(
                f"{base} has an adapter that is not in PEFT's format, so training cannot continue from it. "
                f"Train on its base, {version.source}.",
                "model",
            )
        spec = replace(version.spec, **self._behaviour(name, version.spec))
        job = Job(identity, name, version.source, spec, dict(given), int(time.time()), labels)
        if options.teacher:
            teacher = await contestant_of(self._pool, options.teacher)
            job.teacher = options.teacher if is_url(options.teacher) else f"{teacher.name}@{teacher.spec.version}"
        if traffic:
            job.traffic = self._pool.resolved(traffic)
            await self._recorder.flush()
        elif unused := [key for key in ("since", "until", "min_score", "metadata") if given.get(key) is not None]:
            raise InvalidRequest(f"{unused[0]} chooses among recorded traffic, so it needs --from.", unused[0])
        return Draft(job, partial(self._write_order, job, data))

    def _check_replaceable(self, name: str) -> None:
        if (version := self._pool.current(name)) and version.spec.engine not in _CAN_CHAT:
            raise InvalidRequest(
                f"{name} runs on the {version.spec.engine} engine, and its clients could not use a chat model. "
                "Give the job another name.",
                "name",
            )

    def _write_order(self, job: Job, data: Data, folder: Path) -> None:
        labels = {}
        for role, files in data.items():
            for number, (path, label) in enumerate(files, 1):
                labels[part := role if number == 1 else f"{role}.{number}"] = label
                suffix = Path(label).suffix if Path(label).suffix[1:].isalnum() else ""
                shutil.copyfile(path, folder / f"{part}-data{suffix[:10]}")
        if job.traffic:
            wanted, version = read_filter(job.options | {"name": job.traffic}), (job.teacher or "").partition("@")[2]
            traffic_data.write(self._recorder.records, wanted, Options.read(job.options), version, folder)
            labels[traffic_data.PART] = f"The traffic of {job.traffic}"
        if "keep" in data:
            write_lines(folder / "keep.jsonl", [])
        if job.base.adapter:
            (folder / "start").mkdir()
            for name, path in blobs.verified(self._home, job.base.adapter).items():
                shutil.copyfile(path, folder / "start" / name)
        revision = sources.commit_of(self._pool.instance.database, job.base.files)
        order: dict[str, Any] = {
            "files": job.base.files,
            "source": job.source,
            "revision": revision,
            "options": job.options,
        }
        order |= {"behaviour": job.base.behaviour, "adapter": job.base.adapter, "data": labels, "from": job.traffic}
        order |= {"strategy": job.base.strategy, "budget": self._pool.fleet.limits.get("ram")}
        (folder / "order.json").write_text(json.dumps(order))

    async def prepare(self, job: Job) -> dict[str, Any]:
        records, held = self._recorder.records, self._store.folder(job) / "held-prompts.jsonl"
        if job.traffic:
            await asyncio.to_thread(
                lambda: write_lines(held, ({"hash": each} for each in records.held_out(job.traffic or "")))
            )
        summary = await self._check("roundhouse.training.text.prepare", job)
        if job.traffic and "unanswered" not in summary:
            await asyncio.to_thread(
                lambda: records.hold_out(job.traffic or "", [each["hash"] for each in read_lines(held)])
            )
        return summary

    async def answer(self, job: Job, wanted: Mapping[str, Any]) -> None:
        async def report(done: int, total: int) -> None:
            await self._store.save(job, phase=f"asking the teacher: {done} of {total}")

        folder, base = self._store.folder(job), self._contestant(job, replace(job.base, adapter=None))
        if "teacher" in wanted:
            await teach(await contestant_of(self._pool, job.teacher or ""), folder, report)
            return
        await self._store.save(job, phase="asking the base general questions")
        present = self._pool.current(job.name)
        is_needed = wanted["asked"] or (present and await drift.is_general(self._contestant(job, present.spec), base))
        await asyncio.to_thread(
            write_lines, folder / "mix.jsonl", await mix_of(base, wanted["mix"]) if is_needed else []
        )

    def tidy(self, job: Job) -> None:
        if job.traffic:
            traffic_data.remove_texts(self._store.folder(job))

    async def program(self, job: Job) -> Program:
        if (trainer := job.options.get("trainer")) is None:
            backend = (job.summary or {})["options"].get("backend", "torch")
            return Program(module=f"roundhouse.training.text.{backend}_trainer", accelerated=backend == "torch")
        await asyncio.to_thread(blobs.link_into, self._home, job.base.files, self._store.folder(job) / "base")
        return self._script(trainer)

    async def conclude(self, job: Job) -> str:
        pool, options = self._pool, Options.read(job.options)
        if not self._result(job).is_dir():
            raise RoundhouseError("The trainer ended without writing an adapter to its output_dir.")
        if (keep := self._store.folder(job) / "keep.jsonl").exists():
            examples = await asyncio.to_thread(read_lines, keep)
            await pool.instance.database.insist(pool.instance.keep_examples, job.name, examples)
        kept = replace(self._change(job, self._result(job)), load=False)
        with Hold(pool.instance.database) as hold:
            candidate = (await pool.resolve(hold, kept, Settings(**kept.settings))).spec
            job.served_as = _kept_name(job.name, candidate.version)
            await pool.change(job.served_as, kept)

        def incumbent() -> ModelSpec:
            return version.spec if (version := pool.current(job.name)) else job.base

        if incumbent() == candidate:  # the server was killed just after promoting it
            job.served_as, job.promoted = job.name, True
            return f"It is served as {job.name}."
        # The name may be swapped meanwhile.
        while not job.gate or job.gate["incumbent"]["version"] != incumbent().version:
            job.gate = await self._judge(job, candidate, incumbent())
        if not (job.gate["better"] or options.force):
            way_out = f"It is kept as {job.served_as}; 'roundhouse jobs promote {job.id}' overrides."
            return f"Not promoted: {job.gate['reason']}. {way_out}"
        self.committed.add(job.id)
        await self.promote(job, options.split, shadow=options.shadow, auto=options.auto)
        record = pool.named(job.name).record
        share = f"{100 * record.split:g}% of " if record and record.split else ""
        share = f"a shadow of {100 * record.shadow:g}% of " if record and record.shadow is not None else share
        why = f"{':' if job.gate['better'] else ' by force, although'} {job.gate['reason']}"
        return f"Promoted to {share}{job.name}{why}."

    async def _judge(self, job: Job, new: ModelSpec, old: ModelSpec) -> dict[str, Any]:
        candidate, incumbent, base = (
            self._contestant(job, each) for each in (new, old, replace(job.base, adapter=None))
        )
        rival = "its base" if old == base.spec else "the present version"
        held = await asyncio.to_thread(read_lines, self._store.folder(job) / "heldout.jsonl")
        if job.options.get("method") == "dpo":
            report = await preferences.compare(candidate, incumbent, self._contestant(job, job.base), held, rival)
        else:
            report = await gate.compare(candidate, incumbent, held, rival, replacing=old != base.spec)
        report |= {"samples": []} if job.traffic else {}
        if kept := self._pool.instance.kept_examples(job.name):
            return gate.with_drift(report, await drift.from_kept(candidate, incumbent, kept), rival)
        present = incumbent if self._pool.current(job.name) else None
        return gate.with_drift(report, await drift.from_general(candidate, base, present), rival)

    def _contestant(self, job: Job, spec: ModelSpec) -> Contestant:
        name = self._pool.names.get(job.name)
        return Contestant(self._pool.fleet, job.name, spec, name.settings if name else Settings())

    async def promote(self, job: Job, split: float | None, expect: Expected = None, **trial: bool) -> None:
        self._check_replaceable(job.name)
        await self._serve(job, self._result(job), split, expect, **trial)
        if job.served_as and job.served_as != job.name:
            with contextlib.suppress(NotFound):
                await self._pool.remove(job.served_as)
        job.served_as, job.promoted = job.name, True

    async def withdraw(self, job: Job) -> None:
        if job.served_as and not job.promoted:
            with contextlib.suppress(NotFound):
                await self._pool.remove(job.served_as)
            job.served_as = None

    def _result(self, job: Job) -> Path:
        return self._store.folder(job) / "adapter"


def _kept_name(name: str, version: str) -> str:
    return f"{name}{'-' if ':' in name else ':'}{version}"
