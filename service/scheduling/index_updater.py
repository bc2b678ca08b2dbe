"""Updates the scheduler's indexes after each applied event, and builds them after recovery."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from typing import Any

from ...events import event_types
from ...projections.state.nodes import Node
from ...projections.state.workloads import Application, Container, Request
from .deadlines import Deadlines
from .event_emitter import EventEmitter
from .nodes.scheduler_node import SchedulerNode
from .partition_scheduler import PartitionScheduler
from .timers import TimerRegistry
from .user_usage import UserUsage

_get_request = attrgetter("request")


class IndexUpdater:
    """Owns the indexes, and registers a handler on the emitter for each event that affects them."""

    def __init__(self, emitter: EventEmitter) -> None:
        self._emitter = emitter
        self._cluster = emitter.cluster
        emitter.handlers = {
            event_types.ConfigChanged: self._rebuild_indexes,
            event_types.ServicePaused: self._rebuild_indexes,
            event_types.ServiceResumed: self._rebuild_indexes,
            event_types.ClockStepped: self._rebuild_indexes,
            event_types.QueueCreated: self._handle_queue_creation,
            event_types.QueueRemoved: self._handle_queue_removal,
            event_types.NodeRegistered: self._handle_node_registration,
            event_types.NodeLost: self._handle_node_removal,
            event_types.NodeRemoved: self._handle_node_removal,
            event_types.NodeDrained: self._handle_node_change,
            event_types.NodeUndrained: self._handle_node_change,
            event_types.DeviceChanged: self._handle_node_change,
            event_types.ForeignAdded: self._handle_node_change,
            event_types.ForeignResized: self._handle_node_change,
            event_types.ForeignRemoved: self._handle_node_change,
            event_types.ApplicationSubmitted: self._handle_submission,
            event_types.ApplicationRenewed: self._handle_lease_change,
            event_types.ApplicationStopping: self._handle_lease_change,
            event_types.ApplicationEnded: self._handle_application_end,
            event_types.ContainerRequested: self._handle_request,
            event_types.ContainerReserved: self._handle_reservation,
            event_types.ContainerUnreserved: self._handle_unreservation,
            event_types.ContainerAllocated: self._handle_allocation,
            event_types.ContainerDeallocated: self._handle_deallocation,
            event_types.ContainerAdopted: self._handle_adoption,
            event_types.ContainerStarted: self._handle_start,
            event_types.ContainerResized: self._handle_resize,
            event_types.ContainerPreempting: self._handle_notice_change,
            event_types.ContainerStopping: self._handle_notice_change,
            event_types.ContainerSpared: self._handle_notice_change,
            event_types.ContainerPreempted: self._handle_container_end,
            event_types.ContainerReleased: self._handle_container_end,
            event_types.ContainerLost: self._handle_container_end,
        }
        self._rebuild_indexes(None)

    def _rebuild_indexes(self, event: object) -> None:
        """Discard all indexes, and build them from the state."""
        cluster = self._cluster
        cluster.resolve_quotas()
        self.user_usage = UserUsage(cluster.applications.values())
        self.timers = TimerRegistry()
        self.deadlines = Deadlines(self._emitter, self.timers)
        self.partitions = {
            n: PartitionScheduler(p, self._emitter, self.timers)
            for n, p in cluster.partitions.items()
        }
        for node in cluster.nodes.values():
            if not node.lost:
                self._index_node(node)
            elif partition_scheduler := self.partitions.get(node.spec.partition):
                partition_scheduler.index.nodes.lost_nodes[node.id] = node
        for partition in cluster.partitions.values():
            for queue in partition.queues.values():
                self.deadlines.watch_queue(queue)
        reserved_by_sequence: dict[int, list[Container]] = {}
        for application in cluster.applications.values():
            partition_scheduler = self.partitions[application.spec.partition]
            if application.spec.lease:
                self.deadlines.watch_lease(application)
            for request, group in groupby(application.containers.values(), _get_request):
                self._index_request(partition_scheduler, request, group, reserved_by_sequence)
        for _, containers in sorted(reserved_by_sequence.items()):
            self._add_reservation(
                self._touch_application_partition(containers[0].request.application), containers
            )

    def _index_request(
        self,
        partition_scheduler: PartitionScheduler,
        request: Request,
        containers: Iterable[Container],
        reserved_by_sequence: dict[int, list[Container]],
    ) -> None:
        """Index a request's containers, and collect its reserved ones by reservation sequence."""
        if request.equivalence_class:
            self._add_waiting_request(partition_scheduler, request)
        for container in containers:
            if container.reservation:
                reserved_by_sequence.setdefault(container.reservation.sequence, []).append(
                    container
                )
            elif container.node:
                partition_scheduler.index.running.add_container(container)
            if container.eviction_notice or container.exempt_until:
                partition_scheduler.evictions.track_container(container)

    @contextmanager
    def reindex_application(self, application: Application) -> Iterator[None]:
        """Remove `application` from the indexes while it changes queue, and then add it again."""
        partition_scheduler, queue, accounts = (
            self._touch_application_partition(application),
            application.queue,
            application.accounts,
        )
        index, containers = partition_scheduler.index, application.containers.values()
        requests = dict.fromkeys(map(_get_request, containers))
        running = [container for container in containers if container.node]
        for container in running:
            index.running.remove_container(container)
        for request in requests:
            if request.pending_count:
                index.pending.dequeue_request(request)
            index.handle_usage_change(request, has_more_headroom=True)
        partition_scheduler.evictions.running_applications.remove(application)
        yield
        partition_scheduler.evictions.running_applications.add(running)
        index.quotas.handle_share_change(queue)
        index.quotas.handle_application_removal(accounts)
        self.deadlines.watch_queue(queue)
        for container in running:
            index.running.add_container(container)
        for request in requests:
            self._add_waiting_request(partition_scheduler, request)
            index.handle_usage_change(request, has_more_headroom=True)

    def _touch_application_partition(self, application: Application) -> PartitionScheduler:
        return self._touch_partition(application.spec.partition)

    def _touch_partition(self, partition: str) -> PartitionScheduler:
        """Return a partition's scheduler, marked as having changes to consider."""
        partition_scheduler = self.partitions[partition]
        partition_scheduler.has_changes = partition_scheduler.preemptor.has_changes = True
        return partition_scheduler

    def _handle_queue_creation(self, event: event_types.QueueCreated) -> None:
        self._touch_partition(event.partition)
        self.deadlines.watch_queue(self._cluster.partitions[event.partition].queues[event.queue])

    def _handle_queue_removal(self, event: event_types.QueueRemoved) -> None:
        self._touch_partition(event.partition).drop_removed_queues()

    def _handle_node_registration(self, event: event_types.NodeRegistered) -> None:
        for name, partition_scheduler in self.partitions.items():
            if name != event.partition and partition_scheduler.index.nodes.remove(event.node):
                self._touch_partition(name).index.avoidance.is_stale = True
        node = self._cluster.nodes[event.node]
        self._index_node(node)
        # How an eviction ends depends on whether the node confirms, which may have changed.
        partition_scheduler = self.partitions[event.partition]
        for container in node.containers.values():
            if container.eviction_notice:
                partition_scheduler.evictions.track_container(container)

    def _index_node(self, node: Node) -> None:
        partition_scheduler = self._touch_partition(node.spec.partition)
        self._refresh_node(partition_scheduler, partition_scheduler.index.nodes.add(node))

    def _handle_node_change(self, event: event_types.NodeDrained) -> None:
        node = self._cluster.nodes[event.node]
        if not node.lost:
            partition_scheduler = self._touch_partition(node.spec.partition)
            self._refresh_node(partition_scheduler, partition_scheduler.index.nodes.by_id[node.id])

    def _refresh_node(
        self, partition_scheduler: PartitionScheduler, scheduler_node: SchedulerNode
    ) -> None:
        partition_scheduler.index.nodes.update_capacity(scheduler_node)
        partition_scheduler.index.avoidance.is_stale = True
        partition_scheduler.index.reserved.refresh_node(scheduler_node, has_gained=True)
        partition_scheduler.reservation_manager.needs_revalidation = True

    def _handle_node_removal(self, event: event_types.NodeLost | event_types.NodeRemoved) -> None:
        for name, partition_scheduler in self.partitions.items():
            if scheduler_node := partition_scheduler.index.nodes.remove(event.node):
                self._touch_partition(name).index.reserved.nodes_to_review.pop(scheduler_node, None)
                partition_scheduler.index.avoidance.is_stale = True
        if node := self._cluster.nodes.get(event.node):
            self.partitions[node.spec.partition].index.nodes.lost_nodes[node.id] = node

    def _handle_submission(self, event: event_types.ApplicationSubmitted) -> None:
        self.user_usage.add_application(self._cluster.applications[event.application])
        if event.lease:
            self._handle_lease_change(event)

    def _handle_lease_change(
        self, event: event_types.ApplicationSubmitted | event_types.ApplicationRenewed
    ) -> None:
        application = self._cluster.applications[event.application]
        if application.spec.lease:
            self.deadlines.watch_lease(application)

    def _handle_application_end(self, event: event_types.ApplicationEnded) -> None:
        application = self._cluster.finished[event.application]
        assert isinstance(application, Application)
        self.user_usage.remove_application(application)
        if application.spec.lease:
            self.deadlines.watch_lease(application)
        self.deadlines.watch_queue(application.queue)
        partition_scheduler = self._touch_application_partition(application)
        partition_scheduler.index.quotas.handle_application_removal(application.accounts)
        partition_scheduler.evictions.running_applications.remove(application)

    def _handle_request(self, event: event_types.ContainerRequested) -> None:
        first = self._cluster.containers[event.containers[0]]
        self.user_usage.add_containers(first, event.containers)
        request = first.request
        self._add_waiting_request(
            self._touch_partition(request.application.spec.partition), request
        )

    def _add_waiting_request(
        self, partition_scheduler: PartitionScheduler, request: Request
    ) -> None:
        partition_scheduler.preemptor.add_request(request)
        self._sync_request(partition_scheduler, request)

    def _sync_request(self, partition_scheduler: PartitionScheduler, request: Request) -> None:
        partition_scheduler.index.pending.sync_request(request)
        if request.options.gang_timeout:
            self.deadlines.watch_gang(request)

    def _get_containers(
        self, event: event_types.BatchEvent
    ) -> tuple[PartitionScheduler, list[Container]]:
        containers = [*map(self._cluster.containers.__getitem__, event.containers)]
        return self._touch_partition(containers[0].request.application.spec.partition), containers

    def _remove_reservations(
        self, partition_scheduler: PartitionScheduler, containers: list[Container]
    ) -> list[SchedulerNode]:
        """Remove `containers` from their reservations, and return the nodes that those held."""
        index = partition_scheduler.index
        scheduler_nodes: list[SchedulerNode] = []
        if not index.reserved.by_container:
            return scheduler_nodes
        for container in containers:
            if unit := index.reserved.by_container.get(container):
                scheduler_nodes += index.reserved.remove_reservation(unit)
                if unit.is_preemptor:
                    partition_scheduler.evictions.remove_preemptor(unit)
                others = set(unit.reserved_containers).difference(containers)
                if others:
                    self._add_reservation(
                        partition_scheduler, [c for c in unit.reserved_containers if c in others]
                    )
        return scheduler_nodes

    def _add_reservation(
        self, partition_scheduler: PartitionScheduler, containers: list[Container]
    ) -> None:
        unit = partition_scheduler.index.reserved.add_reservation(containers)
        if unit.is_preemptor:
            partition_scheduler.evictions.add_preemptor(unit)

    def _handle_reservation(self, event: event_types.ContainerReserved) -> None:
        partition_scheduler, containers = self._get_containers(event)
        scheduler_nodes = self._remove_reservations(partition_scheduler, containers)
        self._add_reservation(partition_scheduler, containers)
        self._refresh_after_change(
            partition_scheduler, containers, scheduler_nodes, has_more_headroom=False
        )

    def _handle_unreservation(self, event: event_types.ContainerUnreserved) -> None:
        partition_scheduler, containers = self._get_containers(event)
        self._refresh_after_change(
            partition_scheduler,
            containers,
            self._remove_reservations(partition_scheduler, containers),
            has_more_headroom=True,
        )

    def _handle_allocation(
        self, event: event_types.ContainerAllocated | event_types.ContainerAdopted
    ) -> None:
        partition_scheduler, containers = self._get_containers(event)
        index = partition_scheduler.index
        is_external = event is not partition_scheduler.staged_allocation
        scheduler_nodes = self._remove_reservations(partition_scheduler, containers)
        for container in containers:
            index.running.add_container(container)
            # A pass has already added its own allocation to the scheduler node, but on a reserved
            # node it has only estimated the backfill capacity.
            if container.node and (is_external or container.node.reserved_containers):
                scheduler_nodes.append(index.nodes.by_id[container.node.id])
        self._refresh_after_change(
            partition_scheduler, containers, scheduler_nodes, has_more_headroom=is_external
        )
        partition_scheduler.evictions.running_applications.add(containers)
        index.nodes.keyed_wait_queues.wake_on_change()
        index.handle_application_start(containers[0].request.application)

    def _handle_adoption(self, event: event_types.ContainerAdopted) -> None:
        user = self._cluster.applications[event.application].spec.user
        self.user_usage.containers[user] += len(event.containers)
        self._handle_allocation(event)

    def _handle_deallocation(self, event: event_types.ContainerDeallocated) -> None:
        partition_scheduler, containers = self._get_containers(event)
        for container in containers:
            partition_scheduler.index.running.remove_container(container)
        scheduler_nodes = [
            partition_scheduler.index.nodes.by_id[node_id] for node_id in event.nodes
        ]
        self._refresh_after_change(
            partition_scheduler, containers, scheduler_nodes, has_more_headroom=True
        )

    def _handle_start(self, event: event_types.ContainerStarted) -> None:
        """Count the `max_runtime` of each started command from now."""
        for container_id in event.containers:
            container = self._cluster.containers[container_id]
            request, node = container.request, container.node
            if request.launch and request.options.max_runtime and node:
                index = self._touch_application_partition(request.application).index
                index.running.index_end_time(container)
                index.handle_usage_change(request, has_more_headroom=True)
                if node.reserved_containers:
                    index.reserved.refresh_node(index.nodes.by_id[node.id], has_gained=True)

    def _handle_resize(self, event: event_types.ContainerResized) -> None:
        partition_scheduler, containers = self._get_containers(event)
        nodes, requirement = partition_scheduler.index.nodes, containers[0].request.requirement
        if requirement.gpu:
            change = (
                requirement.vector
                - self._cluster.resource_registry.get_requirement(event.previous).vector
            )
            nodes.packer.running_gpu_total += change * len(containers)
        self._refresh_after_change(
            partition_scheduler,
            containers,
            [nodes.by_id[id] for id in event.nodes],
            has_more_headroom=True,
        )

    def _handle_notice_change(self, event: event_types.NodeBatchEvent) -> None:
        partition_scheduler, containers = self._get_containers(event)
        for container in containers:
            partition_scheduler.evictions.track_container(container)
            if container.state == "stopping":
                partition_scheduler.index.running.expiry_timers.cancel(container)
            assert container.node
            # Only a preemptor's reservation counts the resources of terminating containers as
            # available.
            if any(
                unit.is_preemptor
                for unit in partition_scheduler.index.reserved.get_node_reservations(container.node)
            ):
                partition_scheduler.index.reserved.refresh_node(
                    partition_scheduler.index.nodes.by_id[container.node.id], has_gained=True
                )

    def _handle_container_end(self, event: event_types.NodeBatchEvent) -> None:
        finished: dict[str, Any] = self._cluster.finished
        containers: list[Container] = [finished[id] for id in event.containers]
        application = containers[0].request.application
        self.user_usage.remove_containers(application, event.containers)
        partition_scheduler = self._touch_application_partition(application)
        index = partition_scheduler.index
        scheduler_nodes = self._remove_reservations(partition_scheduler, containers)
        for container in containers:
            if container.node:
                scheduler_nodes.append(index.nodes.by_id[container.node.id])
                index.running.remove_container(container)
                if container.eviction_notice:
                    partition_scheduler.evictions.track_container(container)
        self._refresh_after_change(
            partition_scheduler, containers, scheduler_nodes, has_more_headroom=True
        )

    def _refresh_after_change(
        self,
        partition_scheduler: PartitionScheduler,
        containers: list[Container],
        scheduler_nodes: list[SchedulerNode],
        *,
        has_more_headroom: bool,
    ) -> None:
        """Refresh the nodes, units and quotas that a transition of `containers` has affected."""
        index = partition_scheduler.index
        if scheduler_nodes:
            index.reserved.refresh_nodes(dict.fromkeys(scheduler_nodes), has_gained=True)
        for request, _ in groupby(containers, _get_request):
            self._sync_request(partition_scheduler, request)
            index.handle_usage_change(request, has_more_headroom=has_more_headroom)
