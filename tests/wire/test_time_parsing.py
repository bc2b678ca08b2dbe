from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from clew.events.units import to_instant
from clew.service.wire.errors import InvalidError
from clew.service.wire.time_parsing import (
    check_future_time_option,
    check_point_in_time_option,
    parse_future_time,
    parse_point_in_time,
)

NOW = to_instant(datetime(2027, 5, 17, 12, tzinfo=UTC))


def parse_utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("2026", 2026), ("position:2026", 2026), ("position:0", 0), ("5,031", 5031)],
)
def test_position_is_parsed(text, expected):
    assert parse_point_in_time(text, "at", NOW) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2027-01-07 21:00 UTC", "2027-01-07T21:00"),
        ("2027-01-07 21:00:00 +0000 UTC", "2027-01-07T21:00"),
        ("2027-01-07 21:00 -05:00", "2027-01-08T02:00"),
        ("2027-01-07T21:00:00 01:00", "2027-01-07T20:00"),
        ("2027-01-07T21:00:00.123456789Z", "2027-01-07T21:00:00.123456"),
        ("2027-01-07 9:00 America/New_York", "2027-01-07T14:00"),
        ("2027/1/7", "2027-01-06T23:00"),
        ("9:30", "2027-05-17T07:30"),
        ("@1767225600", "2026-01-01T00:00"),
        ("now", "2027-05-17T12:00"),
        ("today", "2027-05-16T22:00"),
        ("yesterday", "2027-05-15T22:00"),
        ("now-2hours", "2027-05-17T10:00"),
        ("30d ago", "2027-04-17T12:00"),
        ("90min", "2027-05-17T10:30"),
    ],
)
def test_time_is_parsed(text, expected):
    assert parse_point_in_time(text, "at", NOW, ZoneInfo("Europe/Oslo")) == parse_utc(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("01/02/2027", "2027-01-02 or 2027-02-01"),
        ("2027-01-07 21:00 IST", "'IST' is ambiguous"),
        ("2027-01-07 9:00 pm", "24-hour"),
        ("2027-01-07 9:00 Mars/Olympus", "not a time zone"),
        ("3M", "3m for minutes, or 90d for months"),
        ("2027-01-07+01:00", "not a position"),
        ("2027-01-07 21.30", "not a position"),
        ("2027-02-30", "not a position"),
        ("position:-1", "not a position"),
        ("1,5", "not a position"),
        ("", "not a position"),
    ],
)
def test_invalid_moment_is_rejected(text, message):
    with pytest.raises(InvalidError, match=f"^at: .*{message}"):
        parse_point_in_time(text, "at", NOW)


@pytest.mark.parametrize(
    ("text", "date_spelling"),
    [
        ("1990", "1990-01-01"),
        ("2100", "2100-01-01"),
        ("20200131", "2020-01-31"),
        ("1767225600", "@1767225600"),
    ],
)
def test_option_that_is_a_position_and_a_date_names_both(text, date_spelling):
    with pytest.raises(InvalidError, match=f"^--since: .*{date_spelling} .*position:{text} "):
        check_point_in_time_option(text, "--since")


@pytest.mark.parametrize("text", ["1989", "2101", "20201301", "position:2026", "2026-01", None])
def test_unambiguous_option_is_accepted(text):
    check_point_in_time_option(text, "--since")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (60, "2027-05-17T12:01"),
        ("1-12:00:00", "2027-05-19T00:00"),
        ("2028-01-01", "2028-01-01T00:00"),
        ("2028-01-01T01:00:00+01:00", "2028-01-01T00:00"),
    ],
)
def test_future_time_is_parsed(value, expected):
    assert parse_future_time(value, "expires", NOW) == to_instant(parse_utc(expected))


@pytest.mark.parametrize(
    ("value", "message"),
    [("12:00:00", "ambiguous"), ("2020-01-01", "future"), (0, "future"), ("2028-13", "not a time")],
)
def test_invalid_future_time_is_rejected(value, message):
    with pytest.raises(InvalidError, match=f"^expires: .*{message}"):
        parse_future_time(value, "expires", NOW)


def test_expiry_option_that_reads_as_a_year_names_both_meanings():
    with pytest.raises(InvalidError, match="2030-01-01, or 2030s"):
        check_future_time_option("2030", "--expires")
