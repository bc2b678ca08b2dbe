"""Commands on nodes, their devices and their foreign allocations."""

from ....events import event_types
from ....events.specs import SERVICE_TAINT_KEYS, AgentInfo
from ....events.units import Resources, to_milli
from ....projections.state.nodes import Node
from ...scheduling.nodes.devices import choose_devices_for_running
from ...wire.errors import ConflictError, InvalidError, NotFoundError, TooLargeError
from ...wire.quantities import parse_positive_duration
from ...wire.requests import ForeignReport, ForeignSpec, NodeSpec
from .request_admission import check_container_limits
from .transaction import Command, Transaction, format_item_prefix


class RegisterNodes(Command[None]):
    """Register or update nodes. An unchanged node emits no event."""

    kind = "RegisterNodes"

    specs: list[NodeSpec]
    agent: AgentInfo | None = None

    def run(self, tx: Transaction) -> None:
        events: dict[str, event_types.NodeRegistered] = {}
        for index, spec in enumerate(self.specs):
            field_prefix = format_item_prefix(index, len(self.specs))
            tx.require_node(spec.id, "register it")
            if spec.id in events:
                raise InvalidError(f"{field_prefix}id: node {spec.id} is given twice")
            events[spec.id] = self._create_event(tx, spec, field_prefix)
        for id, event in events.items():
            node = tx.cluster.nodes.get(id)
            if node is None or node.lost or node.spec != event:
                tx.emit(event)
            tx.heartbeat_monitor.record_heartbeat(tx.cluster.nodes[id], tx.now)

    def _create_event(
        self, tx: Transaction, spec: NodeSpec, field_prefix: str
    ) -> event_types.NodeRegistered:
        capacity = tx.validate_resources(spec.capacity, f"{field_prefix}capacity", offered=True)
        gpus = capacity.get("gpu", 0)
        if gpus % 1:
            raise InvalidError(f"{field_prefix}capacity.gpu: a node has a whole number of GPUs")
        if gpus > tx.limits.devices:
            raise TooLargeError(
                f"{field_prefix}capacity.gpu: the limit is {tx.limits.devices} a node"
            )
        tx.check_entry_count(spec.labels, f"{field_prefix}labels")
        tx.check_entry_count(spec.taints, f"{field_prefix}taints")
        partition = spec.partition.lower()
        if partition not in tx.cluster.partitions:
            raise InvalidError(
                f"{field_prefix}partition: the queue file has no partition {partition}"
            )
        node = tx.cluster.nodes.get(spec.id)
        if (
            node
            and node.spec.partition != partition
            and (node.containers or node.reserved_containers)
        ):
            raise ConflictError(
                f"{field_prefix}partition: drain and empty {spec.id} before changing its partition"
            )
        timeout = parse_positive_duration(
            spec.heartbeat_timeout, f"{field_prefix}heartbeat_timeout"
        )
        # An update through the API keeps the node's agent.
        agent = self.agent or (node.spec.agent if node and spec.confirms else None)
        taints = spec.taints
        if not self.agent:
            # It can neither add nor remove the taints that the service sets for the agent.
            taints = tuple(taint for taint in taints if taint.key not in SERVICE_TAINT_KEYS)
            if node and agent:
                taints += tuple(t for t in node.spec.taints if t.key in SERVICE_TAINT_KEYS)
        return event_types.NodeRegistered(
            spec.id, capacity, partition, spec.labels, taints, spec.confirms, timeout, agent
        )


class RecordHeartbeat(Command[None]):
    """Reset a node's heartbeat deadline. It emits an event only to reactivate a lost node."""

    kind = "Heartbeat"

    node: str

    def run(self, tx: Transaction) -> None:
        tx.require_node(self.node, "send its heartbeat")
        node = tx.get_node(self.node)
        if node.lost and node.spec.confirms:
            raise ConflictError(
                f"node {node.id} was lost: register it again, and report its containers",
                "node_lost",
            )
        if node.lost:
            tx.emit(node.spec)
        tx.heartbeat_monitor.record_heartbeat(node, tx.now)


class DrainNode(Command[None]):
    kind = "DrainNode"

    node: str
    message: str | None = None

    def run(self, tx: Transaction) -> None:
        tx.require_node(self.node, "drain it")
        if not tx.get_node(self.node).drained:
            tx.emit(event_types.NodeDrained(self.node, self.message))


class UndrainNode(Command[None]):
    kind = "UndrainNode"

    node: str

    def run(self, tx: Transaction) -> None:
        tx.require_admin("undrain a node")
        if tx.get_node(self.node).drained:
            tx.emit(event_types.NodeUndrained(self.node))


class RemoveNode(Command[None]):
    kind = "RemoveNode"

    node: str

    def run(self, tx: Transaction) -> None:
        tx.require_admin("remove a node")
        node = tx.get_node(self.node)
        # A node with `confirms` has not confirmed any termination, so its containers may still run.
        dead = not node.spec.confirms
        tx.scheduler.evacuate_node(node, tx.cause, "its node was removed", requeue=dead)
        tx.emit(event_types.NodeRemoved(node.id))


class SetDeviceHealth(Command[None]):
    kind = "SetDevice"

    node: str
    device: int
    healthy: bool

    def run(self, tx: Transaction) -> None:
        tx.require_node(self.node, "change its devices")
        node = tx.get_node(self.node)
        if not 0 <= self.device < node.device_count:
            raise NotFoundError(f"node {node.id} has no GPU {self.device}")
        if self.healthy == (self.device in node.unhealthy_devices):
            tx.emit(event_types.DeviceChanged(node.id, self.device, self.healthy))


class PutForeign(Command[None]):
    """Add or resize one foreign allocation."""

    kind = "PutForeign"

    node: str
    key: str
    spec: ForeignSpec
    # The GPU indexes that it uses. If None, they are inferred.
    devices: tuple[int, ...] | None = None

    def run(self, tx: Transaction) -> None:
        tx.require_node(self.node, "report its foreign allocations")
        node = tx.get_node(self.node)
        resources = tx.validate_resources(self.spec.resources, "resources")
        _put_foreign(tx, node, self.key, self.spec, resources, self.devices)


def _put_foreign(
    tx: Transaction,
    node: Node,
    key: str,
    spec: ForeignSpec,
    resources: Resources,
    devices: tuple[int, ...] | None = None,
) -> None:
    previous = node.foreign.get(key)
    static, ports = spec.static, tuple(sorted(set(spec.ports)))
    if previous and (previous.resources, previous.static, previous.ports) == (
        resources,
        static,
        ports,
    ):
        return
    if devices is None:
        device_usage = list(node.device_usage)
        if previous:
            for index in previous.devices:
                device_usage[index] -= to_milli(min(1, previous.resources.get("gpu", 0)))
        devices = choose_devices_for_running(node, to_milli(resources.get("gpu", 0)), device_usage)
    event_type = event_types.ForeignResized if previous else event_types.ForeignAdded
    tx.emit(event_type(node.id, key, resources, static, devices, ports))


class DeleteForeign(Command[None]):
    kind = "DeleteForeign"

    node: str
    key: str

    def run(self, tx: Transaction) -> None:
        tx.require_node(self.node, "remove its foreign allocations")
        if self.key in tx.get_node(self.node).foreign:
            tx.emit(event_types.ForeignRemoved(self.node, self.key))


class ReportForeign(Command[None]):
    """Add, resize and remove foreign allocations on any nodes."""

    kind = "ReportForeign"

    reports: list[ForeignReport]

    def run(self, tx: Transaction) -> None:
        tx.require_admin("report the foreign allocations of many nodes")
        check_container_limits(tx, len(self.reports), already_running=True)
        validated: list[tuple[Node, Resources]] = []
        for index, report in enumerate(self.reports):
            field = f"{format_item_prefix(index, len(self.reports))}holds.resources"
            resources = tx.validate_resources(report.holds.resources, field) if report.holds else {}
            validated.append((tx.get_node(report.node), resources))
        for report, (node, resources) in zip(self.reports, validated, strict=True):
            if report.holds:
                _put_foreign(tx, node, report.key, report.holds, resources)
            elif report.key in node.foreign:
                tx.emit(event_types.ForeignRemoved(node.id, report.key))
