"""Recomputes the inputs of a scheduling decision by running the scheduler on the prior state."""

from ....events import event_types
from ....events.pending_reason import PendingReason
from ....events.units import Instant, format_rfc3339, to_microseconds
from ....projections.resource_vector import apply_mask
from ....projections.state.workloads import WAITING_STATES, Container, Request
from ...engine.reason_formatting import describe_container
from ...scheduling.pending.ordering_policy import get_effective_priority
from ...scheduling.pending.scheduling_unit import SchedulingUnit
from ...scheduling.preemption.eligibility import ProjectedUsage, find_scopes
from ...scheduling.preemption.victims import Victim, group_victims
from ...scheduling.scheduler import Scheduler
from ...wire.requests import ReasonInfo
from ..formatting import (
    NOT_YET_EVALUATED,
    format_count,
    format_duration,
    format_names,
    format_selected_resources,
    format_timestamp,
)

_MAX_EQUIVALENCE_CLASSES = 3
_INSUFFICIENT_RESOURCE_CODES = (PendingReason.NO_ROOM, PendingReason.GANG_INCOMPLETE)
# For each element of a victim's sort key: the message if that element decided the order.
_VICTIM_ORDER_MESSAGES = (
    "{other} is {tier}",
    "it had a lower priority than {other}",
    "its application was newer than that of {other}",
    "it had a lower priority than {other}",
    "it was allocated later than {other}",
    "it was requested later than {other}",
)
_PROTECTION_TIER_NAMES = (
    "preemptible",
    "marked not preemptible",
    "a master, and masters are preempted last",
)


def compute_pending_reasons(scheduler: Scheduler, id: str) -> dict[str, ReasonInfo]:
    """Return pending reasons by container id, for the container or application `id`.

    For an application, one container represents each of its first few equivalence classes.
    """
    cluster = scheduler.emitter.cluster
    application = cluster.applications.get(id)
    containers = application.containers.values() if application else [cluster.containers.get(id)]
    representatives: dict[object, Container] = {}
    for container in containers:
        if container and container.state in WAITING_STATES:
            representatives.setdefault(container.request.equivalence_class, container)
            if len(representatives) == _MAX_EQUIVALENCE_CLASSES:
                break
    return {
        container.id: _compute_pending_reason(scheduler, container)
        for container in representatives.values()
    }


def _compute_pending_reason(scheduler: Scheduler, container: Container) -> ReasonInfo:
    """Return the scheduler's pending reason, plus the reservation's owner and expected times."""
    reason, now = describe_container(scheduler, container), scheduler.emitter.now
    if reason is None:
        return ReasonInfo(
            NOT_YET_EVALUATED, "nothing blocks it, and the scheduler is about to evaluate it"
        )
    summary, details = reason.summary, dict(reason.figures)
    if reserving_container := scheduler.emitter.cluster.containers.get(
        str(details.get("reserved_by"))
    ):
        spec = reserving_container.request.application.spec
        description = (
            f"reserved for {reserving_container.id} ({spec.user}'s application {spec.application})"
        )
        summary = summary.replace(f"reserved for {reserving_container.id}", description)
    index = scheduler.get_partition_index(container.request.application.spec.partition)
    unit = index.get_unit(container)
    if (expected_start := _estimate_start_time(unit)) > now:
        remaining = format_duration(expected_start - now)
        summary += f", and should start by {format_timestamp(expected_start)}, in {remaining}"
        details["due"] = format_rfc3339(expected_start)
    if (
        reason.code in _INSUFFICIENT_RESOURCE_CODES
        and (eligible_at := _compute_preemption_time(unit, container.request)) > now
    ):
        summary += (
            f"; it is within a guarantee, so it may preempt in {format_duration(eligible_at - now)}"
        )
        details["may_preempt_at"] = format_rfc3339(eligible_at)
    return ReasonInfo(reason.code, summary, reason.never, details)


def _estimate_start_time(unit: SchedulingUnit) -> Instant:
    """Return when the resources reserved for `unit` should be free, or 0 if that is unknown."""
    if not unit.is_preemptor:
        return max(
            (scheduler_node.shadow_time or 0 for scheduler_node in unit.reserved_nodes), default=0
        )
    containers = (
        item
        for scheduler_node in unit.reserved_nodes
        for item in scheduler_node.node.containers.values()
    )
    return max(
        (item.eviction_notice.deadline for item in containers if item.eviction_notice), default=0
    )


def _compute_preemption_time(unit: SchedulingUnit, request: Request) -> Instant:
    """Return the time at which `request` becomes eligible to preempt, or 0 if it cannot."""
    leaf, options = request.application.queue, request.options
    can_preempt = (
        leaf.partition.config.preemption and options.preempts and not options.is_privileged_pin
    )
    if not can_preempt or leaf.policy.preemption_observe:
        return 0
    scopes = find_scopes(leaf, unit.requirement, get_effective_priority(request), ProjectedUsage())
    return request.ordering_time + to_microseconds(leaf.policy.preemption_delay) if scopes else 0


def describe_node_choice(scheduler: Scheduler, id: str, node: str) -> str:
    """Describe the candidate nodes for container `id`, and the free resources of `node`."""
    cluster = scheduler.emitter.cluster
    request = cluster.containers[id].request
    index = scheduler.get_partition_index(request.application.spec.partition).nodes
    matching_nodes = index.get_fit_cache(request).candidate_set.nodes
    feasible_nodes = [
        scheduler_node
        for scheduler_node in matching_nodes
        if scheduler_node.is_schedulable and scheduler_node.fits_request(request)
    ]
    reserved_count = sum(
        any(other != id for other in scheduler_node.node.reserved_containers)
        for scheduler_node in feasible_nodes
    )
    counts = f"{len(feasible_nodes):,} had enough free resources"
    if len(matching_nodes) < len(index.by_id):
        counts = f"{len(matching_nodes):,} matched and {counts}"
    if reserved_count:
        counts += f" ({reserved_count:,} of them reserved for other work)"
    selected_node = cluster.nodes[node]
    free, requested = (
        cluster.resource_registry.to_resources(selected_node.available),
        request.requirement.resources,
    )
    free_text = format_selected_resources(free, requested)
    capacity_text = format_selected_resources(selected_node.spec.capacity, requested)
    availability = f"{free_text} free of {capacity_text}"
    text = f"Of {format_count(len(index.by_id), 'node')}, {counts}; {node} had {availability}."
    if avoided_nodes := [name for name in request.failed_nodes if name != node]:
        text += f" It avoided {format_names(avoided_nodes, 'node')}, where it had failed."
    return text


def describe_victim_choice(
    scheduler: Scheduler, id: str, event: event_types.VictimSelectionEvent
) -> str:
    """Describe the rank of container `id` among its queue's victim candidates, if it is one."""
    cluster = scheduler.emitter.cluster
    container = cluster.containers[id]
    leaf, resource_mask = (
        container.request.application.queue,
        cluster.resource_registry.get_mask(event.lacking),
    )
    victims = (
        victim
        for application in cluster.applications.values()
        if application.queue is leaf
        for victim in group_victims(application.containers.values(), scheduler.emitter.now)
        if apply_mask(victim.vector, resource_mask)
    )
    ranked = sorted(victims, key=lambda victim: victim.sort_key)
    rank = next((i for i, victim in enumerate(ranked) if container in victim.containers), None)
    if rank is None:
        return ""
    if len(ranked) == 1:
        return f"{id} was the only victim candidate in {leaf.path}."
    prefix = f"Of {len(ranked):,} victim candidates in {leaf.path}, {id} ranked"
    if rank:
        earlier_candidates = "the one before it" if rank == 1 else f"the {rank:,} before it"
        return (
            f"{prefix} number {rank + 1:,}: "
            f"evicting {earlier_candidates} first would not have freed the required resources."
        )
    return f"{prefix} first: {_describe_victim_order(ranked[0], ranked[1])}."


def _describe_victim_order(first: Victim, second: Victim) -> str:
    """Describe the first element of the sort key that orders `first` before `second`."""
    differing_indexes = (i for i, value in enumerate(first.sort_key) if value != second.sort_key[i])
    template = _VICTIM_ORDER_MESSAGES[next(differing_indexes)]
    return template.format(
        other=second.containers[0].id, tier=_PROTECTION_TIER_NAMES[second.protection_tier]
    )
