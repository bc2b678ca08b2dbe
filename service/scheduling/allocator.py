"""The feasibility check and placement of a scheduling unit.

Scheduling passes, explanations and dry runs all use `find_blocker`, so they always agree.
"""

from msgspec import Struct

from ...events.pending_reason import PendingReason
from ...events.units import Instant
from ...projections.resource_vector import has_capacity
from ...projections.state.workloads import Container, Request
from .nodes.candidate_set import FitCache, Placement
from .nodes.gang_placer import select_gang_placer
from .nodes.total_wait_queue import compute_total_bound, get_total_wait_queue
from .nodes.trial_allocation import TrialAllocation
from .nodes.wake_event import WakeEvent
from .pending.ordering_policy import get_ordering_policy
from .pending.partition_index import PartitionIndex
from .pending.quota_tracker import QuotaTracker
from .pending.scheduling_queue import SchedulingQueue
from .pending.scheduling_unit import SchedulingUnit
from .wait_queue import WaitQueue

_MAX_BATCH_SIZE = 1000
# With competitors, one batch takes at most 1/N of its candidate set, which bounds unfairness.
_MAX_BATCH_DIVISOR = 400
# A batch may always take 1/N of a candidate set or a quota.
_MIN_BATCH_DIVISOR = 10_000


class Blocker(Struct, frozen=True):
    """Why a unit cannot be allocated: a reason code, and the wait queue to sleep in."""

    code: PendingReason
    wait_queue: WaitQueue
    # Whether a reservation would help the unit.
    is_reservable: bool = False
    quota: QuotaTracker | None = None
    request: Request | None = None


def find_blocker(index: PartitionIndex, unit: SchedulingUnit, now: Instant) -> Blocker | None:
    """Return the first thing that prevents `unit` from being allocated now, or None."""
    return (
        find_hard_blocker(index, unit)
        or (find_quota_blocker(unit, now) if unit.quotas else None)
        or find_node_blocker(index, unit, now)
    )


def find_hard_blocker(index: PartitionIndex, unit: SchedulingUnit) -> Blocker | None:
    """Return a blocker of `unit` that no reservation can overcome, or None."""
    if index.is_paused:
        return Blocker(PendingReason.RESTORED, index.resume_wait_queue)
    for request, fit_cache, _ in unit.parts:
        candidate_set = fit_cache.candidate_set
        if not candidate_set.fits_some_node(fit_cache, request):
            code = (
                PendingReason.TOO_LARGE if candidate_set.nodes else PendingReason.NO_MATCHING_NODE
            )
            return Blocker(code, candidate_set.membership_wait_queue, request=request)
    request = unit.request
    application = request.application
    if unit.is_gang:
        if index.terminating_member_counts[application, request.options.gang]:
            return Blocker(PendingReason.GANG_INCOMPLETE, index.gang_wait_queue)
        candidate_set = unit.parts[0][1].candidate_set
        if not unit.fits_empty_nodes(candidate_set.capacity_counts):
            return Blocker(PendingReason.TOO_LARGE, candidate_set.membership_wait_queue)
    for check in index.quotas.get_admission_checks(unit.quotas, application.queue):
        if check.blocks_unit(unit):
            return Blocker(check.reason, check.wait_queue, quota=check.quota)
    return None


def find_quota_blocker(unit: SchedulingUnit, now: Instant) -> Blocker | None:
    """Return the first quota that has too little headroom for `unit`, or None."""
    for quota in unit.quotas:
        if quota.get_lacking_mask(unit, now):
            requirement, account = unit.get_requirement(quota), quota.account
            is_used = (
                requirement.get_insufficient_mask(account.limit - account.allocated)
                & account.limit_mask
            )
            code = quota.rule.reason if is_used else PendingReason.RESERVED_FOR_OTHER
            wait_queue = (
                quota.reserved_wait_queue if unit.reserved_containers else quota.headroom_wait_queue
            )
            return Blocker(code, wait_queue, is_reservable=True, quota=quota)
    return None


def find_node_blocker(index: PartitionIndex, unit: SchedulingUnit, now: Instant) -> Blocker | None:
    """Return a blocker if the nodes cannot hold all of `unit` now, or None."""
    request, fit_cache, _ = unit.parts[0]
    if not unit.is_gang:
        if (
            unit.reserved_nodes and _fits_reserved_nodes(unit)
        ) or fit_cache.candidate_set.find_node(fit_cache, request, now):
            return None
        wait_queue = (
            index.nodes.record_failure(
                unit if unit.reserved_nodes else fit_cache, WakeEvent.NODE_CHANGE
            )
            if fit_cache.wakes_on_change
            else fit_cache.candidate_set.capacity_wait_queue
        )
        return Blocker(PendingReason.NO_ROOM, wait_queue, is_reservable=True, request=request)
    reason = select_gang_placer(request).reason
    # A reservation can also use its own nodes, which the total does not count.
    if not unit.reserved_nodes:
        candidate_sets = frozenset([cache.candidate_set for _, cache, _ in unit.parts])
        if not has_capacity(compute_total_bound(candidate_sets), unit.requirement.vector):
            return Blocker(reason, get_total_wait_queue(candidate_sets), is_reservable=True)
    # Unlike a search in the trial, this one caches its failure.
    if unit.reserved_nodes or fit_cache.candidate_set.find_node(fit_cache, request, now):
        with index.nodes.begin_trial() as trial:
            if _place_members(index, unit, trial, now):
                return None
    return Blocker(reason, _get_gang_wait_queue(index, unit), is_reservable=True)


def _get_gang_wait_queue(index: PartitionIndex, unit: SchedulingUnit) -> WaitQueue:
    """Return the wait queue for a gang whose placement has just failed."""
    placer, parts = select_gang_placer(unit.request), unit.parts
    if any(fit_cache.wakes_on_change for _, fit_cache, _ in parts):
        wake_event = WakeEvent.NODE_CHANGE
    else:
        wake_event = placer.get_wake_event(parts)
    # A reservation can also use its own nodes, so its failure says nothing about other gangs.
    if unit.reserved_nodes:
        return index.nodes.record_failure(unit, wake_event)
    if wake_event is WakeEvent.NODE_GAIN and unit.is_uniform:
        return parts[0][1].candidate_set.capacity_wait_queue
    return index.nodes.record_failure(placer.get_cache_key(parts), wake_event)


def _fits_reserved_nodes(unit: SchedulingUnit) -> bool:
    """Return whether a reservation fits on its own nodes, whose labels may have changed."""
    if len(unit.reserved_containers) == 1:
        scheduler_node = unit.reserved_nodes[0]
        return (
            scheduler_node.is_schedulable
            and unit.parts[0][1].accepts_node(scheduler_node)
            and scheduler_node.fits_request(unit.request)
        )
    fit_caches = {request: fit_cache for request, fit_cache, _ in unit.parts}
    requests_by_node = unit.get_reserved_requests()
    return all(
        scheduler_node.is_schedulable
        and scheduler_node.fits_requests(requests := requests_by_node[scheduler_node.node])
        and all(fit_caches[request].accepts_node(scheduler_node) for request in requests)
        for scheduler_node in unit.reserved_nodes
    )


def place_unit(
    index: PartitionIndex, unit: SchedulingUnit, now: Instant
) -> tuple[list[Container], list[Placement]]:
    """Place a feasible `unit`, and return its containers with their placements.

    The scheduler nodes are updated at once, so the caller must emit the allocation.
    """
    if unit.is_gang:
        return unit.get_members(), place_gang(index, unit, now)
    request, fit_cache, _ = unit.parts[0]
    if unit.reserved_nodes and _fits_reserved_nodes(unit):
        return unit.get_members(), [
            (unit.reserved_nodes[0], unit.reserved_nodes[0].add_container(request))
        ]
    count = (
        1
        if unit.reserved_containers or request.pending_count == 1
        else _compute_batch_size(index, unit, now)
    )
    placements = fit_cache.candidate_set.place_containers(fit_cache, request, count, now)
    return unit.get_members(len(placements)), placements


def place_gang(index: PartitionIndex, unit: SchedulingUnit, now: Instant) -> list[Placement]:
    """Place every member, in the order of `get_members`, or place none and return []."""
    with index.nodes.begin_trial() as trial:
        placements = _place_members(index, unit, trial, now)
        if placements:
            trial.commit()
        return placements or []


def _place_members(
    index: PartitionIndex, unit: SchedulingUnit, trial: TrialAllocation, now: Instant
) -> list[Placement] | None:
    """Add a gang's members to its reserved nodes if they fit there, and else to any nodes."""
    if unit.reserved_nodes:
        for scheduler_node in unit.reserved_nodes:
            trial.save_node(scheduler_node)
        if _fits_reserved_nodes(unit):
            nodes_by_id = index.nodes.by_id
            reserved = [(nodes_by_id[c.node.id], c.request) for c in unit.get_members() if c.node]
            return [
                (scheduler_node, scheduler_node.add_container(request))
                for scheduler_node, request in reserved
            ]
        _release_reserved_capacity(unit)

    def place_part(request: Request, fit_cache: FitCache, count: int) -> list[Placement]:
        return fit_cache.candidate_set.place_containers(fit_cache, request, count, now)

    return select_gang_placer(unit.request).place_members(unit.parts, place_part)


def _release_reserved_capacity(unit: SchedulingUnit) -> None:
    """Let `unit` use the capacity that its own reservation withholds from others."""
    for scheduler_node in unit.reserved_nodes:
        # Preemptors may share a node, and the nominations of the others must remain.
        is_alone = not unit.is_preemptor or set(unit.reserved_containers).issuperset(
            scheduler_node.node.reserved_containers.values()
        )
        if is_alone and scheduler_node.is_schedulable:
            scheduler_node.release_reserved_capacity()
    for _, fit_cache, _ in unit.parts:
        fit_cache.gain_count_at_miss = None


def count_allowed_by_quotas(
    unit: SchedulingUnit, count: int, now: Instant, scheduling_queue: SchedulingQueue | None = None
) -> int:
    """Return how many of `count` containers of `unit` its quotas allow.

    With `scheduling_queue`, a quota's headroom is shared with the competitors under that quota.
    """
    requirement = unit.requirement
    for quota in unit.quotas:
        account = quota.account
        if requirement.mask & account.limit_mask:
            fitting = requirement.count_fitting(
                quota.get_headroom(unit, requirement, now), account.limit_mask
            )
            competitor_count = (
                scheduling_queue.get_queue_node(account.queue).competitor_count
                if scheduling_queue
                else 1
            )
            if competitor_count > 1 and fitting < 2 * competitor_count * count:
                fair_count = _compute_fair_batch_size(
                    fitting,
                    requirement.count_fitting(account.limit, account.limit_mask),
                    competitor_count,
                )
                count = min(count, fair_count)
            count = min(count, fitting)
    return count


def _compute_batch_size(index: PartitionIndex, unit: SchedulingUnit, now: Instant) -> int:
    """Return how many containers of `unit` to allocate before the order is evaluated again."""
    request, fit_cache, _ = unit.parts[0]
    count = min(request.pending_count, _MAX_BATCH_SIZE)
    policy = request.application.queue.policy
    is_first = (
        request.application.started_at is None
        and get_ordering_policy(request.application.queue).separates_started_applications
    )
    if is_first or policy.user_share_min is not None:
        return 1
    competitor_count = index.scheduling_queue.root.competitor_count
    if competitor_count > 1:
        free, total = map(
            request.requirement.count_fitting,
            (fit_cache.candidate_set.total_schedulable, fit_cache.candidate_set.capacity),
        )
        count = max(
            1,
            min(
                count,
                total // _MAX_BATCH_DIVISOR,
                _compute_fair_batch_size(free, total, competitor_count),
            ),
        )
    return count_allowed_by_quotas(unit, count, now, index.scheduling_queue)


def _compute_fair_batch_size(free: int, total: int, competitor_count: int) -> int:
    """Return a batch size that shrinks with `free`, as order matters only when it is scarce."""
    return max(1, free // (2 * competitor_count), total // _MIN_BATCH_DIVISOR)
