"""The indexes of one partition's pending, reserved and running containers."""

from collections import Counter

from ....projections.state.queues import Partition, Queue
from ....projections.state.workloads import Application, Container, Request
from ..event_emitter import EventEmitter
from ..nodes.node_index import NodeIndex
from ..preemption.underserved_queues import UnderservedQueues
from ..timers import TimerRegistry
from ..wait_queue import WaitQueue
from .failed_node_avoidance import NodeAvoidance
from .pending_index import PendingIndex
from .quota_index import QuotaIndex
from .reservation_index import ReservationIndex
from .running import RunningIndex
from .scheduling_queue import SchedulingQueue
from .scheduling_unit import SchedulingUnit
from .unit_registry import UnitRegistry


class PartitionIndex:
    """Holds the indexes of one partition, and answers the queries that span several of them."""

    def __init__(self, partition: Partition, emitter: EventEmitter, timers: TimerRegistry) -> None:
        self._emitter = emitter
        self.partition = partition
        # Constant, because a pause and a resume rebuild the indexes. So the wait queue is never
        # woken.
        self.is_paused = emitter.cluster.paused_at is not None
        self.resume_wait_queue = WaitQueue()
        self.nodes = NodeIndex(partition)
        self.quotas = QuotaIndex()
        self.scheduling_queue = SchedulingQueue(partition)
        self.timers = timers
        self.avoidance = NodeAvoidance(emitter, self.timers)
        self.units = UnitRegistry(self.nodes, self.quotas, self.avoidance)
        self.pending = PendingIndex(self.units, self.scheduling_queue, self.quotas, self.avoidance)
        self.reserved = ReservationIndex(self.units, self.scheduling_queue, self.nodes, self.timers)
        self.running = RunningIndex(self.nodes, self.quotas, self.scheduling_queue.aging, timers)
        self.underserved_queues = UnderservedQueues(partition)
        # Members of each gang that are stopping or preempting. Their replacements start together.
        self.terminating_member_counts: Counter[tuple[Application, str | None]] = Counter()
        self.gang_wait_queue = WaitQueue()

    def fire_timers(self) -> bool:
        """Handle the timers that are due. Return whether avoided nodes may have changed."""
        now = self._emitter.now
        self.reserved.start_due_backfills(now)
        return self.pending.update_avoided_nodes(now)

    def get_unit(self, container: Container) -> SchedulingUnit:
        """Return the unit of a pending or reserved `container`."""
        return self.reserved.by_container.get(container) or self.pending.get_unit(container.request)

    def handle_application_start(self, application: Application) -> None:
        """Update the units that depended on `application` not having started."""
        if application in self.pending.unstarted_requests:
            self.pending.handle_application_start(application)
        if application.reserved and self.quotas.has_application_limits:
            self.reserved.requeue_application(application)

    def drop_removed_queues(self) -> None:
        """Drop what the indexes hold for queues that no longer exist."""
        self.scheduling_queue.drop_removed_queues()
        self.quotas.drop_removed_queues()
        self.underserved_queues.invalidate_all()

    def get_waiting_leaves(self) -> set[Queue]:
        branches = self.scheduling_queue.queue_nodes.items()
        return {queue for queue, branch in branches if branch.entities}.union(self.reserved.by_leaf)

    def get_leaf_units(self, leaf: Queue) -> list[SchedulingUnit]:
        """Return the pending and reserved units of `leaf`, other than nominated preemptors."""
        entities = self.scheduling_queue.get_queue_node(leaf).entities.values()
        self.pending.group_backlogs(unit for entity in entities for unit in entity.units)
        return [
            *(unit for item in entities for unit in item.units),
            *self.reserved.by_leaf.get(leaf, ()),
        ]

    def handle_usage_change(self, request: Request, *, has_more_headroom: bool) -> None:
        """Update quotas and sort keys after the resources that `request` holds have changed."""
        self.underserved_queues.changed_leaves[request.application.queue] = None
        for quota in self.quotas.get_quotas(request):
            quota.handle_change(has_more_headroom=has_more_headroom)
        if self.scheduling_queue.root.competitor_count:
            self.scheduling_queue.handle_usage_change(request.application)
