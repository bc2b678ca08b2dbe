"""Applications, their requests and their containers."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from ...events.event_types import ApplicationSubmitted, Outcome, ReleaseReason
from ...events.specs import LaunchSpec, SchedulingOptions
from ...events.units import Instant, Resources, to_microseconds
from ..resource_vector import ResourceRequirement, ResourceVector
from .nodes import Node
from .queues import Account, Queue

WaitingState = Literal["pending", "reserved"]
AllocatedState = Literal["allocated", "running", "preempting", "stopping"]
LiveState = Literal[WaitingState, AllocatedState]
ContainerState = Literal[LiveState, "preempted", "released", "lost"]
ApplicationState = Literal["pending", "running", Outcome]

WAITING_STATES = ("pending", "reserved")
ALLOCATED_STATES = ("allocated", "running", "preempting", "stopping")

get_serial = attrgetter("serial")


class PreviousAttempt(Struct, array_like=True, gc=False):
    """What the next attempt of a container inherits."""

    id: str
    resources: Resources
    options: SchedulingOptions
    master: bool
    launch: LaunchSpec | None
    ordering_serial: int
    ordering_time: Instant
    index: int
    size: int
    attempt: int
    retried: int
    failed_nodes: tuple[str, ...]


class Application(Struct, eq=False):
    id: str
    spec: ApplicationSubmitted
    queue: Queue
    # The submission order among all applications, from 1.
    sequence: int
    submitted_at: Instant
    renewed_at: Instant
    started_at: Instant | None = None
    ended_at: Instant | None = None
    # Set once it is stopping or has ended.
    outcome: Outcome | None = None
    # The number of containers that completed, and that failed without being retried.
    completed: int = 0
    unsuccessful: int = 0
    # The live containers by id.
    containers: "dict[str, Container]" = {}
    accounts: tuple[Account, ...] = ()
    # In a `fair-share` queue, the user's account, whose allocation accrues as decayed usage.
    usage_account: Account | None = None
    allocated: ResourceVector = 0
    reserved: ResourceVector = 0
    # `submitted_at` as the log stores it. It identifies the application, so no clock step moves it.
    logged_at: Instant = 0
    # Gang timeouts count from this time, if it is later than `requested_at`.
    gang_timeout_from: Instant = 0
    # By id, the completed members of gangs that may yet be retried as one.
    completed_members: dict[str, PreviousAttempt] | None = None

    @property
    def state(self) -> ApplicationState:
        if self.outcome and self.ended_at is not None:
            return self.outcome
        return "pending" if self.started_at is None else "running"

    def matches_search(self, text: str | None) -> bool:
        """Return whether the id or the name contains `text`, ignoring case."""
        return not text or text.casefold() in f"{self.id}\n{self.spec.name or ''}".casefold()

    @property
    def lease_deadline(self) -> Instant | None:
        return (
            None if self.spec.lease is None else self.renewed_at + to_microseconds(self.spec.lease)
        )


class EquivalenceClass(Struct, eq=False, gc=False):
    """Pending requests with the same scheduling inputs, which share one pending reason."""

    key: tuple[object, ...]
    request_count: int = 0
    pending_reason: str | None = None


class Request(Struct, eq=False):
    """A group of identical containers that were requested or adopted together."""

    application: Application
    requirement: ResourceRequirement
    options: SchedulingOptions
    master: bool
    launch: LaunchSpec | None
    # The serial of its first container, and that container's index in the first attempt.
    serial: int
    first_index: int
    requested_at: Instant
    # The serial and the timestamp by which it is ordered in its queue. Later attempts inherit them.
    ordering_serial: int
    ordering_time: Instant
    attempt: int = 1
    retried: int = 0
    replaces: str | None = None
    accounts: tuple[Account, ...] = ()
    # The number of containers that the first attempt requested.
    size: int = 1
    # None once no container is pending or reserved.
    equivalence_class: EquivalenceClass | None = None
    # The containers in serial order, while any is pending or reserved. No container before index
    # `cursor` is pending.
    members: "Sequence[Container]" = ()
    cursor: int = 0
    pending_count: int = 0
    reserved_count: int = 0
    # `requested_at` as the log stores it. It identifies the request, so no clock step moves it.
    logged_at: Instant = 0
    # The nodes on which earlier attempts failed.
    failed_nodes: tuple[str, ...] = ()

    @property
    def gang_deadline(self) -> Instant | None:
        """The time at which `gang_timeout` expires."""
        if self.options.gang_timeout is None:
            return None
        start = max(self.requested_at, self.application.gang_timeout_from)
        return start + to_microseconds(self.options.gang_timeout)

    def get_first_pending(self, count: int) -> "list[Container]":
        """Return up to `count` pending containers, in serial order."""
        members = self.members
        pending: list[Container] = []
        count = min(count, self.pending_count)
        while count and members[self.cursor].state != "pending":
            self.cursor += 1
        index = self.cursor
        while len(pending) < count:
            if members[index].state == "pending":
                pending.append(members[index])
            index += 1
        return pending

    def rewind_cursor(self, container: "Container") -> None:
        """Move `cursor` back to `container`, which is pending again."""
        self.cursor = min(self.cursor, bisect_left(self.members, container.serial, key=get_serial))


class Reservation(Struct, frozen=True, array_like=True, gc=False):
    """Headroom, and optionally resources on a node, set aside for a waiting container."""

    # The creation order among all reservations. The members of a gang share it.
    sequence: int
    created_at: Instant
    is_preemptor: bool


class EvictionNotice(Struct, frozen=True, array_like=True, gc=False):
    """A notice to terminate by `deadline`: a preemption if `reason` is None, otherwise a stop."""

    deadline: Instant
    # The preemptor or, on a stop, the member whose failure stops its gang.
    by: str | None = None
    reason: ReleaseReason | None = None
    # Microseconds from the event to `deadline`.
    grace_period: int = 0
    # The gang is retried, so the container is requested again when it ends.
    retry: bool = False


class TerminationStatus(Struct, frozen=True, gc=False):
    """When and how a container ended."""

    # The time at which it ended on its node, which may be earlier than the event.
    at: Instant
    reason: ReleaseReason | None = None
    exit_code: int | None = None
    message: str | None = None
    by: str | None = None
    # In microseconds, if the node measured it.
    runtime: int | None = None


class Container(Struct, eq=False):
    id: str
    request: Request
    # The creation order among all containers, from 1.
    serial: int
    state: ContainerState = "pending"
    # The node that it is or was allocated on, or that it has reserved.
    node: Node | None = None
    devices: tuple[int, ...] = ()
    allocated_at: Instant | None = None
    started_at: Instant | None = None
    reservation_count: int = 0
    reservation: Reservation | None = None
    eviction_notice: EvictionNotice | None = None
    # It is exempt from preemption until this time, because its node refused an eviction.
    exempt_until: Instant = 0
    # A `preemption.observed` event has named it as a victim or as the preemptor.
    is_preemption_observed: bool = False
    termination: TerminationStatus | None = None

    @property
    def index(self) -> int:
        """The index within its request, from 0. It is the same for every attempt."""
        return self.serial - self.request.serial + self.request.first_index

    def to_previous_attempt(self) -> PreviousAttempt:
        request = self.request
        return PreviousAttempt(
            id=self.id,
            resources=request.requirement.resources,
            options=request.options,
            master=request.master,
            launch=request.launch,
            ordering_serial=request.ordering_serial,
            ordering_time=request.ordering_time,
            index=self.index,
            size=request.size,
            attempt=request.attempt,
            retried=request.retried,
            failed_nodes=request.failed_nodes,
        )

    @property
    def runtime_deadline(self) -> Instant | None:
        """The time at which `max_runtime` expires."""
        limit = self.request.options.max_runtime
        if limit is None or self.allocated_at is None:
            return None
        return self.allocated_at + to_microseconds(limit)
