"""From the bytes of a file that a person saved, to its text."""

import json
import re
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What spreadsheets save a table as. A guess among these needs more letters than a caption or a config has.
_CODE_PAGES = (*(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)), "gb18030", "big5", "euc-jp", "koi8-r")


def encoding_of(raw: bytes, *, code_pages: bool = False) -> str:
    """If none fits it is UTF-8, whose decoder then says which byte is wrong."""
    import chardet

    among = ("ascii", *_UNICODE, *_CODE_PAGES * code_pages)
    found = chardet.detect(
        raw, max_bytes=len(raw) or 1, include_encodings=among, no_match_encoding=None, compat_names=False
    )
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])


def as_typed(text: str) -> str:
    """With one kind of line end, and without the code fence of a chat or a README. Lines keep their numbers."""
    text = re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a")
    if (fence := re.match(r"(\s*)```\w*[ \t]*(?=\n)", text)) and (rest := text[fence.end() :].rstrip()).endswith(
        "\n```"
    ):
        return fence[1] + rest[:-3]
    return text


def read_text(path: Path) -> str:
    """Of a file as small as a config."""
    try:
        with path.open("rb") as file:
            if len(raw := file.read(limits.CONFIG_BYTES + 1)) > limits.CONFIG_BYTES:
                raise InvalidRequest(f"{path} has more than {limits.CONFIG_BYTES} bytes.")
        return raw.decode(encoding_of(raw))
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None


def whole_characters(data: Any) -> Any:
    """JSON data with U+FFFD for each half of a surrogate pair, as JavaScript's `slice` leaves of an emoji."""
    text, halves = re.subn("[\ud800-\udfff]", "\ufffd", json.dumps(data, ensure_ascii=False))
    return json.loads(text) if halves else data
