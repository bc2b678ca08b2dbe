"""Routes that serve the event log, as pages and as a stream."""

from contextlib import suppress

from aiohttp import web

from ...audit.event_search import read_event_page
from ...wire.errors import ClewError
from ...wire.queries import EventQuery, StreamQuery
from ...wire.responses import Page, PublicEvent
from ..request_context import RequestContext
from ..responses import POSITION_HEADER
from ..routing import READERS, HandlerResult, RouteTable
from ..streaming_response import NO_BUFFERING_HEADERS, abort_on_failure, start_response
from ..streams.subscriber import StreamSubscriber

routes = RouteTable()

_EVENT_STREAM = "text/event-stream"


@routes.add("GET", "/v1/events", READERS, operation_id="list_events")
async def list_events(
    context: RequestContext, query: EventQuery
) -> HandlerResult[Page[PublicEvent]]:
    """List events in log order, from any position."""
    return await read_event_page(
        context.service.store, query, context.viewer, context.engine.clock.now()
    )


@routes.add(
    "GET", "/v1/events/stream", READERS, produces=_EVENT_STREAM, operation_id="stream_events"
)
async def stream_events(context: RequestContext, query: StreamQuery) -> web.StreamResponse:
    """Stream events as server-sent events. Resume with `after` or the Last-Event-ID header."""
    with (
        context.service.commit_notifier.register_stream(context.request, context.caller),
        context.service.event_source.register_subscriber(),
    ):
        subscriber = StreamSubscriber(context, query)
        await subscriber.seek_to_start()
        headers = {
            **NO_BUFFERING_HEADERS,
            "Content-Type": _EVENT_STREAM,
            POSITION_HEADER: str(context.engine.durable_position),
        }
        response = web.StreamResponse(headers=headers)
        # If the token becomes invalid or the service shuts down, end the stream normally: the
        # client gets the error when it reconnects.
        with abort_on_failure(context.request), suppress(ClewError):
            await start_response(response, context.request)
            await subscriber.send_events(response)
        return response
