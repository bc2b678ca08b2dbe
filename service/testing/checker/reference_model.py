"""The checker's model of the cluster state, written for simplicity rather than speed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct, field

from ....events import event_types
from ....events.queue_config import QueueConfig
from ....events.specs import SchedulingOptions
from ....events.units import Instant, Resources

# Thousandths of each resource.
MilliResources = Counter[str]

MILLI_PER_GPU = 1000
WAITING_STATES = ("pending", "reserved")
ACTIVE_STATES = ("allocated", "running")
ALLOCATED_STATES = (*ACTIVE_STATES, "preempting", "stopping")


class ViolationError(Exception):
    """An invariant is violated."""

    def __init__(self, message: str, *related_ids: str) -> None:
        super().__init__(message)
        # The failure report lists the events of these objects.
        self.related_ids = related_ids


def to_milli_resources(resources: Resources) -> MilliResources:
    return Counter({name: round(amount * 1000) for name, amount in resources.items()})


def sum_resources(containers: Iterable["ModelContainer"]) -> MilliResources:
    total: MilliResources = Counter()
    for container in containers:
        total.update(container.resources)
    return total


class ModelApplication(Struct, eq=False):
    spec: event_types.ApplicationSubmitted
    queue: str
    renewed_at: Instant
    has_requests: bool = False
    has_started: bool = False
    is_stopping: bool = False
    containers: "dict[str, ModelContainer]" = {}
    allocated: MilliResources = field(default_factory=Counter)
    gang_timeout_start: Instant = 0

    def is_in_subtree(self, partition: str, path: str) -> bool:
        """Return whether its queue is `path` or a descendant of `path` in `partition`."""
        return self.spec.partition == partition and f"{self.queue}.".startswith(f"{path}.")


class ModelNode(Struct, eq=False):
    spec: event_types.NodeRegistered
    is_drained: bool = False
    is_lost: bool = False
    unhealthy_devices: set[int] = set()
    foreign: dict[str, event_types.ForeignAdded] = {}
    containers: "dict[str, ModelContainer]" = {}


class ModelContainer(Struct, eq=False):
    id: str
    application: ModelApplication
    resources: MilliResources
    is_master: bool
    options: SchedulingOptions
    first_attempt_id: str
    requested_at: Instant
    retry_count: int
    state: str = "pending"
    node_id: str | None = None
    devices: tuple[int, ...] = ()
    allocated_at: Instant = 0
    has_started: bool = False
    reservation_count: int = 0
    # Victims are being evicted for its reservation.
    is_preemptor: bool = False
    deadline: Instant | None = None
    exempt_until: Instant = 0
    # When `deadline` and `exempt_until` were set.
    notified_at: Instant = 0
    exempted_at: Instant = 0
    is_command: bool = False
    started_at: Instant | None = None
    failed_nodes: tuple[str, ...] = ()
    # It is being stopped so that its gang can be retried.
    retries_with_gang: bool = False
    stop_reason: str | None = None

    def get_gang_members(self, states: tuple[str, ...]) -> "list[ModelContainer]":
        """Return the members of its gang that are in `states`, or `[self]` if it has no gang."""
        if self.options.gang is None:
            return [self]
        containers = self.application.containers.values()
        return [
            member
            for member in containers
            if member.options.gang == self.options.gang and member.state in states
        ]


class ReferenceModel:
    """The nodes, queues, applications and containers that result from the events so far."""

    def __init__(self) -> None:
        self.nodes: dict[str, ModelNode] = {}
        self.applications: dict[str, ModelApplication] = {}
        self.containers: dict[str, ModelContainer] = {}
        self.ended: dict[str, ModelContainer | ModelApplication] = {}
        # By partition and path. A queue that is removed from the file keeps its last settings.
        self.queues: dict[tuple[str, str], QueueConfig] = {}
        # The total capacity of the nodes that are not lost, by partition.
        self.capacity: defaultdict[str, MilliResources] = defaultdict(Counter)
        self.is_paused = False

    def list_partition_nodes(self, partition: str) -> list[ModelNode]:
        return [
            node
            for node in self.nodes.values()
            if node.spec.partition == partition and not node.is_lost
        ]

    def iter_queue_chain(self, application: ModelApplication) -> Iterator[tuple[str, QueueConfig]]:
        """Yield the path and config of each queue from root to the queue of `application`."""
        names = application.queue.split(".")
        for depth in range(1, len(names) + 1):
            path = ".".join(names[:depth])
            yield path, self.queues[application.spec.partition, path]

    def apply_event(self, event: event_types.Event, at: Instant) -> None:
        """Apply `event`, except for the state changes that `apply_container_event` handles."""
        match event:
            case event_types.ConfigChanged():
                for partition in event.config.partitions:
                    self._add_queue_tree(partition.name, "root", partition.root)
            case event_types.ServicePaused() | event_types.ServiceResumed():
                self.is_paused = isinstance(event, event_types.ServicePaused)
            case event_types.ClockStepped():
                self._shift_instants(event)
            case event_types.QueueCreated():
                self.queues[event.partition, event.queue] = event.config
            case event_types.NodeRegistered():
                node = self.nodes.setdefault(event.node, ModelNode(event, is_lost=True))
                self._mark_node_lost(node)
                node.spec, node.is_lost = event, False
                self.capacity[event.partition].update(to_milli_resources(event.capacity))
            case event_types.NodeDrained() | event_types.NodeUndrained():
                self.nodes[event.node].is_drained = isinstance(event, event_types.NodeDrained)
            case event_types.NodeLost():
                self._mark_node_lost(self.nodes[event.node])
            case event_types.NodeRemoved():
                self._mark_node_lost(self.nodes.pop(event.node))
            case event_types.DeviceChanged():
                unhealthy_devices = self.nodes[event.node].unhealthy_devices
                if event.healthy:
                    unhealthy_devices.discard(event.device)
                else:
                    unhealthy_devices.add(event.device)
            case event_types.ForeignAdded():
                self.nodes[event.node].foreign[event.key] = event
            case event_types.ForeignRemoved():
                del self.nodes[event.node].foreign[event.key]
            case event_types.ApplicationSubmitted():
                self.applications[event.application] = ModelApplication(event, event.queue, at)
            case event_types.ApplicationMoved():
                self.applications[event.application].queue = event.queue
            case event_types.ApplicationRenewed():
                self.applications[event.application].renewed_at = at
                if event.restarts_gang_timeout:
                    self.applications[event.application].gang_timeout_start = at
            case event_types.ApplicationStopping():
                self.applications[event.application].is_stopping = True
            case event_types.ApplicationEnded():
                self.ended[event.application] = self.applications.pop(event.application)
            case event_types.ContainerRequested() | event_types.ContainerAdopted():
                self._add_containers(event, at)
            case _:
                pass

    def _shift_instants(self, event: event_types.ClockStepped) -> None:
        """Add `event.offset` to the timestamps that were set after `event.outage_start`."""

        def shift_instant(instant: Instant, set_at: Instant | None = None) -> Instant:
            is_later = (set_at or instant) > (event.outage_start or 0)
            return instant + event.offset if instant and is_later else instant

        for application in self.applications.values():
            application.renewed_at, application.gang_timeout_start = (
                shift_instant(application.renewed_at),
                shift_instant(application.gang_timeout_start),
            )
        for container in self.containers.values():
            container.requested_at, container.allocated_at = (
                shift_instant(container.requested_at),
                shift_instant(container.allocated_at),
            )
            container.started_at = container.started_at and shift_instant(container.started_at)
            container.deadline = container.deadline and shift_instant(
                container.deadline, container.notified_at
            )
            container.exempt_until = shift_instant(container.exempt_until, container.exempted_at)
            container.notified_at, container.exempted_at = (
                shift_instant(container.notified_at),
                shift_instant(container.exempted_at),
            )

    def _mark_node_lost(self, node: ModelNode) -> None:
        if not node.is_lost:
            self.capacity[node.spec.partition].subtract(to_milli_resources(node.spec.capacity))
        node.is_lost = True

    def _add_queue_tree(self, partition: str, path: str, config: QueueConfig) -> None:
        self.queues[partition, path] = config
        for child in config.children:
            self._add_queue_tree(partition, f"{path}.{child.name}", child)

    def _add_containers(
        self, event: event_types.ContainerRequested | event_types.ContainerAdopted, at: Instant
    ) -> None:
        application, resources = (
            self.applications[event.application],
            to_milli_resources(event.resources),
        )
        previous_attempt = self.ended.get(getattr(event, "replaces", None) or "")
        application.has_requests, retry_count = True, getattr(event, "retried", 0)
        for id in event.containers:
            first_attempt_id = (
                previous_attempt.first_attempt_id
                if isinstance(previous_attempt, ModelContainer)
                else id
            )
            container = ModelContainer(
                id,
                application,
                resources,
                event.master,
                event.terms,
                first_attempt_id,
                at,
                retry_count,
            )
            if isinstance(event, event_types.ContainerRequested):
                container.is_command, container.failed_nodes = (
                    bool(event.launch),
                    event.failed_nodes,
                )
            self.containers[id] = application.containers[id] = container

    def apply_container_event(
        self, container: ModelContainer, event: event_types.NodeBatchEvent, index: int, at: Instant
    ) -> None:
        """Apply the batch event `event` to `container`, which is at `index` in it."""
        node_id = event.nodes[index] if event.nodes else None
        match event:
            case event_types.ContainerReserved():
                container.state, container.node_id, container.is_preemptor = (
                    "reserved",
                    node_id,
                    event.taker,
                )
                container.reservation_count += 1
            case event_types.ContainerUnreserved():
                container.state, container.node_id, container.is_preemptor = "pending", None, False
            case event_types.ContainerAllocated() | event_types.ContainerAdopted():
                container.has_started = isinstance(event, event_types.ContainerAdopted)
                container.state = "running" if container.has_started else "allocated"
                container.node_id, container.is_preemptor, container.allocated_at = (
                    node_id,
                    False,
                    at,
                )
                container.devices = event.devices[index] if event.devices else ()
                container.application.has_started = True
                self.nodes[node_id or ""].containers[container.id] = container
                container.application.allocated.update(container.resources)
            case event_types.ContainerDeallocated():
                self._release_resources(container)
                container.state, container.node_id, container.devices, container.allocated_at = (
                    "pending",
                    None,
                    (),
                    0,
                )
            case event_types.ContainerResized():
                container.application.allocated.subtract(container.resources)
                container.resources = to_milli_resources(event.resources)
                container.application.allocated.update(container.resources)
            case event_types.ContainerStarted():
                container.has_started, container.started_at = True, at
                container.state = "running" if container.state == "allocated" else container.state
            case event_types.ContainerPreempting():
                container.state, container.deadline, container.notified_at = (
                    "preempting",
                    event.deadline,
                    at,
                )
                container.stop_reason = None
            case event_types.ContainerStopping():
                container.state, container.deadline, container.notified_at = (
                    "stopping",
                    event.deadline,
                    at,
                )
                container.retries_with_gang, container.stop_reason = event.retry, event.reason
            case event_types.ContainerSpared():
                container.state, container.deadline = (
                    "running" if container.has_started else "allocated",
                    None,
                )
                container.exempt_until, container.exempted_at = event.refused_until or 0, at
            case (
                event_types.ContainerPreempted()
                | event_types.ContainerReleased()
                | event_types.ContainerLost()
            ):
                self._end_container(container)
            case _:
                pass

    def _release_resources(self, container: ModelContainer) -> None:
        del self.nodes[container.node_id or ""].containers[container.id]
        container.application.allocated.subtract(container.resources)

    def _end_container(self, container: ModelContainer) -> None:
        if container.state in ALLOCATED_STATES:
            self._release_resources(container)
        container.state = "ended"
        self.ended[container.id] = self.containers.pop(container.id)
        del container.application.containers[container.id]
