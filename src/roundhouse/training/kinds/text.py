"""A text model's adapter: from a table of examples, through the gate, to a name."""

import asyncio
import contextlib
import json
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest, NotFound, RoundhouseError
from roundhouse.core.formats.gguf_header import gguf_names
from roundhouse.core.formats.sizes import show_size
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.extras import require
from roundhouse.pool.settings import Settings, check_name
from roundhouse.store.files import blobs
from roundhouse.store.files.holds import Hold
from roundhouse.store.resolving import sources
from roundhouse.training.jobs import Job
from roundhouse.training.kinds.kind import Draft, Kind, new_id
from roundhouse.training.options import Options
from roundhouse.training.processes.launch import Program
from roundhouse.training.text import gate

Data = Mapping[str, tuple[Path, str]]
"""The `training` file and perhaps a `validation` one, each with the name that its owner knows."""

_CAN_CHAT = ("text", "transformers", "gguf", "external", "pipeline")


class TextKind(Kind):
    last_phase = "judging"
    thrift = "lower max_length or pack_tokens"

    async def draft(
        self, base: str, name: str | None, data: Data, given: Mapping[str, Any], labels: dict[str, Any], hold: Hold
    ) -> Draft:
        options, identity = Options.read(given), new_id()
        name = name or identity.replace("job", "")
        check_name(name)
        check_name(_kept_name(name, "0" * 12))
        self._check_replaceable(name)
        for module in ("accelerate", "peft"):
            require(module, "train", "Training")
        if options.load_in_4bit:
            require("bitsandbytes", "qlora", "Training on a 4-bit base")
        if options.trainer is not None:
            self._script(options.trainer)
        for path, label in data.values():
            if not path.is_file() or path.stat().st_size > limits.DATASET_BYTES:
                raise InvalidRequest(f"{label} is not a file of at most {show_size(limits.DATASET_BYTES)}.", "data")
        version = await self._base(hold, base, name)
        if version.spec.engine != "text":
            raise InvalidRequest(
                f"{base} runs on the {version.spec.engine} engine, and only the text engine's models can be tuned.",
                "model",
            )
        if gguf_names(version.spec.files):
            raise InvalidRequest(
                f"{base} is a GGUF file, which the trainer cannot read. Train on the model that it was made from; "
                "the adapter then runs on the file too.",
                "model",
            )
        spec = replace(version.spec, **self._behaviour(name, version.spec))
        job = Job(identity, name, version.source, spec, dict(given), int(time.time()), labels)
        return Draft(job, partial(self._write_order, job, data))

    def _check_replaceable(self, name: str) -> None:
        if (version := self._pool.current(name)) and version.spec.engine not in _CAN_CHAT:
            raise InvalidRequest(
                f"{name} runs on the {version.spec.engine} engine, and its clients could not use a chat model. "
                "Give the job another name.",
                "name",
            )

    def _write_order(self, job: Job, data: Data, folder: Path) -> None:
        for part, (path, label) in data.items():
            suffix = Path(label).suffix if Path(label).suffix[1:].isalnum() else ""
            shutil.copyfile(path, folder / f"{part}-data{suffix[:10]}")
        revision = sources.commit_of(self._pool.instance.database, job.base.files)
        order = {"files": job.base.files, "source": job.source, "revision": revision, "options": job.options}
        order["behaviour"] = job.base.behaviour
        (folder / "order.json").write_text(
            json.dumps(order | {"data": {part: label for part, (_, label) in data.items()}})
        )

    async def prepare(self, job: Job) -> dict[str, Any]:
        summary = await self._check("roundhouse.training.text.prepare", job)
        counts = "{examples} examples to train on, in {steps} steps; {held_out} held out.".format(**summary)
        return summary | {"notes": [*summary["notes"], counts]}

    async def program(self, job: Job) -> Program:
        if (trainer := job.options.get("trainer")) is None:
            return Program(module="roundhouse.training.text.trainer")
        await asyncio.to_thread(blobs.link_into, self._home, job.base.files, self._store.folder(job) / "base")
        return self._script(trainer)

    async def conclude(self, job: Job) -> str:
        pool, options = self._pool, Options.read(job.options)
        if not self._result(job).is_dir():
            raise RoundhouseError("The trainer ended without writing an adapter to its output_dir.")
        held = [json.loads(line) for line in (self._store.folder(job) / "heldout.jsonl").read_bytes().splitlines()]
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
            replacing = incumbent() != job.base
            job.gate = await gate.compare(pool.fleet, job.name, candidate, incumbent(), held, replacing=replacing)
        if not (job.gate["better"] or options.force):
            way_out = f"It is kept as {job.served_as}; 'roundhouse jobs promote {job.id}' overrides."
            return f"Not promoted: {job.gate['reason']}. {way_out}"
        self.committed.add(job.id)
        await self.promote(job, options.split)
        record = pool.named(job.name).record
        share = f"{100 * record.split:g}% of " if record and record.split else ""
        why = f"{':' if job.gate['better'] else ' by force, although'} {job.gate['reason']}"
        return f"Promoted to {share}{job.name}{why}."

    async def promote(self, job: Job, split: float | None, expect: str | None = None) -> None:
        self._check_replaceable(job.name)
        await self._serve(job, self._result(job), split, expect)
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
