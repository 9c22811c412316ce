"""Reads the examples for an eval. It runs as `python -m roundhouse.training.data.sample`, from JSON to JSON."""

import json
import random
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest, RoundhouseError
from roundhouse.training.data.examples import read_dataset
from roundhouse.training.options import Prompts


def sample(order: Mapping[str, Any]) -> dict[str, Any]:
    """Each example with its place. Those within a `limit` are drawn by chance, the same ones each time."""
    options, notes, found = Prompts.read(order["options"]), list[str](), list[Any]()
    for path, label in order["files"]:
        dataset = read_dataset(Path(path), options, label)
        notes += dataset.check(label, skip_invalid=options.skip_invalid)
        where = f"{label}, " * (len(order["files"]) > 1) + dataset.unit
        found += [(f"{where} {number}", example) for number, example in dataset.examples]
    if len(found) > (limit := order["limit"] or limits.EVAL_ROWS):
        if not order["limit"]:
            raise InvalidRequest(f"There are {len(found)} examples, and an eval takes {limit}. Give --limit.", "limit")
        notes.append(f"{limit} of the {len(found)} examples were drawn by chance.")
        found = [found[index] for index in sorted(random.Random(0).sample(range(len(found)), limit))]
    return {"examples": found, "notes": notes}


if __name__ == "__main__":
    try:
        print(json.dumps(sample(json.load(sys.stdin))))
    except RoundhouseError as refusal:
        print(json.dumps({"error": [refusal.code, refusal.message, refusal.field]}))
