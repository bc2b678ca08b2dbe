"""Routes for health, cluster totals, queues and the queue file."""

import asyncio

from aiohttp import web

from ....projections.state.cluster import Cluster
from ....projections.state.queues import Partition
from ...config.queue_file import parse_queue_file
from ...engine.commands.config import ApplyConfig
from ...engine.engine import VERSION
from ...engine.views import to_cluster_info, to_queue_info
from ...storage.sql_storage import SqlStorage
from ...wire.errors import NotFoundError, TooLargeError, UnavailableError
from ...wire.queries import ClusterQuery, DryRunQuery, PartitionQuery, QueueQuery
from ...wire.requests import ConfigEffect, Name
from ...wire.responses import ClusterInfo, HealthStatus, Page, QueueInfo
from ..pagination import get_page_by_name
from ..request_context import RequestContext
from ..responses import POSITION_HEADER
from ..routing import ADMINS, PUBLIC, READERS, HandlerResult, RouteTable

routes = RouteTable()

_YAML_MEDIA_TYPE = "application/yaml"


@routes.add("GET", "/healthz", PUBLIC, operation_id="health")
async def get_health(context: RequestContext) -> HandlerResult[HealthStatus]:
    """Return 200 if the service has recovered and is the leader, even while paused, else 503."""
    engine, unavailable_reason = context.engine, context.service.get_unavailable_reason()
    if unavailable_reason or not engine.is_serving:
        raise UnavailableError(
            unavailable_reason or engine.unavailable_reason or "the service is recovering"
        )
    write_error = "the log cannot be written" if engine.is_writer else "the service is read-only"
    storage = engine.storage
    status = HealthStatus(
        "ok",
        writes_refused=engine.unavailable_reason and write_error,
        read_only=not engine.is_writer,
        paused=engine.cluster.paused_at is not None,
        rebuilding_history=isinstance(storage, SqlStorage) and not storage.is_history_available,
    )
    return status, engine.durable_position


@routes.add("GET", "/v1/cluster", READERS, operation_id="get_cluster")
async def get_cluster(context: RequestContext, query: ClusterQuery) -> HandlerResult[ClusterInfo]:
    """Get capacity, usage, and the number of nodes and containers in each state."""

    def build_response(cluster: Cluster) -> ClusterInfo:
        info = to_cluster_info(cluster, VERSION)
        if query.partition:
            partition_info = info.partitions[_get_partition(cluster, query.partition).name]
            info.capacity = partition_info.capacity
            info.allocated = partition_info.allocated
            info.pending = partition_info.pending
        return info

    return await context.read_state(build_response)


@routes.add("GET", "/v1/config", READERS, produces=_YAML_MEDIA_TYPE, operation_id="get_config")
async def get_config(context: RequestContext) -> web.Response:
    """Get the queue file, as it was submitted."""
    text, position = await context.read_state(lambda cluster: cluster.config_event.text)
    return web.Response(
        text=text, content_type=_YAML_MEDIA_TYPE, headers={POSITION_HEADER: str(position)}
    )


@routes.add("PUT", "/v1/config", ADMINS, operation_id="put_config")
async def put_config(
    context: RequestContext, query: DryRunQuery, body: bytes
) -> HandlerResult[ConfigEffect]:
    """Replace the queue file atomically. A dry run only reports the effect."""
    limits = context.engine.limits
    if len(body) > limits.config_bytes:
        size = f"{limits.config_bytes / 2**20:g} MiB ({limits.config_bytes} bytes)"
        raise TooLargeError(f"the limit for a queue file is {size}")
    file = await asyncio.to_thread(parse_queue_file, body, limits)
    command = ApplyConfig(body.decode("utf-8-sig"), file.config, file.warnings, query.dry_run)
    return await context.execute_command(command, use_idempotency_key=not query.dry_run)


@routes.add("GET", "/v1/queues", READERS, operation_id="list_queues")
async def list_queues(context: RequestContext, query: QueueQuery) -> HandlerResult[Page[QueueInfo]]:
    """List the queues of a partition, parents first."""

    def build_response(cluster: Cluster) -> Page[QueueInfo]:
        queues = _get_partition(cluster, query.partition).queues
        return get_page_by_name(queues, query, lambda queue: to_queue_info(cluster, queue))

    return await context.read_state(build_response)


@routes.add("GET", "/v1/queues/{path}", READERS, operation_id="get_queue")
async def get_queue(
    context: RequestContext, path: Name, query: PartitionQuery
) -> HandlerResult[QueueInfo]:
    """Get one queue by its full path."""

    def build_response(cluster: Cluster) -> QueueInfo:
        queue = _get_partition(cluster, query.partition).queues.get(path.lower())
        if queue is None:
            raise NotFoundError(f"there is no queue {path}")
        return to_queue_info(cluster, queue)

    return await context.read_state(build_response)


def _get_partition(cluster: Cluster, name: str) -> Partition:
    if name.lower() not in cluster.partitions:
        partition_names = ", ".join(cluster.partitions)
        raise NotFoundError(f"partition: there is no partition {name}, only {partition_names}")
    return cluster.partitions[name.lower()]
