"""Dates as people write them. Days are those of UTC."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from roundhouse.core.errors import InvalidRequest

_FORMS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d")


def parse_day(field: str, text: str) -> date:
    words, days = " ".join(re.split(r"[\s,./-]+", text.strip())), set()
    for form in ("%Y%m%d",) if re.fullmatch(r"\d{8}", words) else _FORMS:
        with suppress(ValueError):
            days.add(datetime.strptime(words, form).date())
    if len(days) != 1:
        why = f"could be {' or '.join(map(str, sorted(days)))}" if days else "is not a date"
        raise InvalidRequest(f"{field}: {text!r:.60} {why}. Write it as YYYY-MM-DD.", field)
    return days.pop()


def parse_end(field: str, text: str) -> int:
    """The seconds since the epoch at a day's end, or at a time in ISO 8601."""
    if ":" not in text:
        return int(
            datetime.combine(parse_day(field, text), time(), UTC).timestamp() + timedelta(days=1).total_seconds()
        )
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InvalidRequest(f"{field}: {text!r:.60} is not a time. Write it as YYYY-MM-DDTHH:MM.", field) from None
    return int((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())


def parse_start(field: str, text: str) -> int:
    """The same at a day's start; or so long ago, such as 12h or 7d."""
    if ago := re.fullmatch(r"(\d{1,6}) ?([mhdw])", text.strip().lower()):
        return int(datetime.now(UTC).timestamp()) - int(ago[1]) * {"m": 60, "h": 3600, "d": 86400, "w": 604800}[ago[2]]
    return parse_end(field, text) - 86400 * (":" not in text)
