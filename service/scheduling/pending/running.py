"""Indexes the containers that hold resources: their end times, their GPU use and the masters."""

from ....events.units import Instant, to_microseconds
from ....projections.state.workloads import Application, Container
from ..nodes.node_index import NodeIndex
from ..nodes.scheduler_node import SchedulerNode
from ..timers import TimerRegistry, Timers
from .aging import AgingIndex
from .quota_index import QuotaIndex


class RunningIndex:
    """What backfill, bin packing and deadlock detection need to know about allocated containers."""

    def __init__(
        self, nodes: NodeIndex, quotas: QuotaIndex, aging: AgingIndex, timers: TimerRegistry
    ) -> None:
        self._nodes = nodes
        self._quotas = quotas
        self._aging = aging
        # The node and time under which each container that has a `max_runtime` is indexed.
        self._end_times: dict[Container, tuple[SchedulerNode, Instant]] = {}
        # When each container reaches its `max_runtime`, unless it is already stopping.
        self.expiry_timers: Timers[Container] = timers.create_timers()
        self.masters: dict[Application, set[Container]] = {}
        # The applications that have entered `masters`, until preemption has read them.
        self.new_masters: dict[Application, None] = {}

    def add_container(self, container: Container) -> None:
        request = container.request
        if request.requirement.gpu:
            self._nodes.packer.running_gpu_total += request.requirement.vector
        if request.options.max_runtime:
            self.index_end_time(container)
        if request.master:
            if request.application not in self.masters:
                self.new_masters[request.application] = None
            self.masters.setdefault(request.application, set()).add(container)
        # Most containers are allocated in the commit of their request.
        if container.allocated_at and container.allocated_at != request.ordering_time:
            self._aging.add_container(container, container.allocated_at)

    def index_end_time(self, container: Container) -> None:
        """Index when an allocated container that has a `max_runtime` ends, replacing any entry."""
        request, nodes = container.request, self._nodes
        assert container.node and container.allocated_at is not None and request.options.max_runtime
        # A command's limit runs from its start. Until then its end time is only an estimate.
        start_time = container.started_at if request.launch else container.allocated_at
        end_time = (start_time or container.allocated_at) + to_microseconds(
            request.options.max_runtime
        )
        self._remove_end_time(container)
        scheduler_node = nodes.by_id[container.node.id]
        self._end_times[container] = (scheduler_node, end_time)
        scheduler_node.add_end_time(container, end_time)
        if start_time is not None and container.state != "stopping":
            self.expiry_timers.set_timer(container, end_time, container.serial)
        for quota in self._quotas.get_quotas(request):
            quota.end_times.set_timer(container, end_time, container.serial)

    def remove_container(self, container: Container) -> None:
        request = container.request
        if request.requirement.gpu:
            self._nodes.packer.running_gpu_total -= request.requirement.vector
        if request.options.max_runtime:
            self._remove_end_time(container)
        if request.master:
            self.masters[request.application].remove(container)
            if not self.masters[request.application]:
                del self.masters[request.application]
        if self._aging.promoted:
            self._aging.remove_container(container)

    def _remove_end_time(self, container: Container) -> None:
        if container not in self._end_times:
            return
        scheduler_node, end_time = self._end_times.pop(container)
        scheduler_node.remove_end_time(container, end_time)
        self.expiry_timers.cancel(container)
        for quota in self._quotas.get_quotas(container.request):
            quota.end_times.cancel(container)
