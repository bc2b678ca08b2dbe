"""Scheduling units: waiting work, grouped so that one feasibility check covers many requests."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sortedcontainers import SortedList

from ....events.units import to_microseconds
from ....projections.resource_vector import ResourceRequirement, ResourceVector
from ....projections.state.nodes import Node
from ....projections.state.workloads import Container, Request
from ..nodes.candidate_set import FitCache
from ..nodes.node_filter import count_fitting, get_filter_key
from ..nodes.node_index import NodeIndex
from ..nodes.scheduler_node import SchedulerNode
from .ordering_policy import get_request_key
from .queue_entry import QueueEntry, SchedulingAction
from .quota_index import QuotaIndex
from .quota_tracker import QuotaTracker
from .share_entity import ShareEntity

# Most units are short, and a list is much cheaper to create than a `SortedList`. A long list is
# slow to remove from.
_MAX_PLAIN_LIST_LENGTH = 10_000


class SchedulingUnit:
    """What one feasibility check covers: a `RequestGroup`, a `Gang` or a `Reservation`.

    What it allocates next, whole or not at all, is a container of `request` or the gang. `parts`
    has each request in that, with its fit cache and container count.
    """

    entity: "ShareEntity[SchedulingUnit]"
    # Whether all its members start together: a `Gang`, or the `Reservation` of one.
    is_gang = False
    # Only a `Reservation` overrides these three.
    reserved_containers: Sequence[Container] = ()
    reserved_nodes: Sequence[SchedulerNode] = ()
    is_preemptor = False

    def __init__(self) -> None:
        self.entries: list[QueueEntry[SchedulingUnit] | None] = [None, None, None]
        self.key: Any = None
        self.parts: list[tuple[Request, FitCache, int]] = []

    def add_entry(self, action: SchedulingAction) -> None:
        """Enqueue it for a new feasibility check of `action`, replacing any earlier entry."""
        if self.entries[action]:
            self.remove_entry(action)
        entry: QueueEntry[SchedulingUnit] = QueueEntry(self, action)
        self.entries[action] = entry
        self.entity.add_entry(entry)

    def remove_entry(self, action: SchedulingAction) -> None:
        entry, self.entries[action] = self.entries[action], None
        if entry and entry.bucket:
            entry.bucket.remove(entry)

    def remove_entries(self) -> None:
        for entry in self.entries:
            if entry:
                self.remove_entry(entry.action)

    def compute_requirements(
        self, counts: list[tuple[Request, int]], nodes: NodeIndex, quotas: QuotaIndex
    ) -> None:
        """Set the requirement, quotas and `parts` from `counts`: the containers that start
        together.
        """
        request = self.request = counts[0][0]
        self.requirement = self.master_requirement = request.requirement
        self.min_requirement = request.requirement.vector
        self.quotas: tuple[QuotaTracker, ...] = quotas.get_quotas(request)
        runtime = request.options.max_runtime
        if self.is_gang:
            runtimes = [member.options.max_runtime or 0 for member, _ in counts]
            runtime = max(runtimes) if all(runtimes) else None
            self.requirement = _sum_requirements(counts)
            self.master_requirement = _sum_requirements(part for part in counts if part[0].master)
            self.quotas = max(map(quotas.get_quotas, dict(counts)), key=len)
            counts = _sort_for_placement(counts)
        self.runtime = runtime and to_microseconds(runtime)
        self.parts = parts = []
        for member, count in counts:
            parts.append((member, nodes.get_fit_cache(member), count))

    @property
    def is_uniform(self) -> bool:
        """Whether all its members are equivalent for placement."""
        return all(fit_cache is self.parts[0][1] for _, fit_cache, _ in self.parts)

    @property
    def avoided_nodes(self) -> frozenset[str]:
        return self.parts[0][1].avoided_nodes

    def set_avoided_nodes(self, node_ids: frozenset[str]) -> None:
        self.parts = [
            (r, fit_cache.matcher.get_fit_cache(r, node_ids), count)
            for r, fit_cache, count in self.parts
        ]

    @property
    def continues_on_failure(self) -> bool:
        """Whether it is a gang whose members keep running when one fails."""
        return self.is_gang and self.request.options.on_member_failure == "continue"

    def has_running_member(self) -> bool:
        """Return whether a member of its gang holds resources and is not terminating."""
        application, gang = self.request.application, self.request.options.gang
        return any(
            c.allocated_at is not None and not c.eviction_notice and c.request.options.gang == gang
            for c in application.containers.values()
        )

    def fits_empty_nodes(self, sizes: Mapping[ResourceVector, int]) -> bool:
        """Return False if its members are uniform and exceed `sizes`, node counts by size."""
        if not self.is_uniform:
            return True
        capacity = sum(count_fitting(self.request, size) * count for size, count in sizes.items())
        return sum(count for _, _, count in self.parts) <= capacity

    def get_requirement(self, quota: QuotaTracker) -> ResourceRequirement:
        """Return what it needs under `quota`. Only masters count against the masters' share."""
        return self.master_requirement if quota.rule.counts_only_masters else self.requirement

    def get_members(self, count: int = 1) -> list[Container]:
        """Return the containers that would be allocated, in the order of `parts`."""
        if not self.is_gang:
            return self.request.get_first_pending(count)
        return [c for request, _, _ in self.parts for c in request.members if c.state == "pending"]

    def get_reserved_requests(self) -> dict[Node, list[Request]]:
        """Return, by node, the request of each container that has reserved the node."""
        requests_by_node: dict[Node, list[Request]] = {}
        for container in self.get_members():
            if container.node:
                requests_by_node.setdefault(container.node, []).append(container.request)
        return requests_by_node

    def iterate_member_groups(self) -> Iterator[list[Container]]:
        """Yield all its waiting containers, in the groups in which they would be allocated."""
        yield self.get_members()


class PendingUnit(SchedulingUnit):
    """A unit of pending requests, which it keeps in scheduling order."""

    def __init__(self, identity: object = None) -> None:
        super().__init__()
        self.identity = identity
        # (sort key, request) pairs in ascending order. `head` is the first.
        self.requests: Any = []
        self.head: tuple[Any, Request] | None = None

    def add(self, request: Request) -> bool:
        """Add `request`, and return whether it is now the head."""
        keyed_request, requests = (get_request_key(request), request), self.requests
        if type(requests) is not list:
            requests.add(keyed_request)
        elif len(requests) == _MAX_PLAIN_LIST_LENGTH:
            self.requests = SortedList([*requests, keyed_request])
        elif requests and keyed_request < requests[-1]:
            insort(requests, keyed_request)
        else:
            requests.append(keyed_request)
        if self.head is None or keyed_request < self.head:
            self.head = keyed_request
        return self.head is keyed_request

    def remove(self, request: Request) -> bool:
        """Remove `request`, and return whether it was the head."""
        requests = self.requests
        if self.head and self.head[1] is not request:
            del requests[bisect_left(requests, (get_request_key(request),))]
            return False
        del requests[0]
        self.head = next(iter(requests), None)
        return True


class RequestGroup(PendingUnit):
    """Equivalent pending requests. The check of the first decides for all."""

    def iterate_member_groups(self) -> Iterator[list[Container]]:
        for _, request in self.requests:
            for index in range(request.cursor, len(request.members)):
                if request.members[index].state == "pending":
                    yield [request.members[index]]


class Gang(PendingUnit):
    """The pending members of one gang."""

    is_gang = True


class Reservation(SchedulingUnit):
    """Containers that hold one reservation of headroom and, usually, of nodes."""

    def __init__(self, containers: list[Container]) -> None:
        super().__init__()
        state = containers[0].reservation
        assert state
        self.sequence = state.sequence
        self.key = (not state.is_preemptor, state.sequence)
        self.is_gang = bool(containers[0].request.options.gang)
        self.is_preemptor = state.is_preemptor
        self.reserved_containers = containers
        # The longest `max_runtime` that may backfill while its start time is unknown. It is 0 until
        # the reservation has waited `backfill.delay`.
        self.backfill_runtime = 0
        # Whether work without a `max_runtime` must end before the reservation fits on its nodes.
        self.is_node_time_unknown = False

    def count_members(self) -> list[tuple[Request, int]]:
        """Return each request with its number of reserved containers, in the order of serials."""
        counts = Counter(container.request for container in self.reserved_containers)
        return sorted(counts.items(), key=lambda part: part[0].serial)

    def get_members(self, count: int = 1) -> list[Container]:
        if not self.is_gang:
            return list(self.reserved_containers)
        return [c for request, _, _ in self.parts for c in request.members if c.state == "reserved"]


def _sum_requirements(counts: Iterable[tuple[Request, int]]) -> ResourceRequirement:
    return ResourceRequirement({}, sum(r.requirement.vector * count for r, count in counts))


def _sort_for_placement(counts: list[tuple[Request, int]]) -> list[tuple[Request, int]]:
    """Return a gang's parts with the hardest to place first, and equivalent parts adjacent."""
    parts_by_key: dict[object, list[tuple[Request, int]]] = {}
    for part in sorted(counts, key=lambda part: _get_difficulty_key(part[0])):
        parts_by_key.setdefault(_get_placement_key(part[0]), []).append(part)
    return [part for equivalent_parts in parts_by_key.values() for part in equivalent_parts]


def _get_placement_key(request: Request) -> object:
    """Return a key that is equal for requests that fit on the same nodes."""
    options = request.options
    return (
        request.requirement.vector,
        options.constraints,
        options.max_runtime,
        get_filter_key(options),
    )


def _get_difficulty_key(request: Request) -> tuple[object, ...]:
    """Return a key that sorts the hardest request to place first.

    It ignores the nodes, which may differ by the time that a restart sorts the requests again.
    """
    requirement, constraints = request.requirement, request.options.constraints
    constraint_count = len(constraints.selector) + bool(constraints.affinity) + constraints.agent
    return (
        not constraints.node,
        -constraint_count,
        len(constraints.tolerations),
        -requirement.gpu,
        -requirement.vector,
        request.serial,
    )
