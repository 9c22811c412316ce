"""Checks and tokenises a job's data, and settles its open options, before any weights load.

It runs as `python -m roundhouse.training.text.prepare HOME FOLDER`, since the server imports no tokenizer. It reads
`order.json` in the job's folder, and prints a summary or an error as JSON.
"""

import json
import math
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tomli_w

from roundhouse.core.errors import InvalidRequest, RoundhouseError
from roundhouse.core.formats.sizes import show_size
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system import machine
from roundhouse.core.system.files import replacing
from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.store.home import Home
from roundhouse.store.resolving.model_files import ADAPTER_CONFIG
from roundhouse.training.data.tokenized import Tokenizing
from roundhouse.training.options import Options
from roundhouse.training.processes.devices import choose_gpus
from roundhouse.training.text.backends import choose_backend, earlier_adapter, served_strategy
from roundhouse.training.text.cpu_trainer import sizing as cpu_sizing
from roundhouse.training.text.job_data import JobData, Unanswered
from roundhouse.training.text.packing import units_of
from roundhouse.training.text.torch_trainer import sizing as torch_sizing
from roundhouse.weights.json_config import Config

_ENOUGH_STEPS, _MOST_EPOCHS = 200, 10  # small datasets are repeated until the optimiser has had its turns
_RANK = 16
_PREFERENCE_RATE, _PREFERENCE_EPOCHS = 0.1, 3  # beside imitation: preferences push without bound, so more gently


def prepare(home: Home, folder: Path) -> dict[str, Any]:
    order = json.loads((folder / "order.json").read_bytes())
    options = _continuing(Options.read(order["options"]), folder / "start")
    spec = ModelSpec(
        "text", order["files"], order.get("strategy"), adapter=order.get("adapter"), **order.get("behaviour", {})
    )
    tokenize = Tokenizing(home, spec)
    model, checkpoint = tokenize.model, tokenize.checkpoint
    if "rwkv" in model.details and options.load_in_4bit:
        raise InvalidRequest("load_in_4bit is not implemented for RWKV.", "load_in_4bit")
    gpus, capacity = ([], {}) if options.backend == "cpu" else choose_gpus(options.gpu_ids, options.processes)
    backend, why = None, ""
    if not options.trainer:
        earlier = earlier_adapter(folder, model, checkpoint)
        backend, why = choose_backend(options, spec, model, checkpoint, earlier, has_gpus=bool(gpus))
    gpus, capacity = ([], {}) if backend == "cpu" else (gpus, capacity)
    try:
        data = JobData(folder, order, options, tokenize)
    except Unanswered as wanted:
        return {"unanswered": wanted.args[0]}
    with replacing(folder / "chat_template.jinja") as template:
        template.write(tokenize.processor.chat.source.encode())

    job = _settled(replace(options, backend=backend), model.embedding.hidden_size, data.segments, gpus)
    if backend == "cpu":
        job["strategy"] = served_strategy(spec, checkpoint)
        needs = cpu_sizing.size(home, model, checkpoint, data.segments, job, order.get("budget") or machine.memory())
    else:
        needs = torch_sizing.size(model, data.segments, job, list(capacity))
    job["recomputed"] = needs.pop("recomputed")
    job["gradient_checkpointing"] = bool(job["recomputed"])
    provenance = {"base": order["source"], "base_revision": order["revision"], "data_sha256": data.digest}
    provenance |= {"labelled_by": "model"} if options.teacher else {}
    places = {
        "model_dir": "base",
        "train_file": "train.jsonl",
        "examples_file": "examples.jsonl",
        "output_dir": "adapter",
    }
    places |= {"start_dir": "start"} if spec.adapter else {}
    with replacing(folder / "job.toml") as out:
        tomli_w.dump({key: value for key, value in (places | provenance | job).items() if value is not None}, out)

    steps = job["epochs"] * math.ceil(len(units_of(data.segments)) / options.batch_size)
    notes = [*data.notes, f"{data.examples} examples to train on, in {steps} steps; {data.held_out} held out."]
    if backend:
        shared = sum(needs.get("shared", {}).values())
        sharing = f", of which it shares {show_size(shared)} with serving" * bool(shared)
        memory = show_size(sum(needs["memory"].values()) + shared)
        notes.append(f"It takes the {backend} trainer, since {why}, and about {memory} of memory{sharing}.")
    tokens = sum(len(each.labels) for each in data.segments) * job["epochs"]
    counts = {"examples": data.examples, "held_out": data.held_out, "trained_tokens": tokens, "steps": steps}
    return {"options": job, "capacity": capacity, "notes": notes, **needs, **counts, **provenance}


def _continuing(options: Options, start: Path) -> Options:
    """An adapter that is trained further keeps its shape."""
    if not start.is_dir():
        return options
    config = Config.load({path.name: path for path in start.iterdir()}, ADAPTER_CONFIG)
    own = {"rank": int(config.number("r", 8)), "alpha": config.number("lora_alpha", 8)}
    for key, value in own.items():
        if getattr(options, key) not in (None, value):
            raise InvalidRequest(f"The adapter that training continues from has the {key} {value:g}, which stays.", key)
    return replace(options, rank=int(own["rank"]), alpha=own["alpha"])


def _settled(options: Options, width: int, segments: list[Segment], gpus: list[int]) -> dict[str, Any]:
    steps, prefers = math.ceil(len(units_of(segments)) / options.batch_size), options.method == "dpo"
    rate = options.learning_rate or (5e-4 if width <= 1024 else 2e-4) * (_PREFERENCE_RATE if prefers else 1)
    return asdict(options) | {
        "epochs": options.epochs
        or min(_PREFERENCE_EPOCHS if prefers else _MOST_EPOCHS, math.ceil(_ENOUGH_STEPS / steps)),
        "learning_rate": rate * options.learning_rate_multiplier,
        "learning_rate_multiplier": 1.0,
        "rank": options.rank or _RANK,
        "alpha": options.alpha or 2 * (options.rank or _RANK),
        "pack_tokens": options.pack_tokens or (2048 if gpus else 512),
        "processes": len(gpus) or options.processes or 1,
        "gpu_ids": gpus,
    }


if __name__ == "__main__":
    try:
        print(json.dumps(prepare(Home(Path(sys.argv[1])), Path(sys.argv[2]))))
    except RoundhouseError as refusal:
        print(json.dumps({"error": [refusal.code, refusal.message, refusal.field]}))
