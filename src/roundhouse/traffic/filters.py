"""Which records someone asks for."""

from collections.abc import Mapping
from typing import Any

from roundhouse.core import limits
from roundhouse.core.checks import check_number, check_text
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.dates import parse_end, parse_start
from roundhouse.store.traffic import VERDICTS, Filter


def read_filter(values: Mapping[str, Any]) -> Filter:
    """From a route's body or a job's options, of whose keys it takes its own."""
    texts: dict[str, Any] = {key: values.get(key) for key in ("id", "name", "user", "version", "verdict")}
    times = {key: values.get(key) for key in ("since", "until")}
    for key, text in (texts | times).items():
        check_text(key, "" if text is None else text)
    if texts["verdict"] not in (None, *VERDICTS):
        raise InvalidRequest(f"verdict must be one of {', '.join(VERDICTS)}.", "verdict")
    check_number("min_score", values.get("min_score"), 0, 1)
    return Filter(
        **texts,
        since=times["since"] and parse_start("since", times["since"]),
        until=times["until"] and parse_end("until", times["until"]),
        min_score=values.get("min_score"),
        metadata=checked_metadata(values.get("metadata") or {}),
    )


def checked_metadata(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping) or len(kept := kept_metadata(given)) < len(given):
        raise InvalidRequest(
            f"metadata may have {limits.METADATA_KEYS} keys, each with a text of up to "
            f"{limits.METADATA_CHARACTERS} characters.",
            "metadata",
        )
    return kept


def kept_metadata(given: Mapping[str, Any]) -> dict[str, str]:
    """What a record takes of a request's. A number or a flag is kept as text."""
    plain = ((key, value) for key, value in given.items() if isinstance(value, str | int | float))
    texts = ((key, value if isinstance(value, str) else str(value).lower()) for key, value in plain)
    fitting = [pair for pair in texts if max(map(len, pair)) <= limits.METADATA_CHARACTERS]
    return dict(fitting[: limits.METADATA_KEYS])
