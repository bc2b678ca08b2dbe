"""The protocol between the agent and the supervisor, and the framing that the journal shares.

A running supervisor may be of an earlier release, so tags, field names and file names are fixed.
"""

import msgspec
from msgspec import Struct

from ...common.framing import encode_frame
from ...wire.agent_protocol import (
    ContainerDescriptor,
    ContainerExit,
    ExitAcknowledgment,
    ProtocolMessage,
    StopCommand,
)

SOCKET_FILE = "keeper.sock"
# Contains the supervisor's pid.
LOCK_FILE = "keeper.lock"
JOURNAL_FILE = "journal"
# Release 1.0.0 is version 1: it has no `Acknowledge`, ignores the fields of `Spawn` after
# `cgroups`, and may still start a container after the connection that sent it has closed.
VERSION = 2
# Seconds without a read after which a reader no longer blocks a container's output.
READER_TIMEOUT = 30.0

_encode = msgspec.msgpack.Encoder().encode


class UnixAccount(Struct, frozen=True):
    uid: int
    gid: int
    groups: list[int]


class Spawn(ProtocolMessage, tag="Spawn"):
    """Start a container, unless the journal already has its id."""

    work: ContainerDescriptor
    command: tuple[str, ...]
    cwd: str
    environment: dict[str, str]
    output_limit: int
    # None to run under the supervisor's account.
    account: UnixAccount | None = None
    # The parent of the container's cgroup, or None if cgroups are not used.
    cgroups: str | None = None
    # These are as in `StartCommand`.
    max_runtime: float | None = None
    grace: float = 0
    umask: int | None = None
    rlimits: dict[str, int] = {}
    byte_escapes: bool = False


class Refuse(ProtocolMessage, tag="Refuse"):
    """Record that a container cannot be started."""

    work: ContainerDescriptor
    message: str


class Acknowledge(ProtocolMessage, tag="Acknowledge"):
    """An attached reader needs each container's output from these offsets on."""

    reader: str
    offsets: dict[str, int]


class StatusUpdate(ProtocolMessage, tag="News"):
    """The container starts, ends and output since the previous update."""

    started: list[str] = []
    ends: list[ContainerExit] = []
    # By container id: the bytes of output written since the previous update.
    wrote: dict[str, int] = {}
    # By id, for `ends`: the uptime of the end, and the offset that the output reached.
    end_times: dict[str, float] = {}
    output_sizes: dict[str, int] = {}


class Inventory(ProtocolMessage, tag="Inventory"):
    """The first message on a connection. No command from an earlier connection runs after it."""

    journal: str
    running: list[ContainerDescriptor]
    ended: list[ContainerDescriptor]
    ends: list[ContainerExit]
    # These two are as in `StatusUpdate`.
    end_times: dict[str, float] = {}
    output_sizes: dict[str, int] = {}
    version: int = 1


SupervisorCommand = Spawn | Refuse | StopCommand | ExitAcknowledgment | Acknowledge


def encode_message(message: object) -> bytes:
    return encode_frame(_encode(message))
