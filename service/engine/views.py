"""Converts live and finished objects to API responses, for the service and offline readers."""

from collections.abc import Iterable
from functools import lru_cache, partial

from ...events.event_types import TokenCreated
from ...events.units import SECOND, Instant, Resources, format_rfc3339, from_milli
from ...projections.resource_vector import ResourceRegistry, ResourceVector
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.queues import Partition, Queue
from ...projections.state.workloads import ALLOCATED_STATES, Application, Container
from ...projections.summaries import (
    ApplicationSummary,
    ContainerSummary,
    summarize_application,
    summarize_container,
)
from ..wire.responses import (
    ApplicationInfo,
    ClusterInfo,
    ContainerInfo,
    DeviceInfo,
    ForeignInfo,
    NodeInfo,
    PartitionInfo,
    QueueInfo,
    TokenInfo,
)
from .commands.transaction import Caller

# Containers that were requested or allocated together have the same timestamps.
_format_time = lru_cache(maxsize=1024)(format_rfc3339)


def _format_optional_time(instant: Instant | None) -> str | None:
    return None if instant is None else _format_time(instant)


@lru_cache(maxsize=1024)
def _to_cached_resources(resource_registry: ResourceRegistry, vector: ResourceVector) -> Resources:
    """Return `vector` as amounts by name. The result is cached and shared: do not modify it."""
    return resource_registry.to_resources(vector)


def to_cluster_info(cluster: Cluster, version: str) -> ClusterInfo:
    partitions = cluster.partitions.values()
    total = _sum_partitions(cluster, list(partitions))
    draining = sum(not node.lost for node in cluster.drained_nodes)
    tainted = [node for node in cluster.nodes.values() if node.spec.taints and not node.lost]
    return ClusterInfo(
        version=version,
        incarnation=cluster.incarnation,
        capacity=total.capacity,
        allocated=total.allocated,
        pending=total.pending,
        nodes={
            "active": total.nodes - draining,
            "draining": draining,
            "lost": len(cluster.nodes) - total.nodes,
        },
        containers=dict(cluster.container_counts),
        applications=len(cluster.applications),
        partitions={
            partition.name: _sum_partitions(cluster, [partition]) for partition in partitions
        },
        paused=cluster.paused_at is not None,
        paused_at=_format_optional_time(cluster.paused_at),
        disconnected_nodes=sum(not node.connected for node in tainted),
        problem_nodes=sum(node.problem is not None for node in tainted),
    )


def _sum_partitions(cluster: Cluster, partitions: Iterable[Partition]) -> PartitionInfo:
    nodes = capacity = allocated = pending = 0
    for partition in partitions:
        nodes += partition.node_count
        capacity += partition.capacity
        allocated += partition.root.allocated
        pending += partition.root.pending
    to_resources = cluster.resource_registry.to_resources
    return PartitionInfo(
        nodes, to_resources(capacity), to_resources(allocated), to_resources(pending)
    )


def to_node_info(cluster: Cluster, node: Node) -> NodeInfo:
    to_resources, spec = partial(_to_cached_resources, cluster.resource_registry), node.spec
    return NodeInfo(
        id=node.id,
        state=node.state,
        partition=spec.partition,
        capacity=spec.capacity,
        allocated=to_resources(node.allocated),
        occupied=to_resources(node.occupied),
        available=dict.fromkeys(spec.capacity, 0) | to_resources(node.available),
        labels=spec.labels,
        taints=spec.taints,
        confirms=spec.confirms,
        heartbeat_timeout=spec.heartbeat_timeout,
        agent=spec.agent is not None,
        enforcement=spec.agent and spec.agent.enforcement,
        containers=len(node.containers),
        reservations=len(node.reserved_containers),
        devices=[
            DeviceInfo(
                index, index not in node.unhealthy_devices, from_milli(node.device_usage[index])
            )
            for index in range(node.device_count)
        ],
        foreign=[
            ForeignInfo(key, foreign.resources, foreign.static, foreign.devices, foreign.ports)
            for key, foreign in sorted(node.foreign.items())
        ],
        connected=node.connected,
        problem=node.problem,
    )


def to_queue_info(cluster: Cluster, queue: Queue) -> QueueInfo:
    """Call `cluster.resolve_quotas` first, as `StateReader.read_state` does."""
    to_resources, config = partial(_to_cached_resources, cluster.resource_registry), queue.config
    return QueueInfo(
        path=queue.path,
        partition=queue.partition.name,
        state=queue.state,
        leaf=config.leaf,
        dynamic=queue.dynamic,
        guaranteed=None if config.guaranteed is None else to_resources(queue.guaranteed),
        max=None
        if config.max is None
        else cluster.resource_registry.to_resources(queue.limit, queue.limit_mask),
        allocated=to_resources(queue.allocated),
        pending=to_resources(queue.pending),
        reserved=to_resources(queue.reserved),
        weight=config.weight,
        sort=queue.policy.sort,
        applications=queue.application_count,
        running_applications=queue.running_application_count,
        max_applications=queue.max_applications,
    )


def to_application_info(summary: ApplicationSummary) -> ApplicationInfo:
    spec = summary.spec
    return ApplicationInfo(
        id=summary.id,
        name=spec.name,
        state=summary.state,
        partition=spec.partition,
        queue=summary.queue,
        user=spec.user,
        groups=spec.groups,
        priority=spec.priority,
        tags=spec.tags,
        force=spec.force,
        by_admin=spec.by_admin,
        keep_open=spec.keep_open,
        ends_with_master=spec.ends_with_master,
        lease=spec.lease,
        submitted_at=_format_time(summary.submitted_at),
        started_at=_format_optional_time(summary.started_at),
        ended_at=_format_optional_time(summary.ended_at),
    )


def to_live_application_info(cluster: Cluster, application: Application) -> ApplicationInfo:
    info = to_application_info(summarize_application(application))
    if application.ended_at is None:
        info.allocated = _to_cached_resources(cluster.resource_registry, application.allocated)
        info.live_containers = len(application.containers)
        info.lease_deadline = _format_optional_time(application.lease_deadline)
        info.stopping = application.outcome is not None
    return info


def to_container_info(summary: ContainerSummary, viewer: Caller) -> ContainerInfo:
    options = summary.options
    is_owner = viewer.role == "user" and viewer.user == summary.user
    launch = summary.launch if viewer.is_admin or is_owner else None
    return ContainerInfo(
        id=summary.id,
        application=summary.application,
        partition=summary.partition,
        queue=summary.queue,
        user=summary.user,
        state=summary.state,
        node=summary.node,
        resources=summary.resources,
        master=summary.master,
        devices=summary.devices,
        priority=options.priority,
        gang=options.gang,
        max_runtime=options.max_runtime,
        preemptible=options.preemptible,
        index=summary.index,
        attempt=summary.attempt,
        replaces=summary.replaces,
        reservations=summary.reservation_count,
        requested_at=_format_time(summary.requested_at),
        allocated_at=_format_optional_time(summary.allocated_at),
        started_at=_format_optional_time(summary.started_at),
        ended_at=_format_optional_time(summary.ended_at),
        deadline=_format_optional_time(summary.deadline),
        by=summary.by,
        reason=summary.reason,
        exit_code=summary.exit_code,
        # A node's message may quote the program or the directory that it could not find.
        message=summary.message if launch or not summary.launch else None,
        command=launch and launch.command,
        cwd=launch and launch.cwd,
        on_member_failure=options.on_member_failure,
        runtime=None if summary.runtime is None else summary.runtime / SECOND,
        corrected=summary.is_corrected,
    )


def to_live_container_info(container: Container, viewer: Caller, now: Instant) -> ContainerInfo:
    info = to_container_info(summarize_container(container), viewer)
    if container.state in ALLOCATED_STATES and (node := container.node):
        if node.unhealthy_devices:
            info.unhealthy_devices = tuple(
                sorted(node.unhealthy_devices.intersection(container.devices))
            )
        info.overdue = (
            container.eviction_notice is not None and container.eviction_notice.deadline < now
        )
    return info


def to_token_info(token: TokenCreated) -> TokenInfo:
    return TokenInfo(
        token.id,
        token.user,
        token.role,
        token.groups,
        token.node,
        _format_optional_time(token.expires),
    )
