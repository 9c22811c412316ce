"""What the first process writes: LoRAs and states in `outputs/`, pictures in `samples/`, and `checkpoints/`."""

import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system.files import replacing
from roundhouse.core.tasks import Draw
from roundhouse.engines.image.denoising import draw
from roundhouse.engines.image.loading import Parts
from roundhouse.training.image.plan import Plan
from roundhouse.training.image.recipe import Recipe
from roundhouse.training.image.results import EVENTS, STATE, sample_name
from roundhouse.training.image.trainer.descent import Descent
from roundhouse.training.image.trainer.metadata import describe, write_lora
from roundhouse.training.image.trainer.network import Network
from roundhouse.training.processes.checkpoints import Checkpoints
from roundhouse.training.processes.ranks import Rank

DTYPES = {"no": torch.float32, "float": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Outputs:
    def __init__(self, rank: Rank, parts: Parts, recipe: Recipe, plan: Plan, order: Mapping[str, Any]) -> None:
        self._folder, self._parts, self._recipe, self._plan = rank.folder, parts, recipe, plan
        self._report, self._unlogged = rank.report, list[tuple[int, float, dict[str, float]]]()
        self._metadata = describe(recipe, parts.model, plan, order)
        self._checkpoints = Checkpoints(rank.folder, recipe.checkpoint_seconds, plan.steps)
        side, skip = parts.model.side, max(1, recipe.clip_skip)
        usual = Draw("", side, side, steps=30, guidance_scale=7.5, sampler=recipe.sample_sampler, clip_skip=skip)
        self._previews = [replace(usual, **each) for each in order["previews"]]

    def write(self, step: int, loss: float, network: Network, descent: Descent) -> bool:
        """All that is due after this step, and whether there was any. The checkpoint is last: a resumed run goes on
        after it."""
        recipe, plan, stems = self._recipe, self._plan, self._plan.saves(step)
        facts = {"ss_steps": step, "ss_epoch": plan.epoch_of(step), "ss_training_finished_at": time.time()}
        for stem in stems:
            metadata = self._metadata | ({} if recipe.no_metadata else {key: str(each) for key, each in facts.items()})
            tensors = network.tensors(DTYPES[recipe.save_precision])
            write_lora(self._folder / "outputs" / f"{stem}.safetensors", tensors, metadata)
            if recipe.save_state or (recipe.save_state_on_train_end and stem == recipe.output_name):
                descent.save(self._folder / "outputs" / f"{stem}-state" / STATE, step)
        if sampled := plan.samples(step):
            self.sample(step)
        if recipe.logging_dir:
            rates = {f"lr/{part.replace('_', '')}": rate for part, rate in descent.rates().items()}
            self._unlogged.append((step, time.time(), {"loss/current": loss, **rates}))
        due = self._checkpoints.due(step)
        if self._unlogged and (due or stems):
            self._log(step)
        if due:
            with self._checkpoints.writing(step) as draft:
                descent.save(draft / STATE, step)
        return bool(stems) or sampled or due

    def _log(self, step: int) -> None:
        """TensorBoard reads a run's files in the order of their names. So each is whole, and is delivered once."""
        from tensorboardX import SummaryWriter

        with tempfile.TemporaryDirectory() as scratch:
            with SummaryWriter(scratch, flush_secs=1) as writer:
                for each, seconds, scalars in self._unlogged:
                    for tag, value in scalars.items():
                        writer.add_scalar(tag, value, each, seconds)
            with replacing(self._folder / "outputs" / f"{EVENTS}{step:010d}") as file:
                file.writelines(path.read_bytes() for path in Path(scratch).iterdir())
        self._unlogged.clear()

    def sample(self, step: int) -> None:
        for network in self._parts.networks.values():
            network.eval()
        for index, request in enumerate(self._previews):
            steps = draw(self._parts, request, (self._recipe.seed or 0) if request.seed is None else request.seed)
            try:
                while True:
                    next(steps)
            except StopIteration as end:
                with replacing(self._folder / "samples" / sample_name(step, index)) as file:
                    end.value.save(file, "png")
            except InvalidRequest as error:  # which is not worth the run
                self._report(message=f"Sample {index + 1} of step {step} could not be drawn: {error}")
        for network in self._parts.networks.values():
            network.train()
