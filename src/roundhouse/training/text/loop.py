"""The training loop for a text model's adapter, which both trainers run."""

import json
import math
import shutil
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Protocol

from roundhouse.core.system.files import new_folder
from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.store.resolving.model_files import PROVENANCE
from roundhouse.training.processes.checkpoints import Checkpoints, last_checkpoint
from roundhouse.training.processes.task import Pace, Task
from roundhouse.training.text import objectives
from roundhouse.training.text.job_files import read_lines, write_lines
from roundhouse.training.text.objectives import Objective, Values
from roundhouse.training.text.packing import Pack, batches, packs, units_of

_WARM_UP = 0.05  # of the steps; the rate then falls linearly


class Trainer(Protocol):
    how: str  # it runs, for people
    padded: bool  # it cannot take a pack's examples end to end
    share: slice  # of each batch, that this process takes

    def log_probabilities(self, pack: Pack) -> Values: ...

    def accumulate(self, pack: Pack, objective: Objective) -> float:
        """Add the pack's gradient, and return its loss."""

    def update(self, step: int, rate: float, loss: float) -> tuple[float, float]:
        """Returns the loss of all processes together, and the length of the gradient."""

    def save_adapter(self, folder: Path) -> None: ...

    def save_optimizer(self, folder: Path) -> None: ...

    def restore(self, checkpoint: Path) -> None: ...


def segments_in(task: Task) -> list[Segment]:
    return [Segment(**each) for each in read_lines(task.folder / task.job["train_file"])]


def train(task: Task, trainer: Trainer, segments: list[Segment]) -> None:
    job, folder, first = task.job, task.folder, 0
    packed = partial(packs, limit=job["pack_tokens"], padded=trainer.padded)
    pairs = _before_training(task, trainer, segments, "the pairs") if job.get("method") == "dpo" else {}
    reference, segments = {pair: sum(values) for pair, values in pairs.items()}, _anchored(task, trainer, segments)
    if last := last_checkpoint(folder):
        trainer.restore(last)
        first = int(last.name)
    total = job["epochs"] * math.ceil(len(units_of(segments)) / job["batch_size"])
    task.report_start(first, trainer.how)

    pace, checkpoints = Pace(task, first, total), Checkpoints(folder, job["checkpoint_seconds"], total)
    remaining = islice(batches(segments, job["batch_size"], job["epochs"], job["seed"]), first, None)
    for step, batch in enumerate(remaining, first + 1):
        objective: Objective = partial(
            objectives.cross_entropy, sum(len(each.labels) for unit in batch for each in unit)
        )
        if reference:
            objective = partial(objectives.dpo, job["beta"], reference, len(batch))
        loss = sum(trainer.accumulate(pack, objective) for pack in packed(batch[trainer.share]))
        share = min(step / math.ceil(_WARM_UP * total), (total + 1 - step) / (total * (1 - _WARM_UP)), 1)
        loss, length = trainer.update(step, job["learning_rate"] * share, loss)
        if not math.isfinite(length):
            raise FloatingPointError(f"the gradient is not finite at step {step}; try a lower learning rate")
        pace.report(step, len(batch), loss=loss)
        if task.is_first and checkpoints.due(step):
            with checkpoints.writing(step) as draft:
                _save(task, trainer, draft)
                trainer.save_optimizer(draft)
    if task.is_first:
        shutil.rmtree(output := folder / job["output_dir"], ignore_errors=True)  # of a run that was killed at its end
        with new_folder(output, output.with_suffix(".part")) as draft:
            _save(task, trainer, draft)


def _before_training(task: Task, trainer: Trainer, segments: list[Segment], what: str) -> dict[int, list[float]]:
    """For each `pair` number, its labels' log-probabilities times their weights, before any step. So a reference needs
    no second copy of the weights."""
    if (path := task.folder / "reference.jsonl").exists():
        return {each["pair"]: each["values"] for each in read_lines(path)}
    task.report(message=f"Scoring {what} as they are before training.")
    found = defaultdict[int, list[float]](list)
    for batch in batches(segments, task.job["batch_size"], 1, 0):
        for pack in packs(batch, task.job["pack_tokens"], padded=trainer.padded):
            for pair, value in zip(pack.pairs, trainer.log_probabilities(pack) * pack.weights, strict=True):
                found[pair or 0].append(float(value))
    if task.is_first:
        write_lines(path, ({"pair": pair, "values": values} for pair, values in found.items()))
    return found


def _anchored(task: Task, trainer: Trainer, segments: list[Segment]) -> list[Segment]:
    """Mixed-in answers repeat, and each is scored once."""
    if not (distinct := {tuple(each.tokens): each for each in segments if each.anchors == []}):
        return segments
    numbered = [replace(each, pair=number) for number, each in enumerate(distinct.values())]
    found = _before_training(task, trainer, numbered, "the mixed-in answers")
    anchors = {tokens: found[number] for number, tokens in enumerate(distinct)}
    return [replace(each, anchors=anchors[tuple(each.tokens)]) if each.anchors == [] else each for each in segments]


def _save(task: Task, trainer: Trainer, folder: Path) -> None:
    trainer.save_adapter(folder)
    shutil.copy(task.folder / "chat_template.jinja", folder)
    facts = {key: value for key, value in task.job.items() if not key.endswith(("_dir", "_file"))}
    (folder / PROVENANCE).write_text(json.dumps({"format": 1, **facts}, indent=2))
