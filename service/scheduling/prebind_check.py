"""Checks that allocations are still valid on their nodes, before a runtime starts them."""

from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Container
from .nodes.filters import find_mismatch, is_schedulable
from .nodes.node_snapshot import NodeSnapshot


def list_rejected_allocations(cluster: Cluster, ids: list[str]) -> list[tuple[str, str]]:
    """Return the id and reason of each invalid allocation: on an overfull node, the last ones."""
    invalid: list[tuple[str, str]] = []
    rejected_by_node: dict[Node, list[Container]] = {}
    for id in reversed(dict.fromkeys(ids)):
        container = cluster.containers.get(id)
        if not (container and container.node and container.state == "allocated"):
            invalid.append((id, "not_allocated"))
            continue
        rejected = rejected_by_node.setdefault(container.node, [])
        if reason := _find_rejection_reason(container, container.node, rejected):
            rejected.append(container)
            invalid.append((id, reason))
    return invalid[::-1]


def _find_rejection_reason(
    container: Container, node: Node, rejected: list[Container]
) -> str | None:
    """Return why `container` is invalid on `node` once the `rejected` ones are removed, or None."""
    request, spec = container.request, container.request.application.spec
    if reason := find_mismatch(
        node.spec, request.options.constraints, None if spec.by_admin else spec.user
    ):
        return reason
    if not is_schedulable(node):
        return "draining" if node.drained else "taints"
    snapshot = NodeSnapshot(node).remove_containers([container, *rejected])
    if not request.requirement.fits_in(snapshot.available):
        return "no_room"
    node_filter = snapshot.find_rejecting_filter(request)
    return node_filter.reason if node_filter else None
