"""The exit status of `clew run`, and its summary of the containers that failed."""

from collections.abc import Mapping
from itertools import groupby

from ..wire.responses import PublicEvent

OUTPUT_MISSING_STATUS = 125
_STATUS_BY_REASON = {"cancelled": 130, "expired": 124}
_MAX_LISTED_RANGES = 20


def summarize_endings(endings: Mapping[int, PublicEvent], *, stops_gang: bool) -> tuple[int, str]:
    """Return the exit status and a summary, from the event that ended each index's last attempt."""
    failures = {
        index: event for index, event in sorted(endings.items()) if get_exit_status(event) != 0
    }
    if not failures:
        return 0, ""
    if stops_gang:
        # The later failures are consequences of the first.
        rank, event = min(failures.items(), key=lambda item: item[1]["position"])
        node = f" on {event['node']}" if "node" in event else ""
        member = f"rank {rank} ({event['container']}{node})"
        return get_exit_status(event), f"the gang ended because {member} {describe_ending(event)}"
    indexes_by_ending: dict[str, list[int]] = {}
    for index, event in failures.items():
        indexes_by_ending.setdefault(describe_ending(event), []).append(index)
    groups = "; ".join(
        _describe_group(indexes, failures[indexes[0]]) for indexes in indexes_by_ending.values()
    )
    summary = f"{len(failures):,} of {len(endings):,} did not succeed: {groups}"
    return get_exit_status(next(iter(failures.values()))), summary


def get_exit_status(ending: PublicEvent) -> int:
    reason = ending.get("reason", "")
    if reason == "completed":
        return 0
    return _STATUS_BY_REASON.get(reason) or (ending.get("exit_code") or 0) % 256 or 1


def describe_ending(ending: PublicEvent, *, plural: bool = False) -> str:
    """Return a predicate such as `failed with status 3`."""
    match ending.get("reason") or ending["type"].removeprefix("container."):
        case "failed" if ending.get("exit_code"):
            return f"failed with status {ending['exit_code']}"
        case "expired":
            return "ran out of time"
        case "failed" | "completed" as reason:
            return reason
        case reason:
            return f"{'were' if plural else 'was'} {reason}"


def _describe_group(indexes: list[int], ending: PublicEvent) -> str:
    if len(indexes) == 1:
        return f"index {indexes[0]} {describe_ending(ending)}"
    return f"indexes {_format_ranges(indexes)} {describe_ending(ending, plural=True)}"


def _format_ranges(indexes: list[int]) -> str:
    """Format ascending `indexes` as in `1,4-7`."""
    ranges: list[str] = []
    for _, run in groupby(enumerate(indexes), key=lambda item: item[1] - item[0]):
        first, *rest = (index for _, index in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(ranges) > _MAX_LISTED_RANGES:
        return ",".join(ranges[:_MAX_LISTED_RANGES]) + " and more"
    return ",".join(ranges)
