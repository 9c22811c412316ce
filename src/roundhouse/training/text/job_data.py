"""From a job's files of data to what it trains on, is judged by, and must keep. It writes those in the job's folder."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.examples import Example
from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.training.data.examples import Dataset, read_dataset
from roundhouse.training.data.holdout import greetings_of, hold_out, identity
from roundhouse.training.data.tokenized import Tokenizing
from roundhouse.training.options import Options
from roundhouse.training.text.job_files import read_lines, write_lines

Tokenized = list[tuple[Example, list[Segment]]]


class Unanswered(Exception):
    """The server must first have a model answer some prompts. Its argument says which."""


class JobData:
    def __init__(self, folder: Path, order: Mapping[str, Any], options: Options, tokenize: Tokenizing) -> None:
        self._folder, self._options, self._tokenize = folder, options, tokenize
        self.notes: list[str] = []
        parts = self._read(order["data"])
        if kept := [example for example, _ in parts.pop("keep", ())]:
            if len(kept) > limits.KEPT_ROWS or any("text" in each for each in kept):
                raise InvalidRequest(f"A name can keep up to {limits.KEPT_ROWS} prompts, each with its answer.", "keep")
            write_lines(folder / "keep.jsonl", kept)
        training, held = self._split(parts["training"], parts["validation"])
        self.examples, self.held_out = len(training), len(held)
        training += self._mixed_in(len(training))
        numbered = ((number, segment) for number, (_, segments) in enumerate(training) for segment in segments)
        self.segments = [replace(each, pair=number) if options.method == "dpo" else each for number, each in numbered]
        write_lines(folder / "train.jsonl", map(asdict, self.segments))
        write_lines(folder / "examples.jsonl", (example for example, _ in training))
        write_lines(folder / "heldout.jsonl", held)

    def _read(self, labels: Mapping[str, str]) -> defaultdict[str, Tokenized]:
        parts, digest, options = defaultdict[str, Tokenized](list), hashlib.sha256(), self._options
        for part, label in labels.items():
            role, path = part.partition(".")[0], next(self._folder.glob(f"{part}-data*"))
            dataset = read_dataset(path, options, label)
            parts[role] += self._tokenize(dataset, options.max_length, pairs=options.method == "dpo" and role != "keep")
            self.notes += dataset.check(label, skip_invalid=options.skip_invalid)
            digest.update(path.read_bytes() if role == "training" else b"")
        self.digest = digest.hexdigest()
        return parts

    def _split(self, whole: Tokenized, given: Tokenized) -> tuple[Tokenized, list[Example]]:
        greetings = greetings_of([each for each, _ in (*whole, *given)])
        key = partial(identity, greetings=greetings)
        aside = {key(each) for each, _ in given} or hold_out(
            [each for each, _ in whole], self._options.holdout, greetings
        )
        training = [(example, segments) for example, segments in whole if key(example) not in aside]
        held = {key(each): each for each, _ in given or whole if key(each) in aside}
        if repeats := len(whole) + len(given) - len(training) - len(held):
            self.notes.append(
                f"{repeats} examples repeat a held-out question, and are neither trained on nor judged twice."
            )
        if not training:
            raise InvalidRequest("Every training example is also in the validation file.", "data")
        return training, list(held.values())

    def _mixed_in(self, own: int) -> Tokenized:
        if not self._options.mix:
            return []
        if not (path := self._folder / "mix.jsonl").exists():
            raise Unanswered({"mix": math.ceil(self._options.mix * own)})
        mixed = self._tokenize(
            Dataset("line", [], [], [], examples=[*enumerate(read_lines(path))]), self._options.max_length
        )
        self.notes.append(f"{len(mixed)} of the base's own answers to general prompts are mixed in.")
        return mixed
