"""The values of users' code, to and from the form that crosses a process."""

import dataclasses
import datetime
import sys
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from roundhouse.core import limits
from roundhouse.core.formats.arrays import CODES, Array


def to_wire(value: object) -> Any:
    """Raises `TypeError` for what is not JSON data, bytes or an array, naming where it is."""
    room = limits.RESULT_BYTES

    def convert(value: Any, path: tuple[object, ...]) -> Any:
        nonlocal room
        room -= len(value) if isinstance(value, str | bytes) else 8
        if room < 0 or len(path) > limits.JSON_DEPTH:
            raise TypeError(f"The result is over {limits.RESULT_BYTES} bytes or {limits.JSON_DEPTH} levels deep.")
        kind = type(value)
        if value is None or kind in (bool, float, bytes) or (kind is int and -(2**63) <= value < 2**64):
            return value
        if isinstance(value, str):
            return str.__str__(value) if value.isascii() else value.encode(errors="replace").decode()
        if isinstance(value, Mapping):
            return {_key(convert(key, path)): convert(each, (*path, key)) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [convert(each, (*path, index)) for index, each in enumerate(value)]
        if isinstance(value, bytearray | memoryview):
            return convert(bytes(value), path)
        if is_masked(value):
            return convert(value.tolist(), (*path, ...))
        if hasattr(value, "__array__"):
            array = sys.modules["numpy"].asarray(value.detach().cpu() if hasattr(value, "detach") else value)
            if not array.ndim or array.dtype.name not in CODES:
                return convert(array.tolist(), (*path, ...))
            data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
            return Array(array.dtype.name, array.shape, convert(data, path))
        if (plain := as_plain(value)) is not value:
            return convert(plain, path)
        where = "".join(f"[{step!r}]" for step in path if step is not ...)
        what = "a number beyond 64 bits" if kind is int else f"a {kind.__name__}"
        raise TypeError(f"The result{where:.200} is {what}, not JSON data, bytes or an array.")

    return convert(value, ())


def as_plain(value: Any) -> Any:
    """What typed code gives, one step nearer to JSON data. Anything else is returned as it is."""
    if isinstance(value, type):
        return value
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True)
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID):
        return str(value)
    return value.value if isinstance(value, Enum) else value


def is_masked(value: object) -> bool:
    """Whether it is an array with masked values, which only a list can hold, as None."""
    masked = sys.modules.get("numpy.ma")
    return bool(masked and isinstance(value, masked.MaskedArray) and masked.is_masked(value))


def from_wire(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: from_wire(each) for key, each in value.items()}
    if isinstance(value, list):
        return [from_wire(each) for each in value]
    if isinstance(value, Array):
        import numpy as np

        return np.frombuffer(bytearray(value.data), value.dtype).reshape(value.shape)
    return value


def _key(key: object) -> object:
    if not isinstance(key, str | int | float):
        raise TypeError(f"The result has a key that is a {type(key).__name__}, not text or a number.")
    return key
