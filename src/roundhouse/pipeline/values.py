"""What flows along an edge: a dict of JSON data, bytes and NumPy arrays."""

import sys
from collections.abc import Mapping
from typing import Any

from roundhouse.core import limits
from roundhouse.engines.user_values import as_plain, is_masked
from roundhouse.pipeline.context import Values

_ATOMS = frozenset((str, int, float, bool, bytes, type(None)))


def checked(result: object) -> Values:
    """An op's result in containers of its own, or a `TypeError` that says what is wrong, and where."""
    if not (isinstance(result, Mapping) or isinstance(result := as_plain(result), Mapping)):
        raise TypeError(f"An op must give a dict, not {type(result).__name__}.")
    values: Values = _checked(result, ())
    return values


def _checked(value: Any, path: tuple[object, ...]) -> Any:
    if type(value) in _ATOMS:
        return value
    if len(path) > limits.JSON_DEPTH:
        raise TypeError(f"The result is nested more than {limits.JSON_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return {
            key if type(key) in _ATOMS else _key(key, path): each
            if type(each) in _ATOMS
            else _checked(each, (*path, key))
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [each if type(each) in _ATOMS else _checked(each, (*path, index)) for index, each in enumerate(value)]
    numpy = sys.modules.get("numpy")
    if is_masked(value):
        return _checked(value.tolist(), path)
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufcU":
        return numpy.array(value)  # a copy, since the op may use its buffer again
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufUSO":
        return _checked(value.tolist(), path)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    for kind, plain in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):  # such as an enum's member
        if isinstance(value, kind):
            return plain(value)  # type: ignore[arg-type]
    if (nearer := as_plain(value)) is not value:
        return _checked(nearer, path)
    where = "".join(f"[{step!r}]" for step in path)
    raise TypeError(f"The result{where:.200} is a {type(value).__name__}, not JSON data, bytes or a NumPy array.")


def _key(key: object, path: tuple[object, ...]) -> object:
    if type(plain := _checked(key, path)) not in _ATOMS:
        raise TypeError(f"The result has a key that is a {type(key).__name__}, not text or a number.")
    return plain


def copied(value: Any) -> Any:
    """Of what `checked` gave."""
    if type(value) is dict:
        return {key: each if type(each) in _ATOMS else copied(each) for key, each in value.items()}
    if type(value) is list:
        return [each if type(each) in _ATOMS else copied(each) for each in value]
    return value if type(value) in _ATOMS else value.copy()


def as_chunk(value: object) -> Values:
    chunk: Values = {"text": value} if isinstance(value, str) else checked(value)
    return chunk
