"""Turns records into examples, `{"messages": [...]}` or `{"text": ...}`, or says why one cannot be.

An assistant's turn with `"weight": 0` is only context for later ones.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.tables import plain
from roundhouse.training.data.columns import find_columns
from roundhouse.training.data.marks import UnclearMark, is_mark, is_wanted
from roundhouse.training.data.records import Records, read_records
from roundhouse.training.options import Options

Example = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "tool": "tool"} | dict.fromkeys(
    ["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"
)
_MEDIA = {f"{kind}{end}" for kind in ("image", "picture", "video", "audio") for end in ("", "s", "url", "path")}
_PLACEHOLDER = re.compile(r"^ ?<(image|video|audio)>|<(image|video|audio)> ?$", re.MULTILINE)
_FORMULA_ERROR = re.compile(  # as spreadsheets show them in English, German, French, Spanish, Polish and Russian
    r"#(N/[AD]|NV|\u041d/Д|GETTING_DATA)!?|Err:5\d\d|#[¡¿]?(REF|VALUE|DIV/0|NAME|NUM|NULL|SPILL|CALC|ERROR|BEZUG"
    r"|WERT|ZAHL|VALEUR|NOM|NOMBRE|VALOR|ADR|ARG|NAZWA|DZIEL/0|ССЫЛКА|ЗНАЧ|ИМЯ|ДЕЛ/0)[!?]"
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
        columns_of, unclear, unwanted = cache(lambda names: find_columns(names, options)), None, []
        ignored = set(map(plain, options.ignore_columns))
        for number, record in records.items:
            try:
                if isinstance(record, Exception):
                    raise record
                record = {"messages": record} if isinstance(record, list) else record
                record = {"text": record} if isinstance(record, str) else record
                if not isinstance(record, dict):
                    raise InvalidRequest("it is not an object")
                record = _without(ignored, record)
                try:
                    columns = columns_of(tuple(record))
                except InvalidRequest as error:
                    unclear = unclear or error
                    raise InvalidRequest(f"its keys are {', '.join(list(record)[:10]) or 'none'}") from None
                others = {name: value for name, value in record.items() if name not in columns.values()}
                if not (_is_wanted(others, ignored) and (example := _example(record, columns, ignored, unused))):
                    unwanted.append(number)
                    continue
                _check_only_text(others)
                dataset.examples.append((number, example))
                dataset.roles = dataset.roles or columns
                unused.update(name for name, value in others.items() if value and not is_mark(name))
            except UnclearMark as error:
                raise InvalidRequest(f"In {records.unit} {number}, {error}", error.field) from None
            except InvalidRequest as error:
                dataset.rejects.append((number, error.message))
        marked = [f"{len(unwanted)} marked as not to be learned"] * bool(unwanted)
        if not dataset.examples:
            raise unclear or InvalidRequest(
                "; ".join(["It has no usable example", *marked, *dataset.complaints()]) + "."
            )
    except InvalidRequest as error:
        choices = {"columns": records.columns, "sheets": records.sheets}
        raise InvalidRequest(f"{label or path.name}: {error}", error.field, choices) from None
    if unwanted:
        numbers = ", ".join([*map(str, unwanted[:10]), *["..."] * (len(unwanted) > 10)])
        dataset.notes.append(f"Left out: {marked[0]} ({records.unit} {numbers}).")
    if unused:
        dataset.notes.append(f"Not used: the columns {', '.join(map(repr, list(unused)[:30]))}.")
    return dataset


def _without(ignored: set[str], fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if plain(key) not in ignored} if ignored else fields


def _is_wanted(fields: Mapping[str, Any], ignored: set[str]) -> bool:
    nested = [value for key, value in fields.items() if plain(key) in ("meta", "metadata") and isinstance(value, dict)]
    return is_wanted(fields) and all(is_wanted(_without(ignored, each)) for each in nested)


def _check_only_text(fields: Mapping[str, Any]) -> None:
    for key, value in fields.items():
        if value and plain(key) in _MEDIA:
            raise InvalidRequest(f"it has pictures or recordings, in {key!r:.40}, and only text can be learned")


def _example(
    record: Mapping[str, Any], columns: Mapping[str, str], ignored: set[str], unused: Counter[str]
) -> Example | None:
    """None if all of its answers are marked as not to be learned."""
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
    messages = [_message(turn, index, ignored, unused) for index, turn in enumerate(turns, 1)]
    if str(cells.get("system") or "").strip():
        messages.insert(0, {"role": "system", "content": _text(cells["system"], columns["system"])})
    if messages[-1]["role"] != "assistant":
        raise InvalidRequest(f"it ends on a {messages[-1]['role']} turn, so there is no answer to learn")
    if messages[0]["role"] == "assistant":
        raise InvalidRequest("it begins with an assistant turn, which no prompt leads to")
    while messages and (messages[-1]["role"] != "assistant" or "weight" in messages[-1]):
        messages.pop()
    return {"messages": messages} if messages else None


def _message(turn: Any, index: int, ignored: set[str], unused: Counter[str]) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise InvalidRequest(f"turn {index} is not an object")
    turn = {key.casefold(): value for key, value in _without(ignored, turn).items() if value is not None}
    role, content = (
        turn.pop("role", None) or turn.pop("from", None),
        turn.pop("content", None) or turn.pop("value", None),
    )
    if str(role).strip().casefold() not in _ROLES:
        raise InvalidRequest(f"turn {index} has the unknown role {role!r:.40}")
    for key in ("tool_calls", "function_call"):
        if turn.get(key):
            raise InvalidRequest(f"turn {index} has {key}, which is not implemented")
    _check_only_text(turn)
    unused.update(key for key, value in turn.items() if value and not is_mark(key))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "\n".join(_text(part.get("text"), f"turn {index}") for part in content)
    message = {"role": _ROLES[str(role).strip().casefold()], "content": _text(content, f"turn {index}")}
    return {**message, "weight": 0} if message["role"] == "assistant" and not _is_wanted(turn, ignored) else message


def _text(value: Any, where: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InvalidRequest(f"its {where} is not text")
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    if not text.strip():
        raise InvalidRequest(f"its {where} is empty")
    if _FORMULA_ERROR.fullmatch(text.strip()):
        raise InvalidRequest(f"its {where} is {text.strip()}, a spreadsheet's error")
    if "<" in text and (found := _PLACEHOLDER.search(text)):
        raise InvalidRequest(f"its {where} has {found[0].strip()}, the place of a picture or a recording")
    if "\0" in text or text != text.encode(errors="replace").decode():
        raise InvalidRequest(f"its {where} holds a NUL or half of a surrogate pair")
    return text
