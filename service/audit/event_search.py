"""Converts event query parameters to a page of events, for the API and the offline client."""

from datetime import datetime

from ...events.public_events import EVENT_TYPES
from ...events.units import Instant, to_instant
from ...projections.history.filters import HistoryFilter, find_matching_types
from ..common.yaml.loader import format_suggestion
from ..storage.query_store import QueryStore
from ..wire.errors import InvalidError
from ..wire.queries import EventFilter, EventQuery, parse_cursor
from ..wire.responses import Page, PublicEvent
from ..wire.time_parsing import parse_point_in_time


def normalize_queue_path(path: str | None) -> str | None:
    """Return `path` in lower case, with the optional `root.` prefix added."""
    queue = path and path.lower()
    return queue if not queue or queue.partition(".")[0] == "root" else f"root.{queue}"


def build_event_filter(query: EventFilter, until: int | None) -> HistoryFilter:
    """Return the history filter for `query`. Raise `InvalidError` for an unknown event type."""
    for name in query.type:
        if len(name) > 80 or not find_matching_types(name):
            hint = format_suggestion(name, EVENT_TYPES)
            raise InvalidError(f"type: there is no event type {name[:80]!r}{hint}")
    return HistoryFilter(
        types=query.type,
        application=query.application,
        container=query.container,
        node=query.node,
        queue=normalize_queue_path(query.queue),
        user=query.user,
        until=until,
    )


def parse_time_bounds(
    query: EventFilter, now: Instant
) -> tuple[int | datetime, int | datetime | None]:
    """Return `query.since` (inclusive) and `query.until` (exclusive) as positions or times."""
    since = parse_point_in_time(query.since, "since", now) if query.since else 0
    return since, parse_point_in_time(query.until, "until", now) if query.until else None


async def find_first_position(store: QueryStore, bound: int | datetime) -> int:
    """Return the first position at or after `bound`, or head + 1 if no event is that late."""
    if isinstance(bound, int):
        return bound
    return await store.find_position_at(to_instant(bound) - 1) + 1


async def read_event_page(
    store: QueryStore, query: EventQuery, viewer: str | None, now: Instant
) -> tuple[Page[PublicEvent], int]:
    """Return a page of events and the log position that it reflects.

    `viewer` selects which private fields are redacted, as in the store's event query.
    """
    since, until = parse_time_bounds(query, now)
    event_filter = build_event_filter(
        query, None if until is None else await find_first_position(store, until)
    )
    after = max(
        query.after, parse_cursor(query.cursor), await find_first_position(store, since) - 1
    )
    if query.last and not query.cursor:
        after = max(after, await store.find_tail_position(event_filter, query.last))
    page = await store.query_events(event_filter, after, query.limit, viewer)
    return Page(page.items, None if page.next is None else str(page.next)), page.position
