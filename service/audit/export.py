"""Streams a complete list as JSON Lines or CSV, one page at a time."""

from collections.abc import AsyncGenerator

import msgspec

from ..common.request_validation import read_query
from ..storage.query_store import QueryStore
from ..wire.audit_queries import ExportKind, ExportQuery
from ..wire.exports import format_export_header, format_export_items
from .query_context import QueryContext
from .query_registry import EVENTS_QUERY, QUERY_DEFINITIONS, execute_query

_PAGE_SIZE = 5000
_QUERIES_BY_KIND = {
    definition.path.rpartition("/")[2]: definition
    for definition in (EVENTS_QUERY, *QUERY_DEFINITIONS)
}


async def stream_export(
    store: QueryStore, context: QueryContext, kind: ExportKind, query: ExportQuery
) -> AsyncGenerator[bytes]:
    """Yield the `kind` items that existed when the export started, in encoded pages.

    A validation error is raised before the first page is yielded.
    """
    parameters = msgspec.structs.asdict(query) | {"format": None, "limit": _PAGE_SIZE}
    if kind == "events" and not query.until:
        parameters["until"] = (await store.read_head()).position + 1
    pairs = [
        (name, str(item))
        for name, value in parameters.items()
        for item in (value if isinstance(value, tuple) else [value])
        if item is not None
    ]
    filters = read_query(pairs, _QUERIES_BY_KIND[kind].query)
    text = format_export_header(kind, query.format).encode()
    while True:
        page, filters.cursor = await store.query_in_worker(
            _export_page, context, kind, filters, query.format
        )
        yield text + page
        text = b""
        if filters.cursor is None:
            return


async def _export_page(
    store: QueryStore, context: QueryContext, kind: ExportKind, filters: object, format: str
) -> tuple[bytes, str | None]:
    page, _ = await execute_query(
        store, _QUERIES_BY_KIND[kind].handler, context, {"query": filters}
    )
    return format_export_items(kind, format, page.items).encode(), page.next
