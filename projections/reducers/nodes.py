"""Reducers for the events of nodes and foreign allocations."""

from msgspec.structs import astuple

from ...events import event_types
from ..state.cluster import Cluster
from ..state.nodes import Node


def apply_node_registered(cluster: Cluster, event: event_types.NodeRegistered) -> None:
    node = cluster.nodes.get(event.node)
    if node is None:
        cluster.node_sequence += 1
        node = cluster.nodes[event.node] = Node(event, cluster.node_sequence)
    elif not node.lost:
        _update_partition_capacity(cluster, node, -1)
    node.spec = event
    node.lost = False
    node.capacity = cluster.resource_registry.get_requirement(event.capacity).vector
    node.ensure_device_count(node.device_count)
    _update_partition_capacity(cluster, node, 1)


def apply_node_drained(cluster: Cluster, event: event_types.NodeDrained) -> None:
    node = cluster.nodes[event.node]
    node.drained = True
    cluster.drained_nodes.add(node)


def apply_node_undrained(cluster: Cluster, event: event_types.NodeUndrained) -> None:
    node = cluster.nodes[event.node]
    node.drained = False
    cluster.drained_nodes.discard(node)


def apply_node_lost(cluster: Cluster, event: event_types.NodeLost) -> None:
    node = cluster.nodes[event.node]
    node.lost = True
    _update_partition_capacity(cluster, node, -1)


def apply_node_removed(cluster: Cluster, event: event_types.NodeRemoved) -> None:
    node = cluster.nodes.pop(event.node)
    cluster.drained_nodes.discard(node)
    if not node.lost:
        _update_partition_capacity(cluster, node, -1)


def apply_device_changed(cluster: Cluster, event: event_types.DeviceChanged) -> None:
    node = cluster.nodes[event.node]
    device = {event.device}
    node.unhealthy_devices = (
        node.unhealthy_devices - device if event.healthy else node.unhealthy_devices | device
    )


def apply_foreign_added(cluster: Cluster, event: event_types.ForeignAdded) -> None:
    node = cluster.nodes[event.node]
    node.foreign[event.key] = event
    _update_foreign_usage(cluster, node, event, 1)


def apply_foreign_resized(cluster: Cluster, event: event_types.ForeignResized) -> None:
    apply_foreign_removed(cluster, event)
    apply_foreign_added(cluster, event_types.ForeignAdded(*astuple(event)))


def apply_foreign_removed(
    cluster: Cluster, event: event_types.ForeignRemoved | event_types.ForeignResized
) -> None:
    node = cluster.nodes[event.node]
    _update_foreign_usage(cluster, node, node.foreign.pop(event.key), -1)


def _update_foreign_usage(
    cluster: Cluster, node: Node, foreign: event_types.ForeignAdded, sign: int
) -> None:
    """Add (`sign` 1) or subtract (`sign` -1) the resources of `foreign` on `node`."""
    requirement = cluster.resource_registry.get_requirement(foreign.resources)
    node.occupied += sign * requirement.vector
    node.update_device_usage(foreign.devices, requirement.gpu, sign)


def _update_partition_capacity(cluster: Cluster, node: Node, sign: int) -> None:
    """Add (`sign` 1) or subtract (`sign` -1) `node` in the totals of its partition."""
    partition = cluster.partitions[node.spec.partition]
    partition.capacity += sign * node.capacity
    partition.node_count += sign
    partition.has_stale_quotas = True
