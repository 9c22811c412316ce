"""Turns a file's records into examples, or says why one cannot be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.examples import Example
from roundhouse.core.formats.tables import plain
from roundhouse.training.data.columns import find_columns
from roundhouse.training.data.marks import UnclearMark, is_mark, yes_or_no
from roundhouse.training.data.records import Records, read_records
from roundhouse.training.data.shapes import example_of
from roundhouse.training.data.turns import Keys
from roundhouse.training.options import Options


@dataclass
class Dataset:
    unit: str
    notes: list[str]
    columns: list[str]  # the header, or the first record's keys
    sheets: list[str]
    roles: Mapping[str, str] = field(default_factory=dict)  # the columns that the first example was read from
    examples: list[tuple[int, Example]] = field(default_factory=list)
    rejects: list[tuple[int, str]] = field(default_factory=list)

    def complaints(self, most: int = 10) -> list[str]:
        lines = [f"{self.unit} {number}: {reason}" for number, reason in sorted(self.rejects)[:most]]
        return lines + [f"and {len(self.rejects) - most} more"] * (len(self.rejects) > most)

    def check(self, label: str, *, skip_invalid: bool) -> list[str]:
        """Refuses rejects, unless they are to be skipped. Gives the notes."""
        listed = f"{len(self.rejects)} of its examples cannot be used: {'; '.join(self.complaints())}."
        if self.rejects and not (skip_invalid and self.examples):
            raise InvalidRequest(
                f"{label}: {listed} Mend them, or leave them out with skip_invalid (--skip-invalid).", "data"
            )
        return [f"{label}: {note}" for note in [*[listed] * bool(self.rejects), *self.notes]]


def read_dataset(path: Path, options: Options, label: str | None = None) -> Dataset:
    """`label` is the name that the file's owner knows, whose suffix counts."""
    records = Records()
    try:
        read_records(path, Path((label or path.name).lower().removesuffix(".gz")).suffix, options, records)
        return _dataset_of(records, options)
    except InvalidRequest as error:
        choices = {"columns": records.columns, "sheets": records.sheets}
        raise InvalidRequest(f"{label or path.name}: {error}", error.field, choices) from None


def _dataset_of(records: Records, options: Options) -> Dataset:
    dataset = Dataset(records.unit, records.notes, records.columns, records.sheets)
    columns_of, unclear, unwanted = cache(lambda names: find_columns(names, options)), None, []
    keys = Keys(set(map(plain, options.ignore_columns)))
    for number, item in records.items:
        try:
            record = keys.heeded(_as_object(item))
            try:
                columns = dict(columns_of(tuple(record)))
            except InvalidRequest as error:
                unclear = unclear or error
                raise InvalidRequest(f"its keys are {', '.join(list(record)[:10]) or 'none'}") from None
            is_flag = is_mark(name := columns.get("rejected", "")) and yes_or_no(record[name]) is not None
            if is_flag and "chosen" not in columns:
                del columns["rejected"]
            others = {name: value for name, value in record.items() if name not in columns.values()}
            weight = keys.weight(others)
            example = weight and example_of(record, columns, keys, weight, needs_answer=options.needs_answers)
            if not example:
                unwanted.append(number)
                continue
            keys.leave(others)
            dataset.examples.append((number, example))
            dataset.roles = dataset.roles or columns
        except UnclearMark as error:
            raise InvalidRequest(f"In {records.unit} {number}, {error}", error.field) from None
        except (InvalidRequest, RecursionError) as error:
            dataset.rejects.append((number, getattr(error, "message", "it is nested too deeply").rstrip(".")))
    marked = [f"{len(unwanted)} marked as not to be learned"] * bool(unwanted)
    if not dataset.examples:
        cause = "It has no usable example" if records.items else "It has no rows, so no usable example"
        raise unclear or InvalidRequest("; ".join([cause, *marked, *dataset.complaints()]) + ".")
    if unwanted:
        numbers = ", ".join([*map(str, unwanted[:10]), *["..."] * (len(unwanted) > 10)])
        dataset.notes.append(f"Left out: {marked[0]} ({records.unit} {numbers}).")
    dataset.notes += _findings([example for _, example in dataset.examples])
    if keys.unused:
        more = f", and {len(keys.unused) - 100} more" * (len(keys.unused) > 100)
        dataset.notes.append(f"Not used: {', '.join(list(keys.unused)[:100])}{more}.")
    return dataset


def _as_object(item: Any) -> dict[str, Any]:
    if isinstance(item, Exception):
        raise item
    record = {"messages": item} if isinstance(item, list) else {"text": item} if isinstance(item, str) else item
    if not isinstance(record, dict):
        raise InvalidRequest("it is not an object")
    if isinstance(inner := record.get("input"), dict) and "messages" in inner:  # OpenAI's pairs
        return {key: value for key, value in record.items() if key != "input"} | inner
    return record


def _findings(examples: Sequence[Example]) -> list[str]:
    weights = [turn["weight"] for each in examples for turn in each.get("messages", ()) if "weight" in turn]
    counts = {
        "Preference pairs: {}. Only their chosen answers are learned, unless the method is dpo.": sum(
            "rejected" in each for each in examples
        ),
        "Answers that are only context: {}.": weights.count(0),
        "Answers that count by their weight: {}.": len(weights) - weights.count(0),
    }
    return [text.format(count) for text, count in counts.items() if count]
