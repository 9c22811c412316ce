"""The keys by which a dataset says that an example, or a turn, is not to be learned."""

from collections.abc import Mapping
from typing import Any

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.tables import plain

_FOR = {
    *("label", "weight", "train", "trainable", "loss", "ktotag", "thumb", "thumbs", "thumbsup", "feedback", "vote"),
    *("good", "correct", "accepted", "approved", "liked", "desirable", "helpful", "keep", "include", "verdict"),
}
_AGAINST = {"bad", "wrong", "incorrect", "thumbsdown", "disliked", "flagged", "skip", "exclude", "mask", "masked"}
_SCALES = {"rating", "score", "stars", "reward", "quality", "traindetail"}  # on which 1 may be the best or the worst
_YES = {"true", "yes", "y", "good", "up", "thumbsup", "like", "positive", "correct", "ok", "👍"}
_NO = {"false", "no", "n", "bad", "down", "thumbsdown", "dislike", "negative", "wrong", "incorrect", "👎"}
_NUMBERS = {"1": True, "1.0": True, "+1": True, "0": False, "0.0": False, "-1": False, "-1.0": False}


class UnclearMark(InvalidRequest):
    """It refuses the whole file: if 4 is not understood, neither is the 1 in another row."""


def _name(key: str) -> str:
    return plain(key).removeprefix("is").removeprefix("user")


def is_mark(key: str) -> bool:
    return (name := _name(key)) in _FOR or name in _AGAINST or name in _SCALES


def is_wanted(fields: Mapping[str, Any]) -> bool:
    return all([_allows(key, value) for key, value in fields.items() if is_mark(key)])  # noqa: C419 (each is checked)


def _allows(key: str, value: Any) -> bool:
    if value is None or not (text := str(value).strip()):
        return True
    word = plain(text) or text[0]
    said = True if word in _YES else False if word in _NO else None if _name(key) in _SCALES else _NUMBERS.get(text)
    if said is None:
        raise UnclearMark(
            f"{key!r:.60} is {text!r:.40}, which may say that an answer is bad. Make it true or false, or else "
            f"give --ignore-column {key!r:.60} (ignore_columns).",
            "ignore_columns",
        )
    return said != (_name(key) in _AGAINST)
