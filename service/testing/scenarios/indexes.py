"""Compares the scheduler's incrementally maintained indexes with the state that they index."""

from collections.abc import Iterator

from ....projections.state.cluster import Cluster
from ...scheduling.nodes.node_snapshot import NodeSnapshot
from ...scheduling.pending.partition_index import PartitionIndex
from ...scheduling.scheduler import Scheduler
from ...scheduling.user_usage import UserUsage
from ..checker.reference_model import ViolationError


def check_indexes(cluster: Cluster, scheduler: Scheduler) -> None:
    """Raise `ViolationError` at the first difference. It does not modify `scheduler`."""
    if +scheduler.user_usage.containers != +UserUsage(cluster.applications.values()).containers:
        raise ViolationError("the index of containers by user differs from the state")
    # The scheduler's public accessor would start another pass, which would mask a missing wake-up.
    for name, partition_scheduler in scheduler._index_updater.partitions.items():
        for index_name, id in _find_differences(cluster, name, partition_scheduler.index):
            raise ViolationError(f"the index of {index_name} differs from the state for {id}", id)


def _find_differences(
    cluster: Cluster, partition: str, partition_index: PartitionIndex
) -> Iterator[tuple[str, str]]:
    """Yield the index name and the object id of each entry that differs from `cluster`."""
    scheduler_nodes = partition_index.nodes.by_id
    nodes = {id: n for id, n in cluster.nodes.items() if n.spec.partition == partition}
    for id in sorted(scheduler_nodes.keys() ^ {id for id, node in nodes.items() if not node.lost}):
        yield "nodes", id
    for id, scheduler_node in scheduler_nodes.items():
        expected = NodeSnapshot(nodes[id])
        if (scheduler_node.used, scheduler_node.available, scheduler_node.device_usage) != (
            expected.used,
            expected.available,
            expected.device_usage,
        ):
            yield "free resources", id
        if any(
            container.id not in nodes[id].containers for *_, container in scheduler_node.end_times
        ):
            yield "run time limits", id
    pending, reserved = set(), set()
    for container in cluster.containers.values():
        if container.request.application.spec.partition == partition:
            if container.state == "pending":
                pending.add(container.request)
            elif container.state == "reserved":
                reserved.add(container)
    for id in sorted(
        request.application.id for request in pending ^ set(partition_index.pending.requests)
    ):
        yield "pending requests", id
    for id in sorted(
        container.id for container in reserved ^ partition_index.reserved.by_container.keys()
    ):
        yield "reservations", id
