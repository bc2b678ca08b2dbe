"""Parsing of points in time: log positions, timestamps and relative times. See docs/units.md."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from ...events.units import Instant, to_datetime, to_instant, to_microseconds
from .errors import InvalidError
from .quantities import Duration, parse_duration

# Clew prints positions with thousands separators, so they are accepted back.
_POSITION = re.compile(r"(?:position: ?)?([0-9]{1,18}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,5})", re.I)
_UNIX_TIME = re.compile(r"@([0-9]{1,11}(?:\.[0-9]{1,9})?)")
# The + of an offset becomes a space in a URL that does not escape it.
_UNESCAPED_PLUS = re.compile(r"(:\d\d(?:\.\d+)?) +(\d\d:?\d\d)$")
_ZONE_SUFFIX = re.compile(r"(.*[0-9]) +([A-Za-z]{2,5}|[A-Za-z]+/[A-Za-z0-9/_+-]+)")
_DATE = re.compile(r"([0-9]{4})[-/](W?[0-9]{1,2})(?:[-/]([0-9]{1,2})(?:[T ]+(.+))?)?")
_YEAR_LAST_DATE = re.compile(r"([0-9]{1,2})[/.-]([0-9]{1,2})[/.-]([0-9]{4}|[0-9]{2})")
_TIME_OF_DAY = re.compile(r"[0-9]{1,2}:[0-9]{2}")
_RELATIVE_TIME = re.compile(r"(?:now ?- ?|-)?(.*?[a-z])(?: ago)?", re.I)
_DAYS_AGO = {"today": 0, "yesterday": 1}
_PLAUSIBLE_YEARS = range(1990, 2101)
_MAX_TEXT_LENGTH = 100
_MAX_YEAR = 9000


def parse_point_in_time(text: str, field: str, now: Instant, zone: tzinfo = UTC) -> int | datetime:
    """Return a log position, or a time in UTC. An error names `field`.

    A duration counts back from `now`. A timestamp with no zone is in `zone`, and a time of day
    is its latest occurrence.
    """
    text = text.strip()
    if match := _POSITION.fullmatch(text):
        return int(match[1].replace(",", ""))
    if text.lower() == "now":
        return to_datetime(now)
    if (days_ago := _DAYS_AGO.get(text.lower())) is not None:
        day = to_datetime(now).astimezone(zone).date() - timedelta(days=days_ago)
        return datetime.combine(day, time(), zone).astimezone(UTC)
    if timestamp := _parse_timestamp(text, field, now, zone):
        return timestamp
    match = _RELATIVE_TIME.fullmatch(text) if len(text) <= _MAX_TEXT_LENGTH else None
    if match and re.match(r"[0-9.]+ ?[^0-9/:-]", match[1]):
        return to_datetime(now - to_microseconds(parse_duration(match[1], field)))
    raise InvalidError(
        f"{field}: {text[:40]!r} is not a position such as position:5031, a time such as "
        "2026-05-17 or 2026-05-17T09:30:00Z, or a duration ago such as 2h"
    )


def parse_future_time(value: Duration, field: str, now: Instant) -> Instant:
    """Return the instant of a timestamp, or of a duration from `now`. It must be after `now`."""
    text = str(value).strip()
    if _TIME_OF_DAY.match(text):
        raise InvalidError(
            f"{field}: {text[:40]!r} is ambiguous: write a duration with units, such as 12h, "
            "or a time with its date, such as 2030-05-17T12:00:00Z"
        )
    if timestamp := _parse_timestamp(text, field, now, UTC):
        instant = to_instant(timestamp)
    elif re.match(r"[0-9]{4}-", text):
        raise InvalidError(f"{field}: {text[:40]!r} is not a time such as 2030-05-17T12:00:00Z")
    else:
        instant = now + to_microseconds(parse_duration(value, field))
    if instant <= now or to_datetime(instant).year >= _MAX_YEAR:
        raise InvalidError(f"{field}: it must be in the future, and before the year {_MAX_YEAR}")
    return instant


def check_point_in_time_option(text: str | None, option: str) -> None:
    """Reject a point in time that is invalid, or that reads both as a position and as a date."""
    if text is None:
        return
    if date_text := find_unambiguous_date(text):
        raise InvalidError(
            f"{option}: {text.strip()!r} is ambiguous: write {date_text} for the date, "
            f"or position:{text.strip()} for the position in the log"
        )
    parse_point_in_time(text, option, to_instant(datetime.now(UTC)))


def check_future_time_option(text: str | None, option: str) -> None:
    """Reject a command-line expiry that is invalid, or that reads as seconds and as a date."""
    if text is None:
        return
    if date_text := find_unambiguous_date(text):
        raise InvalidError(
            f"{option}: {text!r} is ambiguous: write {date_text}, or {text}s for seconds"
        )
    parse_future_time(text, option, to_instant(datetime.now(UTC)))


def find_unambiguous_date(text: str) -> str | None:
    """Return the unambiguous form of a bare year, YYYYMMDD or Unix time, or else None."""
    text = text.strip()
    if re.fullmatch(r"[1-3][0-9]{9}", text):
        return f"@{text}"
    if re.fullmatch(r"[0-9]{4}(?:[0-9]{4})?", text) and int(text[:4]) in _PLAUSIBLE_YEARS:
        try:
            return date.fromisoformat(text if len(text) == 8 else f"{text}0101").isoformat()
        except ValueError:
            return None
    return None


def parse_timezone(name: str, field: str) -> tzinfo:
    """Return the IANA time zone called `name`. An error names `field`."""
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    if name.upper() in ("UTC", "GMT"):
        return UTC
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidError(
            f"{field}: {name[:80]!r} is not a time zone such as UTC or Europe/Berlin"
        ) from None


def _parse_timestamp(text: str, field: str, now: Instant, zone: tzinfo) -> datetime | None:
    """Return the date, time of day or Unix time in `text`, or None if it is none of them."""
    if len(text) > _MAX_TEXT_LENGTH:
        return None
    if match := _UNIX_TIME.fullmatch(text):
        return to_datetime(to_microseconds(float(match[1])))
    if match := _YEAR_LAST_DATE.fullmatch(text):
        first, second, year = match[1].zfill(2), match[2].zfill(2), f"20{match[3]}"[-4:]
        raise InvalidError(
            f"{field}: {text!r} is ambiguous: write the year first, as {year}-{first}-{second} "
            f"or {year}-{second}-{first}"
        )
    if not (_DATE.match(text) or _TIME_OF_DAY.match(text)):
        return None
    if match := _ZONE_SUFFIX.fullmatch(text):
        text, zone_name = match.groups()
        if "/" not in zone_name and zone_name.upper() not in ("UTC", "GMT"):
            raise InvalidError(
                f"{field}: {zone_name!r} is ambiguous: write a 24-hour time with UTC, an offset "
                "such as +01:00, or a zone such as Europe/Berlin"
            )
        zone = parse_timezone(zone_name, field)
    text = _UNESCAPED_PLUS.sub(r"\1+\2", text.upper())
    try:
        if match := _DATE.fullmatch(text):
            build_date = date.fromisocalendar if match[2].startswith("W") else date
            day = build_date(int(match[1]), int(match[2].removeprefix("W")), int(match[3] or 1))
            time_of_day = _parse_time_of_day(match[4]) if match[4] else time()
            return datetime.combine(day, time_of_day, time_of_day.tzinfo or zone).astimezone(UTC)
        time_of_day = _parse_time_of_day(text)
        local_now = to_datetime(now).astimezone(time_of_day.tzinfo or zone)
        timestamp = datetime.combine(local_now.date(), time_of_day, local_now.tzinfo)
        return (timestamp - timedelta(days=timestamp > local_now)).astimezone(UTC)
    except (ValueError, OverflowError):
        return None


def _parse_time_of_day(text: str) -> time:
    # `fromisoformat` would read 2027-01 as 20:27 at offset -01, and 21.30 as 21:00:00.3.
    if not re.match(r"[0-9]{1,2}(?::|Z?$)|[0-9]{4}(?:[0-9]{2}|Z?$)", text):
        raise ValueError(text)
    return time.fromisoformat(re.sub(r"^(?=[0-9]:)", "0", text).replace(" ", ""))
