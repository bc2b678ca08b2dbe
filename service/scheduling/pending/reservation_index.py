"""The index of one partition's reservations, and the backfill windows of their nodes."""

import sys
from collections.abc import Iterable, Sequence

from ....events.units import Instant, to_microseconds
from ....projections.state.nodes import Node
from ....projections.state.queues import Queue
from ....projections.state.workloads import Application, Container
from ..nodes.node_index import NodeIndex
from ..nodes.node_snapshot import ContainerSet
from ..nodes.scheduler_node import SchedulerNode
from ..timers import TimerRegistry, Timers
from .queue_entry import SchedulingAction
from .scheduling_queue import SchedulingQueue
from .scheduling_unit import Reservation
from .unit_registry import UnitRegistry


class ReservationIndex:
    """Finds reservations by sequence number, container, leaf and node."""

    def __init__(
        self,
        registry: UnitRegistry,
        scheduling_queue: SchedulingQueue,
        nodes: NodeIndex,
        timers: TimerRegistry,
    ) -> None:
        self._registry = registry
        self._scheduling_queue = scheduling_queue
        self._nodes = nodes
        # In ascending order.
        self.by_sequence: dict[int, Reservation] = {}
        self.by_container: dict[Container, Reservation] = {}
        # The reservations that are not preemptors'.
        self.by_leaf: dict[Queue, dict[Reservation, None]] = {}
        # Reserved nodes that have changed since the last review of evictions.
        self.nodes_to_review: dict[SchedulerNode, None] = {}
        # When each reservation will have waited `backfill.delay`.
        self._backfill_timers: Timers[Reservation] = timers.create_timers()

    def start_due_backfills(self, now: Instant) -> None:
        """Allow backfill around each reservation that has waited `backfill.delay`."""
        for unit in self._backfill_timers.pop_due(now, limit=sys.maxsize):
            unit.backfill_runtime = to_microseconds(
                unit.request.application.queue.policy.backfill_runtime
            )
            self.refresh_nodes(unit.reserved_nodes, has_gained=True)
            self._wake_quota_waiters(unit)

    def requeue_application(self, application: Application) -> None:
        """Enqueue each reservation of `application` for a new feasibility check."""
        containers = application.containers.values()
        for unit in {self.by_container[c] for c in containers if c.reservation}:
            unit.add_entry(SchedulingAction.ALLOCATE)

    def add_reservation(self, containers: list[Container]) -> Reservation:
        """Index the reservation that `containers` share, and return its unit."""
        reservation_state = containers[0].reservation
        assert reservation_state
        unit = Reservation(containers)
        self._registry.resolve_unit(unit, unit.count_members())
        self._registry.add_unit(unit)
        if len(unit.parts) > 1:
            # An event lists the containers in the order of `parts`, and a rebuild in the order of
            # serials.
            part_indexes = {request: index for index, (request, _, _) in enumerate(unit.parts)}
            unit.reserved_containers = sorted(
                containers, key=lambda c: (part_indexes[c.request], c.serial)
            )
        unit.reserved_nodes = [
            *{self._nodes.by_id[c.node.id]: None for c in unit.reserved_containers if c.node}
        ]
        unit.entity = self._scheduling_queue.reservation_entity
        for container in containers:
            self._scheduling_queue.aging.add_container(container, reservation_state.created_at)
        is_last = not self.by_sequence or next(reversed(self.by_sequence)) < unit.sequence
        self.by_sequence[unit.sequence] = unit
        if not is_last:
            self.by_sequence = dict(sorted(self.by_sequence.items()))
        self.by_container.update(dict.fromkeys(containers, unit))
        for quota in unit.quotas:
            quota.reservations[unit] = None
            quota.handle_change(has_more_headroom=False)
        if not unit.is_preemptor:
            self._nodes.reserved.update(dict.fromkeys(unit.reserved_nodes))
            self.by_leaf.setdefault(unit.request.application.queue, {})[unit] = None
            delay = to_microseconds(unit.request.application.queue.policy.backfill_delay)
            self._backfill_timers.set_timer(unit, unit.request.ordering_time + delay, unit.sequence)
        if unit.reserved_nodes:
            # Reserving nodes that had no reservation frees nothing, so blocked units need not be
            # woken.
            self.refresh_node(
                unit.reserved_nodes[0],
                has_gained=any(
                    scheduler_node.reserved_requests for scheduler_node in unit.reserved_nodes
                ),
            )
            self.nodes_to_review[unit.reserved_nodes[0]] = None
            self._nodes.keyed_wait_queues.wake_on_change()
        unit.add_entry(SchedulingAction.ALLOCATE)
        return unit

    def remove_reservation(self, unit: Reservation) -> Sequence[SchedulerNode]:
        """Remove a reservation, and return its nodes, which the caller must refresh."""
        unit.remove_entries()
        self._registry.remove_unit(unit)
        del self.by_sequence[unit.sequence]
        for container in unit.reserved_containers:
            del self.by_container[container]
            self._scheduling_queue.aging.remove_container(container)
        self._backfill_timers.cancel(unit)
        for quota in unit.quotas:
            del quota.reservations[unit]
            quota.handle_change(has_more_headroom=True)
        if not unit.is_preemptor:
            for scheduler_node in unit.reserved_nodes:
                del self._nodes.reserved[scheduler_node]
            leaf = unit.request.application.queue
            del self.by_leaf[leaf][unit]
            if not self.by_leaf[leaf]:
                del self.by_leaf[leaf]
        if unit.reserved_nodes:
            self._nodes.wake_reservation_waiters()
        return unit.reserved_nodes

    def get_node_reservations(self, node: Node) -> list[Reservation]:
        return [
            *{
                self.by_container[c]: None
                for c in node.reserved_containers.values()
                if c in self.by_container
            }
        ]

    def refresh_node(self, scheduler_node: SchedulerNode, *, has_gained: bool) -> None:
        """Recompute a scheduler node from the state, with the other nodes of its reservation.

        `has_gained` says that it may now accept work that it rejected, which is then woken.
        """
        if not scheduler_node.node.reserved_containers:
            scheduler_node.refresh_state()
            if has_gained:
                self._nodes.record_gain(scheduler_node)
            return
        reservations = self.get_node_reservations(scheduler_node.node)
        scheduler_nodes = [
            *{
                other: None
                for unit in reservations
                for other in (scheduler_node, *unit.reserved_nodes)
            }
        ] or [scheduler_node]
        for other in scheduler_nodes:
            other.refresh_state()
        is_nominated = any(unit.is_preemptor for unit in reservations)
        fit_times = (
            []
            if is_nominated
            else [
                s.get_earliest_fit_time(ContainerSet.from_requests(s.reserved_requests))
                for s in scheduler_nodes
            ]
        )
        # The shadow time of a gang is that of the last of its nodes to be ready.
        is_unknown = None in fit_times
        shadow_time = None if is_unknown else max(filter(None, fit_times), default=None)
        backfill_runtime = reservations[0].backfill_runtime if reservations and is_unknown else 0
        for unit in reservations:
            if unit.is_node_time_unknown != is_unknown:
                unit.is_node_time_unknown = is_unknown
                if unit.backfill_runtime:
                    self._wake_quota_waiters(unit)
        for other in scheduler_nodes:
            other.compute_backfill_window(shadow_time, backfill_runtime, is_nominated=is_nominated)
            if has_gained:
                self._nodes.record_gain(other)
        if has_gained:
            self.nodes_to_review[scheduler_node] = None
            for unit in reservations:
                unit.add_entry(SchedulingAction.ALLOCATE)

    def refresh_nodes(self, scheduler_nodes: Iterable[SchedulerNode], *, has_gained: bool) -> None:
        """Refresh `scheduler_nodes`. The nodes of one reservation are refreshed together, once."""
        refreshed: set[tuple[Reservation, ...]] = set()
        for scheduler_node in scheduler_nodes:
            reservations = (
                tuple(self.get_node_reservations(scheduler_node.node))
                if scheduler_node.node.reserved_containers
                else ()
            )
            if not reservations or reservations not in refreshed:
                refreshed.add(reservations)
                self.refresh_node(scheduler_node, has_gained=has_gained)
            elif has_gained:
                self.nodes_to_review[scheduler_node] = None

    @staticmethod
    def _wake_quota_waiters(unit: Reservation) -> None:
        for quota in unit.quotas:
            quota.handle_change(has_more_headroom=True)
