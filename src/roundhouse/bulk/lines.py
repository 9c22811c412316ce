"""The lines of a JSONL file, as people save it."""

from collections.abc import Iterator
from pathlib import Path

from roundhouse.core import limits
from roundhouse.core.formats.text import encoding_of


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number, in UTF-8. One over the limit is given cut, still over it."""
    with path.open("rb") as file:
        encoding = encoding_of(file.read(2**16))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"  # so a bad byte fails only its line
    with path.open(encoding=encoding, errors=errors) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.BODY_BYTES + 2), ""), 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = file.readline(limits.BODY_BYTES)
            if text := line.strip().removeprefix("\ufeff"):  # files that were joined have several marks
                yield number, text.encode(errors=errors)
