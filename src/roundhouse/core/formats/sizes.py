"""Amounts of memory as people write and read them."""

import re
from typing import Any

from roundhouse.core.errors import InvalidRequest

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])(ib?|b)?|b)?", re.IGNORECASE | re.ASCII)


def parse_size(field: str, value: object) -> int:
    """`GiB` and a bare `G` count in 1024s, `GB` in 1000s. A bare number is bytes."""
    match = _SIZE.fullmatch(str(value).strip())
    base = 1000 if match and (match[3] or "").lower() == "b" else 1024
    size = int(float(match[1]) * base ** " kmgt".index((match[2] or " ").lower())) if match else 0
    if not 1024 <= size < 2**60:
        raise InvalidRequest(f"{field} must be a size with its unit, such as 512MiB or 8GiB, not {value!r:.40}.", field)
    return size


def show_size(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if size >= scale:
            return f"{size / scale:.{2 if unit == 'GiB' else 0}f} {unit}"
    return f"{size / 1024:.0f} KiB"


def parse_memory(name: str, value: Any) -> dict[str, int]:
    """`8GiB`, `8GiB,cuda:0=20GiB`, or a table by resource."""
    if not isinstance(value, dict):
        parts = [part.rpartition("=") for part in str(value).split(",")]
        value = {resource.strip() or "ram": size for resource, _, size in parts}
    for resource in value:
        if not re.fullmatch(r"ram|cuda(:\d+)?", resource):
            raise InvalidRequest(f"{name} names {resource!r}, but a budget is for ram or for cuda:N.", name)
    return {"cuda:0" if resource == "cuda" else resource: parse_size(name, size) for resource, size in value.items()}
