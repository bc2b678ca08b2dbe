"""The context of a query, and the resolution of its positions and time ranges."""

from collections.abc import AsyncIterator
from datetime import UTC, tzinfo

from msgspec import Struct

from ...events.clock_steps import correct_record, get_offset
from ...events.log_reader import read_records
from ...events.records import Record
from ...events.units import Instant, to_instant
from ...projections.history.filters import HistoryFilter
from ..engine.commands.transaction import Caller
from ..storage.query_store import QueryStore
from ..wire.admission_limits import Limits
from ..wire.errors import InvalidError
from ..wire.requests import ReasonInfo
from ..wire.time_parsing import parse_point_in_time
from .event_search import find_first_position

_EVENTS_PER_PAGE = 20_000


class QueryContext(Struct, frozen=True):
    """The caller, clock reading and limits with which a query handler runs."""

    caller: Caller
    # The reference time for relative times such as `2h`.
    now: Instant
    # If a scheduler is running, the current time is `now`. Otherwise it is the last event's time.
    is_live: bool = False
    limits: Limits = Limits()
    # A position and the pending reasons that the live scheduler computed there, to avoid a replay.
    live_reasons: tuple[int, dict[str, ReasonInfo]] | None = None

    @property
    def viewer(self) -> str | None:
        return self.caller.viewer


class PointInTime(Struct, frozen=True):
    # The position of the last event at or before `at`.
    position: int
    at: Instant


class TimeRange(Struct, frozen=True):
    since: Instant
    until: Instant
    # The current time, at which open usage intervals end.
    now: Instant


async def read_event_time(store: QueryStore, position: int) -> Instant:
    """Return the corrected time of the event at `position`, or 0 if there is no such event.

    Position 0 has the time of the first event.
    """
    position = max(position, 1)
    if position > (await store.read_head()).position:
        return 0
    (entry,) = await store.history.read_entries([position])
    return entry.record.at + get_offset(await store.load_clock_steps(), position)


async def get_current_point(store: QueryStore, context: QueryContext) -> PointInTime:
    head = (await store.read_head()).position
    return PointInTime(
        head, max(await read_event_time(store, head), context.now if context.is_live else 0)
    )


async def resolve_point_in_time(
    store: QueryStore, text: str | None, context: QueryContext, field: str = "at"
) -> PointInTime:
    """Resolve `text`, a position or a time, to the point just after it.

    None and future times resolve to the current point. `field` names the parameter in errors.
    """
    latest = await get_current_point(store, context)
    if text is None:
        return latest
    requested = parse_point_in_time(text, field, context.now)
    if not isinstance(requested, int):
        at = min(to_instant(requested), latest.at)
        return PointInTime(await store.find_position_at(at), at)
    if requested > latest.position:
        raise InvalidError(
            f"{field}: the log ends at position {latest.position}, before {requested}"
        )
    return PointInTime(requested, await read_event_time(store, requested))


async def resolve_time_range(
    store: QueryStore,
    since: str | None,
    until: str | None,
    context: QueryContext,
    timezone: tzinfo = UTC,
) -> TimeRange:
    """Resolve `since` and `until` to a time range, clamped to the lifetime of the log.

    A position resolves to the time of its event.
    """
    latest, log_start = await get_current_point(store, context), await read_event_time(store, 0)
    # A range with no `until` includes the last event.
    end = max(latest.at, await read_event_time(store, latest.position) + 1)

    async def resolve_bound(text: str, field: str) -> Instant:
        requested = parse_point_in_time(text, field, context.now, timezone)
        if not isinstance(requested, int):
            return to_instant(requested)
        return await read_event_time(store, requested) if requested <= latest.position else end

    start = await resolve_bound(since, "since") if since else None
    stop = await resolve_bound(until, "until") if until else None
    if start is not None and stop is not None and stop < start:
        raise InvalidError(f"until: {until!r} is before `since` ({since!r})")
    first = min(max(log_start, start or 0), end)
    return TimeRange(first, end if stop is None else max(first, min(stop, end)), latest.at)


async def resolve_position_range(
    store: QueryStore, since: str | None, until: str | None, context: QueryContext
) -> tuple[int, int | None]:
    """Return the exclusive lower and upper position bounds for `since` and `until`."""
    after, end = 0, None
    if since:
        after = max(
            0,
            await find_first_position(store, parse_point_in_time(since, "since", context.now)) - 1,
        )
    if until:
        end = await find_first_position(store, parse_point_in_time(until, "until", context.now))
    return after, end


async def iter_matching_records(
    store: QueryStore, event_filter: HistoryFilter, after: int = 0
) -> AsyncIterator[Record]:
    """Yield the records after position `after` that match `event_filter`, as batch events."""
    if not event_filter.is_selective:
        head, steps = (await store.read_head()).position, await store.load_clock_steps()
        async for record in read_records(
            store.log, after, min(event_filter.until or head + 1, head + 1)
        ):
            yield correct_record(steps, record)
        return
    cursor: int | None = after
    while cursor is not None:
        page = await store.query_records(event_filter, cursor, _EVENTS_PER_PAGE)
        cursor = page.next
        for record in page.items:
            yield record


def is_in_subtree(path: str, queue: str) -> bool:
    """Return whether `path` is `queue` or one of its descendants."""
    return path == queue or path.startswith(f"{queue}.")
