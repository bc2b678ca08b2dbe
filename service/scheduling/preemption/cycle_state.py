"""The projected state on which one preemption cycle makes its plans."""

from collections.abc import Collection, Iterator
from functools import cached_property
from operator import attrgetter

from ....events.units import SECOND, Instant
from ....projections.resource_vector import (
    ResourceVector,
    apply_mask,
    get_dominant_share,
    subtract_saturating,
)
from ....projections.state.nodes import Node
from ....projections.state.queues import Queue
from ....projections.state.workloads import Container, Request, get_serial
from ..nodes.candidate_set import FitCache
from ..nodes.node_snapshot import NodeSnapshot, get_terminating_containers
from ..pending.ordering_policy import get_effective_priority
from ..pending.partition_index import PartitionIndex
from .candidate_index import CandidateIndex, RunningApplications
from .eligibility import ProjectedUsage, VictimQueue

# How long past its deadline a terminating container is still expected to end.
TERMINATION_TIMEOUT = 30 * SECOND
# A cycle makes this many plans, then yields to other work and continues afterwards.
_MIN_PLANS_PER_CYCLE = 1000


def get_termination_deadline(container: Container) -> Instant:
    """Return the time after which a terminating container counts as stuck, or 0 for any other."""
    return (
        container.eviction_notice.deadline + TERMINATION_TIMEOUT if container.eviction_notice else 0
    )


def get_nominated_requests(node: Node) -> list[Request]:
    """Return the request of each preemptor that waits for victims on `node` to end."""
    reserved_containers = sorted(node.reserved_containers.values(), key=get_serial)
    return [
        item.request
        for item in reserved_containers
        if item.reservation and item.reservation.is_preemptor
    ]


class PreemptionState:
    """A partition as it will be once terminating containers end and preemptors are allocated."""

    def __init__(
        self,
        index: PartitionIndex,
        terminating: Collection[Container],
        running_applications: RunningApplications | None,
        now: Instant,
    ) -> None:
        """Without `running_applications` there are no victims: only reservations can be taken."""
        self.index = index
        self.now = now
        self._terminating = terminating
        # Building the state scans all terminating containers, so with many a cycle makes more
        # plans.
        self.max_plans = max(_MIN_PLANS_PER_CYCLE, len(terminating) // 8)
        self._running_applications = running_applications
        self.usage = ProjectedUsage()
        for container in filter(self._is_terminating, terminating):
            self.usage.add(
                container.request.application.queue, -container.request.requirement.vector
            )
        self._initial_usage = ProjectedUsage(self.usage)
        self._snapshots: dict[Node, NodeSnapshot] = {}
        self._usage_by_node: dict[Node, dict[tuple[Queue, int], ResourceVector]] = {}
        # For each fit cache, how many of `_changed_nodes` are known not to fit.
        self._scan_offsets: dict[FitCache, int] = {}

    @cached_property
    def candidate_index(self) -> CandidateIndex | None:
        return self._running_applications and CandidateIndex(self._running_applications, self.now)

    @cached_property
    def _changed_nodes(self) -> list[Node]:
        """The nodes that may have more available here than their `schedulable` says."""
        nodes = {scheduler_node.node for scheduler_node in self.index.nodes.reserved}
        nodes.update(container.node for container in self._terminating if container.node)
        return sorted(nodes, key=attrgetter("sequence"))

    def _is_terminating(self, container: Container) -> bool:
        """Return False for a stuck container, which counts as staying, as it does in the queue
        order.
        """
        return self.now < get_termination_deadline(container)

    def get_snapshot(self, node: Node) -> NodeSnapshot:
        """Return the node's projected usage."""
        snapshot = self._snapshots.get(node)
        if snapshot is None:
            snapshot = self._snapshots[node] = NodeSnapshot(node).remove_containers(
                filter(self._is_terminating, get_terminating_containers(node))
            )
            if node.reserved_containers:
                snapshot.add_nominated(get_nominated_requests(node))
        return snapshot

    def replace_snapshot(self, snapshot: NodeSnapshot) -> None:
        self._snapshots[snapshot.node] = snapshot
        self._changed_nodes.append(snapshot.node)

    def iterate_feasible_nodes(self, fit_cache: FitCache, request: Request) -> Iterator[Node]:
        """Yield the nodes on which `request` fits with no further victims."""
        nodes_by_id = self.index.nodes.by_id
        for index in range(self._scan_offsets.get(fit_cache, 0), len(self._changed_nodes)):
            scheduler_node = nodes_by_id[self._changed_nodes[index].id]
            if (
                fit_cache.accepts_node(scheduler_node)
                and scheduler_node.is_schedulable
                and self.get_snapshot(scheduler_node.node).fits_request(request)
            ):
                yield scheduler_node.node
            elif self._scan_offsets.get(fit_cache, 0) == index:
                self._scan_offsets[fit_cache] = index + 1
        if fit_cache.candidate_set.find_node(fit_cache, request, self.now):
            for scheduler_node in fit_cache.candidate_set.iterate_feasible_nodes(
                fit_cache, request, self.now
            ):
                if self.get_snapshot(scheduler_node.node).fits_request(request):
                    yield scheduler_node.node

    def could_fit_after_eviction(
        self, node: Node, request: Request, priorities: dict[Queue, float]
    ) -> bool:
        """Return False if `request` cannot fit even with all victims up to `priorities` gone."""
        usage = self._usage_by_node.get(node)
        if usage is None:
            usage = self._usage_by_node[node] = {}
            for container in node.containers.values():
                running = container.request
                key = (running.application.queue, get_effective_priority(running))
                usage[key] = usage.get(key, 0) + running.requirement.vector
        freed = sum(
            vector
            for (leaf, priority), vector in usage.items()
            if leaf in priorities and priority <= priorities[leaf]
        )
        return request.requirement.fits_in(
            subtract_saturating(node.capacity + freed, self.get_snapshot(node).used)
        )

    def is_in_dead_zone(self, victim_queue: VictimQueue) -> bool:
        """Return whether the leaf is within `preemption.deadzone` of its guarantee, and so is
        exempt.
        """
        leaf = victim_queue.leaf
        zone, guaranteed = (
            leaf.policy.preemption_deadzone,
            apply_mask(leaf.effective_guarantee, victim_queue.mask),
        )
        return (
            bool(zone and guaranteed)
            and get_dominant_share(self._initial_usage[leaf], guaranteed) <= 1 + zone
        )
