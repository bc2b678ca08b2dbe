"""The schema of scenario files. Request bodies are those of the HTTP API."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from ....events.queue_config import DEFAULT_PARTITION
from ....events.specs import Role, Taint
from ....projections.state.workloads import ApplicationState, ContainerState
from ...wire.quantities import Duration, Quantity
from ...wire.requests import (
    AdoptionSpec,
    ApplicationSpec,
    Device,
    ExitCode,
    Id,
    Name,
    NodeSpec,
    Port,
    RequestBody,
    RequestSpec,
    Text,
    TokenSpec,
)

Count = Annotated[int, Meta(ge=0)]
PositiveInt = Annotated[int, Meta(ge=1)]
Quantities = dict[str, Quantity]
# A queue file, as a mapping or as text.
QueueFileBody = dict[str, Any] | str
Absent = Literal["absent"]


class ExpectedContainer(RequestBody):
    state: ContainerState | None = None
    node: str | None = None
    # The pending reason code, or the release reason.
    reason: str | None = None
    queue: str | None = None
    resources: Quantities | None = None
    master: bool | None = None
    devices: list[int] | None = None
    reservations: Count | None = None
    by: str | None = None
    exit_code: int | None = None
    unhealthy_devices: list[int] | None = None
    # Its deadline has passed, and its node has not confirmed its end.
    overdue: bool | None = None


class ExpectedApplication(RequestBody):
    state: ApplicationState | None = None
    queue: str | None = None
    # How many of its containers, past and present, are in each state.
    containers: dict[ContainerState, Count] | None = None


class ExpectedQueue(RequestBody):
    state: Literal["active", "stopped", "draining"] | None = None
    guaranteed: Quantities | None = None
    max: Quantities | None = None
    allocated: Quantities | None = None
    pending: Quantities | None = None


class ExpectedNode(RequestBody):
    state: Literal["active", "draining", "lost"] | None = None
    capacity: Quantities | None = None
    allocated: Quantities | None = None
    occupied: Quantities | None = None
    available: Quantities | None = None
    # How many containers are on it, or have reserved it, in each state.
    containers: dict[ContainerState, Count] | None = None


class ExpectedCluster(RequestBody):
    capacity: Quantities | None = None
    allocated: Quantities | None = None
    containers: dict[ContainerState, Count] | None = None


class Expectation(RequestBody):
    """The expected state and events. Omitted fields are not checked."""

    containers: dict[str, ContainerState | Absent | ExpectedContainer] = {}
    applications: dict[str, ApplicationState | Absent | ExpectedApplication] = {}
    queues: dict[str, Absent | ExpectedQueue] = {}
    nodes: dict[str, Absent | ExpectedNode] = {}
    cluster: ExpectedCluster | None = None
    # Patterns that events must match, in this order. With `count`, the exact number of matches in
    # the log.
    events: list[dict[str, Any]] = []


class CallerIdentity(RequestBody):
    user: Name | None = None
    groups: tuple[Name, ...] = ()
    role: Role | None = None
    node: Id | None = None


class RequestArguments(RequestBody):
    application: Id
    requests: list[RequestSpec]


class ReleaseArguments(RequestBody):
    ids: list[str]
    # Release only the first `count` containers.
    count: PositiveInt | None = None
    exit_code: ExitCode | None = None
    signalled: bool | None = None
    cancelled: bool = False


class MoveArguments(RequestBody):
    application: Id
    queue: Name


class DeviceHealth(RequestBody):
    node: Id
    index: Device
    healthy: bool


class ForeignAllocationKey(RequestBody):
    node: Id
    key: Id


class ForeignAllocationSpec(ForeignAllocationKey):
    resources: Quantities
    static: bool = False
    ports: tuple[Port, ...] = ()


class NodeReturn(RequestBody):
    """A node resumes its heartbeats, and reports its running containers."""

    node: Id
    running: list[str] = []


class Restart(RequestBody):
    """Start the service again, killing it first if it is up."""

    # The length of the outage.
    after: Duration = 0
    config: QueueFileBody | None = None
    snapshots: Literal["keep", "drop"] = "keep"
    # How far the machine's clock has been set back.
    clock_behind: Duration = 0
    # The machine was rebooted, so uptime cannot distinguish a clock step from an outage.
    reboot: bool = False


class Restore(RequestBody):
    """Kill the service if it is up, replace its files with a backup, and start it."""

    backup: Name
    # The length of the outage.
    after: Duration = 1
    snapshots: Literal["keep", "drop"] = "keep"


class AgentSpec(RequestBody):
    """A node with an agent, which runs commands."""

    id: Id
    capacity: Quantities
    labels: dict[Name, Text] = {}
    partition: Name = DEFAULT_PARTITION
    taints: tuple[Taint, ...] = ()
    heartbeat_timeout: Duration = 300


class NodeProcess(RequestBody):
    """The agent or the supervisor of a node. Exactly one field is set."""

    agent: Id | None = None
    supervisor: Id | None = None


class Stall(NodeProcess):
    """SIGSTOP. The service resumes after this duration, and a node's process at `recover`."""

    service: Duration | None = None


class ClockStepArguments(RequestBody):
    """Set the wall clock of the service's machine. Exactly one field is set."""

    forward: Duration | None = None
    back: Duration | None = None


class Repeat(RequestBody):
    times: Annotated[int, Meta(ge=1, le=100_000)]
    steps: "list[ScenarioStep | StepShorthand]"


CommitPhase = Literal["before-commit", "after-commit"]


class ScenarioStep(RequestBody):
    """One action, with any modifiers."""

    submit: ApplicationSpec | list[ApplicationSpec] | None = None
    request: RequestArguments | None = None
    start: str | list[str] | None = None
    release: str | list[str] | ReleaseArguments | None = None
    cancel: str | None = None
    move: MoveArguments | None = None
    renew: Id | None = None
    adopt: AdoptionSpec | list[AdoptionSpec] | None = None
    register: NodeSpec | list[NodeSpec] | None = None
    drain: Id | None = None
    undrain: Id | None = None
    remove: Id | None = None
    device: DeviceHealth | None = None
    foreign: ForeignAllocationSpec | None = None
    remove_foreign: ForeignAllocationKey | None = None
    refuse_preemption: str | list[str] | None = None
    config: QueueFileBody | None = None
    token: TokenSpec | None = None
    revoke: Name | None = None
    resume: bool = False

    advance: Duration | None = None
    jump: Duration | None = None
    silence: Id | None = None
    return_: NodeReturn | None = field(default=None, name="return")
    disk: Literal["full", "free"] | None = None
    snapshot: bool = False
    restart: Restart | None = None
    agent: AgentSpec | None = None
    stall: Stall | None = None
    kill: NodeProcess | None = None
    recover: Id | None = None
    clock: ClockStepArguments | None = None
    backup: Name | None = None
    restore: Name | Restore | None = None
    rewind: Name | Restore | None = None
    calm: bool = False
    repeat: Repeat | None = None
    expect: Expectation | None = None

    # `now` and `during-snapshot` are actions. A commit phase injects a crash into the step's
    # action.
    crash: Literal[CommitPhase, "now", "during-snapshot"] | None = None
    fail: CommitPhase | None = None
    commit: PositiveInt = 1
    retry: bool = False
    as_: Name | CallerIdentity | None = field(default=None, name="as")
    key: Name | None = None
    dry_run: bool = False
    # The expected HTTP status, or a substring of the error message.
    refused: int | str | None = None
    reply: dict[str, Any] | None = None


# Steps that need no argument may be written as one word.
StepShorthand = Literal["crash", "restart", "snapshot", "resume", "calm"]


class Scenario(RequestBody):
    """A queue file, nodes, and a sequence of actions and expectations."""

    steps: list[ScenarioStep | StepShorthand]
    name: str | None = None
    config: QueueFileBody | None = None
    nodes: list[NodeSpec] = []
    agents: list[AgentSpec] = []
    # Commit each decision of a scheduling pass separately, so that a fault can occur between two.
    small_commits: bool = False
    # The fraction of commit phases at which the service crashes, recovers and is sent the step
    # again.
    crash_rate: Annotated[float, Meta(ge=0, le=1)] = 0
    # An unexpected rejection does not fail the scenario.
    allow_refusals: bool = False


_STEP_BY_SHORTHAND: dict[StepShorthand, ScenarioStep] = {
    "crash": ScenarioStep(crash="now"),
    "restart": ScenarioStep(restart=Restart()),
    "snapshot": ScenarioStep(snapshot=True),
    "resume": ScenarioStep(resume=True),
    "calm": ScenarioStep(calm=True),
}
# Names of `ScenarioStep` fields.
CLIENT_ACTIONS = (
    *("submit", "request", "start", "release", "cancel", "move", "renew", "adopt", "register"),
    *("drain", "undrain", "remove", "device", "foreign", "remove_foreign", "refuse_preemption"),
    *("config", "token", "revoke", "resume"),
)
ACTIONS = (
    *CLIENT_ACTIONS,
    *("advance", "jump", "silence", "return_", "disk", "snapshot", "restart"),
    *("agent", "stall", "kill", "recover", "clock", "backup", "restore", "rewind"),
    *("calm", "repeat", "expect"),
)


def expand_shorthand(step: ScenarioStep | StepShorthand) -> ScenarioStep:
    return _STEP_BY_SHORTHAND[step] if isinstance(step, str) else step


def flatten_steps(steps: list[ScenarioStep | StepShorthand]) -> Iterator[ScenarioStep]:
    """Yield each step once, replacing a `repeat` with its nested steps."""
    for step in map(expand_shorthand, steps):
        yield from flatten_steps(step.repeat.steps) if step.repeat else [step]


def get_restore(step: ScenarioStep) -> Restore | None:
    """Return the argument of a `restore` or `rewind` step in its long form."""
    argument = step.restore or step.rewind
    return Restore(argument) if isinstance(argument, str) else argument


def list_actions(step: ScenarioStep) -> list[str]:
    """Return the names of the actions that `step` sets. A valid step has exactly one."""
    actions = [
        name for name in ACTIONS if (v := getattr(step, name)) is not None and v is not False
    ]
    return [*actions, "crash"] if step.crash in ("now", "during-snapshot") else actions
