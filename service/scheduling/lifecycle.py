"""Ends containers, and emits what follows: another attempt, or the end of the application."""

from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from ...events import event_types
from ...events.event_types import Outcome, ReleaseReason
from ...events.records import Cause
from ...events.units import to_microseconds
from ...projections.state.nodes import Node
from ...projections.state.workloads import (
    WAITING_STATES,
    Application,
    Container,
    PreviousAttempt,
    get_serial,
)
from .event_emitter import EventEmitter, create_rule_cause
from .ids import get_next_container_id

_REQUEUE = create_rule_cause("requeue")
_RETRY = create_rule_cause("retry")
_GANG_RETRY = create_rule_cause("gang-retry")
_MEMBER_FAILED = create_rule_cause("member-failed")
_MASTER_ENDED = create_rule_cause("master-ended")
_LAST_CONTAINER = create_rule_cause("last-container")

# A retry remembers this many of the nodes on which it failed.
_MAX_FAILED_NODES = 16

# The first three fields of a batch event: application, containers and nodes.
BatchFields = tuple[str, list[str], list[str]]


class Measurement(NamedTuple):
    """Microseconds on a node's clock: how long a container ran, and how long ago it ended."""

    runtime: int
    delay: int


# By container id.
Measurements = Mapping[str, Measurement]
_UNMEASURED: Measurements = MappingProxyType({})


class GangFailure(NamedTuple):
    """The member whose failure stops its gang, and whether the gang is retried."""

    member: str
    retry: bool


def split_batches(containers: Iterable[Container]) -> Iterator[tuple[list[Container], BatchFields]]:
    """Split containers into batches: one application each, all with a node or all without."""
    groups: dict[tuple[str, bool], list[Container]] = {}
    for container in containers:
        key = (container.request.application.id, container.node is None)
        groups.setdefault(key, []).append(container)
    for (application, _), batch in groups.items():
        yield batch, (application, [c.id for c in batch], [c.node.id for c in batch if c.node])


def _emit_endings(
    emitter: EventEmitter,
    event_type: type[
        event_types.ContainerReleased | event_types.ContainerPreempted | event_types.ContainerLost
    ],
    containers: list[Container],
    cause: Cause,
    measurements: Measurements,
    **details: Any,
) -> None:
    """Emit the events that end `containers`. Measured and unmeasured ones are separate batches."""
    if measurements:
        measured = [c for c in containers if c.id in measurements]
        containers = [c for c in containers if c.id not in measurements]
        for batch, fields in split_batches(measured):
            runtimes, delays = map(list, zip(*(measurements[c.id] for c in batch), strict=True))
            emitter.emit(event_type(*fields, runtimes=runtimes, delays=delays, **details), cause)
    for _, fields in split_batches(containers):
        emitter.emit(event_type(*fields, **details), cause)


def unreserve_containers(
    emitter: EventEmitter, containers: Iterable[Container], cause: Cause, by: str | None = None
) -> None:
    for _, fields in split_batches(containers):
        emitter.emit(event_types.ContainerUnreserved(*fields, by=by), cause)


def request_containers(
    emitter: EventEmitter, event: event_types.ContainerRequested, cause: Cause
) -> None:
    """Emit `event`, first cancelling the reservation of the gang that it extends."""
    if gang := event.terms.gang:
        # A reservation covers a whole gang, so a gang that grows must reserve again.
        application = emitter.cluster.applications[event.application]
        if application.reserved:
            unreserve_containers(
                emitter, [c for c in get_gang_members(application, gang) if c.reservation], cause
            )
    emitter.emit(event, cause)


def get_gang_members(application: Application, gang: str | None) -> list[Container]:
    """Return the live members of a gang."""
    return [c for c in application.containers.values() if c.request.options.gang == gang]


def release_containers(
    emitter: EventEmitter,
    containers: list[Container],
    cause: Cause,
    reason: ReleaseReason,
    exit_code: int | None = None,
    message: str | None = None,
    measurements: Measurements = _UNMEASURED,
    gang_failure: GangFailure | None = None,
) -> None:
    """Release containers. `gang_failure` is for members that get no `container.stopping` first."""
    by_failed_member = {gang_failure and gang_failure.member: containers}
    if reason == "cancelled" and not gang_failure:
        by_failed_member = _group_by_notice(containers, "stopping")
    for member, group in by_failed_member.items():
        details = {"reason": reason, "exit_code": exit_code, "message": message, "by": member}
        _emit_endings(emitter, event_types.ContainerReleased, group, cause, measurements, **details)
    _handle_ended_containers(
        emitter, containers, retry=reason == "failed", gang_failure=gang_failure
    )


def preempt_containers(
    emitter: EventEmitter,
    containers: list[Container],
    cause: Cause,
    exit_code: int | None = None,
    measurements: Measurements = _UNMEASURED,
) -> None:
    for preemptor, victims in _group_by_notice(containers, "preempting").items():
        details = {"by": preemptor, "exit_code": exit_code}
        _emit_endings(
            emitter, event_types.ContainerPreempted, victims, cause, measurements, **details
        )
    _handle_ended_containers(emitter, containers, requeue=True)


def _group_by_notice(containers: list[Container], state: str) -> dict[str | None, list[Container]]:
    """Group containers by the `by` of their notice, which counts only for those in `state`."""
    groups: dict[str | None, list[Container]] = {}
    for container in containers:
        notice = container.eviction_notice if container.state == state else None
        groups.setdefault(notice and notice.by, []).append(container)
    return groups


def lose_containers(
    emitter: EventEmitter,
    containers: list[Container],
    cause: Cause,
    message: str,
    *,
    requeue: bool,
    measurements: Measurements = _UNMEASURED,
) -> None:
    """Record containers as lost.

    Without `requeue` only their `retries` repeats them, as they may have had effects or still run.
    """
    _emit_endings(
        emitter, event_types.ContainerLost, containers, cause, measurements, message=message
    )
    _handle_ended_containers(emitter, containers, requeue=requeue, retry=True)


def evacuate_node(
    emitter: EventEmitter, node: Node, cause: Cause, message: str, *, requeue: bool
) -> None:
    """Record a node's containers as lost, and remove its foreign allocations."""
    lose_containers(
        emitter, sorted(node.containers.values(), key=get_serial), cause, message, requeue=requeue
    )
    for key in list(node.foreign):
        emitter.emit(event_types.ForeignRemoved(node.id, key), cause)


def stop_containers(
    emitter: EventEmitter,
    containers: Iterable[Container],
    cause: Cause,
    reason: ReleaseReason,
    message: str | None = None,
    gang_failure: GangFailure | None = None,
) -> None:
    """Release containers at once or, on a node that confirms, order the node to stop them."""
    immediate: list[Container] = []
    ordered: list[Container] = []
    for container in containers:
        if container.state in WAITING_STATES or not (
            container.node and container.node.spec.confirms
        ):
            immediate.append(container)
        elif _needs_stop_order(container, reason, gang_failure):
            ordered.append(container)
    by, retry = gang_failure or (None, False)
    for batch, fields in split_batches(ordered):
        deadline = emitter.now + to_microseconds(
            batch[0].request.application.queue.policy.preemption_grace
        )
        event = event_types.ContainerStopping(
            *fields, reason=reason, deadline=deadline, by=by, retry=retry
        )
        emitter.emit(event, cause)
    if immediate:
        release_containers(
            emitter, immediate, cause, reason, message=message, gang_failure=gang_failure
        )


def _needs_stop_order(
    container: Container, reason: ReleaseReason, gang_failure: GangFailure | None
) -> bool:
    notice = container.eviction_notice
    if notice is None or container.state != "stopping":
        return True
    # A second order cancels the retry that the first one announced, or overrides the backstop.
    cancels_retry = notice.retry and not gang_failure
    return cancels_retry or bool(
        container.request.launch and notice.reason == "expired" and reason != "expired"
    )


def end_application(
    emitter: EventEmitter,
    application: Application,
    outcome: Outcome,
    cause: Cause,
    reason: ReleaseReason = "cancelled",
) -> None:
    """Set an application's outcome and stop its containers, unless it has an outcome already."""
    if application.outcome:
        return
    if application.containers:
        emitter.emit(event_types.ApplicationStopping(application.id, outcome), cause)
        stop_containers(emitter, list(application.containers.values()), cause, reason)
    else:
        emitter.emit(event_types.ApplicationEnded(application.id, outcome), cause)


def _handle_ended_containers(
    emitter: EventEmitter,
    ended: list[Container],
    *,
    requeue: bool = False,
    retry: bool = False,
    gang_failure: GangFailure | None = None,
) -> None:
    """Request the next attempts of `ended`, stop the gangs that they fail, and end applications.

    `requeue` allows an attempt that uses no retry, and `retry` one that does.
    """
    failed_gangs = _find_failed_gangs(ended, requeue=requeue) if retry else {}
    masters: dict[Application, Container | None] = {}
    for container in ended:
        request, notice = container.request, container.eviction_notice
        application = request.application
        master = masters.setdefault(application, None)
        is_active = not _is_cancelled(container)
        failure = gang_failure
        if failed_gangs and is_active and (application, request.options.gang) in failed_gangs:
            failure, _ = failed_gangs[application, request.options.gang]
        if not application.outcome and ((failure and failure.retry) or (notice and notice.retry)):
            _request_again(emitter, container, _GANG_RETRY)
        elif is_active and not failure and requeue and _may_requeue(container):
            _request_again(emitter, container, _REQUEUE)
        elif is_active and not failure and retry and request.retried < request.options.retries:
            _request_again(emitter, container, _RETRY)
        elif request.master and application.spec.ends_with_master:
            masters[application] = master or container
    for application, master in masters.items():
        if master and master.termination:
            outcome = (
                "failed" if master.termination.by else get_master_outcome(master.termination.reason)
            )
            end_application(emitter, application, outcome, _MASTER_ENDED)
    for (application, gang), (failure, peers) in failed_gangs.items():
        if not application.outcome:
            _stop_gang(emitter, application, gang, peers, failure)
    for application in masters:
        end_if_empty(emitter, application)


def _may_requeue(container: Container) -> bool:
    # `requeue: false` forbids a second run, which this is not if the first never began.
    never_ran = (
        container.state == "lost" and container.termination and container.termination.runtime == 0
    )
    return container.request.options.requeue or bool(never_ran and container.request.launch)


def is_time_limit_order(container: Container) -> bool:
    """Return whether a command's only stop order is the service's backstop for `max_runtime`.

    Its node has the last word on that limit: after an outage it may have ended long before.
    """
    notice, request = container.eviction_notice, container.request
    is_expiry = notice and notice.reason == "expired" and not request.application.outcome
    return bool(is_expiry and request.launch)


def _is_cancelled(container: Container) -> bool:
    """Return whether an order rules out another attempt of a container that has ended."""
    has_order = (
        container.eviction_notice
        and container.eviction_notice.reason
        and not is_time_limit_order(container)
    )
    return bool(container.request.application.outcome or has_order)


def _find_failed_gangs(
    ended: list[Container], *, requeue: bool
) -> dict[tuple[Application, str | None], tuple[GangFailure, list[Container]]]:
    """Return the `stop_gang` gangs that these failures stop, each with its other live members."""
    failed_members: dict[tuple[Application, str | None], list[Container]] = {}
    for container in ended:
        options, application = container.request.options, container.request.application
        if options.on_member_failure == "stop_gang" and not _is_cancelled(container):
            failed_members.setdefault((application, options.gang), []).append(container)
    failed_gangs = {}
    for (application, gang), members in failed_members.items():
        peers = get_gang_members(application, gang)
        completed = _get_completed_members(application, gang)
        if requeue and not completed and all(peer.state in WAITING_STATES for peer in peers):
            # No member is left with a stale list of hosts, so requeueing these is enough.
            continue
        attempts = (*completed, *(c.request for c in (*members, *peers)))
        retry = all(attempt.retried < attempt.options.retries for attempt in attempts)
        failed_gangs[application, gang] = GangFailure(members[0].id, retry), peers
    return failed_gangs


def _get_completed_members(application: Application, gang: str | None) -> list[PreviousAttempt]:
    members = application.completed_members or {}
    return [member for member in members.values() if member.options.gang == gang]


def _stop_gang(
    emitter: EventEmitter,
    application: Application,
    gang: str | None,
    peers: list[Container],
    failure: GangFailure,
) -> None:
    """Stop the live `peers` of a failed member. For a retry, request the completed ones again."""
    if failure.retry:
        for member in _get_completed_members(application, gang):
            request_attempt(emitter, application, member, _GANG_RETRY, retried=member.retried + 1)
        # A member that still waits starts with the next attempt.
        peers = [peer for peer in peers if peer.state not in WAITING_STATES]
    message = f"member {failure.member} of its gang failed"
    stop_containers(emitter, peers, _MEMBER_FAILED, "cancelled", message, failure)


def end_if_empty(emitter: EventEmitter, application: Application) -> None:
    """End an application that has no container left, unless it is kept open."""
    is_over = application.outcome or not application.spec.keep_open
    if is_over and not application.containers and application.ended_at is None:
        outcome = application.outcome or get_outcome_by_count(
            application.completed, application.unsuccessful
        )
        emitter.emit(event_types.ApplicationEnded(application.id, outcome), _LAST_CONTAINER)


def _request_again(emitter: EventEmitter, container: Container, cause: Cause) -> None:
    previous, node, ending = container.to_previous_attempt(), container.node, container.termination
    is_retry = cause is not _REQUEUE
    if is_retry and node and ending and ending.reason in ("failed", None):
        others = (name for name in previous.failed_nodes if name != node.id)
        previous.failed_nodes = (*others, node.id)[-_MAX_FAILED_NODES:]
    application = container.request.application
    request_attempt(emitter, application, previous, cause, retried=previous.retried + is_retry)


def request_attempt(
    emitter: EventEmitter,
    application: Application,
    previous: PreviousAttempt,
    cause: Cause,
    *,
    retried: int,
    id: str | None = None,
    attempt: int | None = None,
) -> None:
    """Request the attempt that replaces `previous`: by default the next, under a generated id."""
    event = event_types.ContainerRequested(
        application.id,
        [id or get_next_container_id(emitter.cluster)],
        previous.resources,
        previous.master,
        previous.options,
        previous.launch,
        attempt=attempt or previous.attempt + 1,
        retried=retried,
        replaces=previous.id,
        failed_nodes=previous.failed_nodes,
    )
    request_containers(emitter, event, cause)


def get_master_outcome(reason: ReleaseReason | None) -> Outcome:
    """Return the outcome of an application whose master was released for `reason`."""
    if reason == "completed":
        return "succeeded"
    return "cancelled" if reason == "cancelled" else "failed"


def get_outcome_by_count(completed: int, unsuccessful: int) -> Outcome:
    if unsuccessful:
        return "failed"
    return "succeeded" if completed else "cancelled"
