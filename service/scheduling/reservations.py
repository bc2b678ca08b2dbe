"""Reservations: which blocked unit reserves which nodes, and when a reservation moves or ends.

A reservation keeps large requests from starving. Other work may backfill on a reserved node, as
`SchedulerNode.admits_request` decides.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from ...events import event_types
from ...events.units import SECOND, Instant, to_microseconds
from ...projections.state.workloads import Request
from . import lifecycle
from .allocator import (
    find_blocker,
    find_hard_blocker,
    find_node_blocker,
    find_quota_blocker,
)
from .event_emitter import EventEmitter, create_rule_cause
from .nodes.gang_placer import get_greedy_wake_event, select_gang_placer
from .nodes.node_snapshot import NodeSnapshot
from .nodes.scheduler_node import SchedulerNode
from .nodes.wake_event import WakeEvent
from .pending.ordering_policy import get_effective_priority, get_entity_name, get_ordering_policy
from .pending.partition_index import PartitionIndex
from .pending.scheduling_unit import QueueEntry, SchedulingAction, SchedulingUnit
from .reservation_nodes import choose_nodes, is_much_sooner
from .timers import Timers
from .wait_queue import WaitQueue
from .wake_timer import WakeTimer

_RESERVATION = create_rule_cause("reservation")
_TAKEOVER = create_rule_cause("reservation-takeover")

# Without a bound on the rate, a full cluster would reserve before every allocation.
_MAX_RESERVATIONS_PER_SECOND = 200
# How many reservations or applications a search for a better choice examines.
_SEARCH_WINDOW = 8
# A container that has reserved this often loses its reservation only to a higher priority, or under
# `short-first`.
_MAX_TAKEOVER_COUNT = 4


class ReservationManager:
    """Makes, moves and cancels the reservations of one partition."""

    def __init__(self, index: PartitionIndex, emitter: EventEmitter) -> None:
        self._index = index
        self._emitter = emitter
        # It is never woken: a timer replaces each of its entries once `reservation.delay` has
        # passed.
        self._delay_wait_queue = WaitQueue()
        self._rate_wait_queue = WaitQueue(lambda: 0 if self._is_rate_limited() else None)
        self._rate_limit_timer = WakeTimer(index.timers)
        self._eligibility_timers: Timers[QueueEntry] = index.timers.create_timers()
        self._timer_count = 0
        # Set when nodes or quotas change, so that the next review checks every reservation.
        self.needs_revalidation = True

    def fire_timers(self, now: Instant) -> bool:
        """Wake the entries whose delay is over. Return whether the rate limit has just ended."""
        for entry in self._eligibility_timers.pop_due(now, limit=sys.maxsize):
            if entry.bucket:
                entry.unit.add_entry(entry.action)
        rate_limited_until = self._rate_limit_timer.deadline
        if rate_limited_until is None or now < rate_limited_until:
            return False
        self._rate_limit_timer.set_deadline(None)
        self._rate_wait_queue.wake_all()
        return True

    def _is_rate_limited(self) -> bool:
        second, count = self._index.partition.reservation_rate_window
        if count < _MAX_RESERVATIONS_PER_SECOND or second != self._emitter.now // SECOND:
            return False
        self._rate_limit_timer.set_deadline((second + 1) * SECOND)
        return True

    def find_blocking_queue(self, entry: QueueEntry) -> WaitQueue | None:
        """Return the wait queue in which an entry that would reserve must sleep, or None."""
        unit, index, now = entry.unit, self._index, self._emitter.now
        if not unit.reserved_containers and now < (eligible_at := _get_eligible_time(unit.request)):
            self._timer_count += 1
            self._eligibility_timers.set_timer(entry, eligible_at, self._timer_count)
            return self._delay_wait_queue
        if self._is_rate_limited():
            return self._rate_wait_queue
        if entry.action is SchedulingAction.RESERVE_NODE and not self._is_within_share(unit, 1):
            return self._get_share_wait_queue(unit)
        blocker = find_hard_blocker(index, unit)
        if blocker := blocker or (
            find_quota_blocker(unit, now) if unit.reserved_containers else None
        ):
            return blocker.wait_queue
        if not unit.reserved_containers:
            for quota in unit.quotas:
                if quota.get_overcommitted_mask() & unit.get_requirement(quota).mask:
                    return quota.reserve_wait_queue
        node_blocker = find_node_blocker(index, unit, now)
        # Its `ALLOCATE` entry was checked first, so if a node fits then only a quota blocks it.
        if node_blocker is None:
            return None
        if entry.action is SchedulingAction.RESERVE_HEADROOM:
            return node_blocker.wait_queue
        could_fit = not unit.is_gang or self._is_within_share(unit, _get_min_node_count(unit))
        scheduler_nodes = choose_nodes(self._index, unit) if could_fit else []
        return (
            None
            if scheduler_nodes and self._is_within_share(unit, len(set(scheduler_nodes)))
            else self._get_share_wait_queue(unit)
        )

    def _is_within_share(
        self, unit: SchedulingUnit, added_count: int, released_count: int = 0
    ) -> bool:
        return self._fits_share(
            unit.request.application.queue.policy.reservation_share, added_count, released_count
        )

    def _fits_share(self, share: float, added_count: int, released_count: int = 0) -> bool:
        """Return whether `added_count` more reserved nodes stay within `share`. The first always
        do.
        """
        reserved_count = len(self._index.nodes.reserved) - released_count
        return (
            not reserved_count
            or reserved_count + added_count <= share * self._index.partition.node_count + 1e-9
        )

    def _get_share_wait_queue(self, unit: SchedulingUnit) -> WaitQueue:
        """Return the wait queue for a unit that found no node to reserve within its share."""
        share = unit.request.application.queue.policy.reservation_share
        if not unit.is_uniform:
            nodes = self._index.nodes
            if not self._fits_share(share, 1):
                return nodes.record_failure(share, WakeEvent.NODE_GAIN)
            key = (share, select_gang_placer(unit.request).get_cache_key(unit.parts))
            return nodes.record_failure(key, get_greedy_wake_event(unit.parts))
        candidate_set = unit.parts[0][1].candidate_set
        wait_queues = candidate_set.reservation_wait_queues
        if share not in wait_queues:
            wait_queues[share] = WaitQueue(
                lambda: candidate_set.reservable_bound if self._fits_share(share, 1) else 0
            )
        return wait_queues[share]

    def reserve_entry(self, entry: QueueEntry) -> None:
        """Reserve for a feasible `entry`, or for a recent unit that precedes it."""
        unit, now = entry.unit, self._emitter.now
        scheduler_nodes = (
            choose_nodes(self._index, unit) if find_node_blocker(self._index, unit, now) else []
        )
        if not unit.reserved_containers:
            # Reservations follow the scheduling order, even for units within their
            # `reservation.delay`.
            for competitor in self._iterate_recent_units():
                if competitor is not unit and self._index.scheduling_queue.is_ahead(
                    competitor, unit, now
                ):
                    competitor_nodes = self._choose_nodes_in_place_of(
                        competitor, unit, scheduler_nodes, ()
                    )
                    if competitor_nodes is not None:
                        unit, scheduler_nodes = competitor, competitor_nodes
        self._emit_reservation(unit, scheduler_nodes)

    def _emit_reservation(self, unit: SchedulingUnit, scheduler_nodes: list[SchedulerNode]) -> None:
        blocker = None if unit.reserved_containers else find_quota_blocker(unit, self._emitter.now)
        # A unit that must wait for earlier reservations of a quota reserves no node meanwhile.
        if blocker and any(quota.reservations for quota in unit.quotas):
            scheduler_nodes = []
        ids = [container.id for container in unit.get_members()]
        nodes = [scheduler_node.node.id for scheduler_node in scheduler_nodes]
        event = event_types.ContainerReserved(unit.request.application.id, ids, nodes)
        self._emitter.emit(event, _RESERVATION)

    def _iterate_recent_units(self) -> Iterator[SchedulingUnit]:
        """Yield units of the newest applications that are still within `reservation.delay`."""
        for application in islice(
            reversed(self._emitter.cluster.applications.values()), _SEARCH_WINDOW
        ):
            last = next(reversed(application.containers.values()), None)
            unit = last and self._index.pending.find_unit(last.request)
            if unit and self._emitter.now < _get_eligible_time(unit.request):
                yield unit

    def _choose_nodes_in_place_of(
        self,
        unit: SchedulingUnit,
        other: SchedulingUnit,
        other_nodes: Sequence[SchedulerNode],
        released: Iterable[SchedulerNode],
    ) -> list[SchedulerNode] | None:
        """Return the nodes that `unit` would reserve instead of `other`, or None if they do not
        compete.

        An empty list means that it would reserve only headroom.
        """
        blocker = find_blocker(self._index, unit, self._emitter.now)
        if blocker is None or not blocker.is_reservable:
            return None
        for quota in unit.quotas:
            reserved = other.get_requirement(quota).vector if other in quota.reservations else 0
            if quota.get_overcommitted_mask(reserved) & unit.get_requirement(quota).mask:
                return None
        now = self._emitter.now
        if not other_nodes or (blocker.quota and not find_node_blocker(self._index, unit, now)):
            return [] if blocker.quota in other.quotas and _has_allocatable_node(unit) else None
        released = set(released)
        scheduler_nodes = choose_nodes(self._index, unit, released)
        fits_share = self._is_within_share(unit, len(set(scheduler_nodes)), len(released))
        is_only_one = not self._is_within_share(
            unit, len(set(scheduler_nodes)) + len(set(other_nodes)), len(released)
        )
        return (
            scheduler_nodes
            if scheduler_nodes
            and fits_share
            and (is_only_one or set(scheduler_nodes) & set(other_nodes))
            else None
        )

    def take_over_reservations(self, request: Request) -> None:
        """Let a new `request` take over the reservations of the units that it outranks."""
        index, miss_count = self._index, 0
        for reservation in _iterate_newest_first(index):
            unit = index.pending.find_unit(request)
            if unit is None or unit.request is not request or miss_count == _SEARCH_WINDOW:
                return
            scheduler_nodes = None
            is_protected = reservation.is_preemptor or (
                reservation in index.units.missing_members and reservation.has_running_member()
            )
            if not is_protected and self._outranks_reservation(unit, reservation):
                scheduler_nodes = self._choose_nodes_in_place_of(
                    unit, reservation, reservation.reserved_nodes, reservation.reserved_nodes
                )
            if scheduler_nodes is None:
                miss_count += 1
                continue
            lifecycle.unreserve_containers(
                self._emitter,
                reservation.reserved_containers,
                _TAKEOVER,
                by=unit.get_members()[0].id,
            )
            if find_blocker(index, unit, self._emitter.now) is None:
                return
            self._emit_reservation(unit, scheduler_nodes)

    def _outranks_reservation(self, unit: SchedulingUnit, reservation: SchedulingUnit) -> bool:
        """Return whether `unit` may take over `reservation`."""
        request, reserved_request = unit.request, reservation.request
        leaf = request.application.queue
        if leaf is not reserved_request.application.queue:
            return _has_priority(request, reserved_request)
        if not self._index.scheduling_queue.is_ahead_in_leaf(
            request, reserved_request, self._emitter.now
        ):
            return False
        is_same_entity = get_entity_name(request.application) == get_entity_name(
            reserved_request.application
        )
        has_higher_priority = get_effective_priority(request) > get_effective_priority(
            reserved_request
        ) or (is_same_entity and request.options.priority > reserved_request.options.priority)
        if get_ordering_policy(leaf).always_takes_over or (
            has_higher_priority and leaf.policy.sort_by_priority
        ):
            return True
        if reservation.reserved_containers[0] in self._index.scheduling_queue.aging.promoted:
            return False
        # A request that fits in the resources that the reservation has accumulated must not take it
        # over: keeping such requests out is its purpose.
        would_fit = (
            any(
                scheduler_node.fits_request(request)
                for scheduler_node in reservation.reserved_nodes
            )
            or not reservation.reserved_nodes
        )
        return (
            not (is_same_entity or would_fit)
            and reservation.reserved_containers[0].reservation_count < _MAX_TAKEOVER_COUNT
        )

    def review_reservations(self) -> bool:
        """Cancel one unsatisfiable reservation, or move one to a better node. Return whether it
        did.
        """
        index = self._index
        reservations = index.reserved.by_sequence.values()
        for reservation in (
            reservations if self.needs_revalidation else _get_blockable_reservations(index)
        ):
            if _has_hard_blocker(index, reservation) or not _is_satisfiable(reservation):
                lifecycle.unreserve_containers(
                    self._emitter, reservation.reserved_containers, _RESERVATION
                )
                return True
        self.needs_revalidation = False
        if len(index.nodes.reserved) == len(index.nodes.by_id) or self._is_rate_limited():
            return False
        for reservation in islice(reservations, _SEARCH_WINDOW // 2):
            if (
                len(reservation.reserved_containers) == 1
                and reservation.reserved_nodes
                and not reservation.is_preemptor
            ):
                alternatives = choose_nodes(self._index, reservation)
                if alternatives and is_much_sooner(
                    alternatives[0], reservation.reserved_nodes[0], reservation.request
                ):
                    self._emit_reservation(reservation, alternatives)
                    return True
        return False


def _get_eligible_time(request: Request) -> Instant:
    return request.ordering_time + to_microseconds(
        request.application.queue.policy.reservation_delay
    )


def _get_min_node_count(gang: SchedulingUnit) -> int:
    """Return a lower bound on the nodes that `gang` needs. Some node must fit a member."""
    request, fit_cache, count = gang.parts[0]
    return math.ceil(
        count / max(map(request.requirement.count_fitting, fit_cache.candidate_set.capacity_counts))
    )


def _iterate_newest_first(index: PartitionIndex) -> Iterator[SchedulingUnit]:
    """Yield the current reservations, newest first. The caller may change them meanwhile."""
    newest = list(islice(reversed(index.reserved.by_sequence.values()), _SEARCH_WINDOW))
    yield from newest
    if len(newest) == _SEARCH_WINDOW:
        before = newest[-1].key[1]
        yield from [
            unit for order, unit in reversed(index.reserved.by_sequence.items()) if order < before
        ]


def _has_priority(request: Request, other: Request) -> bool:
    """Return whether `request` precedes `other`, of another queue, by priority alone."""
    lineages = [item.application.queue.path_to_root for item in (request, other)]
    common = next(queue for queue in lineages[0] if queue in lineages[1])
    priorities = [get_effective_priority(request), get_effective_priority(other)]
    for side, lineage in enumerate(lineages):
        for queue in lineage[: lineage.index(common)]:
            inherited = 0 if queue.policy.priority_fence else priorities[side]
            priorities[side] = inherited + queue.policy.priority_offset
    return common.policy.sort_by_priority and priorities[0] > priorities[1]


def _get_blockable_reservations(index: PartitionIndex) -> list[SchedulingUnit]:
    """Return the reservations that `max_applications` or a terminating gang member can block."""
    if not (index.quotas.has_application_limits or index.terminating_member_counts):
        return []
    return [
        unit
        for unit in index.reserved.by_sequence.values()
        if unit.is_gang or unit.request.application.started_at is None
    ]


def _has_hard_blocker(index: PartitionIndex, reservation: SchedulingUnit) -> bool:
    blocker = find_hard_blocker(index, reservation)
    # Two gangs that preempt each other would otherwise reprieve each other and start again.
    return bool(
        blocker and not (reservation.is_preemptor and blocker.wait_queue is index.gang_wait_queue)
    )


def _has_allocatable_node(unit: SchedulingUnit) -> bool:
    """Return whether each part of `unit` would fit on some schedulable node once it is empty."""
    return all(
        any(
            request.requirement.fits_in(scheduler_node.allocatable)
            and scheduler_node.is_schedulable
            for scheduler_node in fit_cache.candidate_set.nodes
        )
        for request, fit_cache, _ in unit.parts
    )


def _is_satisfiable(reservation: SchedulingUnit) -> bool:
    """Return whether `reservation` would fit on its nodes once their containers have ended."""
    if not reservation.reserved_nodes:
        return _has_allocatable_node(reservation)
    fit_caches = {request: fit_cache for request, fit_cache, _ in reservation.parts}
    requests_by_node = reservation.get_reserved_requests()
    for scheduler_node in reservation.reserved_nodes:
        requests = requests_by_node[scheduler_node.node]
        if not scheduler_node.is_schedulable or not all(
            fit_caches[request].accepts_node(scheduler_node) for request in requests
        ):
            return False
        if not NodeSnapshot(scheduler_node.node).remove_all_containers().fits_requests(requests):
            return False
    return True
