"""The scheduling loop of one partition, which makes one decision a step."""

from collections import OrderedDict

from ...events import event_types
from ...events.pending_reason import PendingReason
from ...events.units import Instant
from ...projections.state.queues import Partition
from ...projections.state.workloads import EquivalenceClass
from . import lifecycle
from .allocator import Blocker, find_blocker, place_unit
from .event_emitter import EventEmitter, create_rule_cause
from .gang_recovery import GangRecovery
from .pending.partition_index import PartitionIndex
from .pending.queue_entry import QueueEntry, SchedulingAction
from .pending.scheduling_unit import RequestGroup, SchedulingUnit
from .pending_reasons import get_reason_code
from .preemption.eviction_tracker import EvictionTracker
from .preemption.preemptor import Preemptor
from .preemption.quota_preemption import QuotaPreemptor
from .reservations import ReservationManager
from .timers import TimerRegistry
from .wait_queue import WaitQueue

_MAX_RUNTIME = create_rule_cause("max-runtime")
_WAITING = create_rule_cause("waiting")
_OWN_RESERVATION = create_rule_cause("reservation")
_NODE_ORDER = {False: create_rule_cause("fair"), True: create_rule_cause("binpacking")}

# The maximum number of failed feasibility checks, and of recorded reasons, in one step.
_MAX_CHECKS_PER_STEP = 100
# Making or ending a reservation costs about as much as this many failed checks.
_RESERVATION_COST = 8


class _StepBudgetError(Exception):
    """Ends a search early. Blocked entries stay in their wait queues, so the next step resumes."""


class PartitionScheduler:
    """Schedules one partition, and is the `FeasibilityChecker` of its scheduling queue.

    Each decision depends only on the state and the time: the indexes only save work.
    """

    def __init__(self, partition: Partition, emitter: EventEmitter, timers: TimerRegistry) -> None:
        self._emitter = emitter
        self.index = PartitionIndex(partition, emitter, timers)
        self.reservation_manager = ReservationManager(self.index, emitter)
        self.evictions = EvictionTracker(self.index, emitter)
        self.preemptor = Preemptor(self.index, emitter, self.evictions)
        self._quota_preemptor = QuotaPreemptor(self.index, emitter, self.evictions)
        self._gang_recovery = GangRecovery(self.index, emitter)
        self._quota_version = -1
        self.now = emitter.now
        self.step_number = 0
        # The cost of the last step, in failed feasibility checks.
        self.step_cost = 0
        # Whether anything has changed since a step last found nothing to decide.
        self.has_changes = True
        # The allocation being emitted, whose containers `place_unit` has added to their scheduler
        # nodes.
        self.staged_allocation: event_types.ContainerAllocated | None = None
        self._last_blocker: Blocker | None = None
        self._newly_blocked: OrderedDict[SchedulingUnit, Blocker] = OrderedDict()

    def drop_removed_queues(self) -> None:
        self.index.drop_removed_queues()
        self._quota_preemptor.drop_removed_queues()

    def refresh_indexes(self) -> None:
        """Apply the deferred index updates: quotas, timers and changed gangs."""
        partition = self.index.partition
        if partition.has_stale_quotas:
            partition.resolve_quotas()
        has_due_timers = self._emitter.now >= self.index.timers.lower_bound
        if (has_due_timers or self.index.avoidance.is_stale) and self.index.fire_timers():
            self.reservation_manager.needs_revalidation = self.preemptor.has_changes = True
        if self.index.pending.changed_gangs:
            self.index.pending.activate_changed_gangs()
        if self._quota_version != partition.quota_version:
            self._quota_version = partition.quota_version
            self.index.quotas.handle_quota_change()
            self.index.nodes.wake_reservation_waiters()
            self.reservation_manager.needs_revalidation = True

    def run_step(self) -> bool:
        """Make the next decision, and return False if there is none.

        The order is: overdue containers; missing gang members; the first feasible queue entry,
        which allocates or reserves; the review of reservations and evictions; preemption; and last
        the recording of pending reasons.
        """
        self.refresh_indexes()
        now = self.now = self._emitter.now
        self.step_number += 1
        is_paused = self.index.is_paused
        if now >= self.index.timers.lower_bound:
            if not is_paused and self._end_overdue_containers(now):
                return True
            self.reservation_manager.fire_timers(now)
        self.step_cost = 0
        if self.index.units.missing_members and self._serve_missing_members():
            return True
        try:
            entry = self.index.scheduling_queue.find_feasible_entry(self)
        except _StepBudgetError:
            return True
        if entry:
            if entry.action is not SchedulingAction.ALLOCATE or entry.unit.reserved_containers:
                self.step_cost += _RESERVATION_COST
            if entry.action is not SchedulingAction.ALLOCATE:
                self.reservation_manager.reserve_entry(entry)
            elif not self.preemptor.preempt_before_allocation(entry.unit):
                self._allocate_unit(entry.unit)
            return True
        self.index.nodes.end_pass()
        self.preemptor.has_changes |= self.evictions.fire_status_timers()
        if not is_paused and (
            self.reservation_manager.review_reservations()
            or self.evictions.review_evictions()
            or self._quota_preemptor.run()
            or self.preemptor.run()
        ):
            return True
        self._record_reasons()
        self.has_changes = bool(self._newly_blocked)
        return self.has_changes

    def _end_overdue_containers(self, now: Instant) -> bool:
        """End containers past their `max_runtime` or grace period. Return whether any were."""
        if expired := self.index.running.expiry_timers.pop_due(now):
            message = "it ran for its max_runtime"
            lifecycle.stop_containers(self._emitter, expired, _MAX_RUNTIME, "expired", message)
            return True
        return self.evictions.preempt_overdue()

    def _serve_missing_members(self) -> bool:
        for unit in self._gang_recovery.list_units():
            if find_blocker(self.index, unit, self.now) is None:
                self._allocate_unit(unit)
                return True
            if self._gang_recovery.reserve_nodes(unit):
                return True
        return False

    def find_blocking_queue(self, entry: QueueEntry[SchedulingUnit]) -> WaitQueue | None:
        """Return the wait queue in which `entry` must sleep, or None if it is feasible."""
        if self.step_cost == _MAX_CHECKS_PER_STEP:
            raise _StepBudgetError
        if entry.action is SchedulingAction.ALLOCATE:
            blocker = self._last_blocker = find_blocker(self.index, entry.unit, self.now)
            wait_queue = blocker and blocker.wait_queue
        else:
            wait_queue = self.reservation_manager.find_blocking_queue(entry)
        self.step_cost += wait_queue is not None
        return wait_queue

    def handle_blocked_entry(
        self, entry: QueueEntry[SchedulingUnit], wait_queue: WaitQueue
    ) -> None:
        """Let a unit that cannot be allocated try to reserve a node or headroom instead."""
        unit, blocker = entry.unit, self._last_blocker
        if entry.action is not SchedulingAction.ALLOCATE or blocker is None:
            return
        self.index.pending.handle_blocked_unit(unit)
        self._newly_blocked[unit] = blocker
        if blocker.is_reservable and not unit.reserved_nodes:
            unit.add_entry(SchedulingAction.RESERVE_NODE)
        else:
            unit.remove_entry(SchedulingAction.RESERVE_NODE)
        if blocker.is_reservable and blocker.quota and not unit.reserved_containers:
            unit.add_entry(SchedulingAction.RESERVE_HEADROOM)
        else:
            unit.remove_entry(SchedulingAction.RESERVE_HEADROOM)

    def _allocate_unit(self, unit: SchedulingUnit) -> None:
        """Place a feasible `unit`, and emit its allocation."""
        if unit.is_gang and unit.continues_on_failure:
            self._prefer_other_nodes(unit)
        containers, placements = place_unit(self.index, unit, self.now)
        nodes = [scheduler_node.node.id for scheduler_node, _ in placements]
        devices = [gpus for _, gpus in placements] if unit.requirement.gpu else []
        uses_reservation = unit.reserved_nodes and all(
            scheduler_node in unit.reserved_nodes for scheduler_node, _ in placements
        )
        cause = (
            _OWN_RESERVATION
            if uses_reservation
            else _NODE_ORDER[unit.parts[0][1].candidate_set.is_binpacking]
        )
        ids = [container.id for container in containers]
        event = event_types.ContainerAllocated(unit.request.application.id, ids, nodes, devices)
        self.staged_allocation = event
        self._emitter.emit(event, cause)

    def _prefer_other_nodes(self, unit: SchedulingUnit) -> None:
        """Exclude the failed nodes of a unit that is about to start, if it fits without them."""
        if failed_nodes := self.index.avoidance.collect_failed_nodes(unit):
            unit.set_avoided_nodes(failed_nodes)
            if find_blocker(self.index, unit, self.now):
                unit.set_avoided_nodes(frozenset())

    def _record_reasons(self) -> None:
        """Emit `request.waiting` for each newly blocked unit whose reason code has changed."""
        for _ in range(min(len(self._newly_blocked), _MAX_CHECKS_PER_STEP)):
            unit, blocker = self._newly_blocked.popitem(last=False)
            equivalence_class = unit.request.equivalence_class if unit.parts else None
            if not equivalence_class or (
                equivalence_class.pending_reason
                and _shares_reason_with_others(unit, equivalence_class, blocker)
            ):
                continue
            code = get_reason_code(self.index, unit, blocker)
            if code != equivalence_class.pending_reason:
                first = next(
                    c
                    for c in unit.get_members()
                    if c.request.equivalence_class is equivalence_class
                )
                event = event_types.RequestWaiting(
                    unit.request.application.id, first.id, code.value
                )
                self._emitter.emit(event, _WAITING)


def _shares_reason_with_others(
    unit: SchedulingUnit, equivalence_class: EquivalenceClass, blocker: Blocker
) -> bool:
    """Return whether other units of the equivalence class decide its recorded reason."""
    if unit.is_gang or blocker.code == PendingReason.RESTORED:
        return False
    if not isinstance(unit, RequestGroup):
        return (
            unit.request.pending_count + unit.request.reserved_count > 1
            or equivalence_class.request_count > 1
        )
    is_distinct = blocker.code == PendingReason.MAX_APPLICATIONS or bool(unit.avoided_nodes)
    return is_distinct and equivalence_class.request_count > len(unit.requests)
