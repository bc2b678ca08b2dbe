"""Accumulates the wait time and competitor usage of a queue or user during a log replay."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple, assert_never

from ....events import event_types
from ....events.records import Record
from ....events.units import Instant
from ....projections.reducers.dispatch import apply_record
from ....projections.resource_vector import ResourceVector, get_greater_mask, unpack_vector
from ....projections.state.cluster import Cluster
from ....projections.state.queues import Queue
from ....projections.state.workloads import Application, Container, EquivalenceClass
from ...wire.audit_responses import ConfigChange
from ..attempt_fold import get_measured_interval
from ..formatting import NOT_YET_EVALUATED
from ..query_context import is_in_subtree
from .config_history import build_config_change

# A leaf queue path and a user name.
QueueUser = tuple[str, str]
# Milli-units times microseconds, by resource index.
ResourceTime = Counter[int]


class _VictimInterval(NamedTuple):
    preemptor: QueueUser | None
    start: Instant
    end: Instant


def _add_resource_time(totals: ResourceTime, vector: ResourceVector, microseconds: int) -> None:
    if microseconds:
        for resource_index, value in enumerate(unpack_vector(vector)):
            totals[resource_index] += value * microseconds


class StarvationAccumulator:
    """Applies records to `cluster`, and integrates the pending time of a subject.

    The subject is the work of `user` in the subtree of `queue`. Counters are updated incrementally,
    so an event's cost does not depend on the number of live containers.
    """

    def __init__(
        self, cluster: Cluster, now: Instant, partition: str, queue: str | None, user: str | None
    ) -> None:
        self.cluster = cluster
        self._now, self._partition, self._queue, self._user = now, partition, queue, user
        # Microseconds with any container pending, the part of that below the guarantee, and
        # container-microseconds by pending reason.
        self.waiting_time = self.below_guarantee_time = 0
        self.time_by_reason = Counter[str]()
        # The subject's pending resources, and each competitor's usage during the wait. The key None
        # is the subject.
        self.demand: ResourceTime = Counter()
        self.usage = defaultdict[QueueUser | None, ResourceTime](Counter)
        # The number of victims and their usage, by preemptor. The key None is quota preemption.
        self.victim_counts = Counter[QueueUser | None]()
        self.lost_work = defaultdict[QueueUser | None, ResourceTime](Counter)
        self.config_changes: list[ConfigChange] = []
        self.has_guarantee = False
        self._class_counts = Counter[EquivalenceClass]()
        self._reason_counts = Counter[str]()
        self._pending_by_queue = Counter[Queue]()
        # Each competitor's allocation, and the value of `waiting_time` when it last changed.
        self._allocations: dict[QueueUser | None, tuple[ResourceVector, int]] = {}
        self._preemptors: dict[str | None, QueueUser | None] = {}
        self._victims: dict[str, _VictimInterval] = {}
        self._rebuild_counters()

    @property
    def earliest_victim_start(self) -> Instant | None:
        return min((victim.start for victim in self._victims.values()), default=None)

    def correct_for_resize(self, event: event_types.ContainerResized, at: Instant) -> None:
        """Recount a victim's work before `at` at its previous size.

        `lost_work` is first computed from each victim's final size.
        """
        registry = self.cluster.resource_registry
        for victim in filter(None, map(self._victims.get, event.containers)):
            elapsed = max(0, min(at, victim.end) - victim.start)
            _add_resource_time(
                self.lost_work[victim.preemptor],
                registry.get_requirement(event.previous).vector,
                elapsed,
            )
            _add_resource_time(
                self.lost_work[victim.preemptor],
                registry.get_requirement(event.resources).vector,
                -elapsed,
            )

    def _get_competitor(self, application: Application) -> QueueUser | None:
        """Return the queue and user of `application`, or None if it belongs to the subject."""
        path, user = application.queue.path, application.spec.user
        is_subject = self._user in (None, user) and is_in_subtree(path, self._queue or "root")
        return None if is_subject else (path, user)

    def _rebuild_counters(self) -> None:
        for queue_user, (vector, _) in [*self._allocations.items()]:
            self._update_allocation(queue_user, -vector)
        for counter in (self._class_counts, self._reason_counts, self._pending_by_queue):
            counter.clear()
        for application in self.cluster.applications.values():
            if application.spec.partition == self._partition:
                queue_user = self._get_competitor(application)
                self._update_allocation(queue_user, application.allocated)
                if queue_user is None:
                    self._count_pending(application.containers.values(), 1)

    def _update_allocation(self, queue_user: QueueUser | None, delta: ResourceVector) -> None:
        vector, since = self._allocations.get(queue_user, (0, self.waiting_time))
        _add_resource_time(self.usage[queue_user], vector, self.waiting_time - since)
        self._allocations[queue_user] = (vector + delta, self.waiting_time)

    def _count_pending(self, containers: Iterable[Container | None], sign: int) -> None:
        """Add (`sign` 1) or remove (`sign` -1) the pending ones of `containers`."""
        for container in containers:
            if (
                container
                and container.allocated_at is None
                and (equivalence_class := container.request.equivalence_class)
            ):
                queue = container.request.application.queue
                self._class_counts[equivalence_class] += sign
                self._reason_counts[equivalence_class.pending_reason or NOT_YET_EVALUATED] += sign
                self._pending_by_queue[queue] += sign * container.request.requirement.vector
                if not self._class_counts[equivalence_class]:
                    del self._class_counts[equivalence_class]
                if not self._pending_by_queue[queue]:
                    del self._pending_by_queue[queue]

    def advance_to(self, now: Instant) -> None:
        elapsed, self._now = now - self._now, now
        if elapsed > 0 and self._class_counts:
            self.waiting_time += elapsed
            self.below_guarantee_time += elapsed * self._is_below_guarantee()
            _add_resource_time(self.demand, sum(self._pending_by_queue.values()), elapsed)
            for code, count in self._reason_counts.items():
                self.time_by_reason[code] += count * elapsed

    def _is_below_guarantee(self) -> bool:
        """Return whether the subject is below its guarantee in all pending guaranteed resources."""
        partition = self.cluster.partitions[self._partition]
        partition.resolve_quotas()
        pending_items = self._pending_by_queue.items()
        if self._queue and self._queue in partition.queues:
            pending_items = [(partition.queues[self._queue], sum(self._pending_by_queue.values()))]
        for queue, pending in pending_items:
            guarantee = queue.effective_guarantee
            guaranteed_mask = get_greater_mask(guarantee, 0) & get_greater_mask(pending, 0)
            self.has_guarantee |= bool(guaranteed_mask)
            below_mask = get_greater_mask(guarantee, queue.allocated)
            if guaranteed_mask and below_mask & guaranteed_mask == guaranteed_mask:
                return True
        return False

    def finish_at(self, now: Instant) -> None:
        self.advance_to(now)
        for queue_user in self._allocations:
            self._update_allocation(queue_user, 0)

    def apply_record(self, record: Record) -> None:
        cluster, event = self.cluster, record.event
        if record.at != cluster.last_event_at:
            cluster.prune_finished(cluster.position)
        self.advance_to(record.at)
        match event:
            case (
                event_types.ContainerRequested()
                | event_types.ContainerAllocated()
                | event_types.ContainerReleased()
                | event_types.ContainerPreempting()
                | event_types.ContainerPreempted()
                | event_types.ContainerLost()
                | event_types.ContainerAdopted()
                | event_types.ContainerDeallocated()
                | event_types.ContainerResized()
            ):
                self._apply_batch_event(record, event)
            case event_types.RequestWaiting():
                self._change_pending_reason(event)
                apply_record(cluster, record)
            case event_types.ConfigChanged():
                self.config_changes.append(build_config_change(cluster.config_event, record))
                apply_record(cluster, record)
                self._rebuild_counters()
            case event_types.ApplicationMoved():
                apply_record(cluster, record)
                self._rebuild_counters()
            case (
                event_types.ApplicationSubmitted()
                | event_types.ApplicationEnded()
                | event_types.ContainerStarted()
                | event_types.ContainerReserved()
                | event_types.ContainerUnreserved()
                | event_types.ContainerCorrected()
                | event_types.ContainerSpared()
                | event_types.ContainerStopping()
                | event_types.PreemptionObserved()
                | event_types.ApplicationRejected()
                | event_types.ApplicationRenewed()
                | event_types.ApplicationStopping()
                | event_types.ApplicationCorrected()
                | event_types.ServiceStarted()
                | event_types.ServicePaused()
                | event_types.ServiceResumed()
                | event_types.ClockStepped()
                | event_types.TokenCreated()
                | event_types.TokenRevoked()
                | event_types.QueueCreated()
                | event_types.QueueRemoved()
                | event_types.QueueExceeded()
                | event_types.QueueRestored()
                | event_types.NodeRegistered()
                | event_types.NodeDrained()
                | event_types.NodeUndrained()
                | event_types.NodeLost()
                | event_types.NodeRemoved()
                | event_types.DeviceChanged()
                | event_types.ForeignAdded()
                | event_types.ForeignRemoved()
            ):
                # These change neither the pending containers nor the allocations.
                apply_record(cluster, record)
            case _:
                assert_never(event)

    def _change_pending_reason(self, event: event_types.RequestWaiting) -> None:
        equivalence_class = self.cluster.containers[event.container].request.equivalence_class
        if equivalence_class and (count := self._class_counts.get(equivalence_class)):
            self._reason_counts[equivalence_class.pending_reason or NOT_YET_EVALUATED] -= count
            self._reason_counts[event.reason] += count

    def _apply_batch_event(self, record: Record, event: event_types.BatchEvent) -> None:
        cluster = self.cluster
        application = cluster.applications[event.application]
        if application.spec.partition != self._partition:
            return apply_record(cluster, record)
        queue_user, before = self._get_competitor(application), application.allocated
        if queue_user is None:
            self._record_preemption(event, record.at)
            self._count_pending(map(cluster.containers.get, event.containers), -1)
        apply_record(cluster, record)
        if queue_user is None:
            self._count_pending(map(cluster.containers.get, event.containers), 1)
        return self._update_allocation(queue_user, application.allocated - before)

    def _record_preemption(self, event: event_types.BatchEvent, now: Instant) -> None:
        if not isinstance(event, event_types.ContainerPreempting | event_types.ContainerPreempted):
            return
        # Remember the preemptor now, because it may end before its victim does.
        if preemptor := self.cluster.containers.get(event.by or ""):
            application = preemptor.request.application
            self._preemptors[event.by] = (application.queue.path, application.spec.user)
        if isinstance(event, event_types.ContainerPreempted):
            queue_user = self._preemptors.get(event.by)
            for index, id in enumerate(event.containers):
                container = self.cluster.containers[id]
                measured_interval = get_measured_interval(event, now, index)
                start, end = measured_interval or (container.allocated_at or now, now)
                self.victim_counts[queue_user] += 1
                self._victims[id] = _VictimInterval(queue_user, start, end)
                _add_resource_time(
                    self.lost_work[queue_user], container.request.requirement.vector, end - start
                )
