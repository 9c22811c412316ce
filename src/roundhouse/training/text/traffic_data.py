"""A name's recorded traffic as a job's data. The job keeps the records' ids, but none of their text once it has ended:
so deleting a record leaves no copy."""

import json
from pathlib import Path

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.store.traffic import Filter, Records
from roundhouse.traffic.examples import to_learn
from roundhouse.training.options import Options

PART = "training.traffic"
_TEXTS = ("*-data*", "train.jsonl", "examples.jsonl", "heldout.jsonl", "prompts.jsonl", "taught.jsonl")


def write(records: Records, wanted: Filter, options: Options, teacher: str | None, folder: Path) -> None:
    """The latest that fit in a dataset. `teacher` is its version."""
    found = to_learn(
        records.each(wanted), pairs=options.method == "dpo", unanswered=bool(options.teacher), teacher=teacher
    )
    ids = list[str]()
    with (folder / f"{PART}-data.jsonl").open("wb") as file:
        for identity, example in found:
            line = json.dumps(example, ensure_ascii=False).encode(errors="replace") + b"\n"
            if len(ids) == limits.DATASET_ROWS or file.tell() + len(line) > limits.DATASET_BYTES:
                break
            file.write(line)
            ids.append(identity)
    if not ids:
        what = "is corrected" if options.method == "dpo" else "is corrected or approved"
        raise InvalidRequest(
            f"{wanted.name} has no recorded conversation{f' that {what}' * (not options.teacher)}. "
            f"'roundhouse set {wanted.name} record=true' keeps them, and feedback or review rates them.",
            "from",
        )
    (folder / "records.json").write_text(json.dumps(ids))


def remove_texts(folder: Path) -> None:
    for path in [path for pattern in _TEXTS for path in folder.glob(pattern)]:
        path.unlink(missing_ok=True)
