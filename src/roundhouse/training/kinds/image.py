"""A diffusion model's LoRA: from kohya's keys and folders of pictures, to a name."""

import asyncio
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from roundhouse.core.errors import InvalidRequest, RoundhouseError
from roundhouse.core.formats.diffusion import LORA, Diffusion
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.extras import require
from roundhouse.pool.names.changes import Expected
from roundhouse.pool.pool import Pool
from roundhouse.pool.settings import check_name, check_options, is_name
from roundhouse.store.files import blobs
from roundhouse.store.files.holds import Hold
from roundhouse.training.image.datasets import read_subsets
from roundhouse.training.image.form import from_form
from roundhouse.training.image.inputs import Inputs
from roundhouse.training.image.keys import sort_keys, together
from roundhouse.training.image.paths import local_path, model_source
from roundhouse.training.image.recipe import KEYS, WITHOUT_WHEELS, Recipe
from roundhouse.training.image.results import deliver, deliver_events, list_samples, thin_out
from roundhouse.training.jobs import Job, Jobs
from roundhouse.training.kinds.kind import Draft, Kind
from roundhouse.training.processes.launch import Program

_BASE = "pretrained_model_name_or_path"


class ImageKind(Kind):
    last_phase = "loading"
    thrift = "set gradient_checkpointing, or lower train_batch_size or resolution"

    def __init__(self, pool: Pool, store: Jobs, trainers: Mapping[str, Program]) -> None:
        super().__init__(pool, store, trainers)
        self._delivered: dict[Path, Path] = {}  # of the job that is training

    async def draft(self, values: Mapping[str, Any], root: Path, identity: str, hold: Hold) -> Draft:
        """Relative paths start at `root`."""
        values = from_form(values)
        given = {"seed": secrets.randbits(32)} | {key: value for key, value in values.items() if key in KEYS}
        config_file = Recipe(dataset_config=str(given.get("dataset_config", "")))
        checks = (
            partial(sort_keys, values, KEYS),
            partial(Recipe.read, given),
            partial(read_subsets, config_file, root),
        )
        (_, needless), recipe, _ = await asyncio.to_thread(together, checks)
        check_options(given)
        for key in (key for key in (_BASE, "train_data_dir") if not getattr(recipe, key)):
            if key == _BASE or not recipe.dataset_config:
                raise InvalidRequest(f"The job has no {key}.", key)
        if recipe.logging_dir:
            require("tensorboardX", "image", "logging_dir")
            try:
                given["logging_dir"] = str(local_path("logging_dir", recipe.logging_dir, root))
            except InvalidRequest:  # a folder on another machine is no reason to refuse the job
                del given["logging_dir"]
                needless.append("logging_dir")
        for module in ("diffusers", "peft", "accelerate", recipe.optimizer_package):
            if module not in WITHOUT_WHEELS:
                require(module, "image", "Training on pictures")
        check_name(name := recipe.name or _name_for(recipe.output_name, identity))
        self._check_replaceable(name)
        inputs = await asyncio.to_thread(Inputs.find, recipe, root)
        base = model_source(_BASE, recipe.pretrained_model_name_or_path, root)
        config = {"config": model_source("model_config", recipe.model_config, root)} if recipe.model_config else None
        version = await self._base(hold, base, name, config)
        if version.adapter:
            raise InvalidRequest(f"{base} is an adapter. Train on its base, {version.source}.", "model")
        if version.spec.engine != "image":
            raise InvalidRequest(f"{base} runs on the {version.spec.engine} engine, not the image engine.", _BASE)
        spec = await asyncio.to_thread(self._as_trained, version.spec, recipe)
        given |= {"nodes": recipe.nodes} if "nodes" in given else {}
        given |= {"output_dir": str(inputs.output_dir)} if inputs.output_dir else {}
        job = Job(identity, name, version.source, spec, given, int(time.time()), kind="image")
        notes = [*[f"These keys have no effect here: {', '.join(needless)}."] * bool(needless), *inputs.listing.notes]
        order = {"files": spec.files, "model_options": spec.options or {}, "options": given, "notes": notes}
        base_name = PurePosixPath(version.source.replace("\\", "/")).name
        return Draft(job, partial(inputs.copy_into, order | {"base_name": base_name}))

    def _as_trained(self, spec: ModelSpec, recipe: Recipe) -> ModelSpec:
        """The result is served with the noise schedule that it was trained on. Configs say `v_parameterization = false`
        as a matter of course, so that counts only where the model's own files are silent."""
        options = dict(spec.options or {})
        model = Diffusion(blobs.locate(self._home, spec.files), options)
        wanted = "v_prediction" if recipe.v_parameterization else "epsilon"
        counts = recipe.v_parameterization or (recipe.v_parameterization is False and not model.states_prediction)
        if counts and wanted != model.prediction:
            options["prediction"] = wanted
        if recipe.zero_terminal_snr and not model.scheduler.get("rescale_betas_zero_snr"):
            options["zero_terminal_snr"] = True
        return replace(spec, options=options or None)

    def _check_replaceable(self, name: str) -> None:
        if (version := self._pool.current(name)) and LORA not in (version.spec.adapter or {}):
            raise InvalidRequest(f"{name} serves a model that is not an image LoRA. Give the job another name.", "name")

    async def prepare(self, job: Job) -> dict[str, Any]:
        return await self._check("roundhouse.training.image.prepare", job)

    async def program(self, job: Job) -> Program:
        self._delivered = {}
        return Program(module="roundhouse.training.image.trainer")

    async def collect(self, job: Job) -> None:
        if trouble := await self._take_up(job):
            await self._store.note(job, trouble)

    async def _take_up(self, job: Job) -> str | None:
        """A full or missing output_dir is no reason to stop: the job's folder has the files too."""
        folder, recipe = self._store.folder(job), Recipe.read(job.options)
        job.samples = await asyncio.to_thread(list_samples, folder, (job.summary or {})["prompts"])
        await self._store.save(job)
        try:
            if recipe.logging_dir:
                run = re.sub(r"[/\\]", "-", recipe.log_prefix) + time.strftime(
                    "%Y%m%d%H%M%S", time.localtime(job.created)
                )
                await asyncio.to_thread(deliver_events, folder, Path(recipe.logging_dir, f"{run}-{job.id[-8:]}"))
        except OSError as error:
            await self._store.note(job, f"logging_dir cannot be written: {error.strerror}.")
        try:
            await asyncio.to_thread(thin_out, folder, recipe, self._delivered)
            if recipe.output_dir:
                place = Path(recipe.output_dir), recipe.output_name, job.id[-8:]
                await asyncio.to_thread(deliver, folder, *place, self._delivered)
        except OSError as error:
            return f"output_dir cannot be written: {error.strerror}. The files are in {folder / 'outputs'}."
        return None

    async def conclude(self, job: Job) -> str:
        result = self._result(job)
        saved = await self._take_up(job) or f"Saved {self._delivered.get(result, result)}."
        self.committed.add(job.id)
        try:
            await self.promote(job, None)
        except RoundhouseError as error:
            return f"{saved} It is not served: {error} 'roundhouse jobs promote {job.id}' tries again."
        return f"{saved} It is served as {job.name}."

    async def promote(self, job: Job, split: float | None, expect: Expected = None) -> None:
        self._check_replaceable(job.name)
        await self._serve(job, self._result(job), split, expect)
        job.served_as, job.promoted = job.name, True

    def _result(self, job: Job) -> Path:
        return self._store.folder(job) / "outputs" / f"{Recipe.read(job.options).output_name}.safetensors"


def _name_for(output_name: str, identity: str) -> str:
    """A file's name may be in any script, and a model's may not. Without letters of its own, it could be another's."""
    name = "-".join(output_name.split())
    return name if is_name(name) else f"lora-{identity[-8:]}"
