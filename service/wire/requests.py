"""Request and response bodies of the write routes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...events.queue_config import DEFAULT_PARTITION
from ...events.specs import MemberFailurePolicy, Requirement, Role, Taint, Toleration
from ...events.units import Resources
from .quantities import Duration, Quantity

# `$` would also match before a final newline, hence the look-ahead.
Id = Annotated[
    str,
    Meta(
        pattern=r"^(?!\.+$)[A-Za-z0-9._:@-]{1,253}$(?!\n)",
        description="1 to 253 letters, digits and ._:@-",
    ),
]
# A user, group, queue or key.
Name = Annotated[
    str,
    Meta(
        pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,2100}$(?!\n)",
        description="one line of 1 to 2,100 printable characters",
    ),
]
_NO_NUL = Meta(pattern=r"^[^\x00]*$", description="text with no NUL character")
Text = Annotated[str, _NO_NUL, Meta(max_length=4096)]
Argument = Annotated[str, _NO_NUL, Meta(max_length=131_072)]
Variable = Annotated[
    str, Meta(pattern=r"^[^\x00=]+$", max_length=4096, description="a name with no = or NUL in it")
]
Priority = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
ExitCode = Annotated[int, Meta(ge=-(2**31), le=2**32 - 1)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Device = Annotated[int, Meta(ge=0, le=65535)]
Umask = Annotated[int, Meta(ge=0, le=0o777)]
RlimitName = Literal[
    "as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "rss", "stack"
]
# -1 is unlimited.
Rlimit = Annotated[int, Meta(ge=-1, le=2**63 - 1)]


class RequestBody(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class NodeSpec(RequestBody):
    id: Id
    capacity: dict[str, Quantity]
    labels: dict[Name, Text] = {}
    partition: Name = DEFAULT_PARTITION
    taints: tuple[Taint, ...] = ()
    confirms: bool = False
    heartbeat_timeout: Duration | None = None


class DeviceSpec(RequestBody):
    healthy: bool


class ForeignSpec(RequestBody):
    resources: dict[str, Quantity]
    static: bool = False
    ports: tuple[Port, ...] = ()


class ForeignReport(RequestBody):
    node: Id
    key: Name
    # The current allocation, or None to remove it.
    holds: ForeignSpec | None = None


class RequestSpec(RequestBody):
    resources: dict[str, Quantity]
    count: Annotated[int, Meta(ge=1, le=2**31 - 1)] = 1
    id: Id | None = None
    # Defaults to the application's priority.
    priority: Priority | None = None
    master: bool = False
    gang: Id | None = None
    node: Id | None = None
    node_selector: dict[Name, Text | list[Text]] = {}
    # A node must meet every requirement of at least one of these lists.
    node_affinity: tuple[tuple[Requirement, ...], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    ports: tuple[Port, ...] = ()
    gang_timeout: Duration | None = None
    max_runtime: Duration | None = None
    preemptible: bool = True
    # Whether it may preempt other containers.
    preempts: bool = True
    # If False, an admin's priority and node pin are treated like any other user's.
    privileged: bool = True
    requeue: bool = True
    retries: Annotated[int, Meta(ge=0, le=1_000_000)] = 0
    command: Annotated[tuple[Argument, ...], Meta(min_length=1)] | None = None
    env: dict[Variable, Argument] = {}
    cwd: Text | None = None
    # Defaults to `stop_gang` for a gang with a command, and to `continue` otherwise.
    on_member_failure: MemberFailurePolicy | None = None
    # These default to the agent's. A soft limit is capped at the node's hard limit.
    umask: Umask | None = None
    rlimits: dict[RlimitName, Rlimit] = {}
    # In `command`, `cwd` and `env`, U+EF80 to U+EFFF stand for the bytes 0x80 to 0xFF.
    byte_escapes: bool = False


class ApplicationSpec(RequestBody):
    id: Id | None = None
    name: Text | None = None
    queue: Name | None = None
    user: Name | None = None
    groups: tuple[Name, ...] | None = None
    priority: Priority = 0
    tags: dict[Name, Text] = {}
    force: bool = False
    keep_open: bool = False
    ends_with_master: bool = True
    lease: Duration | None = None
    partition: Name = DEFAULT_PARTITION
    requests: list[RequestSpec] = []
    # Reject the application unless it is placed in `queue`, regardless of the placement rules.
    require_queue: bool = False


class MoveSpec(RequestBody):
    queue: Name


class StartSpec(RequestBody):
    ids: list[Id]


class ReleaseSpec(RequestBody):
    ids: list[Id]
    exit_code: ExitCode | None = None
    message: Text | None = None
    # From a node that confirms: whether they ended because the node signalled them. By default, a
    # container with an eviction notice counts as preempted unless its exit code is 0.
    signalled: bool | None = None
    # They were cancelled, and neither completed nor failed.
    cancelled: bool = False


class AdoptionSpec(RequestBody):
    id: Id
    application: Id
    node: Id
    resources: dict[str, Quantity]
    master: bool = False
    priority: Priority | None = None
    privileged: bool = True
    gang: Id | None = None
    preemptible: bool = True
    requeue: bool = True
    # The indexes of its GPUs. By default, the scheduler selects them.
    devices: tuple[Device, ...] | None = None
    ports: tuple[Port, ...] = ()


class TokenSpec(RequestBody):
    user: Name | None = None
    groups: tuple[Name, ...] = ()
    role: Role = "user"
    node: Id | None = None
    # A duration from now, or an RFC 3339 time.
    expires: Duration | None = None


class Submission(Struct):
    id: str
    queue: str
    state: Literal["pending"]
    containers: list[str]


class RequestedContainers(Struct):
    containers: list[str]


class IssuedToken(Struct):
    id: str
    # Returned once: the response to a retry has none.
    token: str | None = None


class ReasonInfo(Struct):
    """Why a request is pending, from the check that blocks it."""

    code: str
    summary: str
    # It cannot start on the current cluster even if all running containers end.
    never: bool = False
    figures: dict[str, object] = {}


class DryRunPlacement(Struct, omit_defaults=True):
    """The predicted placement of one request in a dry run."""

    count: int
    # A node for each container that would start now.
    nodes: list[str]
    # Why the remaining containers would stay pending.
    reason: ReasonInfo | None = None


class DryRun(Struct):
    id: str | None
    queue: str
    would_start: bool
    requests: list[DryRunPlacement]


class LimitExcess(Struct):
    """Usage that would exceed a limit under a new queue file."""

    partition: str
    queue: str
    # "queue", "user NAME" or "group NAME".
    limit: str
    over: Resources
    applications: int = 0


class ConfigEffect(Struct):
    """The effect of a queue file. Paths outside the default partition start with "PARTITION:"."""

    applied: bool
    added: list[str]
    changed: list[str]
    removed: list[str]
    # Removed from the file, but kept until their applications end.
    draining: list[str]
    over_limit: list[LimitExcess]
    warnings: list[str]
