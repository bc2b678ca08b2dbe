"""The units of resource amounts and timestamps in the log."""

from datetime import UTC, datetime, timedelta

# Cores, bytes or devices. A float is a multiple of 0.001.
Amount = int | float
# Amounts by resource name. Requests and capacities are sorted by name and omit zeros.
Resources = dict[str, Amount]
# Microseconds since 1970, UTC.
Instant = int

MILLI = 1000
SECOND = 1_000_000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_milli(amount: Amount) -> int:
    """Return `amount` as an integer number of thousandths."""
    return round(amount * MILLI)


def from_milli(thousandths: int) -> Amount:
    whole, remainder = divmod(thousandths, MILLI)
    # A total may exceed the 64-bit integers that the JSON and MessagePack encoders accept.
    return thousandths / MILLI if remainder or abs(whole) >= 2**63 else whole


def to_microseconds(seconds: float) -> int:
    return round(seconds * SECOND)


def to_datetime(instant: Instant) -> datetime:
    return _EPOCH + timedelta(microseconds=instant)


def to_instant(value: datetime) -> Instant:
    return (value - _EPOCH) // timedelta(microseconds=1)


def format_rfc3339(instant: Instant) -> str:
    """Format `instant` with a fixed width, so that the strings sort chronologically."""
    return to_datetime(instant).isoformat(timespec="microseconds").replace("+00:00", "Z")
