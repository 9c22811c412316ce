"""The lines of a JSONL file, as people save it."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from roundhouse.core import limits


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number, in UTF-8. One over the limit is given cut, still over it."""
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    errors = "surrogatepass" if wide else "surrogateescape"  # either way the JSON parser sees what is wrong
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace" if wide else errors) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.BODY_BYTES + 2), ""), 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = file.readline(limits.BODY_BYTES)
            if text := line.strip().removeprefix("\ufeff"):  # files that were joined have several marks
                yield number, text.encode(errors=errors)
