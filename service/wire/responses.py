"""Response bodies of the read routes. Amounts are in output units; times are RFC 3339 in UTC."""

from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from ...events.specs import MemberFailurePolicy, Role, Taint
from ...events.units import Resources
from .requests import ReasonInfo

T = TypeVar("T")

# `position`, `at`, `type` and `cause`, then the fields of its type.
PublicEvent = dict[str, Any]


class Page(Struct, Generic[T]):
    items: list[T]
    # The `cursor` of the next page, if there may be one.
    next: str | None = None


class Items(Struct, Generic[T]):
    """The response to a write whose body was an array."""

    items: list[T]


class EmptyResponse(Struct):
    """The response to a write that returns only its position."""


class Problem(Struct):
    """An error, as RFC 9457 describes it."""

    type: str
    title: str
    status: int
    detail: str
    # Stable, unlike `detail`. Release 1.0.0 sends none.
    code: str | None = None


class HealthStatus(Struct):
    status: Literal["ok"]
    # Why writes are currently rejected, while reads are still served.
    writes_refused: str | None
    read_only: bool = False
    # The log was restored, and nothing starts until an admin resumes the service.
    paused: bool = False
    # Audit queries wait, or get 503, until the rebuild has ended.
    rebuilding_history: bool = False


class Identity(Struct):
    user: str
    role: Role
    groups: tuple[str, ...]
    node: str | None


class TokenInfo(Struct):
    id: str
    user: str
    role: Role
    groups: tuple[str, ...]
    node: str | None
    expires: str | None


class PartitionInfo(Struct):
    # Excludes lost nodes.
    nodes: int
    capacity: Resources
    allocated: Resources
    pending: Resources


class ClusterInfo(Struct):
    """Totals over all partitions."""

    version: str
    incarnation: str
    capacity: Resources
    allocated: Resources
    pending: Resources
    # Counts by state.
    nodes: dict[str, int]
    containers: dict[str, int]
    applications: int
    partitions: dict[str, PartitionInfo]
    paused: bool = False
    paused_at: str | None = None
    # Unschedulable nodes that are not lost: their agent is disconnected or reports a problem.
    disconnected_nodes: int = 0
    problem_nodes: int = 0


class DeviceInfo(Struct):
    index: int
    healthy: bool
    # The allocated fraction, from 0 to 1.
    used: int | float


class ForeignInfo(Struct):
    key: str
    resources: Resources
    static: bool
    devices: tuple[int, ...]
    ports: tuple[int, ...] = ()


class NodeInfo(Struct):
    id: str
    # Only the response to a write has `removed`.
    state: Literal["active", "draining", "lost", "removed"]
    partition: str | None = None
    capacity: Resources = {}
    allocated: Resources = {}
    # Held by foreign allocations.
    occupied: Resources = {}
    available: Resources = {}
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    confirms: bool = False
    heartbeat_timeout: float | None = None
    agent: bool = False
    # How its agent enforces resource limits: `cgroup` or `memory-watch`.
    enforcement: str | None = None
    # The numbers of containers that are allocated on it, and that have reserved it.
    containers: int = 0
    reservations: int = 0
    devices: list[DeviceInfo] = []
    foreign: list[ForeignInfo] = []
    # False while its agent is disconnected, and once the node is lost.
    connected: bool = True
    # Why its agent cannot start containers now.
    problem: str | None = None


class QueueInfo(Struct):
    """One queue. Totals include its descendants."""

    path: str
    partition: str
    state: Literal["active", "stopped", "draining"]
    leaf: bool
    # A placement rule created it.
    dynamic: bool
    guaranteed: Resources | None
    max: Resources | None
    allocated: Resources
    pending: Resources
    # The part of `pending` that has a reservation.
    reserved: Resources
    weight: float
    sort: str
    applications: int
    running_applications: int
    max_applications: int | None


class ApplicationInfo(Struct):
    id: str
    name: str | None
    state: Literal["pending", "running", "succeeded", "failed", "cancelled"]
    partition: str
    queue: str
    user: str
    groups: tuple[str, ...]
    priority: int
    tags: dict[str, str]
    force: bool
    keep_open: bool
    ends_with_master: bool
    lease: float | None
    submitted_at: str
    started_at: str | None
    ended_at: str | None
    allocated: Resources = {}
    live_containers: int = 0
    lease_deadline: str | None = None
    # Its outcome is decided, but nodes have not yet confirmed that its containers have exited.
    stopping: bool = False
    # An admin submitted it, as themselves or on behalf of another user.
    by_admin: bool = False


class ContainerInfo(Struct):
    id: str
    application: str
    partition: str
    queue: str
    user: str
    state: str
    # Its current or last node, or the node that it has reserved.
    node: str | None
    resources: Resources
    master: bool
    devices: tuple[int, ...]
    priority: int
    gang: str | None
    max_runtime: float | None
    preemptible: bool
    # Its zero-based index within its request.
    index: int
    attempt: int
    replaces: str | None
    reservations: int
    requested_at: str
    allocated_at: str | None
    started_at: str | None
    ended_at: str | None
    # The deadline of an eviction notice or a stop in progress.
    deadline: str | None
    # Its preemptor.
    by: str | None
    # Why it was released, or is being stopped.
    reason: str | None
    exit_code: int | None
    message: str | None
    # For its owner and admins only.
    command: tuple[str, ...] | None
    cwd: str | None
    # Why it is still pending or reserved.
    waiting: ReasonInfo | None = None
    # GPUs that it holds and that have been marked unhealthy.
    unhealthy_devices: tuple[int, ...] = ()
    # `deadline` has passed, and its node has not confirmed its exit.
    overdue: bool = False
    # Seconds from its start to its end on its node's clock, if the node measured them.
    runtime: float | None = None
    on_member_failure: MemberFailurePolicy = "continue"
    # It was recorded as lost with its node, which has since reported how it ended.
    corrected: bool = False


class InvalidAllocation(Struct):
    """An allocated container that would not be placed on its node now."""

    id: str
    # The constraint that fails, or `draining`, `no_room`, `ports` or `not_allocated`.
    reason: str


class AdoptedContainer(Struct):
    id: str
    application: str
    node: str
