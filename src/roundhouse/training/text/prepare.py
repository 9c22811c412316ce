"""Checks and tokenises a job's data, and settles its open options, before any weights load.

It runs as `python -m roundhouse.training.text.prepare HOME FOLDER`, since the server imports no tokenizer. It reads
`order.json` in the job's folder, and prints a summary or an error as JSON.
"""

import hashlib
import json
import math
import sys
from collections import defaultdict
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest, RoundhouseError
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.files import replacing
from roundhouse.runtime.architecture import Architecture
from roundhouse.runtime.cache import RecurrentState
from roundhouse.runtime.devices import CUDA_CONTEXT_BYTES
from roundhouse.store.home import Home
from roundhouse.store.resolving.model_files import ADAPTER_CONFIG
from roundhouse.training.data.examples import Dataset, read_dataset
from roundhouse.training.data.holdout import greetings_of, hold_out, identity
from roundhouse.training.data.tokenized import Tokenizing
from roundhouse.training.options import Options
from roundhouse.training.processes.devices import choose_gpus
from roundhouse.training.text.job_files import read_lines, write_lines
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Linear

_ENOUGH_STEPS, _MOST_EPOCHS = 200, 10  # small datasets are repeated until the optimiser has had its turns
_RANK = 16
_LIBRARY_BYTES = 700 * 2**20
_MASK_BYTES = 20  # for each pair of a pack's tokens: their distance, and two masks as flags and as numbers
_CHECKPOINTING_BYTES = 2 * 2**30  # of activations, past which they are recomputed instead of kept


def prepare(home: Home, folder: Path) -> dict[str, Any]:
    order = json.loads((folder / "order.json").read_bytes())
    options = _continuing(Options.read(order["options"]), folder / "start")
    spec = ModelSpec("text", order["files"], adapter=order.get("adapter"), **order.get("behaviour", {}))
    tokenize = Tokenizing(home, spec)
    model, processor = tokenize.model, tokenize.processor
    if "rwkv" in model.details and options.load_in_4bit:
        raise InvalidRequest("load_in_4bit is not implemented for RWKV.", "load_in_4bit")
    notes, tokenized, digest = list[str](), defaultdict[str, list[Any]](list), hashlib.sha256()
    for part, label in order["data"].items():
        role, path = part.partition(".")[0], next(folder.glob(f"{part}-data*"))
        dataset = read_dataset(path, options, label)
        tokenized[role] += tokenize(dataset, options.max_length)
        notes += dataset.check(label, skip_invalid=options.skip_invalid)
        digest.update(path.read_bytes() if role == "training" else b"")
    if kept := [example for example, _ in tokenized.pop("keep", ())]:
        if len(kept) > limits.KEPT_ROWS or any("text" in each for each in kept):
            raise InvalidRequest(f"A name can keep up to {limits.KEPT_ROWS} prompts, each with its answer.", "keep")
        write_lines(folder / "keep.jsonl", kept)

    given = tokenized.get("validation")
    greetings = greetings_of([each for part in tokenized.values() for each, _ in part])
    key = partial(identity, greetings=greetings)
    aside = (
        {key(each) for each, _ in given}
        if given
        else hold_out([e for e, _ in tokenized["training"]], options.holdout, greetings)
    )
    training = [(example, segments) for example, segments in tokenized["training"] if key(example) not in aside]
    held = {key(each): each for each, _ in given or tokenized["training"] if key(each) in aside}
    if repeats := len(tokenized["training"]) + len(given or ()) - len(training) - len(held):
        notes.append(f"{repeats} examples repeat a held-out question, and are neither trained on nor judged twice.")
    if not training:
        raise InvalidRequest("Every training example is also in the validation file.", "data")
    own = len(training)
    if options.mix and not (folder / "mix.jsonl").exists():
        return {"mix_wanted": math.ceil(options.mix * own)}
    if options.mix:
        mixed = Dataset("line", [], [], [], examples=list(enumerate(read_lines(folder / "mix.jsonl"))))
        training += tokenize(mixed, options.max_length)
        notes.append(f"{len(training) - own} of the base's own answers to general prompts are mixed in.")
    segments = [segment for _, each in training for segment in each]
    write_lines(folder / "train.jsonl", map(asdict, segments))
    write_lines(folder / "examples.jsonl", (example for example, _ in training))
    write_lines(folder / "heldout.jsonl", held.values())
    with replacing(folder / "chat_template.jinja") as template:
        template.write(processor.chat.source.encode())

    steps = math.ceil(len(segments) / options.batch_size)
    settled = _settle(options, model, steps, sorted(len(each.tokens) for each in segments))
    provenance = {"base": order["source"], "base_revision": order["revision"], "data_sha256": digest.hexdigest()}
    job = {"model_dir": "base", "train_file": "train.jsonl", "examples_file": "examples.jsonl", "output_dir": "adapter"}
    job |= {"start_dir": "start" if spec.adapter else None} | provenance | settled["options"]
    with replacing(folder / "job.toml") as out:
        tomli_w.dump({key: value for key, value in job.items() if value is not None}, out)
    tokens = sum(len(each.labels) for each in segments) * settled["options"]["epochs"]
    counts = {"examples": own, "held_out": len(held), "trained_tokens": tokens}
    return settled | counts | provenance | {"steps": steps * settled["options"]["epochs"], "notes": notes}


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


def _settle(options: Options, model: Architecture, steps: int, lengths: list[int]) -> dict[str, Any]:
    gpus, capacity = choose_gpus(options.gpu_ids, options.processes)
    processes, pack = len(gpus) or options.processes or 1, options.pack_tokens or (2048 if gpus else 512)
    table = model.embedding
    linears = [each for layer in model.layers for each in layer.weights() if isinstance(each, Linear)]
    chosen, adapted = model.experts[1], [each for each in linears if not each.experts]
    tokens = max(lengths[-1], min(pack, sum(lengths[-options.batch_size :])))
    element = 2 if options.precision == "bf16" or (gpus and not options.precision) else 4
    kept = (
        tokens * element * sum(2 * (each.inputs + each.outputs) * (chosen if each.experts else 1) for each in linears)
    )
    recompute = (
        kept > _CHECKPOINTING_BYTES if options.gradient_checkpointing is None else options.gradient_checkpointing
    )
    weights = sum(each.inputs * each.outputs for each in adapted) * (0.6 if options.load_in_4bit else element)
    weights += element * sum(each.inputs * each.outputs * each.experts for each in linears)  # which 4 bits leave whole
    weights += element * sum(math.prod(shape) for each in model.input_weights()[1:] for _, shape in each.tensors())
    rank = options.rank or _RANK
    adapter = 20 * rank * sum(each.inputs * len(each.parts) + each.outputs for each in adapted)
    caches = (each.cache for each in model.layers if isinstance(each.cache, RecurrentState))
    state = max((sum(each.sizes.values()) for each in caches), default=0)
    # RWKV keeps one layer's for every token, as it is recomputed; the others keep one for each 64 tokens.
    states = 16 * tokens * state if "rwkv" in model.details else len(model.layers) * tokens * state // 4
    activations = (
        states + (kept * 3 / (len(model.layers) + 1) if recompute else kept) + 12 * tokens * table.num_embeddings
    )
    activations += _MASK_BYTES * tokens**2 * any(not isinstance(each.cache, RecurrentState) for each in model.layers)
    each = int(weights + 2 * element * table.num_embeddings * table.hidden_size + adapter + activations)
    memory = dict.fromkeys(capacity, each + CUDA_CONTEXT_BYTES)
    memory["ram"] = processes * (_LIBRARY_BYTES + (2 * 2**30 if gpus else each))
    rate = options.learning_rate or (5e-4 if table.hidden_size <= 1024 else 2e-4)
    settled = asdict(options) | {
        "epochs": options.epochs or min(_MOST_EPOCHS, math.ceil(_ENOUGH_STEPS / steps)),
        "learning_rate": rate * options.learning_rate_multiplier,
        "learning_rate_multiplier": 1.0,
        "rank": rank,
        "alpha": options.alpha or 2 * rank,
        "pack_tokens": pack,
        "gradient_checkpointing": recompute,
        "processes": processes,
        "gpu_ids": list(gpus),
    }
    return {"options": settled, "memory": memory, "capacity": capacity}


if __name__ == "__main__":
    try:
        print(json.dumps(prepare(Home(Path(sys.argv[1])), Path(sys.argv[2]))))
    except RoundhouseError as refusal:
        print(json.dumps({"error": [refusal.code, refusal.message, refusal.field]}))
