"""Reconstructs a container's pending reasons, which the log records per equivalence class."""

from msgspec import Struct

from ...events import event_types
from ...events.units import Instant
from .event_blocks import BlockEntry
from .filters import HistoryFilter
from .inverted_index import EQUIVALENCE_CLASS, build_key_groups, make_key
from .reader import HistoryReader


class ReasonChange(Struct, frozen=True):
    """A pending reason, in effect from `position` until the next change or the end of the wait."""

    position: int
    at: Instant
    code: str


_PENDING_EVENT_TYPES = (
    event_types.ContainerRequested,
    event_types.ContainerReserved,
    event_types.ContainerUnreserved,
)


async def find_container_entries(
    history: HistoryReader, event_filter: HistoryFilter, position_range: range
) -> list[tuple[int, BlockEntry]]:
    """Return the positions and entries of `event_filter.container` that match the filter."""
    serial = await history.find_serial(event_filter.container or "")
    if serial is None:
        return []
    positions = await history.find_positions(build_key_groups(event_filter, serial), position_range)
    return [
        (position, entry)
        for position, entry in zip(positions, await history.read_entries(positions), strict=True)
        if _get_container_at(entry, position) == event_filter.container
    ]


def _get_container_at(entry: BlockEntry, position: int) -> str | None:
    event = entry.record.event
    if isinstance(event, event_types.BatchEvent):
        return event.containers[position - entry.record.position]
    return getattr(event, "container", None)


async def find_reason_changes(
    history: HistoryReader, container: str, until: int
) -> list[ReasonChange]:
    """Return each change of the pending reason of `container` before position `until`."""
    container_entries = await find_container_entries(
        history, HistoryFilter(container=container), range(1, until)
    )
    if not container_entries or not container_entries[0][1].reasons:
        return []
    start, request = container_entries[0]
    assert isinstance(request.record.event, event_types.BatchEvent)
    (class_hash,) = request.reasons
    end = until
    for position, entry in container_entries:
        if isinstance(entry.record.event, event_types.ContainerDeallocated):
            end = until
        elif not isinstance(
            entry.record.event, (*_PENDING_EVENT_TYPES, event_types.RequestWaiting)
        ):
            end = min(end, position)
    pending_range = range(start + 1, end)
    moves = HistoryFilter(
        application=request.record.event.application, types=("application.moved",)
    )
    positions = await history.find_positions(
        [[make_key(EQUIVALENCE_CLASS, class_hash)]], pending_range
    )
    positions += await history.find_positions(build_key_groups(moves, None), pending_range)
    positions.sort()
    changes: list[ReasonChange] = []
    queue = request.queue
    entries = await history.read_entries(positions)
    for position, entry in zip((start, *positions), (request, *entries), strict=True):
        if isinstance(entry.record.event, event_types.ApplicationMoved):
            queue = entry.queue
        code = entry.reasons.get(class_hash) if entry.queue == queue else None
        if code and not (changes and changes[-1].code == code):
            changes.append(ReasonChange(position, entry.record.at, code))
    return changes
