"""Which pictures each step takes, and after which steps there are saves and samples. It depends only on the job."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.training.image.buckets import Size
from roundhouse.training.image.folders import Item
from roundhouse.training.image.recipe import Recipe


@dataclass(frozen=True)
class Batch:
    pictures: list[int]  # all of one bucket
    seed: int  # of all its randomness, so that it is the same on any process, and after a restart


def read_items(folder: Path) -> list[Item]:
    with (folder / "pictures.jsonl").open("rb") as lines:
        return [Item(**json.loads(line)) for line in lines]


class Plan:
    def __init__(self, recipe: Recipe, items: Sequence[Item], buckets: Sequence[Size]) -> None:
        self._recipe, self.items, self.buckets = recipe, items, buckets
        self.repeats = _balanced(items)
        self.counts = Counter[Size]()  # of an epoch's pictures
        for bucket, repeats in zip(buckets, self.repeats, strict=True):
            self.counts[bucket] += repeats
        self.batches = sum(math.ceil(count / recipe.train_batch_size) for count in self.counts.values())
        self._width = recipe.step_batches
        self.epoch_steps = math.ceil(self.batches / self._width)
        self.steps = recipe.max_train_epochs * self.epoch_steps or recipe.max_train_steps
        self.epochs = math.ceil(self.steps / self.epoch_steps)
        ratio = recipe.save_n_epoch_ratio
        self._save_epochs = max(1, self.epochs // ratio) if ratio else recipe.save_every_n_epochs
        self._sample_steps = recipe.sample_every_n_epochs * self.epoch_steps or recipe.sample_every_n_steps

    def epoch_of(self, step: int) -> int:
        return math.ceil(step / self.epoch_steps)

    def after(self, done: int) -> Iterator[tuple[int, list[Batch]]]:
        """Each further step, with the batches of all processes."""
        while done < self.steps:
            epoch, skipped = divmod(done, self.epoch_steps)
            chance, size = np.random.default_rng([self._recipe.seed or 0, epoch]), self._recipe.train_batch_size
            kinds = {bucket: index for index, bucket in enumerate(sorted(self.counts))}
            kind_of = np.array([kinds[bucket] for bucket in self.buckets])
            order = chance.permutation(np.repeat(np.arange(len(self.items)), self.repeats))
            order = order[np.argsort(kind_of[order], kind="stable")]
            ends = np.cumsum([self.counts[bucket] for bucket in kinds])
            starts = np.concatenate([np.arange(a, b, size) for a, b in zip([0, *ends], ends, strict=False)])
            starts, seeds = chance.permutation(starts), chance.integers(2**63, size=len(starts))
            for at in range(skipped * self._width, len(starts), self._width)[: self.steps - done]:
                done, chosen = done + 1, zip(starts[at : at + self._width], seeds[at:], strict=False)
                spans = [(start, min(start + size, ends[kind_of[order[start]]]), seed) for start, seed in chosen]
                yield done, [Batch(order[start:end].tolist(), int(seed)) for start, end, seed in spans]

    def saves(self, step: int) -> list[str]:
        """The stems of their files. The last step's is the bare `output_name`."""
        name, every_steps = self._recipe.output_name, self._recipe.save_every_n_steps
        stems = [f"{name}-step{step:08d}"] if every_steps and step % every_steps == 0 else []
        if step == self.steps:
            return [*stems, name]
        if self._save_epochs and step % (self._save_epochs * self.epoch_steps) == 0:
            stems.append(f"{name}-{self.epoch_of(step):06d}")
        return stems

    def samples(self, step: int) -> bool:
        return bool(self._sample_steps) and step % self._sample_steps == 0

    def check_outputs(self, previews: int) -> None:
        periods = (self._recipe.save_every_n_steps, self._save_epochs * self.epoch_steps)
        saves = sum(self.steps // period for period in periods if period)
        samples = previews * (self.steps // self._sample_steps if self._sample_steps else 0)
        for count, things, keys in ((saves, "LoRAs", "save_every_n"), (samples, "samples", "sample_every_n")):
            if count > limits.JOB_OUTPUTS:
                raise InvalidRequest(
                    f"The job would write {count} {things}; the limit is {limits.JOB_OUTPUTS}. Raise {keys}_epochs "
                    f"or {keys}_steps."
                )


def _balanced(items: Sequence[Item]) -> list[int]:
    """Regularisation pictures are taken in turn, until an epoch has as many of them as of the others."""
    repeats = [0 if each.regularising else each.repeats for each in items]
    if (wanted := sum(repeats)) > limits.EPOCH_PICTURES:
        raise InvalidRequest(
            f"An epoch has {wanted} pictures with their repeats; the limit is {limits.EPOCH_PICTURES}."
        )
    others = [index for index, each in enumerate(items) if each.regularising]
    for index in others:
        repeats[index] = min(items[index].repeats, wanted)
        wanted -= repeats[index]
    for turn, index in enumerate(others):
        repeats[index] += wanted // len(others) + (turn < wanted % len(others))
    return repeats
