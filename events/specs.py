"""Values that events embed: a request's options and command, and a node's taints and agent."""

from typing import Literal

from msgspec import Struct

Effect = Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
Operator = Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
Role = Literal["user", "auditor", "admin", "node"]
MemberFailurePolicy = Literal["stop_gang", "continue"]


class _SpecStruct(
    Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, cache_hash=True
):
    pass


class Taint(_SpecStruct, frozen=True):
    key: str
    value: str = ""
    effect: Effect = "NoSchedule"


# The service sets these two taints on a node while its agent cannot start containers. No request
# can tolerate them. The value of the second is the problem that the agent reported.
AGENT_DISCONNECTED_TAINT = Taint("clew/agent-away")
PROBLEM_TAINT_KEY = "clew/node-problem"
SERVICE_TAINT_KEYS = frozenset({AGENT_DISCONNECTED_TAINT.key, PROBLEM_TAINT_KEY})


class Toleration(_SpecStruct, frozen=True):
    """A Kubernetes toleration: an empty `key` matches all keys, and no `effect` all effects."""

    key: str = ""
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str = ""
    effect: Effect | None = None


class Requirement(_SpecStruct, frozen=True):
    """A match expression on one node label, like Kubernetes' NodeSelectorRequirement."""

    key: str
    operator: Operator = "In"
    # Sorted in a stored event.
    values: tuple[str, ...] = ()


class Constraints(_SpecStruct, frozen=True):
    """The node constraints of a request. They do not depend on available resources."""

    node: str | None = None
    # All of these must match.
    selector: tuple[Requirement, ...] = ()
    # Node affinity terms. If not empty, all requirements of at least one term must match.
    affinity: tuple[tuple[Requirement, ...], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    # The request has a command, which only an agent can run.
    agent: bool = False

    @property
    def has_filters(self) -> bool:
        return bool(self.selector or self.affinity or self.tolerations)


class SchedulingOptions(_SpecStruct, frozen=True):
    """A request's settings other than its resources and command. Events store it as `terms`."""

    priority: int = 0
    # Set by an admin: the priority is not capped, and a request that is pinned to a node may
    # preempt there.
    privileged: bool = False
    gang: str | None = None
    gang_timeout: float | None = None
    constraints: Constraints = Constraints()
    ports: tuple[int, ...] = ()
    max_runtime: float | None = None
    preemptible: bool = True
    requeue: bool = True
    retries: int = 0
    # Whether the request may preempt other containers.
    preempts: bool = True
    on_member_failure: MemberFailurePolicy = "continue"

    @property
    def is_privileged_pin(self) -> bool:
        """Whether an admin pinned it to a node, where it may preempt and is never a victim."""
        return self.privileged and self.constraints.node is not None


# All requests with default options share this instance, so an identity check detects them.
DEFAULT_OPTIONS = SchedulingOptions()


class LaunchSpec(_SpecStruct, frozen=True):
    """The command that an agent runs, and its settings. Only the owner and admins may see it."""

    command: tuple[str, ...]
    cwd: str | None = None
    # The key of the `Environment` that is stored outside the log, if any.
    environment: str | None = None
    umask: int | None = None
    # Soft limits as (name, value) pairs, sorted by name. -1 is unlimited.
    rlimits: tuple[tuple[str, int], ...] = ()
    # The command, `cwd` and environment hold raw bytes as U+EF80 to U+EFFF.
    byte_escapes: bool = False


class AgentInfo(_SpecStruct, frozen=True):
    """Describes the agent of a node."""

    # The agent runs only the commands of this user and of admins. None allows all users.
    user: str | None = None
    host: str | None = None
    # The mechanism that enforces the containers' resource limits.
    enforcement: str | None = None
    # The agent's instance id, which identifies its host and data directory.
    seat: str = ""
    # The id of the supervisor's journal. While it is unchanged, a container that the agent does not
    # report was never started.
    journal: str = ""
