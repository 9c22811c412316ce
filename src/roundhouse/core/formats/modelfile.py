"""Ollama's Modelfile, to and from the fields of its `/api/create`."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from roundhouse.core.errors import InvalidRequest

_GAP = re.compile(r"(?:\s+|#.*)*+")
_WORD = re.compile(r"(\S*)[^\S\n]*")
_VALUE = re.compile(r'"""(.*?)"""[^\S\n]*$|"(?!"")(.*?)"[^\S\n]*$|(?!")([^\n]*)', re.DOTALL | re.MULTILINE)
_TEXTS = ("system", "template", "renderer", "parser", "requires", "draft")
_WITH_KEY = ("parameter", "message")


def read_modelfile(text: str, label: str) -> dict[str, Any]:
    """`from` and `adapter` are lists of what was written."""
    fields: dict[str, Any] = {"from": [], "adapter": [], "license": [], "messages": [], "parameters": {}}
    for command, key, value in _instructions(text.replace("\r\n", "\n"), label):
        if command in _TEXTS:
            fields[command] = value
        elif command == "message":
            fields["messages"].append({"role": key, "content": value})
        elif command != "parameter":
            fields[command].append(value)
        elif key == "stop":
            fields["parameters"].setdefault(key, []).append(value)
        else:
            fields["parameters"][key] = value
            with suppress(ValueError):
                fields["parameters"][key] = float(value)
    if not fields["from"]:
        raise InvalidRequest(f"{label} has no FROM line.")
    return fields


def _instructions(text: str, label: str) -> Iterator[tuple[str, str, str]]:
    position = start = 0

    def take(pattern: re.Pattern[str]) -> str:
        nonlocal position
        if not (match := pattern.match(text, position)):
            raise wrong("Its quotes are not closed at the end of a line.")
        position = match.end()
        return match[match.lastindex or 0]

    def wrong(cause: str) -> InvalidRequest:
        return InvalidRequest(f"{label}, line {text.count(chr(10), 0, start) + 1}: {cause}")

    while take(_GAP) is not None and (start := position) < len(text):
        if (command := take(_WORD).lower()) not in ("from", "adapter", "license", *_TEXTS, *_WITH_KEY):
            raise wrong(f"{command.upper()!r:.40} is no instruction, such as FROM, SYSTEM or PARAMETER.")
        key = take(_WORD).lower() if command in _WITH_KEY else ""
        if command == "message" and key not in ("system", "user", "assistant"):
            raise wrong("MESSAGE needs the role system, user or assistant.")
        quoted, value = text.startswith('"', position), take(_VALUE)
        if not (quoted or value.strip()):
            raise wrong(f"{command.upper()} has no value.")
        yield command, key, value if quoted else value.strip()


def write_modelfile(fields: Mapping[str, Any]) -> str:
    lines = [f"FROM {fields['from']}"]
    lines += [f'{key.upper()} """{fields[key]}"""' for key in ("template", "system") if fields[key]]
    lines += [f"PARAMETER {line}" for line in parameter_lines(fields["parameters"], raw=True)]
    lines += [f'MESSAGE {each["role"]} """{each["content"]}"""' for each in fields["messages"]]
    return "\n".join([*lines, *[f'LICENSE """{fields["license"]}"""'] * bool(fields["license"]), ""])


def parameter_lines(parameters: Mapping[str, Any], *, raw: bool = False) -> list[str]:
    """A Modelfile has its texts `raw`, with no escapes."""
    pairs = ((key, each) for key, value in parameters.items() for each in (value if key == "stop" else [value]))
    return [
        f'{key} """{each}"""' if raw and key == "stop" else f"{key} {json.dumps(each, ensure_ascii=False)}"
        for key, each in pairs
    ]
