"""Reports how a dataset is read. It runs as `python -m roundhouse.training.data.preview`, from JSON to JSON."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roundhouse.core.errors import RoundhouseError
from roundhouse.core.examples import Example, written
from roundhouse.core.spec import ModelSpec
from roundhouse.training.data.examples import Dataset, read_dataset
from roundhouse.training.options import Options, Prompts

_REJECTS = 100
_TURNS, _CHARACTERS = 20, 2000  # of an example, and of each of its turns


def preview(order: Mapping[str, Any]) -> dict[str, Any]:
    """A file that cannot be read has a report too, with the columns or sheets to choose from."""
    options, problem, tokens = (Options if order["needs_answers"] else Prompts).read(order["options"]), None, None
    try:
        dataset = read_dataset(Path(order["path"]), options, order["label"])
        if order["spec"]:
            tokens = _count_tokens(dataset, Path(order["home"]), ModelSpec(**order["spec"]), options.max_length)
    except RoundhouseError as error:
        problem = {"message": error.message, "param": error.field}
        dataset = Dataset("line", [], error.details.get("columns", []), error.details.get("sheets", []))
    return {
        "problem": problem,
        **{key: getattr(dataset, key) for key in ("unit", "notes", "columns", "sheets", "roles")},
        "usable": len(dataset.examples),
        "rejected": len(dataset.rejects),
        "tokens": tokens,
        "examples": [{"number": number, **_brief(example)} for number, example in dataset.examples[: order["count"]]],
        "rejects": [{"number": number, "reason": reason} for number, reason in sorted(dataset.rejects)[:_REJECTS]],
    }


def _count_tokens(dataset: Dataset, home: Path, spec: ModelSpec, longest: int) -> int:
    from roundhouse.store.home import Home
    from roundhouse.training.data.tokenized import Tokenizing

    examples = Tokenizing(Home(home), spec)(dataset, longest)
    return sum(len(segment.tokens) for _, segments in examples for segment in segments)


def _brief(example: Example) -> Example:
    def cut(text: str) -> str:
        return text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS - 1]}…"

    if "text" in example:
        return {"text": cut(example["text"])}
    return {"messages": [_shown(turn) | {"content": cut(written(turn))} for turn in example["messages"][-_TURNS:]]}


def _shown(turn: Mapping[str, Any]) -> dict[str, Any]:
    return {key: turn[key] for key in ("role", "weight") if key in turn}


if __name__ == "__main__":
    print(json.dumps(preview(json.load(sys.stdin))))
