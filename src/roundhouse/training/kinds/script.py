"""A job that a registered script does, such as kohya's own for Flux. It gets the keys as they were given."""

import asyncio
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

from roundhouse.core.checks import check_text
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.sizes import parse_size
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system import machine
from roundhouse.pool.settings import check_options
from roundhouse.training.image.keys import ADVICE
from roundhouse.training.image.paths import existing_path, local_path, model_source
from roundhouse.training.image.previews import prompt_lines
from roundhouse.training.image.recipe import read_gpu_ids
from roundhouse.training.jobs import Job
from roundhouse.training.kinds.kind import Draft, Kind
from roundhouse.training.options import Options
from roundhouse.training.processes import run
from roundhouse.training.processes.launch import Program

_BUILT_IN = ("sd-lora", "sdxl-lora")
_OURS = ("trainer", "model_train_type", "gpu_ids", "processes", "threads", "memory", "name")
_SECRETS = ("wandb_api_key", "huggingface_token")
# The script runs in the job's folder, so these are made absolute.
_FOLDERS = ("train_data_dir", "reg_data_dir")
_MODELS = ("pretrained_model_name_or_path", "vae", "ae", "clip_l", "clip_g", "t5xxl", "gemma2", "network_weights")
_PLACES = ("output_dir", "logging_dir", "resume", "dataset_config", "in_json")
_MEMORY = "2GiB"


def trainer_for(values: Mapping[str, Any]) -> str | None:
    """None if it is the built-in one."""
    kind = values.get("model_train_type", _BUILT_IN[0])
    check_text("model_train_type", kind)
    check_text("trainer", trainer := values.get("trainer", kind))
    return None if "trainer" not in values and kind in _BUILT_IN else str(trainer)


class ScriptKind(Kind):
    last_phase = "finishing"
    thrift = "lower the job's key memory"
    resumes = False

    async def draft(self, trainer: str, values: Mapping[str, Any], root: Path, identity: str) -> Draft:
        if "trainer" not in values and trainer not in self._trainers:
            raise InvalidRequest(
                f"The model_train_type {trainer!r:.80} is not built in; {' and '.join(_BUILT_IN)} are. {ADVICE}, "
                "under the type's name.",
                "model_train_type",
            )
        self._script(trainer)
        check_options(dict(values))
        gpus = read_gpu_ids(values["gpu_ids"]) if "gpu_ids" in values else None
        Options(gpu_ids=gpus, processes=values.get("processes"), threads=values.get("threads"))
        parse_size("memory", values.get("memory", _MEMORY))
        config, prompts = await asyncio.to_thread(_config, values, root)
        shown = {key: value for key, value in values.items() if key not in _SECRETS}
        shown |= {"trainer": trainer, "gpu_ids": gpus, "output_dir": config.get("output_dir")}
        name, source = (str(config.get(key, "")) for key in ("output_name", _MODELS[0]))
        job = Job(identity, name or "last", source, ModelSpec("script", {}), shown, int(time.time()), kind="script")
        return Draft(job, partial(_write_config, config, prompts))

    async def prepare(self, job: Job) -> dict[str, Any]:
        """What a script needs is not known, so it gets the whole budget of each of its GPUs."""
        given = job.options
        cards = [] if given["gpu_ids"] == [] else await run.graphics_cards(self._home)
        usual = range(given.get("processes", 1) if cards else 0)
        gpus = list(usual if given["gpu_ids"] is None else given["gpu_ids"])
        for gpu in (gpu for gpu in gpus if gpu >= len(cards)):
            raise InvalidRequest(f"There is no GPU {gpu}: PyTorch finds {len(cards)}.", "gpu_ids")
        capacity = {f"cuda:{gpu}": cards[gpu]["bytes"] for gpu in gpus}
        memory = {gpu: self._pool.fleet.limits.get(gpu, machine.default_budget(size)) for gpu, size in capacity.items()}
        options = {
            "gpu_ids": gpus,
            "processes": len(gpus) or given.get("processes", 1),
            "threads": given.get("threads"),
        }
        return {
            "options": options,
            "memory": memory | {"ram": parse_size("memory", given.get("memory", _MEMORY))},
            "capacity": capacity,
            "notes": [f"The trainer {given['trainer']} logs to {self._store.folder(job) / 'log.txt'}."],
        }

    async def program(self, job: Job) -> Program:
        return replace(self._script(job.options["trainer"]), flag="--config_file")

    async def conclude(self, job: Job) -> str:
        return f"The trainer has ended. Its output_dir is {job.options['output_dir'] or self._store.folder(job)}."


def _config(values: Mapping[str, Any], root: Path) -> tuple[dict[str, Any], list[str]]:
    config = {key: value for key, value in values.items() if key not in _OURS}
    for key in config.keys() & {*_FOLDERS, *_MODELS, *_PLACES, "sample_prompts"}:
        check_text(key, text := config[key])
        if key in _MODELS:
            config[key] = model_source(key, text, root)
        elif key in _FOLDERS:
            config[key] = os.path.abspath(existing_path(key, text, root, folder=True))
        elif key in _PLACES or text.lower().endswith((".toml", ".json")):
            config[key] = os.path.abspath(local_path(key, text, root))
    try:
        tomli_w.dumps(config).encode()
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"The keys cannot be written as TOML: {error!s:.200}.") from None
    given = config.get("sample_prompts", "")
    return config, prompt_lines(given, root) if given and not given.lower().endswith((".toml", ".json")) else []


def _write_config(config: dict[str, Any], prompts: list[str], folder: Path) -> None:
    if prompts:
        (folder / "prompts.txt").write_text("\n".join(prompts), "utf-8")
        config = config | {"sample_prompts": str(folder / "prompts.txt")}
    (folder / "job.toml").write_text(tomli_w.dumps({"output_dir": str(folder)} | config), "utf-8")
