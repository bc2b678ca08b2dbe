"""Reducers for steps of the wall clock, which shift every timestamp in the state."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from ...events import event_types
from ...events.clock_steps import ClockStep
from ...events.units import SECOND, Instant
from ..resource_vector import unpack_vector
from ..state.fair_share_usage import DecayedUsage
from ..state.queues import Account, Partition, Queue
from ..state.workloads import Application, Container, Request
from ..summaries import shift_summary

if TYPE_CHECKING:
    from ..state.cluster import Cluster, IdempotencyEntry, Summary

# The wall clock has stepped when it differs from elapsed time by more than this.
STEP_THRESHOLD = 5 * SECOND

_MAX_OUTAGES = 8


class Outage(Struct, array_like=True):
    """Downtime between two service runs that only the wall clock measured, so it may be wrong."""

    # The position of the `service.started` event that ended the outage.
    position: int
    start: Instant
    end: Instant
    # The ids of the tokens with an expiry that existed before the outage.
    token_ids: list[str]
    # By `_iterate_usage` key: the fair-share usage at `start`, minus the steady-state value that it
    # converges to.
    usage_distances: dict[str, list[float]]

    @property
    def length(self) -> int:
        return self.end - self.start


class ClockState(Struct):
    """The part of the state that clock step detection reads."""

    # As of the last `service.started`.
    boot_id: str | None = None
    start_uptime: int = 0
    started_at: Instant = 0
    # The offset by which all timestamps were shifted at the last unmeasured outage, or 0.
    unmeasured_offset: int = 0
    # The last `_MAX_OUTAGES` unmeasured outages, oldest first.
    outages: list[Outage] = []
    last_step: ClockStep | None = None
    total_offset: int = 0


def apply_service_start(cluster: Cluster, event: event_types.ServiceStarted) -> None:
    """Record the host's boot id and uptime, and the preceding outage if it was unmeasured."""
    state = cluster.clock
    state.boot_id, state.start_uptime = event.boot_id, event.uptime or 0
    state.started_at = cluster.last_event_at
    if event.is_outage_measured or cluster.position == 1:
        return
    step = state.last_step
    state.unmeasured_offset = 0
    if step and step.position == cluster.position - 1:
        state.unmeasured_offset = 0 if step.since else step.offset
    elif cluster.last_event_at - cluster.previous_event_at > STEP_THRESHOLD:
        state.outages = [*state.outages, _create_outage(cluster)][-_MAX_OUTAGES:]


def _create_outage(cluster: Cluster) -> Outage:
    start, distances = cluster.previous_event_at, {}
    allocated = {
        (account.queue, account.name): account.allocated
        for account in _iterate_usage_accounts(cluster)
    }
    for key, queue, name, usage in _iterate_usage(cluster):
        vector, halflife = allocated.get((queue, name), 0), queue.policy.usage_halflife
        values = usage.compute_at(start, vector, halflife)
        rates = unpack_vector(vector) + [0] * len(values)
        distances[key] = [
            value - rate * halflife / math.log(2)
            for value, rate in zip(values, rates, strict=False)
        ]
    token_ids = [token.id for token in cluster.tokens.values() if token.expires is not None]
    return Outage(cluster.position, start, cluster.last_event_at, token_ids, distances)


def _iterate_usage_accounts(cluster: Cluster) -> Iterator[Account]:
    return (a.usage_account for a in cluster.applications.values() if a.usage_account)


def _iterate_usage(cluster: Cluster) -> Iterator[tuple[str, Queue, str, DecayedUsage]]:
    for partition in cluster.partitions.values():
        for queue in partition.queues.values():
            for name, usage in queue.usage.items():
                yield f"{partition.name}/{queue.path}/{name}", queue, name, usage


def apply_clock_step(cluster: Cluster, event: event_types.ClockStepped) -> None:
    last_step = cluster.clock.last_step
    # `correct_past_state` may already have applied this step to a point-in-time state.
    if last_step is None or last_step.position < cluster.position:
        _shift_state(cluster, ClockStep.from_event(cluster.position, event))


def correct_past_state(cluster: Cluster, later_steps: Sequence[ClockStep]) -> None:
    """Apply the steps after `cluster.position`. Only corrected records may be applied after it."""
    for step in later_steps:
        if step.since <= cluster.position:
            cluster.last_event_at += step.offset
            _shift_state(cluster, step)
        cluster.clock.last_step = step


def _shift_state(cluster: Cluster, step: ClockStep) -> None:
    """Shift every timestamp and deadline in `cluster` by `step`."""
    state = cluster.clock
    outage = next(
        (
            recorded_outage
            for recorded_outage in state.outages
            if recorded_outage.position == step.since
        ),
        None,
    )
    # A deadline that was set before the outage may lie within it.
    deadline_step = replace(step, outage_start=outage.end - 1) if outage else step
    if outage:
        _correct_usage_decay(cluster, outage, step.offset)
    _shift_tokens(cluster, step.offset, set(outage.token_ids if outage else ()))
    for partition in cluster.partitions.values():
        _shift_partition(partition, step, deadline_step)
    _shift_workloads(cluster, step, deadline_step)
    cluster.paused_at = step.shift_optional(cluster.paused_at)
    cluster.lost_workloads.shift_instants(step)
    for recorded_outage in state.outages:
        recorded_outage.start, recorded_outage.end = (
            step.shift_instant(recorded_outage.start),
            step.shift_instant(recorded_outage.end),
        )
    state.outages = [
        recorded_outage for recorded_outage in state.outages if recorded_outage.length > 0
    ]
    state.started_at += step.offset
    state.total_offset += step.offset
    state.last_step, state.unmeasured_offset = step, 0


def _correct_usage_decay(cluster: Cluster, outage: Outage, offset: int) -> None:
    """Replace the decay during `outage` with that of its corrected length. Decay is linear."""
    for key, queue, _, usage in _iterate_usage(cluster):
        if usage.updated_at < outage.end or key not in outage.usage_distances:
            continue
        rate = math.log(2) / queue.policy.usage_halflife / SECOND
        elapsed = usage.updated_at - outage.start
        factor = math.exp(-rate * (elapsed + offset)) - math.exp(-rate * elapsed)
        for index, distance in enumerate(outage.usage_distances[key][: len(usage.values)]):
            usage.values[index] = max(0.0, usage.values[index] + distance * factor)


def _shift_tokens(cluster: Cluster, offset: int, unaffected_ids: set[str]) -> None:
    for key, token in cluster.tokens.items():
        if not (token.expires is None or token.is_expiry_absolute or token.id in unaffected_ids):
            cluster.tokens[key] = replace(token, expires=token.expires + offset)


def _shift_partition(partition: Partition, step: ClockStep, deadline_step: ClockStep) -> None:
    partition.preempted_at = step.shift_optional(partition.preempted_at)
    second, count = partition.reservation_rate_window
    if count:
        partition.reservation_rate_window = (step.shift_instant(second * SECOND) // SECOND, count)
    for queue in partition.queues.values():
        queue.idle_since = queue.idle_since and step.shift_instant(queue.idle_since)
        queue.quota_preemption_at = deadline_step.shift_optional(queue.quota_preemption_at)
        for usage in queue.usage.values():
            usage.updated_at = step.shift_instant(usage.updated_at)


def _shift_workloads(cluster: Cluster, step: ClockStep, deadline_step: ClockStep) -> None:
    applications = set(cluster.applications.values())
    containers = list(cluster.containers.values())
    for key, finished in cluster.finished.items():
        if isinstance(finished, Application):
            applications.add(finished)
        elif isinstance(finished, Container):
            containers.append(finished)
        else:
            cluster.finished[key] = shift_finished(finished, step)
    for container in containers:
        _shift_container(container, step, deadline_step)
    for request in {container.request for container in containers}:
        _shift_request(request, step)
    for application in applications:
        _shift_application(application, step)


def shift_finished(
    finished: Summary | IdempotencyEntry, step: ClockStep
) -> Summary | IdempotencyEntry:
    """Return a summary or an idempotency entry with its timestamps shifted by `step`."""
    if isinstance(finished, tuple):
        return finished[0] + step.offset, finished[1]
    return shift_summary(finished, step)


def _shift_application(application: Application, step: ClockStep) -> None:
    application.submitted_at = step.shift_instant(application.submitted_at)
    application.renewed_at = step.shift_instant(application.renewed_at)
    application.started_at = step.shift_optional(application.started_at)
    application.ended_at = step.shift_optional(application.ended_at)
    if application.gang_timeout_from:
        application.gang_timeout_from = step.shift_instant(application.gang_timeout_from)
    for member in (application.completed_members or {}).values():
        member.ordering_time = step.shift_instant(member.ordering_time)


def _shift_request(request: Request, step: ClockStep) -> None:
    request.requested_at = step.shift_instant(request.requested_at)
    request.ordering_time = step.shift_instant(request.ordering_time)


def _shift_container(container: Container, step: ClockStep, deadline_step: ClockStep) -> None:
    container.allocated_at = step.shift_optional(container.allocated_at)
    container.started_at = step.shift_optional(container.started_at)
    if container.exempt_until:
        container.exempt_until = deadline_step.shift_instant(container.exempt_until)
    if reservation := container.reservation:
        container.reservation = replace(
            reservation, created_at=step.shift_instant(reservation.created_at)
        )
    if notice := container.eviction_notice:
        container.eviction_notice = replace(
            notice, deadline=deadline_step.shift_instant(notice.deadline)
        )
    if termination := container.termination:
        container.termination = replace(termination, at=step.shift_instant(termination.at))
