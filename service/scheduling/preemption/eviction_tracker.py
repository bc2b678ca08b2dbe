"""Emits evictions, and follows them through the grace period to a preemption or a reprieve."""

import sys

from ....events import event_types
from ....events.event_types import QueueUsageDetails
from ....events.records import Cause
from ....events.units import to_microseconds
from ....projections.resource_vector import (
    ResourceVector,
    get_greater_mask,
    has_capacity,
    subtract_saturating,
)
from ....projections.state.queues import Queue
from ....projections.state.workloads import Container, get_serial
from .. import lifecycle
from ..event_emitter import EventEmitter, create_rule_cause
from ..nodes.node_snapshot import NodeSnapshot, get_terminating_containers
from ..nodes.scheduler_node import SchedulerNode
from ..pending.partition_index import PartitionIndex
from ..pending.scheduling_unit import SchedulingUnit
from ..timers import Timers
from .candidate_index import RunningApplications
from .cycle_state import (
    TERMINATION_TIMEOUT,
    PreemptionState,
    get_nominated_requests,
    get_termination_deadline,
)
from .victims import Victim

_GRACE = create_rule_cause("preemption-grace")
_NO_LONGER_NEEDED = create_rule_cause("need-gone")
_NOMINATION_FAILED = create_rule_cause("room-not-made")

# The preemptor's id, the resources that it lacked, and the usage of the victim's and its own queue.
EvictionDetails = tuple[
    str | None, tuple[str, ...], QueueUsageDetails | None, QueueUsageDetails | None
]


def build_queue_details(queue: Queue, used: ResourceVector) -> QueueUsageDetails:
    resources = queue.partition.resource_registry.to_resources
    return QueueUsageDetails(
        queue.path, resources(used), resources(queue.effective_guarantee), resources(queue.limit)
    )


class EvictionTracker:
    """Tracks the terminating containers of one partition, and the preemptors that wait for them.

    A preemptor is "nominated" while it holds a reservation on the nodes of its victims.
    """

    def __init__(self, index: PartitionIndex, emitter: EventEmitter) -> None:
        self._index = index
        self._emitter = emitter
        self.running_applications = RunningApplications(emitter.cluster, index.partition)
        # The containers that are being preempted or stopped, each with the `by` of its notice.
        self._terminating: dict[Container, str | None] = {}
        self._victims_by_preemptor: dict[str | None, dict[Container, None]] = {}
        # Victims on nodes that do not confirm, whose preemptor may no longer wait for them.
        self._reprieve_candidates: dict[Container, None] = {}
        self._grace_timers: Timers[Container] = index.timers.create_timers()
        self._nomination_timers: Timers[SchedulingUnit] = index.timers.create_timers()
        self._status_timers: Timers[Container] = index.timers.create_timers()

    def create_state(self, *, includes_running: bool = True) -> PreemptionState:
        applications = self.running_applications if includes_running else None
        return PreemptionState(self._index, self._terminating, applications, self._emitter.now)

    def evict_victim(
        self, victim: Victim, details: EvictionDetails, cause: Cause, *, observe: bool
    ) -> None:
        """Start the grace period of `victim` or, with `observe`, only record that it would."""
        emitter = self._emitter
        deadline = emitter.now + to_microseconds(victim.leaf.policy.preemption_grace)
        for _, fields in lifecycle.split_batches(victim.containers):
            if observe:
                emitter.emit(event_types.PreemptionObserved(*fields, *details), cause)
            else:
                emitter.emit(
                    event_types.ContainerPreempting(*fields, *details, deadline=deadline), cause
                )

    def track_container(self, container: Container) -> None:
        """Update the indexes after a container gained or lost an eviction notice, or ended with
        one.
        """
        if container in self._terminating:
            preemptor = self._terminating.pop(container)
            self._untrack_container(container, preemptor)
            self._reset_nomination_timers(container, preemptor)
        self._status_timers.cancel(container)
        notice, node = container.eviction_notice, container.node
        if container.termination or not (notice and node):
            if container.exempt_until and not container.termination:
                self._status_timers.set_timer(container, container.exempt_until, container.serial)
            return
        self._terminating[container] = notice.by
        if node.spec.confirms:
            self._status_timers.set_timer(
                container, get_termination_deadline(container), container.serial
            )
        if gang := container.request.options.gang:
            self._index.terminating_member_counts[container.request.application, gang] += 1
        if notice.reason:
            return
        self._victims_by_preemptor.setdefault(notice.by, {})[container] = None
        if not node.spec.confirms:
            self._grace_timers.set_timer(container, notice.deadline, container.serial)
            self._reprieve_candidates[container] = None

    def _untrack_container(self, container: Container, preemptor: str | None) -> None:
        if gang := container.request.options.gang:
            member_counts, key = (
                self._index.terminating_member_counts,
                (container.request.application, gang),
            )
            member_counts[key] -= 1
            if not member_counts[key]:
                del member_counts[key]
                self._index.gang_wait_queue.wake_all()
        victims = self._victims_by_preemptor.get(preemptor, {})
        if container not in victims:
            return
        del victims[container]
        if not victims:
            del self._victims_by_preemptor[preemptor]
        self._grace_timers.cancel(container)
        self._reprieve_candidates.pop(container, None)

    def _reset_nomination_timers(self, container: Container, preemptor: str | None) -> None:
        """Check again the preemptors whose timeout may have been extended for `container`."""
        reserved_containers = (
            [*container.node.reserved_containers.values()] if container.node else []
        )
        for reserved_container in filter(
            None, (self._emitter.cluster.containers.get(preemptor or ""), *reserved_containers)
        ):
            unit = self._index.reserved.by_container.get(reserved_container)
            if unit and unit.is_preemptor and unit.reserved_containers[0].reservation:
                self.add_preemptor(unit)

    def add_preemptor(self, preemptor: SchedulingUnit) -> None:
        reservation_state = preemptor.reserved_containers[0].reservation
        assert reservation_state
        self._nomination_timers.set_timer(
            preemptor,
            reservation_state.created_at + TERMINATION_TIMEOUT,
            reservation_state.sequence,
        )

    def remove_preemptor(self, preemptor: SchedulingUnit) -> None:
        self._nomination_timers.cancel(preemptor)
        for container in preemptor.reserved_containers:
            for victim in self._victims_by_preemptor.get(container.id, ()):
                if victim.node and not victim.node.spec.confirms:
                    self._reprieve_candidates[victim] = None

    def fire_status_timers(self) -> bool:
        """Return whether a container has become stuck, or its exemption has ended, since the last
        call.
        """
        return bool(self._status_timers.pop_due(self._emitter.now, limit=sys.maxsize))

    def preempt_overdue(self) -> bool:
        """Preempt the victims whose grace period is over, on nodes that do not confirm."""
        due = self._grace_timers.pop_due(self._emitter.now)
        if not due:
            return False
        # A gang is preempted whole, even if that makes this batch larger.
        while due[-1].request.options.gang and (
            more := self._grace_timers.pop_due(self._emitter.now)
        ):
            due += more
        lifecycle.preempt_containers(self._emitter, due, _GRACE)
        return True

    def review_evictions(self) -> bool:
        """Cancel one failed nomination, or reprieve one victim. Return whether it did either."""
        return self._cancel_failed_nomination() or self._reprieve_victim()

    def _cancel_failed_nomination(self) -> bool:
        """Unreserve one preemptor whose victims are stuck, or will not free enough."""
        emitter, index = self._emitter, self._index
        while overdue := self._nomination_timers.pop_due(emitter.now, limit=1):
            preemptor = overdue[0]
            awaited = [*self._victims_by_preemptor.get(preemptor.reserved_containers[0].id, ())]
            awaited += [
                container
                for scheduler_node in preemptor.reserved_nodes
                for container in get_terminating_containers(scheduler_node.node)
            ]
            deadline = max(map(get_termination_deadline, awaited), default=0)
            if deadline <= emitter.now:
                lifecycle.unreserve_containers(
                    emitter, preemptor.reserved_containers, _NOMINATION_FAILED
                )
                return True
            self._nomination_timers.set_timer(preemptor, deadline, preemptor.key[1])
        for scheduler_node in sorted(
            index.reserved.nodes_to_review, key=lambda scheduler_node: scheduler_node.node.sequence
        ):
            preemptors = [
                unit
                for unit in index.reserved.get_node_reservations(scheduler_node.node)
                if unit.is_preemptor
            ]
            if preemptors and not _will_fit_nominated(scheduler_node):
                lifecycle.unreserve_containers(
                    emitter,
                    max(preemptors, key=lambda unit: unit.key).reserved_containers,
                    _NOMINATION_FAILED,
                )
                return True
            del index.reserved.nodes_to_review[scheduler_node]
        return False

    def _reprieve_victim(self) -> bool:
        """Spare one victim, with its gang, that no preemptor needs any more."""
        for container in sorted(self._reprieve_candidates, key=get_serial):
            preemptor = container.eviction_notice and container.eviction_notice.by
            if self._is_nominated(preemptor):
                del self._reprieve_candidates[container]
                continue
            victims = [container]
            if gang := container.request.options.gang:
                members = container.request.application.containers.values()
                victims = [
                    c for c in members if c.state == "preempting" and c.request.options.gang == gang
                ]
            if not any(map(self._is_needed, victims)):
                for _, fields in lifecycle.split_batches(victims):
                    self._emitter.emit(event_types.ContainerSpared(*fields), _NO_LONGER_NEEDED)
                return True
        return False

    def _is_nominated(self, id: str | None) -> bool:
        preemptor = self._emitter.cluster.containers.get(id or "")
        return bool(preemptor and preemptor.reservation and preemptor.reservation.is_preemptor)

    def _is_needed(self, victim: Container) -> bool:
        """Return whether `victim` was signaled, or a preemptor or quota needs it to end."""
        node, request = victim.node, victim.request
        assert node
        if node.spec.confirms:
            return True
        preemptors = get_nominated_requests(node)
        others = [
            container for container in get_terminating_containers(node) if container is not victim
        ]
        if preemptors and not NodeSnapshot(node).remove_containers(others).fits_requests(
            preemptors
        ):
            return True
        return any(
            (queue.nominated or queue.quota_preemption_at is not None)
            and get_greater_mask(queue.allocated + queue.nominated, queue.limit)
            & queue.limit_mask
            & request.requirement.mask
            for queue in request.application.queue.path_to_root
        )


def _will_fit_nominated(scheduler_node: SchedulerNode) -> bool:
    """Return whether the node's amounts will suffice for its preemptors.

    If its devices do not, their nominations time out.
    """
    snapshot = NodeSnapshot(scheduler_node.node).remove_containers(
        get_terminating_containers(scheduler_node.node)
    )
    need = sum(request.requirement.vector for request in scheduler_node.reserved_requests)
    return has_capacity(subtract_saturating(scheduler_node.node.capacity, snapshot.used), need)
