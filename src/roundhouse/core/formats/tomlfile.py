"""Reads a TOML file that a person wrote, so that each mistake is reported with its line."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.text import as_typed, encoding_of

_PASTED = re.compile(r'''^([ \t]*[\w-]+[ \t]*=[ \t]*)"((?:[A-Za-z]:|\.\.?)\\[^\\"'\n][^"'\n]*)"''', re.MULTILINE)
_AROUND_KEY = re.compile(
    r"^[ \t\xa0]*[\w.-]+[ \t\xa0]*=[ \t\xa0]*", re.MULTILINE
)  # web pages have no-break spaces there


@contextmanager
def reading(path: Path, *, pasted_paths: bool = False) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """The document, and a list in which to keep the path of the key that is being checked. With `pasted_paths`, the
    single backslashes of a Windows path in double quotes are not escapes."""
    try:
        with path.open("rb") as file:
            raw = file.read(limits.CONFIG_BYTES + 1)
        if len(raw) > limits.CONFIG_BYTES:
            raise InvalidRequest(f"it is over the limit of {limits.CONFIG_BYTES} bytes")
        text = _AROUND_KEY.sub(lambda found: found[0].replace("\xa0", " "), as_typed(raw.decode(encoding_of(raw))))
        text = _PASTED.sub(r"\1'\2'", text) if pasted_paths else text
        document = tomllib.loads(text)
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError as error:
        raise InvalidRequest(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        hint = (
            " Put a Windows path in single quotes." if "\\" in text and re.search("escap|hex", str(error), re.I) else ""
        )
        raise InvalidRequest(f"{path}: {error}.{hint}") from None

    where: list[str] = []
    try:
        yield document, where
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}, line {_line_of(text, where)}: {error}") from None


def _line_of(text: str, where: Sequence[str]) -> int:
    """The parser keeps no positions, so find the first line by which the key is defined."""
    lines, start = text.split("\n"), 1
    for number in range(1, len(lines) + 1):
        with suppress(tomllib.TOMLDecodeError):  # in the middle of a value that spans lines
            table = tomllib.loads("\n".join(lines[:number]) + "\n")
            with suppress(KeyError):
                for key in where:
                    table = table[key]
                return start
            start = number + 1
    return start
