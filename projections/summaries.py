"""Flat, immutable summaries of containers and applications, shared by live state and history."""

from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ..events.clock_steps import ClockStep
from ..events.event_types import ApplicationSubmitted, ReleaseReason
from ..events.specs import LaunchSpec, SchedulingOptions
from ..events.units import Instant, Resources
from .state.workloads import (
    Application,
    ApplicationState,
    Container,
    ContainerState,
    TerminationStatus,
)

_NO_TERMINATION = TerminationStatus(0)


class ContainerSummary(Struct, frozen=True, array_like=True, gc=False):
    id: str
    application: str
    partition: str
    queue: str
    user: str
    state: ContainerState
    node: str | None
    resources: Resources
    master: bool
    devices: tuple[int, ...]
    options: SchedulingOptions
    # For its owner and admins only.
    launch: LaunchSpec | None
    serial: int
    index: int
    attempt: int
    replaces: str | None
    reservation_count: int
    requested_at: Instant
    allocated_at: Instant | None
    started_at: Instant | None
    ended_at: Instant | None
    # The deadline of the current eviction notice, if any.
    deadline: Instant | None
    # The id of its preemptor, or of the gang member whose failure stopped it.
    by: str | None
    reason: ReleaseReason | None
    exit_code: int | None
    message: str | None
    # Microseconds from its start to its end, if its node measured them.
    runtime: int | None = None
    # A `container.corrected` event has replaced the end that was first recorded.
    is_corrected: bool = False
    # The retries used before this attempt.
    retried: int = 0


class ApplicationSummary(Struct, frozen=True, array_like=True, gc=False):
    id: str
    spec: ApplicationSubmitted
    # The current or final queue. `spec.queue` is the queue at submission.
    queue: str
    state: ApplicationState
    sequence: int
    submitted_at: Instant
    started_at: Instant | None
    ended_at: Instant | None
    # The number of containers that completed, and that failed without being retried.
    completed: int = 0
    unsuccessful: int = 0


SummaryT = TypeVar("SummaryT", bound=ContainerSummary | ApplicationSummary)


def summarize_container(container: Container) -> ContainerSummary:
    request, termination = container.request, container.termination or _NO_TERMINATION
    application = request.application
    notice = None if container.termination else container.eviction_notice
    return ContainerSummary(
        id=container.id,
        application=application.id,
        partition=application.spec.partition,
        queue=application.queue.path,
        user=application.spec.user,
        state=container.state,
        node=container.node and container.node.id,
        resources=request.requirement.resources,
        master=request.master,
        devices=container.devices,
        options=request.options,
        launch=request.launch,
        serial=container.serial,
        index=container.index,
        attempt=request.attempt,
        replaces=request.replaces,
        reservation_count=container.reservation_count,
        requested_at=request.requested_at,
        allocated_at=container.allocated_at,
        started_at=container.started_at,
        ended_at=termination.at if container.termination else None,
        deadline=notice and notice.deadline,
        by=notice.by if notice else termination.by,
        reason=notice.reason if notice else termination.reason,
        exit_code=termination.exit_code,
        message=termination.message,
        runtime=termination.runtime,
        retried=request.retried,
    )


def summarize_application(application: Application) -> ApplicationSummary:
    return ApplicationSummary(
        id=application.id,
        spec=application.spec,
        queue=application.queue.path,
        state=application.state,
        sequence=application.sequence,
        submitted_at=application.submitted_at,
        started_at=application.started_at,
        ended_at=application.ended_at,
        completed=application.completed,
        unsuccessful=application.unsuccessful,
    )


def shift_summary(summary: SummaryT, step: ClockStep) -> SummaryT:
    """Return `summary`, of a finished workload, with its timestamps shifted by `step`."""
    started_at, ended_at = map(step.shift_optional, (summary.started_at, summary.ended_at))
    if isinstance(summary, ApplicationSummary):
        submitted_at = step.shift_instant(summary.submitted_at)
        return replace(summary, submitted_at=submitted_at, started_at=started_at, ended_at=ended_at)
    shifted = replace(
        summary,
        requested_at=step.shift_instant(summary.requested_at),
        allocated_at=step.shift_optional(summary.allocated_at),
        started_at=started_at,
        ended_at=ended_at,
    )
    if summary.runtime is None or ended_at is None:
        return shifted
    return set_measured_times(shifted, ended_at, summary.runtime)


def set_measured_times(summary: SummaryT, ended_at: Instant, runtime: int) -> SummaryT:
    """Return a container's summary with the start and the end that its node measured."""
    assert isinstance(summary, ContainerSummary)
    start, allocated_at = ended_at - runtime, summary.allocated_at
    return replace(
        summary,
        allocated_at=None if allocated_at is None else min(allocated_at, start),
        started_at=start if runtime else summary.started_at,
        ended_at=ended_at,
        runtime=runtime,
    )
