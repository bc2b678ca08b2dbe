"""Lists finished applications and attempts, most recently ended first."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from ....events.units import to_instant
from ....projections.history.filters import HistoryFilter
from ....projections.history.finished_search import EndPeriod
from ....projections.summaries import ApplicationSummary, ContainerSummary
from ...engine.views import to_application_info, to_container_info
from ...storage import query_store as stores
from ...storage.query_store import QueryStore
from ...wire.audit_queries import FinishedApplicationQuery, FinishedContainerQuery, FinishedQuery
from ...wire.errors import InvalidError
from ...wire.queries import EventQuery, parse_cursor
from ...wire.responses import ApplicationInfo, ContainerInfo, Page, PublicEvent
from ...wire.time_parsing import parse_point_in_time
from ..event_search import normalize_queue_path, read_event_page
from ..query_context import QueryContext

# After scanning this many items, a search returns a partial page with a cursor.
_MAX_SCANNED_PER_PAGE = 50_000
_SEARCH_BATCH_SIZE = 5000

_PageReader = Callable[
    [HistoryFilter, int | None, int, EndPeriod], Awaitable[stores.QueryPage[Any]]
]


async def list_events(
    store: QueryStore, context: QueryContext, query: EventQuery
) -> tuple[Page[PublicEvent], int]:
    return await read_event_page(store, query, context.viewer, context.now)


async def list_finished_applications(
    store: QueryStore, context: QueryContext, query: FinishedApplicationQuery
) -> tuple[Page[ApplicationInfo], int]:
    tags: dict[str, str] = {}
    for text in query.tag:
        name, equals, tags[name] = text.partition("=")
        if not equals:
            raise InvalidError(f"tag: expected NAME=VALUE, got {text[:80]!r}")
    event_filter = HistoryFilter(state=query.state, name=query.name, tags=tags)
    page, position = await _search_page(
        store, store.query_finished_applications, event_filter, query, context
    )
    return Page([*map(to_application_info, page.items)], page.next), position


async def list_finished_containers(
    store: QueryStore, context: QueryContext, query: FinishedContainerQuery
) -> tuple[Page[ContainerInfo], int]:
    event_filter = HistoryFilter(state=query.state, node=query.node)
    page, position = await _search_page(
        store, store.query_finished_containers, event_filter, query, context
    )
    return Page(
        [to_container_info(item, context.caller) for item in page.items], page.next
    ), position


async def _search_page(
    store: QueryStore,
    read_page: _PageReader,
    event_filter: HistoryFilter,
    query: FinishedQuery,
    context: QueryContext,
) -> tuple[Page[Any], int]:
    """Return one page of the summaries from `read_page` that match `query.search`."""
    period = _parse_period(query, context)
    queue = normalize_queue_path(query.queue)
    event_filter = replace(
        event_filter, user=query.user, application=query.application, queue=queue
    )
    before = parse_cursor(query.cursor) if query.cursor else None
    text = (query.search or "").casefold()
    matches: list[Any] = []
    scanned_count = 0
    while True:
        batch_size = _SEARCH_BATCH_SIZE if text else query.limit
        page = await read_page(event_filter, before, batch_size, period)
        match_indexes = [
            index for index, item in enumerate(page.items) if _matches_search(item, text)
        ]
        if len(match_indexes) > (remaining_count := query.limit - len(matches)):
            # Reread up to the last match that fits in the page, to get the next page's cursor.
            del match_indexes[remaining_count:]
            page = await read_page(event_filter, before, match_indexes[-1] + 1, period)
        matches += [page.items[index] for index in match_indexes]
        scanned_count, before = scanned_count + len(page.items), page.next
        is_full = len(matches) == query.limit or len(page.items) < batch_size
        if before is None or is_full or scanned_count >= _MAX_SCANNED_PER_PAGE:
            return Page(matches, None if before is None else str(before)), page.position


def _parse_period(query: FinishedQuery, context: QueryContext) -> EndPeriod:
    bounds: dict[str, int] = {}
    for field, text in (("since", query.since), ("until", query.until)):
        bound = parse_point_in_time(text, field, context.now) if text else None
        if isinstance(bound, int):
            bounds[f"{field}_position"] = bound
        elif bound:
            bounds[field] = to_instant(bound)
    return EndPeriod(**bounds)


def _matches_search(summary: ApplicationSummary | ContainerSummary, text: str) -> bool:
    other = summary.application if isinstance(summary, ContainerSummary) else summary.spec.name
    return text in summary.id.casefold() or text in (other or "").casefold()
