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
from roundhouse.evals.cases import cases_of
from roundhouse.generation.inputs.training_labels import Segment
from roundhouse.training.data.examples import Dataset, read_dataset
from roundhouse.training.data.holdout import MOST, greetings_of, hold_out, identity, prompt_hash
from roundhouse.training.data.tokenized import Tokenizing
from roundhouse.training.options import USUAL_MIX, Options, Prompts
from roundhouse.training.text import traffic_data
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
        training += self._mixed_in(len(training), is_traffic=bool(order.get("from")))
        numbered = ((number, segment) for number, (_, segments) in enumerate(training) for segment in segments)
        self.segments = [replace(each, pair=number) if options.method == "dpo" else each for number, each in numbered]
        write_lines(folder / "train.jsonl", map(asdict, self.segments))
        write_lines(folder / "examples.jsonl", (example for example, _ in training))
        write_lines(folder / "heldout.jsonl", held)

    def _read(self, labels: Mapping[str, str]) -> defaultdict[str, Tokenized]:
        parts, digest, options, datasets = defaultdict[str, Tokenized](list), hashlib.sha256(), self._options, {}
        for part, label in labels.items():
            path, is_taught = next(self._folder.glob(f"{part}-data*")), options.teacher and part.startswith("training")
            reading = Options() if part == traffic_data.PART else options
            datasets[part] = read_dataset(path, Prompts(**vars(reading)) if is_taught else reading, label)
            digest.update(path.read_bytes() if part.startswith("training") else b"")
        self.digest = digest.hexdigest()
        if options.teacher:
            self._teach({part: each for part, each in datasets.items() if part.startswith("training")}, labels)
        for part, dataset in datasets.items():
            role, is_traffic = part.partition(".")[0], part == traffic_data.PART
            parts[role] += self._tokenize(dataset, options.max_length, pairs=options.method == "dpo" and role != "keep")
            self.notes += dataset.check(labels[part], skip_invalid=options.skip_invalid or is_traffic)
        return parts

    def _teach(self, datasets: Mapping[str, Dataset], labels: Mapping[str, str]) -> None:
        """A file's last answers are replaced. Of traffic, what has an answer keeps it."""
        places, prompts = [], []
        for part, dataset in datasets.items():
            dataset.check(labels[part], skip_invalid=self._options.skip_invalid or part == traffic_data.PART)
            for index, (_, example) in enumerate(dataset.examples):
                if not (cases := cases_of([example])):
                    raise InvalidRequest(
                        f"{labels[part]} is plain text, which has no prompts for a teacher.", "teacher"
                    )
                if part != traffic_data.PART or not cases[-1].turn:
                    turns = [
                        each | {"weight": 0} if each["role"] == "assistant" else each
                        for each in cases[-1].example["messages"]
                    ]
                    places.append((dataset, index))
                    prompts.append(
                        {key: each for key, each in example.items() if key != "rejected"} | {"messages": turns}
                    )
        answers = read_lines(path) if (path := self._folder / "taught.jsonl").exists() else []
        if len(answers) < len(prompts):
            write_lines(self._folder / "prompts.jsonl", prompts)
            raise Unanswered({"teacher": len(prompts)})
        for (dataset, index), prompt, answer in zip(places, prompts, answers, strict=True):
            taught = prompt | {"messages": [*prompt["messages"], answer], "labelled_by": "model"} if answer else {}
            dataset.examples[index] = dataset.examples[index][0], taught
        for dataset in datasets.values():
            dataset.examples = [each for each in dataset.examples if each[1]]
        if not any(each.examples for each in datasets.values()):
            raise InvalidRequest("All of the teacher's answers failed, were empty or were cut short.", "teacher")
        lost = f" {answers.count(None)} more failed, were empty or were cut short." * (None in answers)
        self.notes.append(f"{len(answers) - answers.count(None)} answers are model-labelled, by the teacher.{lost}")

    def _split(self, whole: Tokenized, given: Tokenized) -> tuple[Tokenized, list[Example]]:
        greetings = greetings_of([each for each, _ in (*whole, *given)])
        key = partial(identity, greetings=greetings)
        aside = {key(each) for each, _ in given} or hold_out(
            [each for each, _ in whole], self._options.holdout, greetings
        )
        if (path := self._folder / "held-prompts.jsonl").exists():  # by earlier jobs on the same traffic
            before = {each["hash"] for each in read_lines(path)}
            aside |= {key(each) for each, _ in whole if prompt_hash(each) in before}
            write_lines(path, ({"hash": prompt_hash(each)} for each, _ in whole if key(each) in aside))
        training = [(example, segments) for example, segments in whole if key(example) not in aside]
        held = {key(each): each for each, _ in given or whole if key(each) in aside}
        if repeats := len(whole) + len(given) - len(training) - len(held):
            self.notes.append(
                f"{repeats} examples repeat a held-out question, and are neither trained on nor judged twice."
            )
        if not training:
            raise InvalidRequest("Every training example is in the validation file, or was held out before.", "data")
        return training, list(held.values())[: None if given else MOST]

    def _mixed_in(self, own: int, *, is_traffic: bool) -> Tokenized:
        """Unless told otherwise, a job on traffic has the mix if its name is a general one, which the server finds."""
        asked = self._options.mix
        if not (share := USUAL_MIX if asked is None and is_traffic and self._options.method == "sft" else asked):
            return []
        if not (path := self._folder / "mix.jsonl").exists():
            raise Unanswered({"mix": math.ceil(share * own), "asked": asked is not None})
        mixed = self._tokenize(
            Dataset("line", [], [], [], examples=[*enumerate(read_lines(path))]), self._options.max_length
        )
        self.notes += [f"{len(mixed)} of the base's own answers to general prompts are mixed in."] * bool(mixed)
        if (self._folder / "start").is_dir():  # an adapter that has forgotten would be anchored to that
            return mixed
        return [(example, [replace(each, anchors=[]) for each in segments]) for example, segments in mixed]
