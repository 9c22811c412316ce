from datetime import date

import pytest

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.dates import parse_day, parse_end


@pytest.mark.parametrize(
    "text", ["2027-01-31", "2027/1/31", "20270131", "31.01.2027", "1/31/2027", "31 JAN 2027", " January 31, 2027"]
)
def test_a_day_in_any_spelling(text):
    assert parse_day("day", text) == date(2027, 1, 31)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("03/04/2027", "2027-03-04 or 2027-04-03"), ("2027-02-30", "not a date"), ("1/2/27", "not a date")],
)
def test_a_day_that_is_unclear_is_refused(text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        parse_day("day", text)


def test_a_day_ends_at_midnight_in_utc():
    assert parse_end("end", "1970-01-01") == parse_end("end", "1970-01-02T01:00+01:00") == 86400
