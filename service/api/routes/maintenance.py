"""Routes that verify, back up and archive the log."""

import asyncio

import msgspec
from aiohttp import web

from ....events.sql_log import SqlLog
from ...audit.event_search import find_first_position
from ...wire.errors import ForbiddenError
from ...wire.maintenance import ArchiveResult, parse_head
from ...wire.queries import Position, Query
from ...wire.requests import Name
from ...wire.time_parsing import parse_point_in_time
from ..request_context import RequestContext
from ..responses import POSITION_HEADER
from ..routing import ADMINS, HandlerResult, RouteTable
from ..streaming_response import abort_on_failure, start_response, write_chunks

routes = RouteTable()

_MSGPACK = "application/msgpack"
_COMMITS_PER_RESPONSE = 1000
_SEGMENTS_PER_REQUEST = 64
# Seconds between keep-alive bytes in a slow response.
_KEEP_ALIVE_INTERVAL = 10


class VerifyQuery(Query):
    # A previously recorded head hash, which must be in the hash chain.
    head: Name | None = None
    rebuild: bool = False


class CommitQuery(Query):
    after: Position = 0


class ArchiveQuery(Query):
    # A position or a time. Only commits that end before it are archived.
    until: Name | None = None


@routes.add(
    "POST",
    "/v1/log/verify",
    ("auditor", "admin"),
    produces="application/json",
    operation_id="verify_log",
)
async def verify_log(context: RequestContext, query: VerifyQuery) -> web.StreamResponse:
    """Verify the hash chain, the replay and history. Spaces are sent until the report is ready."""
    from ...maintenance.verify import verify_store

    if query.rebuild and not context.caller.is_admin:
        raise ForbiddenError("only an admin may rebuild history")
    expected_head = parse_head(query.head) if query.head else None
    task = asyncio.create_task(verify_store(context.service.store, expected_head, query.rebuild))
    headers = {
        "Content-Type": "application/json",
        POSITION_HEADER: str(context.engine.durable_position),
    }
    try:
        if (await asyncio.wait([task], timeout=_KEEP_ALIVE_INTERVAL))[0]:
            return web.Response(body=msgspec.json.encode(task.result()), headers=headers)
        response = web.StreamResponse(headers=headers)
        with abort_on_failure(context.request):
            await start_response(response, context.request)
            while not (await asyncio.wait([task], timeout=_KEEP_ALIVE_INTERVAL))[0]:
                await write_chunks(response, b" ")
            await write_chunks(response, msgspec.json.encode(task.result()))
        return response
    finally:
        task.cancel()


@routes.add("GET", "/v1/log/manifest", ADMINS, produces=_MSGPACK, operation_id="get_manifest")
async def get_manifest(context: RequestContext) -> web.Response:
    """Get the log's head and the environments of the applications live at it, for `clew backup`."""
    manifest = await context.service.store.log.read_manifest()
    return web.Response(body=msgspec.msgpack.encode(manifest), content_type=_MSGPACK)


@routes.add("GET", "/v1/log/commits", ADMINS, produces=_MSGPACK, operation_id="get_commits")
async def get_commits(context: RequestContext, query: CommitQuery) -> web.Response:
    """Get the stored commits after the position `after`, for `clew backup`."""
    commits = await context.service.store.log.read_commits(query.after, _COMMITS_PER_RESPONSE)
    return web.Response(body=msgspec.msgpack.encode(commits), content_type=_MSGPACK)


@routes.add("POST", "/v1/log/archive", ADMINS, operation_id="archive_log")
async def archive_log(context: RequestContext, query: ArchiveQuery) -> HandlerResult[ArchiveResult]:
    """Compress a batch of old commits. Call again while the response has `more`."""
    from ...maintenance.archive import archive_commits

    engine, until = context.engine, None
    log = engine.storage.log
    if not isinstance(log, SqlLog):
        raise ForbiddenError("this service is read-only")
    if query.until:
        point_in_time = parse_point_in_time(query.until, "until", engine.clock.now())
        until = await find_first_position(context.service.store, point_in_time)
    return await archive_commits(log, until, _SEGMENTS_PER_REQUEST), engine.durable_position
