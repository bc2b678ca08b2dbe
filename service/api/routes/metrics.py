"""The Prometheus scrape endpoint."""

import asyncio
from collections.abc import Iterable
from itertools import chain

from aiohttp import web
from prometheus_client.core import Metric

from ..metrics import build_health_metrics, collect_cluster_metrics, render_exposition
from ..request_context import RequestContext
from ..routing import READERS, RouteTable

routes = RouteTable()

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
# Seconds to wait for durable state. The other metrics matter most when the log is stalled.
_STATE_TIMEOUT = 2


@routes.add(
    "GET",
    "/metrics",
    READERS,
    produces="text/plain",
    on_standby=True,
    allow_suspended=True,
    operation_id="get_metrics",
)
async def get_metrics(context: RequestContext) -> web.Response:
    """Get metrics in the Prometheus text format. A standby returns only its process metrics."""
    engine = context.engine
    serving = engine.is_serving and not context.service.get_unavailable_reason()
    is_leader = serving and engine.is_writer
    health = build_health_metrics(is_leader, serving and engine.cluster.paused_at is not None)
    private = (
        () if context.is_suspended else await _collect_private_metrics(context, serving, is_leader)
    )
    body = await render_exposition(chain(health, private))
    return web.Response(body=body, headers={"Content-Type": _TEXT_FORMAT})


async def _collect_private_metrics(
    context: RequestContext, serving: bool, is_leader: bool
) -> Iterable[Metric]:
    service = context.service
    cluster_metrics, stalled = (), False
    if serving:
        try:
            async with asyncio.timeout(_STATE_TIMEOUT):
                cluster_metrics, _ = await context.read_state(collect_cluster_metrics)
        except TimeoutError:
            stalled = True
    writable = is_leader and not (stalled or context.engine.unavailable_reason)
    return chain(
        cluster_metrics,
        service.metrics.collect_service_metrics(
            is_leader, writable, service.commit_notifier.stream_count
        ),
    )
