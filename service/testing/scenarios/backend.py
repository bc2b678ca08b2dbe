"""The interface between a scenario run and the service under test."""

from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

from ....events.records import Record
from ....events.units import Instant
from ...engine.commands.config import ApplyConfig
from ...engine.commands.submit import DryRunSubmit
from ...engine.commands.transaction import Caller, Command
from ..checker.checker import LogChecker
from .schema import AgentSpec, CommitPhase

ADMIN = Caller("admin", "admin")

ObjectKind = Literal["containers", "applications", "queues", "nodes", "cluster"]
NodeFault = Literal["stall-agent", "stall-supervisor", "kill-agent", "kill-supervisor"]


class CommitFault(NamedTuple):
    """A crash or a storage error at one commit of a step. `commit_number` starts at 1."""

    is_crash: bool
    phase: CommitPhase
    commit_number: int = 1


class StartOptions(NamedTuple):
    """How the service starts: with which queue file, without snapshots, or after a reboot."""

    config: ApplyConfig | None = None
    drop_snapshots: bool = False
    reboot: bool = False


class CommandCall(NamedTuple):
    """A command with its caller and its idempotency key."""

    command: Command[Any]
    caller: Caller = ADMIN
    idempotency_key: str | None = None
    # The secret of a token that a step created. If it is set, it determines the caller.
    secret: str | None = None

    @property
    def is_dry_run(self) -> bool:
        command = self.command
        return (
            command.dry_run if isinstance(command, ApplyConfig) else type(command) is DryRunSubmit
        )


class FaultInjectedError(Exception):
    """The armed `CommitFault` was triggered."""


class UnsupportedError(Exception):
    """The backend cannot perform this step, so the scenario is skipped."""


class Backend(Protocol):
    """Controls a service, its clock, its storage and its agents."""

    # Whether event timestamps equal the sum of the durations in the preceding steps.
    has_exact_timing: bool
    # The nodes that send no heartbeats.
    silent_nodes: set[str]
    # The armed fault. The backend clears it when it is triggered.
    fault: CommitFault | None
    crash_count: int

    @property
    def is_running(self) -> bool: ...

    def activate_runtime(self) -> AbstractContextManager[None]:
        """Return the context in which all other methods must be called."""
        ...

    def get_time(self) -> Instant:
        """Return true time, which clock steps do not affect."""
        ...

    async def start_service(self, options: StartOptions) -> None: ...

    async def kill_service(self, during_snapshot: bool = False) -> None: ...

    async def send_command(self, call: CommandCall) -> Any:
        """Return the reply as built-in types once the service is idle. Raise a rejection."""
        ...

    async def advance_time(self, until: Instant, *, frozen: bool = False) -> None:
        """Advance true time to `until`. If `frozen`, no timer fires before `until`."""
        ...

    async def stall_service(self, until: Instant) -> None:
        """Suspend the service until `until`. It then runs its timers before reading messages."""
        ...

    async def step_clock(self, offset: int) -> None:
        """Move the service's wall clock by `offset` microseconds, whether it is up or down."""
        ...

    async def start_agent(self, spec: AgentSpec) -> None: ...

    async def inject_node_fault(self, node: str, fault: NodeFault) -> None: ...

    async def recover_node(self, node: str) -> None: ...

    async def save_backup(self, name: str) -> int:
        """Save a backup as `name`, and return the position of its last event."""
        ...

    async def restore_backup(self, name: str, *, is_marked: bool) -> None:
        """Replace the stopped service's files. If `is_marked`, add the restore marker."""
        ...

    async def check_outcomes(self, records: list[Record]) -> None:
        """Compare the whole log with what the nodes ran, if the backend has that information."""
        ...

    async def set_disk_full(self, is_full: bool) -> None: ...

    async def take_snapshot(self) -> None: ...

    async def get_object(self, kind: ObjectKind, id: str) -> dict[str, Any] | None:
        """Return the API representation of an object, or None if it does not exist."""
        ...

    async def read_new_commits(self) -> list[list[Record]]:
        """Return the commits that were appended since the last call."""
        ...

    async def check_state(self, checker: LogChecker) -> None:
        """Compare the service's state with `checker`, which must have read the whole log."""
        ...

    async def wait_before_retry(self, attempt_count: int) -> bool:
        """Wait, and return whether to retry an expectation that failed `attempt_count` times."""
        ...
