"""Chooses the nodes to reserve: those on which a blocked unit should start soonest."""

import math
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heapreplace
from itertools import groupby, islice

from ...projections.resource_vector import get_dominant_share, subtract_saturating
from ...projections.state.workloads import Request
from .nodes.candidate_set import FitCache
from .nodes.gang_placer import select_gang_placer
from .nodes.node_filter import select_filters
from .nodes.node_snapshot import ContainerSet, NodeSnapshot
from .nodes.scheduler_node import SchedulerNode
from .pending.partition_index import PartitionIndex
from .pending.scheduling_unit import SchedulingUnit

# How many nodes are scored beyond the number of members.
_EXTRA_CANDIDATE_COUNT = 8


def choose_nodes(
    index: PartitionIndex, unit: SchedulingUnit, released: Iterable[SchedulerNode] = ()
) -> list[SchedulerNode]:
    """Return for each member the node where it should start soonest, or [] if there are too
    few.

    `released` are reserved nodes that may be chosen as well.
    """
    member_count = sum(count for _, _, count in unit.parts)
    assigned: dict[SchedulerNode, ContainerSet] = {}
    released = set(released)

    def place_part(request: Request, fit_cache: FitCache, count: int) -> list[SchedulerNode]:
        candidates = _iterate_candidates(
            index, fit_cache, request, member_count + _EXTRA_CANDIDATE_COUNT, released
        )
        heap = [
            (key, scheduler_node)
            for scheduler_node in set(candidates)
            if (key := _score_node(scheduler_node, assigned, request))
        ]
        heapify(heap)
        chosen: list[SchedulerNode] = []
        while heap and len(chosen) < count:
            scheduler_node = heap[0][1]
            chosen.append(scheduler_node)
            assigned[scheduler_node] = assigned.get(scheduler_node, ContainerSet()).with_request(
                request
            )
            if len(chosen) < count and (key := _score_node(scheduler_node, assigned, request)):
                heapreplace(heap, (key, scheduler_node))
            else:
                heappop(heap)
        return chosen

    # Equivalent members share one search, even if they belong to different requests.
    groups = (list(group) for _, group in groupby(unit.parts, key=lambda part: part[1]))
    parts = [(group[0][0], group[0][1], sum(part[2] for part in group)) for group in groups]
    return select_gang_placer(unit.request).place_members(parts, place_part) or []


def _iterate_candidates(
    index: PartitionIndex,
    fit_cache: FitCache,
    request: Request,
    count: int,
    released: set[SchedulerNode],
) -> Iterator[SchedulerNode]:
    """Yield the least used reservable nodes, and those whose containers end next."""

    def is_usable(scheduler_node: SchedulerNode) -> bool:
        return (
            fit_cache.accepts_node(scheduler_node)
            and scheduler_node.is_schedulable
            and request.requirement.fits_in(scheduler_node.allocatable)
        )

    nodes, candidate_set = index.nodes, fit_cache.candidate_set
    yield from filter(
        fit_cache.accepts_node,
        candidate_set.find_reservable_nodes(
            request.requirement, count + len(fit_cache.avoided_nodes)
        ),
    )
    yield from filter(is_usable, released)
    if len(candidate_set.nodes) > count:
        for _, _, container in islice(index.running.expiry_timers, 4 * count):
            scheduler_node = container.node and nodes.by_id[container.node.id]
            if (
                scheduler_node
                and not scheduler_node.reserved_requests
                and is_usable(scheduler_node)
            ):
                yield scheduler_node


def _score_node(
    scheduler_node: SchedulerNode, assigned: dict[SchedulerNode, ContainerSet], request: Request
) -> tuple[float, float, int] | None:
    """Return when one more container would fit, its present deficit, and a tie-breaker.

    The lowest score is best. None means that it would never fit.
    """
    containers = assigned.get(scheduler_node, ContainerSet()).with_request(request)
    # The amounts of one container are already checked, but a filter may reject it.
    if (scheduler_node in assigned or select_filters(request)) and not NodeSnapshot(
        scheduler_node.node
    ).remove_all_containers().fits_containers(containers):
        return None
    fit_time, need = scheduler_node.get_earliest_fit_time(containers), containers.vector
    deficit = get_dominant_share(subtract_saturating(need, scheduler_node.available), need)
    return (math.inf if fit_time is None else fit_time, deficit, scheduler_node.node.sequence)


def is_much_sooner(
    scheduler_node: SchedulerNode, reserved_node: SchedulerNode, request: Request
) -> bool:
    """Return whether `request` would start sooner there or, with no known times, lacks half as
    much.
    """
    new_score, current_score = (
        _score_node(scheduler_node, {}, request),
        _score_node(reserved_node, {}, request),
    )
    assert new_score and current_score
    return new_score[0] < current_score[0] or (
        new_score[0] == math.inf == current_score[0] and new_score[1] < current_score[1] / 2
    )
