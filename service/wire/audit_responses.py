"""Response bodies of the audit routes."""

from typing import Any, Literal

from msgspec import Struct

from ...events.units import Resources
from .requests import DryRun, ReasonInfo
from .responses import ApplicationInfo, ClusterInfo, ContainerInfo, NodeInfo, PublicEvent, QueueInfo


class StateReport(Struct, omit_defaults=True):
    """The requested parts of the state, just after the event at `position`."""

    position: int
    digest: str | None = None
    nodes: list[NodeInfo] | None = None
    queues: list[QueueInfo] | None = None
    applications: list[ApplicationInfo] | None = None
    containers: list[ContainerInfo] | None = None
    # `cluster` and `at` are set together. `at` is the time of the event.
    cluster: ClusterInfo | None = None
    at: str | None = None
    config: str | None = None
    # If there is a limit: the length of each list without it.
    totals: dict[str, int] | None = None


class ObjectChange(Struct):
    kind: Literal["node", "queue", "application", "container"]
    id: str
    change: Literal["added", "removed", "changed"]
    # The fields that differ. For a removed application or container, `after` has its outcome.
    before: dict[str, Any]
    after: dict[str, Any]


class StateDiff(Struct):
    base: int
    position: int
    items: list[ObjectChange]
    # The number of changes, including those beyond the limit.
    total: int


class ConfigChange(Struct):
    position: int
    at: str
    by: str
    # It came from `serve --config`.
    from_file: bool
    changes: list[str]
    # A unified diff against the previous queue file.
    diff: str


class GpuAllocationInfo(Struct):
    """A container, or a foreign allocation by its key, that held a GPU."""

    id: str
    application: str | None
    user: str | None
    # Its fraction of the device, up to 1.
    share: int | float
    # None for a foreign allocation that predates the period.
    since: str | None
    # None while the allocation is live.
    until: str | None


class ExplanationStep(Struct):
    position: int
    at: str
    # The type of the underlying event.
    type: str
    text: str


class AttemptInfo(Struct):
    """One container's timestamps, as of the point in time that is explained."""

    id: str
    attempt: int
    replaces: str | None
    resources: Resources
    master: bool
    requested_at: str
    state: str = "pending"
    node: str | None = None
    reserved_at: str | None = None
    allocated_at: str | None = None
    # The time of its eviction notice or stop command.
    warned_at: str | None = None
    ended_at: str | None = None
    by: str | None = None
    reason: str | None = None
    exit_code: int | None = None
    # Seconds from its start to its end, if its node measured them.
    runtime: float | None = None


class Explanation(Struct):
    id: str
    kind: Literal["container", "application"]
    state: str
    at: str
    summary: str
    # Its pending reason, even if it never started; or its preemptor; or else its current status.
    reason: ReasonInfo
    story: list[ExplanationStep]
    # The first 1,000 of each.
    attempts: list[AttemptInfo]
    events: list[PublicEvent]
    # The total numbers of `attempts` and of `events`.
    attempt_count: int = 0
    event_count: int = 0


class DryRunExplanation(Struct):
    at: str
    summary: str
    # The pending reason of the first request that would not start.
    reason: ReasonInfo | None
    lines: list[str]
    forecast: DryRun


class CompetitorUsage(Struct):
    """Another user's usage of a queue while the queried workload was pending."""

    queue: str
    user: str
    resource_seconds: dict[str, float]


class PreemptorInfo(Struct):
    """The containers that one preemptor evicted from the queried workload."""

    # Both are None for preemption that enforces a queue's maximum.
    queue: str | None
    user: str | None
    containers: int
    # The victims' usage up to their eviction.
    resource_seconds: dict[str, float]


class StarvationReport(Struct):
    """How long and why a queue or a user had pending containers during a period."""

    since: str
    until: str
    summary: str
    lines: list[str]
    # Seconds of the period with any pending container, and the part of those below the guarantee.
    waiting_seconds: float
    below_guarantee_seconds: float
    # Summed over containers, by pending reason code.
    container_seconds: dict[str, float]
    # The resource with the highest demand relative to the cluster's capacity.
    contested: str | None
    # Usage of the queue or user while it had pending containers, then that of others, largest
    # first.
    own_resource_seconds: dict[str, float]
    rivals: list[CompetitorUsage]
    takers: list[PreemptorInfo]
    config_changes: list[ConfigChange]


class WaitPercentiles(Struct):
    """Percentiles of the seconds from request to allocation."""

    p50: float
    p90: float
    p99: float
    max: float


class UsageRow(Struct):
    # A value for each name in `by`; None where there is no such group, tag or label.
    key: dict[str, str | None]
    # Such as 2026-05 or 2026-05-17, unless the report is a total.
    period: str | None
    resource_seconds: dict[str, int | float]
    # The part of `resource_seconds` that preempted attempts used.
    preempted_resource_seconds: dict[str, int | float]
    # The attempts that were allocated within the period, and their wait times.
    attempts: int
    waits: WaitPercentiles | None


class UsageReport(Struct):
    since: str
    until: str
    timezone: str
    items: list[UsageRow]
    next: str | None
    # Over all pages.
    total: UsageRow


class TimelineAnnotation(Struct):
    kind: Literal["restart", "config", "preemption"]
    # A bucket has at most one annotation per kind, for `count` events. The other fields describe
    # the first.
    at: str
    count: int
    position: int | None = None
    by: str | None = None


class ResourceTimeline(Struct):
    since: str
    until: str
    bucket_seconds: float
    # The start time of each bucket, and each resource's mean over the bucket.
    times: list[str]
    capacity: dict[str, list[float]]
    allocated: dict[str, list[float]]
    pending: dict[str, list[float]]
    marks: list[TimelineAnnotation]
