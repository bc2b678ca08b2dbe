"""Text formatting shared by explanations and reports."""

from collections.abc import Iterable, Mapping

from ...events.records import Cause
from ...events.units import SECOND, Instant, Resources, format_rfc3339
from ..wire.exports import BYTE_RESOURCES, to_hours
from ..wire.quantities import format_resources

# The reason code of a request for which the scheduler has found no blocker yet.
NOT_YET_EVALUATED = "next_in_line"

_MAX_LISTED_NAMES = 3
_DURATION_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_PENDING_REASON_MESSAGES = {
    "queue_max": "its queue was at its maximum",
    "user_limit": "its user was at a limit",
    "group_limit": "its group was at a limit",
    "master_share": "masters had reached master.share.max",
    "max_applications": "the limit on running applications was reached",
    "no_room": "no matching node had enough free resources",
    "too_large": "it exceeded the capacity of every node",
    "no_matching_node": "no node matched it",
    "gang_incomplete": "its whole gang did not fit at once",
    "reserved_for_other": "the resources were reserved for another request",
    "restored": "the service was paused after a restore",
    NOT_YET_EVALUATED: "the scheduler had not evaluated it yet",
}


def format_pending_reason(code: str) -> str:
    return _PENDING_REASON_MESSAGES.get(code, code.replace("_", " "))


def format_duration(microseconds: float) -> str:
    """Format `microseconds` in its two largest units, such as `2h 5m`."""
    seconds = microseconds / SECOND
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    remainder, parts = round(seconds), []
    for unit, unit_seconds in _DURATION_UNITS:
        unit_count, remainder = divmod(remainder, unit_seconds)
        if unit_count or parts:
            parts.append(f"{unit_count}{unit}" if unit_count else "")
    return " ".join(filter(None, parts[:2]))


def format_timestamp(instant: Instant) -> str:
    return f"{format_rfc3339(instant)[:19]}Z"


def format_optional_time(instant: Instant | None) -> str | None:
    return None if instant is None else format_rfc3339(instant)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_with_and(parts: Iterable[str]) -> str:
    *others, last = [*parts] or ["nothing"]
    return f"{', '.join(others)} and {last}" if others else last


def format_names(names: Iterable[str], noun: str) -> str:
    """Join the first few distinct `names`, followed by the count of the remaining ones."""
    distinct = [*dict.fromkeys(names)]
    if len(distinct) > _MAX_LISTED_NAMES + 1:
        distinct[_MAX_LISTED_NAMES:] = [
            format_count(len(distinct) - _MAX_LISTED_NAMES, f"more {noun}")
        ]
    return join_with_and(distinct)


def format_actor(cause: Cause) -> str:
    return cause.name if cause.kind == "user" else f"{cause.kind} {cause.name}"


def format_selected_resources(resources: Resources, names: Iterable[str]) -> str:
    """Format the amount in `resources` of each of `names`, including zero amounts."""
    return format_resources({name: resources.get(name, 0) for name in names})


def format_resource_hours(resource: str, seconds: Mapping[str, float]) -> str:
    amount = to_hours(resource, seconds.get(resource, 0))
    amount_text = f"{amount:,.1f}".removesuffix(".0") if amount >= 1 else f"{amount:.2g}"
    unit = f"GiB-hours of {resource}" if resource in BYTE_RESOURCES else f"{resource}-hours"
    return f"{amount_text} {unit}"
