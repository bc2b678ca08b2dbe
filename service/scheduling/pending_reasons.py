"""Why a unit is pending: the reason code of its blocker, with structured details."""

from collections import Counter
from functools import reduce
from operator import attrgetter

from ...events.pending_reason import PendingReason
from ...events.units import Instant, Resources
from ...projections.resource_vector import (
    ResourceRegistry,
    apply_mask,
    get_dominant_share,
    get_elementwise_max,
    subtract_saturating,
)
from ...projections.state.nodes import Node
from ...projections.state.workloads import Request
from .allocator import Blocker
from .nodes.candidate_set import NodeMatcher
from .nodes.filters import find_mismatch
from .nodes.scheduler_node import SchedulerNode
from .pending.admission_checks import compute_user_share
from .pending.partition_index import PartitionIndex
from .pending.quota_tracker import QuotaTracker
from .pending.scheduling_unit import SchedulingUnit
from .reason_details import (
    ApplicationLimitReached,
    BlockerDetails,
    GangBlocked,
    NodesFull,
    NodesMismatched,
    NodesTooSmall,
    OwnReservation,
    PendingExplanation,
    QuotaExceeded,
    QuotaOwner,
    ReservedFit,
    ServicePaused,
    UnavailableNode,
    UserShareExceeded,
)

# The reasons that persist however many containers end.
_INFEASIBLE_REASONS = (PendingReason.TOO_LARGE, PendingReason.NO_MATCHING_NODE)

_get_sequence = attrgetter("sequence")


def get_reason_code(index: PartitionIndex, unit: SchedulingUnit, blocker: Blocker) -> PendingReason:
    """Return the blocker's code, or `reserved_for_other` if only a reservation is in the way."""
    if blocker.code == PendingReason.NO_ROOM and _find_reserved_fit(index, unit):
        return PendingReason.RESERVED_FOR_OTHER
    return blocker.code


def _find_reserved_fit(index: PartitionIndex, unit: SchedulingUnit) -> SchedulerNode | None:
    """Return a node on which `unit` would fit if the node were not reserved."""
    request, fit_cache, _ = unit.parts[0]
    fits = request.requirement.fits_in
    for reservation in index.reserved.by_sequence.values():
        for scheduler_node in reservation.reserved_nodes:
            if (
                fits(scheduler_node.available)
                and fit_cache.accepts_node(scheduler_node)
                and reservation is not unit
                and scheduler_node.fits_request(request)
            ):
                return scheduler_node
    return None


def build_pending_reason(
    index: PartitionIndex, unit: SchedulingUnit, blocker: Blocker, now: Instant
) -> PendingExplanation:
    """Return the full reason for which `blocker` blocks `unit`. It may scan every node."""
    code = get_reason_code(index, unit, blocker)
    requested = index.partition.resource_registry.to_resources(unit.requirement.vector)
    if code == PendingReason.RESTORED:
        return PendingExplanation(code, details=ServicePaused(), requested=requested)
    details = _explain_blocker(index, unit, blocker, code, now)
    unavailable_nodes = [
        UnavailableNode(node.id, _get_condition(node), node.problem)
        for node in _find_unavailable_nodes(index, unit, blocker)
    ]
    is_infeasible = code in _INFEASIBLE_REASONS or (
        isinstance(details, QuotaExceeded) and details.exceeds_limit
    )
    lacks_nodes = blocker.is_reservable and not blocker.quota
    reserved_nodes = [scheduler_node.node.id for scheduler_node in unit.reserved_nodes]
    return PendingExplanation(
        code,
        never=is_infeasible and not unavailable_nodes,
        details=details,
        requested=requested,
        unavailable_nodes=unavailable_nodes,
        avoided_nodes=sorted(unit.avoided_nodes) if lacks_nodes else [],
        reservation=OwnReservation(reserved_nodes, unit.is_preemptor)
        if unit.reserved_containers
        else None,
    )


def build_brief_reason(
    index: PartitionIndex, unit: SchedulingUnit, blocker: Blocker
) -> PendingExplanation:
    """Return the reason without details, which takes no scan of the live nodes."""
    never = blocker.code in _INFEASIBLE_REASONS and not find_needed_lost_nodes(index, unit, blocker)
    return PendingExplanation(blocker.code, never)


def _explain_blocker(
    index: PartitionIndex, unit: SchedulingUnit, blocker: Blocker, code: PendingReason, now: Instant
) -> BlockerDetails:
    if blocker.quota:
        return _explain_quota(unit, blocker, blocker.quota, index.partition.resource_registry)
    if code == PendingReason.USER_LIMIT:
        application = unit.request.application
        shares = compute_user_share(unit.request, unit.requirement.vector)
        return UserShareExceeded(application.queue.path, application.spec.user, *shares)
    if unit.is_gang and not blocker.request:
        return _explain_gang(index, unit, blocker, now)
    request = blocker.request or unit.request
    matcher = index.nodes.get_fit_cache(request).matcher
    if code == PendingReason.NO_MATCHING_NODE:
        return _explain_mismatch(index, matcher)
    if code == PendingReason.TOO_LARGE:
        return _explain_small_nodes(index, matcher, request)
    return _explain_full_nodes(index, unit, code, matcher, request)


def find_needed_lost_nodes(
    index: PartitionIndex, unit: SchedulingUnit, blocker: Blocker
) -> list[Node]:
    """Return the lost nodes whose return would lift a `too_large` or `no_matching_node`."""
    lost_nodes = index.nodes.lost_nodes.values()
    request, fit_cache, _ = next((p for p in unit.parts if p[0] is blocker.request), unit.parts[0])
    matcher, requirement = fit_cache.matcher, request.requirement
    candidates = [
        node
        for node in lost_nodes
        if requirement.fits_in(node.capacity)
        and not find_mismatch(node.spec, matcher.constraints, matcher.user)
    ]
    if candidates and blocker.code == PendingReason.TOO_LARGE and not blocker.request:
        sizes = matcher.candidate_set.capacity_counts + Counter(
            node.capacity for node in candidates
        )
        if not unit.fits_empty_nodes(sizes):
            return []
    return candidates


def _find_unavailable_nodes(
    index: PartitionIndex, unit: SchedulingUnit, blocker: Blocker
) -> list[Node]:
    """Return the nodes that could hold a container of `unit`, but accept none at present."""
    if blocker.wait_queue is index.quotas.quota_wait_queue:
        # A maximum that is a percentage shrinks while a node is lost.
        maximum = blocker.quota and blocker.quota.account.queue.config.max
        is_relative = blocker.code == PendingReason.QUEUE_MAX and maximum and maximum.percent
        return sorted(index.nodes.lost_nodes.values(), key=_get_sequence) if is_relative else []
    if (
        blocker.quota
        or blocker.code == PendingReason.USER_LIMIT
        or blocker.wait_queue is index.gang_wait_queue
    ):
        return []
    nodes = find_needed_lost_nodes(index, unit, blocker)
    if blocker.is_reservable:
        for fit_cache, request in {
            fit_cache: request for request, fit_cache, _ in unit.parts
        }.items():
            nodes += (
                scheduler_node.node
                for scheduler_node in fit_cache.candidate_set.nodes
                if not scheduler_node.is_schedulable
                and request.requirement.fits_in(scheduler_node.node.capacity)
            )
    return sorted(set(nodes), key=_get_sequence)


def _get_condition(node: Node) -> str:
    """Return why a node that is lost or not schedulable accepts no containers."""
    if node.lost or node.drained:
        return node.state
    return "problem" if node.connected else "disconnected"


def _explain_quota(
    unit: SchedulingUnit, blocker: Blocker, quota: QuotaTracker, registry: ResourceRegistry
) -> ApplicationLimitReached | QuotaExceeded:
    account = quota.account
    owner = QuotaOwner(account.queue.path, quota.rule.subject, account.name)
    if blocker.code == PendingReason.MAX_APPLICATIONS:
        assert account.max_applications is not None
        return ApplicationLimitReached(
            owner, account.running_application_count, account.max_applications
        )
    requirement = unit.get_requirement(quota)
    reserved = account.reserved if blocker.code == PendingReason.RESERVED_FOR_OTHER else 0
    lacking = (
        requirement.get_insufficient_mask(account.limit - account.allocated - reserved)
        & account.limit_mask
    )

    def to_resources(vector: int) -> Resources:
        return registry.to_resources(apply_mask(vector, lacking), zero_mask=lacking)

    first_reservation = min(quota.reservations, key=attrgetter("key")) if reserved else None
    return QuotaExceeded(
        owner,
        needed=to_resources(requirement.vector),
        limit=to_resources(account.limit),
        used=to_resources(account.allocated),
        exceeds_limit=not blocker.is_reservable,
        reserved=to_resources(reserved) if reserved else None,
        reserved_by=first_reservation.reserved_containers[0].id if first_reservation else None,
    )


def _explain_gang(
    index: PartitionIndex, unit: SchedulingUnit, blocker: Blocker, now: Instant
) -> GangBlocked:
    gang, member_count = unit.request.options.gang, sum(count for _, _, count in unit.parts)
    if not blocker.is_reservable:
        return GangBlocked(gang, member_count)
    with index.nodes.begin_trial():
        fitting_count = sum(
            len(fit_cache.candidate_set.place_containers(fit_cache, request, count, now))
            for request, fit_cache, count in unit.parts
        )
    return GangBlocked(gang, member_count, fitting_count)


def _explain_small_nodes(
    index: PartitionIndex, matcher: NodeMatcher, request: Request
) -> NodesTooSmall:
    registry, candidate_set = index.partition.resource_registry, matcher.candidate_set
    largest = min(candidate_set.nodes, key=lambda item: _get_deficit_key(item, request)).node
    max_capacity = reduce(get_elementwise_max, candidate_set.capacity_counts, 0)
    return NodesTooSmall(
        needed=request.requirement.resources,
        node_count=len(index.nodes.by_id),
        matching_count=len(candidate_set.nodes),
        largest_node=largest.id,
        largest_capacity=registry.to_resources(largest.capacity),
        max_capacity=registry.to_resources(max_capacity),
    )


def _get_deficit_key(scheduler_node: SchedulerNode, request: Request) -> tuple[float, int]:
    node, need = scheduler_node.node, request.requirement.vector
    return get_dominant_share(subtract_saturating(need, node.capacity), need), node.sequence


def _explain_full_nodes(
    index: PartitionIndex,
    unit: SchedulingUnit,
    code: PendingReason,
    matcher: NodeMatcher,
    request: Request,
) -> NodesFull:
    scheduler_nodes, requirement = matcher.candidate_set.nodes, request.requirement
    avoided_nodes = unit.avoided_nodes
    active = [s for s in scheduler_nodes if s.is_schedulable and s.node.id not in avoided_nodes]
    masks = Counter(requirement.get_insufficient_mask(s.available) for s in active)
    lacking: Counter[str] = Counter()
    for mask, count in masks.items():
        lacking.update(dict.fromkeys(index.partition.resource_registry.get_names(mask), count))
    for scheduler_node in active:
        if requirement.fits_in(scheduler_node.available) and (
            node_filter := scheduler_node.find_rejecting_filter(request)
        ):
            lacking[node_filter.reason] += 1
    conditions = Counter(_get_condition(s.node) for s in scheduler_nodes if not s.is_schedulable)
    reserved_fit = None
    if code == PendingReason.RESERVED_FOR_OTHER and (reserved := _find_reserved_fit(index, unit)):
        container = index.reserved.get_node_reservations(reserved.node)[0].reserved_containers[0]
        reserved_fit = ReservedFit(reserved.node.id, container.id, reserved.backfill_runtime)
    return NodesFull(
        needed=requirement.resources,
        node_count=len(index.nodes.by_id),
        matching_count=len(scheduler_nodes),
        lacking_counts=dict(sorted(lacking.items())),
        condition_counts=dict(sorted(conditions.items())),
        reserved_fit=reserved_fit,
    )


def _explain_mismatch(index: PartitionIndex, matcher: NodeMatcher) -> NodesMismatched:
    """Count the nodes that each constraint excludes."""
    nodes, constraints = index.nodes, matcher.constraints
    excluded_counts = Counter(
        find_mismatch(scheduler_node.node.spec, constraints, matcher.user) or ""
        for scheduler_node in nodes.by_id.values()
    )
    return NodesMismatched(
        partition=index.partition.name,
        node_count=len(nodes.by_id),
        matching_count=len(matcher.candidate_set.nodes),
        constraints=constraints,
        excluded_counts=dict(sorted(excluded_counts.items())),
        is_pinned_node_absent=bool(constraints.node) and constraints.node not in nodes.by_id,
        is_pinned_node_lost=constraints.node in nodes.lost_nodes,
    )
