"""A node as the scheduler sees it, with the backfill decision for a reserved node."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Protocol

from ....events.units import Instant, to_microseconds
from ....projections.resource_vector import (
    GPU_INDEX,
    MILLI_PER_DEVICE,
    ResourceVector,
    get_amount,
    get_elementwise_min,
    has_capacity,
    subtract_saturating,
)
from ....projections.state.nodes import Node, replace_gpu_amount
from ....projections.state.workloads import Container, Request, get_serial
from .node_filter import NodeFilter
from .node_snapshot import ContainerSet, NodeSnapshot, get_terminating_containers

# A node's snapshot, `schedulable`, `backfill_capacity` and `reserved_requests`.
SavedUsage = tuple[NodeSnapshot, ResourceVector, ResourceVector, list[Request]]


class NodeObserver(Protocol):
    """An index that sorts nodes by usage, to whose `stale_nodes` a changed node adds itself."""

    stale_nodes: "dict[SchedulerNode, None]"


class SchedulerNode(NodeSnapshot):
    """A node's usage, and the resources that new work may use beside its reservation.

    This is EASY backfilling. The reservation is expected to start at `shadow_time`. Other work may
    run on the node if its `max_runtime` ends by then, or if it fits in `backfill_capacity`, which
    the reservation will not need. If `shadow_time` is unknown, work whose `max_runtime` is at most
    `backfill_runtime` may also run, and can delay the reservation by up to that duration.
    """

    __slots__ = (
        "allocatable",
        "backfill_capacity",
        "backfill_runtime",
        "end_times",
        "is_schedulable",
        "observers",
        "reserved_requests",
        "schedulable",
        "shadow_time",
    )

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.observers: Sequence[NodeObserver] = ()
        # False while the node is draining, is disconnected or reports a problem.
        self.is_schedulable = True
        # Its containers that have a `max_runtime`, earliest end first.
        self.end_times: list[tuple[Instant, int, Container]] = []
        # An upper bound on what new work could get. On a reserved node `admits_request` decides.
        self.schedulable: ResourceVector = 0
        # The resources available once all its containers have ended.
        self.allocatable: ResourceVector = 0
        # The request of each container that has reserved it.
        self.reserved_requests: list[Request] = []
        # When the reservation is expected to start, if that is known, and what will then be left
        # over.
        self.shadow_time: Instant | None = None
        self.backfill_capacity: ResourceVector = 0
        # While `shadow_time` is unknown, work with a `max_runtime` up to this may use all of
        # `available`.
        self.backfill_runtime = 0

    def add_end_time(self, container: Container, at: Instant) -> None:
        insort(self.end_times, (at, container.serial, container))

    def remove_end_time(self, container: Container, at: Instant) -> None:
        del self.end_times[bisect_left(self.end_times, (at, container.serial))]

    def get_earliest_fit_time(self, containers: ContainerSet) -> Instant | None:
        """Return when `containers` will fit, by the running work's `max_runtime`.

        The result is 0 if they fit now, and None if the time is unknown.
        """
        if self.fits_containers(containers):
            return 0
        snapshot, need, used = self.copy(), containers.fungible, self.used
        ended: list[Container] = []
        for at, _, container in self.end_times:
            ended.append(container)
            used -= container.request.requirement.vector
            # Amounts are much cheaper to check than devices and filters.
            if has_capacity(subtract_saturating(self.node.capacity, used), need):
                if snapshot.remove_containers(ended).fits_containers(containers):
                    return at
                ended.clear()
        return None

    def refresh_state(self) -> None:
        """Copy the node's state again. If it is reserved, `compute_backfill_window` must follow."""
        self.reset_usage()
        reserved = self.node.reserved_containers
        self.reserved_requests = (
            [c.request for c in sorted(reserved.values(), key=get_serial)] if reserved else []
        )
        self.schedulable = self.available if self.is_schedulable else 0
        self.mark_stale()

    def compute_backfill_window(
        self, shadow_time: Instant | None, backfill_runtime: int, *, is_nominated: bool
    ) -> None:
        """Set what may backfill, given that the reservation starts at `shadow_time`.

        With `is_nominated` the reservation is a preemptor's, which starts when its victims end.
        """
        snapshot = self.copy()
        if is_nominated:
            snapshot.remove_containers(get_terminating_containers(self.node))
        elif shadow_time:
            snapshot.remove_containers(
                container for at, _, container in self.end_times if at <= shadow_time
            )
        backfill_capacity = subtract_saturating(
            snapshot.available,
            sum(request.requirement.vector for request in self.reserved_requests),
        )
        # A fraction could be put on a device that the reservation needs, so only whole devices are
        # left over.
        if devices := sum(
            -(-request.requirement.gpu // MILLI_PER_DEVICE) for request in self.reserved_requests
        ):
            whole_devices = get_amount(snapshot.available, GPU_INDEX) // MILLI_PER_DEVICE
            backfill_capacity = replace_gpu_amount(
                backfill_capacity, max(0, whole_devices - devices) * MILLI_PER_DEVICE
            )
        self.shadow_time, self.backfill_capacity, self.backfill_runtime = (
            shadow_time,
            backfill_capacity,
            backfill_runtime,
        )
        if self.schedulable and not (shadow_time or backfill_runtime):
            self.schedulable = get_elementwise_min(self.available, backfill_capacity)

    def admits_request(self, request: Request, filters: Sequence[NodeFilter], now: Instant) -> bool:
        """Apply the request's `filters` and decide backfill, given that it fits `schedulable`."""
        if filters and self.find_rejecting_filter(request):
            return False
        if not self.reserved_requests or self._fits_backfill_window(request, now):
            return True
        if not request.requirement.fits_in(self.backfill_capacity):
            return False
        for node_filter in filters:
            if any(node_filter.has_conflict(request, other) for other in self.reserved_requests):
                return False
        return True

    def _fits_backfill_window(self, request: Request, now: Instant) -> bool:
        runtime = request.options.max_runtime
        max_runtime = self.shadow_time - now if self.shadow_time else self.backfill_runtime
        return bool(runtime and to_microseconds(runtime) <= max_runtime)

    def allocate_container(
        self, request: Request, filters: Sequence[NodeFilter], now: Instant
    ) -> tuple[int, ...]:
        """Add a container that `admits_request` accepts, and return the indexes of its GPUs."""
        devices = (
            self.add_container(request) if filters else self._add_resources(request.requirement)
        )
        if not self.reserved_requests:
            self.schedulable = self.available
        else:
            if not self._fits_backfill_window(request, now):
                need = request.requirement.vector
                if devices and any(
                    reserved_request.requirement.gpu for reserved_request in self.reserved_requests
                ):
                    need = replace_gpu_amount(need, len(devices) * MILLI_PER_DEVICE)
                self.backfill_capacity = subtract_saturating(self.backfill_capacity, need)
            can_backfill = self.shadow_time or self.backfill_runtime
            self.schedulable = (
                self.available
                if can_backfill
                else get_elementwise_min(self.available, self.backfill_capacity)
            )
        self.mark_stale()
        return devices

    def release_reserved_capacity(self) -> None:
        """Treat the node as unreserved, for the placement of the unit that has reserved it."""
        self.reserved_requests, self.schedulable = [], self.available
        self.mark_stale()

    def save_usage(self) -> SavedUsage:
        """Return all that a placement can change, for one call of `restore_usage`."""
        return self.copy(), self.schedulable, self.backfill_capacity, self.reserved_requests

    def restore_usage(self, usage: SavedUsage) -> None:
        snapshot, self.schedulable, self.backfill_capacity, self.reserved_requests = usage
        self.used, self.available = snapshot.used, snapshot.available
        self.device_usage, self._filter_states = snapshot.device_usage, snapshot._filter_states
        self.mark_stale()

    def mark_stale(self) -> None:
        """Make its candidate sets score it again before their next search."""
        for observer in self.observers:
            observer.stale_nodes[self] = None
