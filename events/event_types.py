"""All event types. The position, timestamp and cause are in the envelope, `Record`.

The field names are the stored format. A released type never changes its meaning or its defaults. A
new type or field requires a new `STORAGE_FORMAT`, so that an older release rejects the log instead
of reporting it as corrupt.
"""

from typing import Literal

from msgspec import Struct

from .queue_config import DEFAULT_PARTITION, ClusterConfig, QueueConfig
from .specs import DEFAULT_OPTIONS, AgentInfo, LaunchSpec, Role, SchedulingOptions, Taint
from .units import Instant, Resources

STORAGE_FORMAT = 2

Outcome = Literal["succeeded", "failed", "cancelled"]
ReleaseReason = Literal["completed", "failed", "cancelled", "expired"]


class BaseEvent(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Base class of all events. `Event` is the union of the concrete types."""


class ServiceStarted(BaseEvent, frozen=True, tag="service.started"):
    """A service became the log's writer. Generated ids and stream ids contain `incarnation`."""

    incarnation: str
    version: str
    # The host's boot id and microseconds since boot, from which the next start detects a step of
    # the wall clock. The API does not expose them.
    boot_id: str | None = None
    uptime: int | None = None
    # The host's uptime confirms the time since the previous event.
    is_outage_measured: bool = False


class ClockStepped(BaseEvent, frozen=True, tag="clock.stepped"):
    """The wall clock changed by `offset` microseconds, which corrects earlier timestamps."""

    offset: int
    # The first position whose timestamp is corrected. If it is not 0, the step changes the length
    # of the outage that began at `outage_start` and ended at that position.
    since: int = 0
    outage_start: Instant | None = None


class ServicePaused(BaseEvent, frozen=True, tag="service.paused"):
    """The log may be missing events, so scheduling is paused until an admin resumes it."""

    # An incarnation whose events this log lacks from an unknown position on.
    lost_incarnation: str | None = None


class ServiceResumed(BaseEvent, frozen=True, tag="service.resumed"):
    pass


class ConfigChanged(BaseEvent, frozen=True, tag="config.changed"):
    text: str
    config: ClusterConfig
    # True if it came from `serve --config`, which applies a file only if it differs from the
    # previous file.
    from_file: bool = False


class TokenCreated(BaseEvent, frozen=True, tag="token.created"):
    id: str
    # SHA-256 of the secret. The API does not expose it.
    hash: str
    user: str
    role: Role
    groups: tuple[str, ...] = ()
    node: str | None = None
    expires: Instant | None = None
    # `expires` was given as a date, not as a duration, so no clock step moves it.
    is_expiry_absolute: bool = False


class TokenRevoked(BaseEvent, frozen=True, tag="token.revoked"):
    id: str


class QueueCreated(BaseEvent, frozen=True, tag="queue.created"):
    """A placement rule created a dynamic queue, which is not in the queue file."""

    partition: str
    queue: str
    config: QueueConfig


class QueueRemoved(BaseEvent, frozen=True, tag="queue.removed"):
    """An empty dynamic or draining queue was removed."""

    partition: str
    queue: str


class QueueExceeded(BaseEvent, frozen=True, tag="queue.exceeded"):
    """A queue exceeds its maximum. Quota preemption starts if it still does at `deadline`."""

    partition: str
    queue: str
    deadline: Instant


class QueueRestored(BaseEvent, frozen=True, tag="queue.restored"):
    """The deadline that `queue.exceeded` set is cancelled."""

    partition: str
    queue: str


class NodeRegistered(BaseEvent, frozen=True, tag="node.registered"):
    """A node was added or updated, or reconnected after it was lost."""

    node: str
    capacity: Resources
    partition: str = DEFAULT_PARTITION
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    confirms: bool = False
    heartbeat_timeout: float | None = None
    agent: AgentInfo | None = None


class NodeDrained(BaseEvent, frozen=True, tag="node.drained"):
    node: str
    message: str | None = None


class NodeUndrained(BaseEvent, frozen=True, tag="node.undrained"):
    node: str


class NodeLost(BaseEvent, frozen=True, tag="node.lost"):
    node: str


class NodeRemoved(BaseEvent, frozen=True, tag="node.removed"):
    node: str


class DeviceChanged(BaseEvent, frozen=True, tag="node.device_changed"):
    node: str
    device: int
    healthy: bool


class ForeignAdded(BaseEvent, frozen=True, tag="foreign.added"):
    """A foreign allocation: another scheduler's workload, or an orphan on a reconnected node."""

    node: str
    key: str
    resources: Resources
    static: bool = False
    devices: tuple[int, ...] = ()
    ports: tuple[int, ...] = ()


class ForeignResized(ForeignAdded, frozen=True, tag="foreign.resized"):
    pass


class ForeignRemoved(BaseEvent, frozen=True, tag="foreign.removed"):
    node: str
    key: str


class ApplicationSubmitted(BaseEvent, frozen=True, tag="application.submitted"):
    application: str
    queue: str
    user: str
    # A hash of the submission, which distinguishes a retry from an id conflict. The API does not
    # expose it.
    fingerprint: str | None = None
    # The first generated container id, from which the response to a retry is reconstructed.
    first_generated: str | None = None
    partition: str = DEFAULT_PARTITION
    name: str | None = None
    groups: tuple[str, ...] = ()
    priority: int = 0
    tags: dict[str, str] = {}
    by_admin: bool = False
    force: bool = False
    keep_open: bool = False
    ends_with_master: bool = True
    lease: float | None = None


class ApplicationRejected(BaseEvent, frozen=True, tag="application.rejected"):
    """Queue placement rejected the application. Its id remains available."""

    user: str
    message: str
    application: str | None = None
    partition: str = DEFAULT_PARTITION
    queue: str | None = None


class ApplicationMoved(BaseEvent, frozen=True, tag="application.moved"):
    application: str
    queue: str


class ApplicationRenewed(BaseEvent, frozen=True, tag="application.renewed"):
    application: str
    # Set after an outage, during which no gang could have started.
    restarts_gang_timeout: bool = False


class ApplicationStopping(BaseEvent, frozen=True, tag="application.stopping"):
    """The outcome is decided, but nodes have not yet confirmed that all containers terminated."""

    application: str
    state: Outcome


class ApplicationEnded(BaseEvent, frozen=True, tag="application.ended"):
    application: str
    state: Outcome


class ApplicationCorrected(BaseEvent, frozen=True, tag="application.corrected"):
    """New totals for a live or finished application, after a `container.corrected`."""

    application: str
    completed: int
    unsuccessful: int
    # The new outcome, if the application already has one and it changes.
    state: Outcome | None = None


class RequestWaiting(BaseEvent, frozen=True, tag="request.waiting"):
    """The pending reason changed for the whole equivalence class of `container`."""

    application: str
    container: str
    reason: str


class BatchEvent(BaseEvent, frozen=True):
    """One transition for several containers of one application.

    It is stored as one record, but takes one log position, and is one public event, for each
    container.
    """

    application: str
    containers: list[str]


class NodeBatchEvent(BatchEvent, frozen=True):
    """A batch event that can name the node of each container."""

    # Parallel to `containers`, or empty.
    nodes: list[str] = []


class ContainerRequested(BatchEvent, frozen=True, tag="container.requested"):
    resources: Resources
    master: bool = False
    terms: SchedulingOptions = DEFAULT_OPTIONS
    launch: LaunchSpec | None = None
    attempt: int = 1
    # The number of retries used so far. Preemption does not use a retry.
    retried: int = 0
    # The id of the previous attempt, whose position in the scheduling order this one inherits.
    replaces: str | None = None
    # The nodes on which earlier attempts failed.
    failed_nodes: tuple[str, ...] = ()


class ContainerReserved(NodeBatchEvent, frozen=True, tag="container.reserved"):
    """A reservation of headroom under each limit, and of node resources if `nodes` is set."""

    # True if the container is a preemptor, for which victims are being evicted.
    taker: bool = False


class ContainerUnreserved(NodeBatchEvent, frozen=True, tag="container.unreserved"):
    # The container to which the reservation was transferred, if any.
    by: str | None = None


class ContainerAllocated(NodeBatchEvent, frozen=True, tag="container.allocated"):
    # The GPU indexes of each container: parallel to `containers`, or empty.
    devices: list[tuple[int, ...]] = []


class ContainerDeallocated(NodeBatchEvent, frozen=True, tag="container.deallocated"):
    """The container is pending again: after a restore, its node reported no start for it."""


class ContainerAdopted(NodeBatchEvent, frozen=True, tag="container.adopted", kw_only=True):
    """A container that was already running was added to the state without being scheduled."""

    resources: Resources
    master: bool = False
    terms: SchedulingOptions = DEFAULT_OPTIONS
    devices: list[tuple[int, ...]] = []


class ContainerResized(NodeBatchEvent, frozen=True, tag="container.resized", kw_only=True):
    """Only the container of a single-container request can be resized. Its GPUs do not change."""

    resources: Resources
    previous: Resources


class ContainerStarted(NodeBatchEvent, frozen=True, tag="container.started"):
    pass


class QueueUsageDetails(Struct, frozen=True, omit_defaults=True, gc=False):
    """A queue's usage and quotas at the time of a preemption decision."""

    queue: str
    used: Resources
    guaranteed: Resources = {}
    max: Resources = {}


class VictimSelectionEvent(NodeBatchEvent, frozen=True):
    """The containers that were selected as preemption victims, with the inputs of the decision."""

    # The id of the preemptor, or None for quota preemption.
    by: str | None = None
    # The resources that were insufficient for the preemptor, or above the queue's maximum.
    lacking: tuple[str, ...] = ()
    # The victims' queue.
    giver: QueueUsageDetails | None = None
    # The preemptor's queue.
    taker: QueueUsageDetails | None = None


class ContainerPreempting(
    VictimSelectionEvent, frozen=True, tag="container.preempting", kw_only=True
):
    """The victims received an eviction notice. Their grace period ends at `deadline`."""

    deadline: Instant


class PreemptionObserved(VictimSelectionEvent, frozen=True, tag="preemption.observed"):
    """The victims that would have been evicted if `preemption.observe` were off."""


class ContainerSpared(NodeBatchEvent, frozen=True, tag="container.spared"):
    """The eviction notice was cancelled."""

    # Set if the node refused the eviction. The container is exempt from preemption until then.
    refused_until: Instant | None = None


class ContainerStopping(NodeBatchEvent, frozen=True, tag="container.stopping", kw_only=True):
    reason: ReleaseReason
    # The time at which the node kills a container that has not exited.
    deadline: Instant
    # The member whose failure stops its gang, and whether the gang is then retried.
    by: str | None = None
    retry: bool = False


class ContainerEnded(NodeBatchEvent, frozen=True, kw_only=True):
    """Base class of the events that record a container's termination.

    `runtimes` and `delays` are both empty, or both parallel to `containers`, in microseconds as the
    node measured them: the container ran for its runtime, and ended its delay before this event.
    """

    runtimes: list[int] = []
    delays: list[int] = []


class ContainerPreempted(ContainerEnded, frozen=True, tag="container.preempted"):
    by: str | None = None
    exit_code: int | None = None


class ContainerReleased(ContainerEnded, frozen=True, tag="container.released", kw_only=True):
    reason: ReleaseReason
    exit_code: int | None = None
    message: str | None = None
    # The member whose failure stopped its gang.
    by: str | None = None


class ContainerLost(ContainerEnded, frozen=True, tag="container.lost"):
    message: str | None = None


class ContainerCorrected(ContainerEnded, frozen=True, tag="container.corrected", kw_only=True):
    """The actual termination of one container that was recorded as lost with its node."""

    # The release reason. If None, the container stays lost and only its usage changes.
    reason: ReleaseReason | None = None
    exit_code: int | None = None
    message: str | None = None


Event = (
    ServiceStarted
    | ClockStepped
    | ServicePaused
    | ServiceResumed
    | ConfigChanged
    | TokenCreated
    | TokenRevoked
    | QueueCreated
    | QueueRemoved
    | QueueExceeded
    | QueueRestored
    | NodeRegistered
    | NodeDrained
    | NodeUndrained
    | NodeLost
    | NodeRemoved
    | DeviceChanged
    | ForeignAdded
    | ForeignResized
    | ForeignRemoved
    | ApplicationSubmitted
    | ApplicationRejected
    | ApplicationMoved
    | ApplicationRenewed
    | ApplicationStopping
    | ApplicationEnded
    | ApplicationCorrected
    | RequestWaiting
    | ContainerRequested
    | ContainerReserved
    | ContainerUnreserved
    | ContainerAllocated
    | ContainerDeallocated
    | ContainerAdopted
    | ContainerResized
    | ContainerStarted
    | ContainerPreempting
    | PreemptionObserved
    | ContainerSpared
    | ContainerStopping
    | ContainerPreempted
    | ContainerReleased
    | ContainerLost
    | ContainerCorrected
)
