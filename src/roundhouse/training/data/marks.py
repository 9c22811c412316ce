"""The keys by which a dataset says how much an example, or a turn, is to be learned."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.tables import plain

_WEIGHTS = {"weight", "sampleweight", "exampleweight", "lossweight", "lossscale"}
_FOR = {
    *("label", "train", "trainable", "training", "trainon", "dotrain", "shouldtrain", "usefortraining", "learn", "use"),
    *("loss", "lossmask", "steplossmask", "computeloss", "ktotag", "thumb", "thumbs", "thumbsup", "feedback", "vote"),
    *("good", "correct", "accepted", "approved", "liked", "desirable", "helpful", "keep", "include", "verdict"),
}
_AGAINST = {
    *("bad", "wrong", "incorrect", "thumbsdown", "disliked", "flagged", "rejected", "undesirable", "deleted"),
    *("skip", "skipped", "exclude", "excluded", "ignore", "ignored", "mask", "masked", "maskloss", "noloss"),
    *("notrain", "donottrain", "donttrain", "contextonly"),
}
_SCALES = {"rating", "score", "stars", "reward", "quality", "traindetail", "labels"}  # 1 may be the best or the worst
_HINTS = re.compile(r"(?<![a-z])(train|training|learn|loss|mask|masked|skip|ignore|exclude|thumbs?)(?![a-z])")
_YES = {
    *("true", "yes", "y", "wahr", "vrai", "positive", "up", "ok"),
    *("good", "correct", "approved", "accepted", "thumbsup", "like", "liked", "👍"),
}
_VERDICTS = {"bad", "wrong", "incorrect", "rejected", "thumbsdown", "dislike", "disliked", "👎"}  # under any key
_NO = {"false", "no", "n", "falsch", "faux", "negative", "down", *_VERDICTS}
_NUMBERS = {"1": True, "1.0": True, "+1": True, "0": False, "0.0": False, "-1": False, "-1.0": False}
_HEAVIEST = 100
_MENDS = {
    "": "Name it feedback",
    "?": "Name it train if true means to learn, or skip if true means not to",
    "traindetail": "Only whole turns can be marked: use train",
}


class UnclearMark(InvalidRequest):
    """It refuses the whole file: if 4 is not understood, neither is the 1 in another row."""


@lru_cache(4096)
def _name(key: str) -> str:
    known = (_WEIGHTS, _FOR, _AGAINST, _SCALES)
    names = (plain(key), plain(key).removeprefix("is").removeprefix("user"))
    if name := next((each for each in names if any(each in group for group in known)), ""):
        return name
    return "?" if _HINTS.search(re.sub("([a-z])([A-Z])", r"\1 \2", key).lower()) else ""


def is_mark(key: str) -> bool:
    return _name(key) not in ("", "?")


def yes_or_no(value: Any) -> bool | None:
    word = _word(value)
    return True if word in _YES else False if word in _NO else _NUMBERS.get(str(value).strip())


def _word(value: Any) -> str:
    return plain(text := str(value).strip()[:20]) or text[:1]


def weight_of(fields: Mapping[str, Any]) -> float:
    """0 for what is marked as bad, and 1 if nothing is said."""
    marks = (key for key, value in fields.items() if _name(key) or (type(value) is str and _word(value) in _VERDICTS))
    return math.prod(_weight(key, fields[key]) for key in marks)


def _weight(key: str, value: Any) -> float:
    if value is None or value == [] or not (text := str(value).strip()):
        return 1
    name, said = _name(key) or "?", yes_or_no(text)
    if name == "?" and said is None and not isinstance(value, list):  # such as a training_date
        return 1
    if name in _WEIGHTS and re.fullmatch(r"\d+([.,]\d+)?", text) and float(text.replace(",", ".")) <= _HEAVIEST:
        return float(text.replace(",", "."))
    if said is None or name == "?" or (name in _SCALES and text in _NUMBERS):
        mend = _MENDS.get(_name(key), "Make it true or false")
        raise UnclearMark(
            f"{key!r:.60} is {text!r:.40}, which may say that an answer is bad. {mend}, or else "
            f"give --ignore-column {key!r:.60} (ignore_columns).",
            "ignore_columns",
        )
    return said != (name in _AGAINST)
