"""Records as examples: to list, to learn from, and to judge by."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from roundhouse.core.examples import Example, written
from roundhouse.store.traffic import GOOD, Record


def prompt_of(record: Record) -> Example:
    """Its earlier answers are only context: each is a record of its own, if it was given here."""
    turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in record.body["messages"]]
    return {"messages": turns} | {key: record.body[key] for key in ("tools", "template_options") if key in record.body}


def answer_of(record: Record) -> dict[str, Any]:
    return dict(record.body["choices"][0]["message"])


def is_whole(record: Record) -> bool:
    return bool(record.body["choices"][0]["finish_reason"] != "length")


def is_approved(record: Record) -> bool:
    return bool(record.correction) or (record.score is not None and record.score > GOOD and is_whole(record))


def example_of(record: Record) -> Example:
    """It ends in its correction, which makes a pair with the answer; or else in that, as only context if it is bad."""
    example, answer = prompt_of(record), answer_of(record)
    is_bad = record.body.get("raw") or not (is_approved(record) or (record.score is None and is_whole(record)))
    example["messages"].append((record.correction or answer) | ({"weight": 0} if is_bad else {}))
    if record.correction and not is_bad and written(answer).strip() and _said(record.correction) != _said(answer):
        example["rejected"] = [answer]
    return example


def line_of(record: Record) -> dict[str, Any]:
    """What a dataset's reader does not know lies under one key."""
    names = ("name", "version", "key", "user", "time", "metadata", "score", "comment", "shadow", "number")
    facts = {name: getattr(record, name) for name in names} | {key: record.body[key] for key in ("usage", "seconds")}
    facts |= {"answer": answer_of(record), "corrected": bool(record.correction)}
    return {"id": record.id, **example_of(record), "record": facts}


def to_learn(
    latest_first: Iterable[Record], *, pairs: bool, unanswered: bool, teacher: str | None
) -> Iterator[tuple[str, Example]]:
    """With their ids, one for each prompt: its latest correction or approved answer, unless that was since marked bad.

    If `unanswered` prompts are wanted they come last, with the answer that the `teacher` version gave, if it did.
    """
    settled, refused, open_ = set[bytes](), set[tuple[bytes, str]](), dict[bytes, tuple[str, Example]]()
    for record in latest_first:
        prompt, example = prompt_of(record), example_of(record)
        key = hashlib.sha256(json.dumps(prompt, sort_keys=True).encode()).digest()
        if (
            key in settled
            or record.body.get("raw")
            or any(isinstance(turn["content"], list) for turn in prompt["messages"])
        ):
            continue
        is_open = (key, _said(example["messages"][-1])) not in refused
        if is_approved(record) and is_open and (not pairs or "rejected" in example):
            settled.add(key)
            open_.pop(key, None)
            yield record.id, example if pairs else {name: each for name, each in example.items() if name != "rejected"}
            continue
        if record.score is not None and record.score <= GOOD:
            refused.add((key, _said(answer_of(record))))
        if unanswered and (key not in open_ or record.score is not None):
            is_taught = record.version == teacher and is_open and "weight" not in example["messages"][-1]
            open_[key] = record.id, example if is_taught else prompt
    yield from open_.values()


def to_judge(record: Record) -> Example | None:
    """It has an expected answer only if people gave or approved one, and the answers that are `recorded` by version."""
    if record.body.get("raw") or any(isinstance(turn["content"], list) for turn in record.body["messages"]):
        return None
    own = {
        "message": answer_of(record),
        "tokens": record.body["usage"]["completion_tokens"],
        "seconds": record.body["seconds"],
    }
    recorded = {record.version: own} | ({record.shadow["version"]: record.shadow} if record.shadow else {})
    return (example_of(record) if is_approved(record) else prompt_of(record)) | {"recorded": recorded}


def _said(turn: dict[str, Any]) -> str:
    return written(turn | {"reasoning_content": None}).strip()
