"""Checks of single values, whose errors name the field."""

from collections.abc import Collection, Mapping
from reprlib import repr as brief
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest

_LONGEST_PATH = 4096


def check_number(field: str, value: object, low: float, high: float, *, required: bool = False) -> None:
    if value is None and not required:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise InvalidRequest(f"{field} must be a number from {low} to {high}, not {brief(value)}.", field)


def check_whole(field: str, value: object, low: int, high: int, *, required: bool = False) -> None:
    if value is None and not required:
        return
    if type(value) is not int or not low <= value <= high:
        raise InvalidRequest(f"{field} must be a whole number from {low} to {high}, not {brief(value)}.", field)


def check_flag(field: str, value: object, *, required: bool = False) -> None:
    if not isinstance(value, bool) and (required or value is not None):
        raise InvalidRequest(f"{field} must be true or false, not {brief(value)}.", field)


def check_text(field: str, value: object) -> None:
    if not isinstance(value, str):
        raise InvalidRequest(f"{field} must be text, not {brief(value)}.", field)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{field} has half of a surrogate pair at character {error.start}.", field) from None


def check_list(field: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, list | tuple):
        raise InvalidRequest(f"{field} must be a list, not {brief(value)}.", field)
    if not low <= len(value) <= high:
        raise InvalidRequest(f"{field} must have {low} to {high} items, not {len(value)}.", field)


def check_tokens(field: str, value: object, low: int, high: int) -> None:
    check_list(field, value, low, high)
    assert isinstance(value, list | tuple)
    for token in value:
        if type(token) is not int or not 0 <= token < limits.TOKENS:
            raise InvalidRequest(f"{field} has {brief(token)}, which is not a token id.", field)


def check_keys(field: str, value: object, known: Collection[str]) -> None:
    if not isinstance(value, Mapping):
        raise InvalidRequest(f"{field or 'The body'} must map keys to values, not be {brief(value)}.", field or None)
    for key in value:
        if key not in known:
            raise unknown_key(f"{field}.{key}" if field else str(key), str(key), known)


def unknown_key(field: str, key: str, known: Collection[str]) -> InvalidRequest:
    from difflib import get_close_matches

    nearest = get_close_matches(key[:100].lower(), known, 1, 0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"There are: {', '.join(known)}."
    return InvalidRequest(f"{field:.100} is not a known key. {hint}", field[:100])


def is_too_deep(data: dict[str, Any]) -> bool:
    level: list[Any] = [data]
    for _ in range(limits.JSON_DEPTH):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return False
    return True


def check_path(field: str, value: str) -> None:
    check_text(field, value)
    if "\0" in value or len(value) > _LONGEST_PATH:
        raise InvalidRequest(f"{field} is no path: {value!r:.80}.", field)
