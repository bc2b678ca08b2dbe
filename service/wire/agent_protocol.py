"""The messages between an agent and the service, as MessagePack over one WebSocket.

The agent sends `Hello` first. The service responds with `Welcome` once that is reconciled with the
log, and then sends lists of commands. Unknown fields are ignored, so the two sides may be of
different releases. Tags and field names must not change.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...events.specs import AgentInfo
from ...events.units import Instant, Resources
from .output import OutputExcerpt, OutputOffsets
from .requests import Device, ExitCode, Id, Name, NodeSpec, Port, Priority, Text

MAX_MESSAGE_BYTES = 64 * 2**20
# The size of one command with its environment. By default, Linux executes nothing larger.
MAX_LAUNCH_BYTES = 2 * 2**20
DEFAULT_HEARTBEAT_TIMEOUT = 300.0
# A connection is closed after this many heartbeat intervals without a message.
HEARTBEAT_MISS_THRESHOLD = 3

# Environment variables that hold credentials, and are never passed to a job.
CREDENTIAL_VARIABLES = frozenset({"CLEW_TOKEN", "CLEW_ADMIN_TOKEN", "CLEW_DATABASE"})


def compute_heartbeat_interval(timeout: float) -> float:
    return min(15.0, timeout / 4)


class ProtocolMessage(Struct, omit_defaults=True, gc=False):
    pass


Seconds = Annotated[float, Meta(ge=0, le=10**10)]
StopReason = Literal["preempted", "cancelled", "expired", "failed"]


class LogHead(Struct, frozen=True, gc=False):
    """A durable commit. An agent that has acted on one that the log lacks reveals a restore."""

    # The log's first incarnation, which all its copies share.
    log_id: Id
    incarnation: Id
    position: Annotated[int, Meta(ge=0, le=2**62)]
    hash: bytes


class ContainerDescriptor(Struct, omit_defaults=True, gc=False):
    """What a node stores about a container: enough for a log that lacks it to adopt it."""

    id: Id
    application: Id
    user: Name
    queue: Name
    resources: Resources
    # Distinguishes it from a container with the same id in another log.
    requested_at: Instant = 0
    groups: tuple[Name, ...] = ()
    priority: Priority = 0
    master: bool = False
    ends_with_master: bool = True
    preemptible: bool = True
    devices: tuple[Device, ...] = ()
    ports: tuple[Port, ...] = ()
    # With `application`, the first three identify all attempts of one container in a restored log.
    submitted_at: Instant = 0
    request_serial: int = 0
    index: int = 0
    attempt: Annotated[int, Meta(ge=0, le=2**31)] = 0
    retried: Annotated[int, Meta(ge=0, le=2**31)] = 0


class ContainerExit(Struct, omit_defaults=True, gc=False):
    """How a container ended, as its node reports it."""

    id: Id
    exit_code: ExitCode | None = None
    message: Text | None = None
    # It ended after the node signalled it, or a stop command prevented its start.
    signalled: bool = False
    # It ended for a cause outside the container.
    lost: bool = False
    # The source of the failure, if it could not be started.
    blame: Literal["request", "node"] | None = None
    # On the node's monotonic clock: from its start to its end, and from its end to this message.
    runtime: Seconds | None = None
    age: Seconds | None = None
    # The reason for the signal, if there was one.
    stop_reason: StopReason | None = None
    # It has had no side effects, so it may be requeued without using a retry.
    never_started: bool = False


class Hello(ProtocolMessage, tag="Hello"):
    """The agent's first message: its node, and every container that it knows of."""

    node: NodeSpec
    runner: AgentInfo
    running: list[ContainerDescriptor] = []
    ended: list[ContainerDescriptor] = []
    # The exits of `ended`. Those not yet acknowledged are also sent in a `StatusReport`.
    ends: list[ContainerExit] = []
    # The latest commit that the node has acted on.
    log_head: LogHead | None = None
    # Why the node cannot start containers now.
    problem: Text | None = None


class StatusReport(ProtocolMessage, tag="Report"):
    """Starts and exits. It is resent on each new connection until its exits are acknowledged."""

    started: list[Id] = []
    ends: list[ContainerExit] = []
    # Why the node cannot start containers. "" clears the problem, and None leaves it unchanged.
    problem: Text | None = None


class HeartbeatMessage(ProtocolMessage, tag="Beat"):
    """The agent's heartbeat, which the service echoes."""


class OutputResponse(ProtocolMessage, tag="Output"):
    """The response to the `ReadOutputCommand` with the same `call`."""

    call: int
    excerpts: list[OutputExcerpt] = []


class Welcome(ProtocolMessage, tag="Welcome"):
    """The service's response to `Hello`."""

    log_head: LogHead | None = None
    # The service sends no start, stop or acknowledgment, and closes the connection on resume.
    paused: bool = False
    # The node is not admitted yet. It must send `Hello` again, with each retained outcome that was
    # acknowledged under an incarnation that is missing here, or after the position given for it.
    recall: dict[str, int] | None = None


class ErrorMessage(ProtocolMessage, tag="Refusal"):
    """The last message before the service closes a connection, with the equivalent HTTP status."""

    status: int
    detail: str


class GangMembership(Struct, gc=False):
    name: str
    rank: int
    # Indexed by rank. The entry of a member that has ended is empty.
    hosts: list[str]


class StartCommand(ProtocolMessage, tag="Start"):
    """Start a container's process."""

    work: ContainerDescriptor
    command: tuple[str, ...]
    cwd: str | None = None
    # None if the request had an environment that the store no longer has.
    environment: dict[str, str] | None = {}
    by_admin: bool = False
    index: int = 0
    count: int = 1
    attempt: int = 1
    gang: GangMembership | None = None
    log_head: LogHead | None = None
    # The node stops it `max_runtime` after its start, with `grace` between SIGTERM and SIGKILL.
    max_runtime: float | None = None
    grace: float = 0
    umask: int | None = None
    rlimits: dict[str, int] = {}
    byte_escapes: bool = False


class StopCommand(ProtocolMessage, tag="Stop"):
    """Send SIGTERM now, and SIGKILL after `grace` seconds. A repeat can only shorten the grace."""

    id: Id
    grace: Annotated[float, Meta(ge=0)]
    reason: StopReason | None = None


class ExitAcknowledgment(ProtocolMessage, tag="Forget"):
    """The exits of the containers `ids` are durable in the log."""

    ids: list[Id]
    log_head: LogHead | None = None


class ReadOutputCommand(ProtocolMessage, tag="Read"):
    """Requests an `OutputResponse`, as soon as there is new output or after `wait` seconds."""

    call: int
    offsets: OutputOffsets
    wait: float = 0
    # As in `OutputSpec`.
    reader: str | None = None


AgentMessage = Hello | StatusReport | HeartbeatMessage | OutputResponse
AgentCommand = (
    Welcome
    | ErrorMessage
    | StartCommand
    | StopCommand
    | ExitAcknowledgment
    | ReadOutputCommand
    | HeartbeatMessage
)
