"""Keeps a retry off the nodes on which its earlier attempts failed."""

from itertools import accumulate, groupby

from ....events.units import Instant, to_microseconds
from ....projections.state.workloads import Request
from ..event_emitter import EventEmitter
from ..nodes.node_filter import count_fitting
from ..timers import TimerRegistry, Timers
from .scheduling_unit import SchedulingUnit


def get_avoidance_deadline(request: Request) -> Instant:
    """Return the time from which `request` accepts its `failed_nodes` again."""
    return request.requested_at + to_microseconds(
        request.application.queue.policy.retry_avoid_timeout
    )


class NodeAvoidance:
    """A retry waits for another node, if one could hold it, for up to `retry.avoid.timeout`."""

    def __init__(self, emitter: EventEmitter, timers: TimerRegistry) -> None:
        self._emitter = emitter
        self.timers: Timers[Request] = timers.create_timers()
        # The units that have failed nodes, whether or not they can avoid them at present.
        self.units: dict[SchedulingUnit, None] = {}
        # Set when the nodes change, so that every unit is evaluated again.
        self.is_stale = False

    def get_failed_nodes(self, request: Request) -> tuple[str, ...]:
        """Return the `failed_nodes` of `request`, or none after its timeout."""
        is_active = self._emitter.now < get_avoidance_deadline(request)
        return request.failed_nodes if is_active else ()

    def update_timer(self, request: Request) -> None:
        if not request.equivalence_class:
            self.timers.cancel(request)
        elif self.get_failed_nodes(request):
            self.timers.set_timer(request, get_avoidance_deadline(request), request.serial)

    def collect_failed_nodes(self, unit: SchedulingUnit) -> frozenset[str]:
        """Return the nodes on which any request of `unit` failed. A gang avoids them as one."""
        requests = (request for request, _, _ in unit.parts if request.failed_nodes)
        return frozenset(node for request in requests for node in self.get_failed_nodes(request))

    def add_unit(self, unit: SchedulingUnit) -> None:
        # The running members of a gang wait for a missing one, so it must not wait for a node.
        if not unit.continues_on_failure and self.collect_failed_nodes(unit):
            self.units[unit] = None
            self.update_unit(unit)

    def update_unit(self, unit: SchedulingUnit) -> bool:
        """Set the nodes that `unit` avoids, and return whether they changed."""
        node_ids = self.collect_failed_nodes(unit)
        if not _fits_other_nodes(unit, node_ids):
            node_ids = frozenset[str]()
        if node_ids == unit.avoided_nodes:
            return False
        unit.set_avoided_nodes(node_ids)
        return True


def _fits_other_nodes(unit: SchedulingUnit, node_ids: frozenset[str]) -> bool:
    """Return whether the schedulable nodes outside `node_ids` could hold each part if empty."""
    for fit_cache, group in groupby(unit.parts, key=lambda part: part[1]):
        parts = list(group)
        request, member_count = parts[0][0], sum(count for _, _, count in parts)
        capacities = (
            count_fitting(request, scheduler_node.allocatable)
            for scheduler_node in fit_cache.candidate_set.nodes
            if scheduler_node.is_schedulable and scheduler_node.node.id not in node_ids
        )
        if not any(total >= member_count for total in accumulate(capacities)):
            return False
    return True
