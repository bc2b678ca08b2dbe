"""Routes that read container output from the nodes, and that wait for an application to end."""

import asyncio
import math
import random
import secrets
import time
from collections.abc import Collection

from aiohttp import web

from ....projections.state.cluster import Cluster
from ....projections.state.workloads import Container
from ....projections.summaries import ContainerSummary, summarize_container
from ...wire.errors import ForbiddenError, GoneError, NotFoundError, UnavailableError
from ...wire.output import (
    LogsQuery,
    OutputExcerpt,
    OutputOffsets,
    OutputSpec,
    WaitQuery,
    describe_removal,
    format_gap_notice,
)
from ...wire.requests import Id
from ...wire.responses import ApplicationInfo, Items
from ..request_context import RequestContext
from ..responses import POSITION_HEADER
from ..routing import READERS, WRITERS, HandlerResult, RouteTable
from ..streaming_response import (
    NO_BUFFERING_HEADERS,
    abort_on_failure,
    is_connected,
    start_response,
    write_chunks,
)
from .applications import get_application

routes = RouteTable()

# Seconds: the poll interval for changes that no agent reports, the timeout of one read while
# following, and the timeout for an agent to reconnect.
_POLL_INTERVAL, _FOLLOW_TIMEOUT, _RECONNECT_TIMEOUT = 0.25, 5, 2
_MAX_CONCURRENT_NODES = 32
_HEADERS = {
    "Content-Type": "text/plain; charset=utf-8",
    "X-Content-Type-Options": "nosniff",
    **NO_BUFFERING_HEADERS,
}


@routes.add("POST", "/v1/containers/logs", WRITERS, operation_id="read_output")
async def read_output(
    context: RequestContext, body: OutputSpec
) -> HandlerResult[Items[OutputExcerpt]]:
    """Read new output of many containers, by stream. Containers with no new output are omitted."""
    with context.service.commit_notifier.register_stream(context.request, context.caller):
        excerpts = await _poll_output(context, body.offsets, body.wait, body.reader)
        return Items(excerpts), context.engine.durable_position


@routes.add(
    "GET", "/v1/containers/{id}/logs", WRITERS, produces="text/plain", operation_id="get_logs"
)
async def get_logs(context: RequestContext, id: Id, query: LogsQuery) -> web.StreamResponse:
    """Get a container's output, for its owner and admins. `follow` streams until it has ended."""
    with context.service.commit_notifier.register_stream(context.request, context.caller):
        excerpts = await _poll_output(context, {id: 0}, 0)
        if excerpts and excerpts[0].unavailable:
            # After a service restart, the agent needs some time to reconnect.
            excerpts = await _poll_output(context, {id: 0}, _RECONNECT_TIMEOUT)
        if excerpts and excerpts[0].unavailable:
            raise UnavailableError(excerpts[0].unavailable)
        if excerpts and excerpts[0].removed:
            raise GoneError(describe_removal(id))
        response = web.StreamResponse(
            headers={**_HEADERS, POSITION_HEADER: str(context.engine.durable_position)}
        )
        with abort_on_failure(context.request):
            await start_response(response, context.request)
            await _stream_output(context, id, query, excerpts, response)
        return response


async def _stream_output(
    context: RequestContext,
    id: str,
    query: LogsQuery,
    excerpts: list[OutputExcerpt],
    response: web.StreamResponse,
) -> None:
    # Without `follow`, stop at the current end, or a job that keeps writing would never end the
    # response.
    offset, end_offset = 0, excerpts[0].written if excerpts and not query.follow else math.inf
    reader_id = secrets.token_hex(8) if query.follow else None
    while (excerpts or query.follow) and is_connected(context.request):
        for excerpt in excerpts:
            if excerpt.unavailable and not (
                query.follow and id in context.engine.cluster.containers
            ):
                raise UnavailableError(excerpt.unavailable)
            has_gap = excerpt.dropped or excerpt.removed
            parts = [f"{format_gap_notice(excerpt)}\n".encode()] if has_gap else []
            parts += (
                chunk.data for chunk in excerpt.pieces if query.stream in (None, chunk.stream)
            )
            await write_chunks(response, b"".join(parts))
            if excerpt.complete or excerpt.next >= end_offset:
                return
            offset = excerpt.next
        context.authenticate_caller()
        timeout = _FOLLOW_TIMEOUT if query.follow else 0
        excerpts = await _poll_output(context, {id: offset}, timeout, reader_id)


async def _poll_output(
    context: RequestContext, offsets: OutputOffsets, timeout: float, reader_id: str | None = None
) -> list[OutputExcerpt]:
    """Return new output after `offsets`, waiting up to `timeout` seconds for some.

    An excerpt that only reports a disconnected node does not end the wait.
    """
    deadline = time.monotonic() + timeout
    while True:
        offsets_by_node: dict[str, OutputOffsets] = {}
        excerpts: list[OutputExcerpt] = []
        has_unstarted = False
        for container in await _get_authorized_containers(context, offsets):
            if (
                container.node
                and container.started_at is not None
                and container.options.constraints.agent
            ):
                offsets_by_node.setdefault(container.node, {})[container.id] = offsets[container.id]
            elif container.ended_at is not None:
                excerpts.append(OutputExcerpt(container.id, offsets[container.id], complete=True))
            else:
                has_unstarted = True
        remaining = max(0.0, deadline - time.monotonic())
        sessions = [context.service.session_manager.get_session(node) for node in offsets_by_node]
        if needs_polling := has_unstarted or not all(sessions):
            remaining = min(remaining, _POLL_INTERVAL)
        excerpts += await _read_from_nodes(
            context, offsets_by_node, 0 if excerpts else remaining, reader_id
        )
        if time.monotonic() >= deadline or not needs_polling:
            return excerpts
        if any(not excerpt.unavailable for excerpt in excerpts):
            return excerpts
        if not any(sessions):
            await asyncio.sleep(0.01)
            await context.service.commit_notifier.wait_for_commit(remaining)
        context.authenticate_caller()


async def _get_authorized_containers(
    context: RequestContext, ids: Collection[str]
) -> list[ContainerSummary]:
    """Return a summary of each id. Raise if one is unknown or the caller may not read it."""

    def find_summaries(cluster: Cluster) -> dict[str, object]:
        entries = ((id, cluster.containers.get(id) or cluster.finished.get(id)) for id in ids)
        return {
            id: summarize_container(entry) if isinstance(entry, Container) else entry
            for id, entry in entries
            if isinstance(entry, Container | ContainerSummary)
        }

    entries_by_id, _ = await context.read_state(find_summaries)
    if missing_ids := [id for id in ids if id not in entries_by_id]:
        entries_by_id |= await context.engine.storage.find_finished(missing_ids)
    summaries: list[ContainerSummary] = []
    for id in ids:
        if not isinstance(summary := entries_by_id.get(id), ContainerSummary):
            raise NotFoundError(f"there is no container {id}")
        if context.viewer not in (None, summary.user):
            raise ForbiddenError(f"only its owner and admins may read the output of {id}")
        summaries.append(summary)
    return summaries


async def _read_from_nodes(
    context: RequestContext,
    offsets_by_node: dict[str, OutputOffsets],
    timeout: float,
    reader_id: str | None,
) -> list[OutputExcerpt]:
    """Read from the nodes' agents. If none has output, wait up to `timeout` for the first."""

    async def read_from_node(node: str, timeout: float) -> list[OutputExcerpt]:
        session, offsets = context.service.session_manager.get_session(node), offsets_by_node[node]
        if (
            session
            and (excerpts := await session.read_output(offsets, timeout, reader_id)) is not None
        ):
            return excerpts
        reason = f"node {node}, which has the output, is not connected"
        return [OutputExcerpt(id, offset, unavailable=reason) for id, offset in offsets.items()]

    # A fixed order would starve the last nodes for as long as the first ones have output.
    nodes = random.sample(list(offsets_by_node), len(offsets_by_node))
    if len(nodes) == 1:
        return await read_from_node(nodes[0], timeout)
    excerpts: list[OutputExcerpt] = []
    # Each node may return a megabyte, so leave the remaining nodes for the next call at 1 MiB.
    for start in range(0, len(nodes), _MAX_CONCURRENT_NODES):
        for node_excerpts in await asyncio.gather(
            *(read_from_node(n, 0) for n in nodes[start:][:_MAX_CONCURRENT_NODES])
        ):
            excerpts += node_excerpts
        if sum(len(chunk.data) for excerpt in excerpts for chunk in excerpt.pieces) > 2**20:
            break
    reachable = list(filter(context.service.session_manager.get_session, nodes))
    if not (timeout and reachable) or any(not excerpt.unavailable for excerpt in excerpts):
        return excerpts
    tasks = [asyncio.create_task(read_from_node(node, timeout)) for node in reachable]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    return excerpts + [excerpt for task in done for excerpt in task.result()]


@routes.add("GET", "/v1/applications/{id}/wait", READERS, operation_id="wait_for_application")
async def wait_for_application(
    context: RequestContext, id: Id, query: WaitQuery
) -> HandlerResult[ApplicationInfo]:
    """Get the application once it has ended, or its current state after `timeout` seconds."""
    deadline, commit_notifier = time.monotonic() + query.timeout, context.service.commit_notifier
    with commit_notifier.register_stream(context.request, context.caller):
        while id in context.engine.cluster.applications and is_connected(context.request):
            if (remaining := deadline - time.monotonic()) <= 0:
                break
            await commit_notifier.wait_for_commit(min(remaining, 1), ending_application=id)
            context.authenticate_caller()
    return await get_application(context, id)
