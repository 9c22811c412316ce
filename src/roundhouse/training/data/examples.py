"""Turns records into examples, `{"messages": [...]}` or `{"text": ...}`, or says why one cannot be."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.training.data.columns import find_columns
from roundhouse.training.data.records import Records, read_records
from roundhouse.training.options import Options

Example = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "tool": "tool"} | dict.fromkeys(
    ["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"
)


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


def read_dataset(path: Path, options: Options, label: str | None = None) -> Dataset:
    """`label` is the name that the file's owner knows, whose suffix counts."""
    records = Records()
    try:
        read_records(path, Path(label or path).suffix.lower(), options, records)
        dataset, unused = Dataset(records.unit, records.notes, records.columns, records.sheets), Counter[str]()
        columns_of, unclear = cache(lambda names: find_columns(names, options)), None
        for number, record in records.items:
            try:
                if isinstance(record, Exception):
                    raise record
                record = {"messages": record} if isinstance(record, list) else record
                record = {"text": record} if isinstance(record, str) else record
                if not isinstance(record, dict):
                    raise InvalidRequest("it is not an object")
                try:
                    columns = columns_of(tuple(record))
                except InvalidRequest as error:
                    unclear = unclear or error
                    raise InvalidRequest(f"its keys are {', '.join(list(record)[:10]) or 'none'}") from None
                dataset.examples.append((number, _example(record, columns)))
                dataset.roles = dataset.roles or columns
                unused.update(name for name, value in record.items() if value and name not in columns.values())
            except InvalidRequest as error:
                dataset.rejects.append((number, error.message))
        if not dataset.examples:
            raise unclear or InvalidRequest("; ".join(["It has no usable example", *dataset.complaints()]) + ".")
    except InvalidRequest as error:
        choices = {"columns": records.columns, "sheets": records.sheets}
        raise InvalidRequest(f"{label or path.name}: {error}", error.field, choices) from None
    if unused:
        dataset.notes.append(f"Not used: the columns {', '.join(map(repr, list(unused)[:30]))}.")
    return dataset


def _example(record: Mapping[str, Any], columns: Mapping[str, str]) -> Example:
    cells = {role: record[name] for role, name in columns.items()}
    if record.get("tools") or record.get("history"):
        raise InvalidRequest("it has tools or a history, which are not implemented")
    if "text" in cells:
        return {"text": _text(cells["text"], columns["text"])}
    if "messages" in cells:
        turns = cells["messages"]
        try:
            turns = json.loads(turns) if isinstance(turns, str) else turns
        except (ValueError, RecursionError):
            raise InvalidRequest(f"its {columns['messages']} cell is not valid JSON") from None
    elif isinstance(cells["prompt"], list) and isinstance(cells["answer"], list):
        turns = cells["prompt"] + cells["answer"]
    else:
        prompt = _text(cells["prompt"], columns["prompt"])
        if str(cells.get("context") or "").strip():
            prompt += "\n\n" + _text(cells["context"], columns["context"])
        turns = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": _text(cells["answer"], columns["answer"])},
        ]
    if not isinstance(turns, list) or not 0 < len(turns) <= limits.MESSAGES:
        raise InvalidRequest(f"its conversation is not a list of 1 to {limits.MESSAGES} turns")
    messages = [_message(turn, index) for index, turn in enumerate(turns, 1)]
    if str(cells.get("system") or "").strip():
        messages.insert(0, {"role": "system", "content": _text(cells["system"], columns["system"])})
    if messages[-1]["role"] != "assistant":
        raise InvalidRequest(f"it ends on a {messages[-1]['role']} turn, so there is no answer to learn")
    if messages[0]["role"] == "assistant":
        raise InvalidRequest("it begins with an assistant turn, which no prompt leads to")
    return {"messages": messages}


def _message(turn: Any, index: int) -> dict[str, str]:
    if not isinstance(turn, dict):
        raise InvalidRequest(f"turn {index} is not an object")
    turn = {key.casefold(): value for key, value in turn.items() if value is not None}
    role, content = (
        turn.pop("role", None) or turn.pop("from", None),
        turn.pop("content", None) or turn.pop("value", None),
    )
    if str(role).strip().casefold() not in _ROLES:
        raise InvalidRequest(f"turn {index} has the unknown role {role!r:.40}")
    for key in ("tool_calls", "function_call"):
        if turn.get(key):
            raise InvalidRequest(f"turn {index} has {key}, which is not implemented")
    if str(turn.get("weight", 1)) not in ("1", "1.0"):
        raise InvalidRequest(f"turn {index} has a weight, which is not implemented")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "\n".join(_text(part.get("text"), f"turn {index}") for part in content)
    return {"role": _ROLES[str(role).strip().casefold()], "content": _text(content, f"turn {index}")}


def _text(value: Any, where: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InvalidRequest(f"its {where} is not text")
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    if not text.strip():
        raise InvalidRequest(f"its {where} is empty")
    if "\0" in text or text != text.encode(errors="replace").decode():
        raise InvalidRequest(f"its {where} holds a NUL or half of a surrogate pair")
    return text
