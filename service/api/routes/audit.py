"""Routes for audit queries, which run in worker processes, and for exports."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from ...audit.explain.decision_details import compute_pending_reasons
from ...audit.export import stream_export
from ...audit.query_context import QueryContext
from ...audit.query_registry import CSV, JSON, QUERY_DEFINITIONS, QueryDefinition, render_query
from ...wire.audit_queries import ExplainQuery, ExportKind, ExportQuery
from ..request_context import RequestContext
from ..responses import POSITION_HEADER
from ..routing import READERS, WRITERS, Route, RouteTable
from ..streaming_response import abort_on_failure, send_body, start_response, write_chunks

_JSON_LINES = "application/jsonl"


def _build_query_context(context: RequestContext) -> QueryContext:
    engine = context.engine
    return QueryContext(context.caller, engine.clock.now(), engine.is_writer, engine.limits)


def _build_route(definition: QueryDefinition) -> Route:
    """Return the route that serves one query of the registry."""

    async def handle_query(context: RequestContext, **arguments: Any) -> web.StreamResponse:
        query_context = _build_query_context(context)
        engine, query = context.engine, arguments["query"]
        if isinstance(query, ExplainQuery) and query.at is None and engine.is_writer:
            id = arguments["id"]
            reasons, position = await context.read_state(
                lambda _: compute_pending_reasons(engine.scheduler, id)
            )
            query_context = replace(query_context, live_reasons=(position, reasons))
        else:
            # Wait until all decisions made before `query_context.now` are durable. Otherwise
            # containers that have ended would still accrue usage.
            await context.read_state(lambda _: None)
        async with context.acquire_query_slot():
            result = await context.service.store.query_in_worker(
                render_query, definition.handler, query_context, arguments
            )
        headers = {POSITION_HEADER: str(result.position), "Content-Type": result.media_type}
        return await send_body(context.request, result.body, headers)

    handle_query.__doc__ = definition.summary
    return Route(
        method="POST" if definition.body else "GET",
        path=definition.path,
        roles=WRITERS if definition.body else READERS,
        handler=handle_query,
        produces=JSON,
        parameters=definition.parameters,
        query=definition.query,
        body=definition.body,
        accepts_array=False,
        response_type=definition.response,
        operation_id=definition.operation_id,
    )


routes = RouteTable(map(_build_route, QUERY_DEFINITIONS))


@routes.add("GET", "/v1/export/{kind}", READERS, produces=_JSON_LINES, operation_id="export_list")
async def export_list(
    context: RequestContext, kind: ExportKind, query: ExportQuery
) -> web.StreamResponse:
    """Export all events, finished applications or finished attempts that match the filters."""
    response = web.StreamResponse(headers={POSITION_HEADER: str(context.engine.durable_position)})
    response.content_type = CSV if query.format == "csv" else _JSON_LINES
    with context.service.commit_notifier.register_stream(context.request, context.caller):
        async with aclosing(
            stream_export(context.service.store, _build_query_context(context), kind, query)
        ) as pages:
            page = await _read_page(context, pages)
            with abort_on_failure(context.request):
                await start_response(response, context.request)
                while page is not None:
                    context.authenticate_caller()
                    await write_chunks(response, page)
                    page = await _read_page(context, pages)
    return response


async def _read_page(context: RequestContext, pages: AsyncIterator[bytes]) -> bytes | None:
    async with context.acquire_query_slot():
        return await anext(pages, None)
