"""The scheduler's interface to the engine and its commands."""

from ...events.event_types import ApplicationMoved
from ...events.records import Cause
from ...events.units import Instant
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Application, Container
from . import lifecycle
from .allocator import find_blocker
from .deadlines import Deadlines
from .event_emitter import EventEmitter
from .index_updater import IndexUpdater
from .pending.partition_index import PartitionIndex
from .pending.scheduling_unit import SchedulingUnit
from .pending_reasons import build_pending_reason
from .reason_details import PendingExplanation
from .user_usage import UserUsage

# The budget that a decision and a failed feasibility check use. Each event uses 1 more.
_DECISION_COST = 6
_FAILED_CHECK_COST = 3


class Scheduler:
    """Runs the timers and each partition's scheduler, and answers queries from their indexes."""

    def __init__(self, cluster: Cluster, now: Instant) -> None:
        self.emitter = EventEmitter(cluster, now)
        self._index_updater = IndexUpdater(self.emitter)
        self._wake_time: Instant | None = now
        self._reason_cache: tuple[int, dict[SchedulingUnit, PendingExplanation | None]] = (0, {})

    def run(self, budget: int) -> bool:
        """Make decisions until `budget` is spent. Return False once there is nothing left to
        decide.
        """
        emitter, cluster = self.emitter, self.emitter.cluster
        if self._wake_time is not None and self._wake_time <= emitter.now:
            for partition_scheduler in self._index_updater.partitions.values():
                partition_scheduler.has_changes = True
        self._wake_time = emitter.now
        while budget > 0:
            position = cluster.position
            if not (cost := self._run_step()):
                # No timer fires while the service is paused.
                is_paused = cluster.paused_at is not None
                timers = self._index_updater.timers
                self._wake_time = None if is_paused else timers.get_next_deadline()
                return False
            budget -= cluster.position - position + cost
        return True

    def _run_step(self) -> int:
        """Run one step, and return its cost apart from its events, or 0 if there was none."""
        index_updater = self._index_updater
        if index_updater.timers.is_due(self.emitter.now) and index_updater.deadlines.is_due():
            index_updater.deadlines.fire_next()
            return _DECISION_COST
        for partition_scheduler in index_updater.partitions.values():
            if partition_scheduler.has_changes and partition_scheduler.run_step():
                return _DECISION_COST + _FAILED_CHECK_COST * partition_scheduler.step_cost
        return 0

    def get_next_wake_time(self) -> Instant | None:
        """Return when the next timer is due, as of the last `run`."""
        return self._wake_time

    @property
    def user_usage(self) -> UserUsage:
        return self._index_updater.user_usage

    @property
    def deadlines(self) -> Deadlines:
        return self._index_updater.deadlines

    def get_partition_index(self, partition: str) -> PartitionIndex:
        """Return a partition's indexes, brought up to date."""
        partition_scheduler = self._index_updater.partitions[partition]
        partition_scheduler.refresh_indexes()
        partition_scheduler.has_changes = True
        return partition_scheduler.index

    def take_over_reservations(self, application: Application, ids: list[list[str]]) -> None:
        """Let new requests, given by their container `ids`, take over reservations that they
        outrank.
        """
        partition_scheduler = self._index_updater.partitions[application.spec.partition]
        if not partition_scheduler.index.reserved.by_sequence:
            return
        for containers in ids:
            partition_scheduler.refresh_indexes()
            partition_scheduler.reservation_manager.take_over_reservations(
                application.containers[containers[0]].request
            )

    def evacuate_node(self, node: Node, cause: Cause, message: str, *, requeue: bool) -> None:
        """Cancel the reservations and end the containers of a lost or removed node."""
        index = self.get_partition_index(node.spec.partition)
        for reservation in sorted(
            index.reserved.get_node_reservations(node), key=lambda unit: unit.key
        ):
            lifecycle.unreserve_containers(self.emitter, reservation.reserved_containers, cause)
        lifecycle.evacuate_node(self.emitter, node, cause, message, requeue=requeue)

    def move_application(self, application: Application, queue: str, cause: Cause) -> None:
        """Move `application` to `queue`, cancelling its reservations."""
        containers = application.containers.values()
        lifecycle.unreserve_containers(
            self.emitter, [c for c in containers if c.reservation], cause
        )
        with self._index_updater.reindex_application(application):
            self.emitter.emit(ApplicationMoved(application.id, queue), cause)

    def explain_container(self, container: Container) -> PendingExplanation | None:
        """Return why `container` is pending, or None if it is not or is about to be allocated."""
        if container.allocated_at is not None or container.termination:
            return None
        index = self.get_partition_index(container.request.application.spec.partition)
        unit = index.get_unit(container)
        now, position = self.emitter.now, self.emitter.cluster.position
        # A reason's details take a scan of every node, so the containers of one unit share them.
        if self._reason_cache[0] != position:
            self._reason_cache = (position, {})
        reasons = self._reason_cache[1]
        if unit not in reasons:
            blocker = find_blocker(index, unit, now)
            reasons[unit] = blocker and build_pending_reason(index, unit, blocker, now)
        return reasons[unit]

    def count_offered_resources(self) -> int:
        """Return the number of distinct resource names that the nodes offer."""
        capacity = sum(partition.capacity for partition in self.emitter.cluster.partitions.values())
        return len(self.emitter.cluster.resource_registry.to_resources(capacity))
