"""Which pictures each step takes, and after which steps there are saves and samples. It depends only on the job."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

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


def recipes_of(recipe: Recipe, items: Sequence[Item], subsets: Sequence[Mapping[str, Any]]) -> list[Recipe]:
    """For each picture: the job's, with what its subset sets."""
    own = [replace(recipe, **keys) for keys in subsets]
    return [recipe if each.subset is None else own[each.subset] for each in items]


class Plan:
    """A batch has pictures of one kind: of one dataset, bucket and batch size."""

    def __init__(
        self, recipe: Recipe, items: Sequence[Item], buckets: Sequence[Size], subsets: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        self._recipe, self.items, self.buckets = recipe, items, buckets
        self.recipes, self.repeats = recipes_of(recipe, items, subsets), _balanced(items)
        self._kinds = [
            (item.dataset, bucket, own.train_batch_size)
            for item, bucket, own in zip(items, buckets, self.recipes, strict=True)
        ]
        self._totals = Counter[tuple[int, Size, int]]()
        self.counts = Counter[Size]()  # of an epoch's pictures
        for kind, repeats in zip(self._kinds, self.repeats, strict=True):
            self.counts[kind[1]] += repeats
            self._totals[kind] += repeats
        self.batches = sum(math.ceil(count / size) for (_, _, size), count in self._totals.items())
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
            chance = np.random.default_rng([self._recipe.seed or 0, epoch])
            kinds = {kind: index for index, kind in enumerate(sorted(self._totals))}
            kind_of, sizes = np.array([kinds[kind] for kind in self._kinds]), [size for _, _, size in kinds]
            order = chance.permutation(np.repeat(np.arange(len(self.items)), self.repeats))
            order = order[np.argsort(kind_of[order], kind="stable")]
            ends = np.cumsum([self._totals[kind] for kind in kinds])
            starts = np.concatenate([np.arange(*each) for each in zip([0, *ends], ends, sizes, strict=False)])
            starts, seeds = chance.permutation(starts), chance.integers(2**63, size=len(starts))
            for at in range(skipped * self._width, len(starts), self._width)[: self.steps - done]:
                done, chosen = done + 1, zip(starts[at : at + self._width], seeds[at:], strict=False)
                begun = [(start, kind_of[order[start]], seed) for start, seed in chosen]
                spans = [(start, min(start + sizes[kind], ends[kind]), seed) for start, kind, seed in begun]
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
    """Regularisation pictures are taken in turn, until their dataset has as many of them as of the others."""
    repeats = [0 if each.regularising else each.repeats for each in items]
    if (total := sum(repeats)) > limits.EPOCH_PICTURES:
        raise InvalidRequest(f"An epoch has {total} pictures with their repeats; the limit is {limits.EPOCH_PICTURES}.")
    for _, members in groupby(range(len(items)), lambda index: items[index].dataset):
        wanted = sum(map(repeats.__getitem__, indices := list(members)))
        others = [index for index in indices if items[index].regularising]
        for index in others:
            repeats[index] = min(items[index].repeats, wanted)
            wanted -= repeats[index]
        for turn, index in enumerate(others):
            repeats[index] += wanted // len(others) + (turn < wanted % len(others))
    return repeats
