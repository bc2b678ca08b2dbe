"""Recomputes every total in the state from the containers, and reports each mismatch."""

from collections import Counter
from collections.abc import Iterator

from ..events.units import to_milli
from .resource_vector import MILLI_PER_DEVICE
from .state.cluster import Cluster
from .state.nodes import Node
from .state.queues import Account
from .state.workloads import ALLOCATED_STATES, WAITING_STATES, Container


def find_violations(cluster: Cluster) -> list[str]:
    """Return a message for each violated invariant. The list is empty if `cluster` is valid."""
    return [*_check_containers(cluster), *_check_accounts(cluster), *_check_nodes(cluster)]


def _check_equal(description: str, stored: object, recomputed: object) -> Iterator[str]:
    if stored != recomputed:
        yield f"{description} is {stored}, but the recomputed value is {recomputed}"


def _check_containers(cluster: Cluster) -> Iterator[str]:
    live = cluster.containers.values()
    yield from _check_equal(
        "the container count by state",
        +Counter(cluster.container_counts),
        Counter(c.state for c in live),
    )
    owned = {id: c for app in cluster.applications.values() for id, c in app.containers.items()}
    yield from _check_equal("the set of live containers", sorted(cluster.containers), sorted(owned))
    waiting = Counter((c.request, c.state) for c in live if c.state in WAITING_STATES)
    for request in {container.request for container in live}:
        recomputed = (waiting[request, "pending"], waiting[request, "reserved"])
        name = f"the pending and reserved counts of request {request.serial}"
        yield from _check_equal(name, (request.pending_count, request.reserved_count), recomputed)
        yield from _check_equal(
            name, len(request.get_first_pending(request.pending_count)), recomputed[0]
        )
    class_sizes = Counter(
        request.equivalence_class for request in {request for request, _ in waiting}
    )
    stored = Counter(
        {
            equivalence_class: equivalence_class.request_count
            for equivalence_class in cluster.equivalence_classes.values()
        }
    )
    yield from _check_equal("the request count by equivalence class", stored, class_sizes)
    for container in live:
        if (container.state == "reserved") != bool(container.reservation):
            yield f"{container.id} is {container.state}, which its reservation contradicts"
        if container.state in ALLOCATED_STATES and not container.node:
            yield f"{container.id} is {container.state} on no node"
        node = container.node
        if node and (node.lost or cluster.nodes.get(node.id) is not node):
            yield f"{container.id} is on {node.id}, which is lost or removed"


def _check_accounts(cluster: Cluster) -> Iterator[str]:
    totals: Counter[tuple[object, str]] = Counter()
    for application in cluster.applications.values():
        for account in application.accounts:
            totals[account, "application_count"] += 1
            totals[account, "running_application_count"] += application.started_at is not None
        if (
            application.accounts[: len(application.queue.path_to_root)]
            != application.queue.path_to_root
        ):
            yield f"{application.id} is not charged to {application.queue.path} and its ancestors"
    for container in cluster.containers.values():
        request = container.request
        fields = ["allocated"] if container.state in ALLOCATED_STATES else ["pending"]
        if container.reservation:
            fields += (
                ["reserved", "nominated"] if container.reservation.is_preemptor else ["reserved"]
            )
        for owner in (request.application, *request.accounts):
            for field in fields:
                totals[owner, field] += request.requirement.vector
    accounts: list[Account] = [
        account
        for partition in cluster.partitions.values()
        for queue in partition.queues.values()
        for account in (queue, *queue.accounts.values())
    ]
    checks = [(a, f"{a.kind} {a.name}", ("pending", "nominated")) for a in accounts]
    for owner, name, extra_fields in (
        *checks,
        *((a, a.id, ()) for a in cluster.applications.values()),
    ):
        for field in ("allocated", "reserved", *extra_fields):
            if getattr(owner, field) != totals[owner, field]:
                recomputed = cluster.resource_registry.to_resources(totals[owner, field])
                yield f"{field} of {name} is not the sum of its containers, {recomputed}"
    for account in accounts:
        for field in ("application_count", "running_application_count"):
            description = f"{field} of {account.kind} {account.name}"
            yield from _check_equal(description, getattr(account, field), totals[account, field])


def _check_nodes(cluster: Cluster) -> Iterator[str]:
    containers_by_node: dict[Node, list[Container]] = {node: [] for node in cluster.nodes.values()}
    for container in cluster.containers.values():
        if container.node in containers_by_node:
            containers_by_node[container.node].append(container)
    for node, containers in containers_by_node.items():
        yield from _check_node(cluster, node, containers)
    drained = {node.id for node in containers_by_node if node.drained}
    yield from _check_equal(
        "the set of drained nodes", {node.id for node in cluster.drained_nodes}, drained
    )
    for name, partition in cluster.partitions.items():
        nodes = [
            node for node in containers_by_node if node.spec.partition == name and not node.lost
        ]
        recomputed = (len(nodes), sum(node.capacity for node in nodes))
        yield from _check_equal(
            f"the size of {name}", (partition.node_count, partition.capacity), recomputed
        )


def _check_node(cluster: Cluster, node: Node, containers: list[Container]) -> Iterator[str]:
    allocated = [container for container in containers if not container.reservation]
    reserved_ids = {container.id for container in containers if container.reservation}
    yield from _check_equal(
        f"the set of containers on {node.id}", set(node.containers), {c.id for c in allocated}
    )
    yield from _check_equal(
        f"the set of reservations on {node.id}", set(node.reserved_containers), reserved_ids
    )
    if node.allocated != sum(container.request.requirement.vector for container in allocated):
        yield f"allocated of {node.id} is not the sum of its containers"
    foreign = node.foreign.values()
    if node.occupied != sum(
        cluster.resource_registry.get_requirement(other.resources).vector for other in foreign
    ):
        yield f"occupied of {node.id} is not the sum of its foreign allocations"
    device_usage: Counter[int] = Counter()
    consumers = [(c.devices, c.request.requirement.resources) for c in allocated]
    for devices, resources in (
        *consumers,
        *((other.devices, other.resources) for other in foreign),
    ):
        device_usage.update(
            dict.fromkeys(devices, min(MILLI_PER_DEVICE, to_milli(resources.get("gpu", 0))))
        )
    yield from _check_equal(
        f"GPU use on {node.id}", +Counter(dict(enumerate(node.device_usage))), +device_usage
    )
