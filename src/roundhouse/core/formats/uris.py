"""Files that come inside a request."""

import binascii
from contextlib import suppress

from roundhouse.core.errors import InvalidRequest


def is_data_uri(text: object) -> bool:
    return isinstance(text, str) and text.startswith("data:") and ";base64," in text[:200]


def read_data_uri(field: str, text: str) -> bytes:
    if not is_data_uri(text):
        raise InvalidRequest(f"{field} must be a data URI, data:TYPE;base64,... No address is ever fetched.", field)
    return read_base64(field, text)


def read_base64(field: str, text: object) -> bytes:
    """With or without a data URI's beginning, line breaks and padding."""
    if isinstance(text, str):
        bare = "".join(text.rpartition(";base64,")[2].split()).rstrip("=")
        with suppress(ValueError):
            return binascii.a2b_base64(bare + "=" * (-len(bare) % 4), strict_mode=True)
    raise InvalidRequest(f"{field} is not valid base64.", field)
