"""Table columns for live objects, shared by current listings and point-in-time state."""

from ...events.queue_config import DEFAULT_PARTITION
from ..wire.responses import ApplicationInfo, ContainerInfo, NodeInfo, QueueInfo, TokenInfo
from .formatting import format_cell, format_utilization
from .output import Columns, truncate_to_second


def _format_container_notes(container: ContainerInfo) -> str:
    cause = "stopped by the failure of" if container.reason == "cancelled" else "preempted by"
    notes = (
        container.master and "master",
        container.waiting and container.waiting.summary,
        container.by and f"{cause} {container.by}",
        f"holds unhealthy GPU {format_cell(gpus)}"
        if (gpus := container.unhealthy_devices)
        else None,
        container.overdue
        and f"stuck: it should have ended by {truncate_to_second(container.deadline)}",
    )
    return "; ".join([note for note in notes if note])


def describe_node_state(node: NodeInfo) -> str:
    """Return the state of `node`, in which `active` always means that it can start work."""
    if node.state == "lost" or (node.connected and not node.problem):
        return node.state
    condition = "unhealthy" if node.connected else "disconnected"
    return condition if node.state == "active" else f"{node.state},{condition}"


NODE_COLUMNS: Columns[NodeInfo] = {
    "node": lambda node: node.id,
    "state": describe_node_state,
    "partition": lambda node: "" if node.partition == DEFAULT_PARTITION else node.partition,
    "containers": lambda node: node.containers,
    "reserved for": lambda node: node.reservations or "",
    "allocated": lambda node: format_utilization(node.allocated, node.capacity),
    "foreign": lambda node: node.occupied or "",
    "unhealthy gpus": lambda node: [gpu.index for gpu in node.devices if not gpu.healthy] or "",
    "labels": lambda node: node.labels,
    "problem": lambda node: node.problem,
}
QUEUE_COLUMNS: Columns[QueueInfo] = {
    "queue": lambda queue: queue.path,
    "state": lambda queue: queue.state,
    "partition": lambda queue: "" if queue.partition == DEFAULT_PARTITION else queue.partition,
    "apps": lambda queue: queue.applications,
    "guaranteed": lambda queue: queue.guaranteed,
    "max": lambda queue: queue.max,
    "allocated": lambda queue: queue.allocated,
    "pending": lambda queue: queue.pending,
}
APPLICATION_COLUMNS: Columns[ApplicationInfo] = {
    "application": lambda app: app.id,
    "name": lambda app: app.name,
    "state": lambda app: "stopping" if app.stopping else app.state,
    "queue": lambda app: app.queue,
    "user": lambda app: app.user,
    "containers": lambda app: app.live_containers,
    "allocated": lambda app: app.allocated,
    "submitted": lambda app: truncate_to_second(app.submitted_at),
}
CONTAINER_COLUMNS: Columns[ContainerInfo] = {
    "container": lambda container: container.id,
    "application": lambda container: container.application,
    "state": lambda container: container.state,
    "node": lambda container: container.node,
    "resources": lambda container: container.resources,
    "gpus": lambda container: container.devices or "",
    "note": _format_container_notes,
}
TOKEN_COLUMNS: Columns[TokenInfo] = {
    "id": lambda token: token.id,
    "user": lambda token: token.user,
    "role": lambda token: token.role,
    "groups": lambda token: token.groups,
    "node": lambda token: token.node,
    "expires": lambda token: truncate_to_second(token.expires),
}
