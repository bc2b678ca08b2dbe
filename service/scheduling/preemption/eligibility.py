"""Which queues a request may preempt in, by guarantees, fences and priorities."""

import math
from collections.abc import Iterable, Iterator

from msgspec import Struct

from ....projections.resource_vector import (
    ResourceMask,
    ResourceRequirement,
    ResourceVector,
    apply_mask,
    get_dominant_share,
    get_greater_mask,
)
from ....projections.state.queues import Queue
from ..pending.ordering_policy import SortKey


class ProjectedUsage(dict[Queue, ResourceVector]):
    """Each queue's usage, counting terminating victims as ended and preemptors as allocated."""

    def __missing__(self, queue: Queue) -> ResourceVector:
        return queue.allocated + queue.nominated

    def add(self, leaf: Queue, change: ResourceVector) -> None:
        for queue in leaf.path_to_root:
            self[queue] += change


class PreemptionScope(Struct, frozen=True):
    """A request may preempt under the siblings of `queue`, which is on its own path."""

    queue: Queue
    # The resources in which `queue` has a guarantee.
    guaranteed_mask: ResourceMask
    # The request's priority, as it counts among those siblings.
    priority: int


class VictimQueue(Struct, frozen=True):
    """A leaf whose containers a request may preempt."""

    leaf: Queue
    # The highest priority of a victim there.
    max_priority: float
    # The resources for which victims may be selected.
    mask: ResourceMask
    scope: PreemptionScope | None = None


def find_scopes(
    leaf: Queue, requirement: ResourceRequirement, priority: int, usage: ProjectedUsage
) -> list[PreemptionScope]:
    """Return the scopes of a request in `leaf`, the one nearest to the root first.

    A queue on its path is a scope if the request keeps that queue within its guarantee.
    """
    scopes: list[PreemptionScope] = []
    for queue in leaf.path_to_root[:-1]:
        policy = queue.policy
        if (
            policy.preemption == "fence"
            or requirement.get_insufficient_mask(queue.limit - usage[queue]) & queue.limit_mask
        ):
            break
        priority = policy.priority_offset + (0 if policy.priority_fence else priority)
        guaranteed = get_greater_mask(queue.effective_guarantee, 0)
        if (
            guaranteed & requirement.mask
            and not requirement.get_insufficient_mask(queue.effective_guarantee - usage[queue])
            & guaranteed
        ):
            scopes.append(PreemptionScope(queue, guaranteed, priority))
    return scopes[::-1]


def rank_victim_queues(
    scopes: list[PreemptionScope],
    requirement: ResourceRequirement,
    insufficient_mask: ResourceMask,
    leaves: Iterable[Queue],
    usage: ProjectedUsage,
) -> Iterator[VictimQueue]:
    """Yield the `leaves` that are over their guarantee in `insufficient_mask`, the furthest over
    first.
    """
    leaves = list(leaves)
    for scope in scopes:
        mask = insufficient_mask & scope.guaranteed_mask
        if not mask:
            continue
        excesses: dict[Queue, SortKey | None] = {}
        ranked: list[tuple[list[SortKey], VictimQueue]] = []
        for leaf in leaves:
            path = _get_sibling_path(scope.queue, leaf)
            if not path or leaf.policy.preemption == "disabled":
                continue
            keys: list[SortKey] = []
            for queue in path:
                if queue not in excesses:
                    excesses[queue] = _get_excess_key(
                        queue, usage[queue], mask, requirement.mask & ~scope.guaranteed_mask
                    )
                if not (key := excesses[queue]):
                    break
                keys.append(key)
            else:
                ranked.append(
                    (
                        keys,
                        VictimQueue(leaf, _translate_priority(path, scope.priority), mask, scope),
                    )
                )
        ranked.sort(key=lambda entry: entry[0])
        yield from (victim_queue for _, victim_queue in ranked)


def _get_sibling_path(queue: Queue, leaf: Queue) -> tuple[Queue, ...]:
    """Return the path from a sibling of `queue` down to `leaf`, or () if there is none."""
    depth = len(leaf.path_to_root) - len(queue.path_to_root)
    if (
        depth < 0
        or leaf.path_to_root[depth] is queue
        or leaf.path_to_root[depth].parent is not queue.parent
    ):
        return ()
    return leaf.path_to_root[depth::-1]


def _get_excess_key(
    queue: Queue, used: ResourceVector, mask: ResourceMask, unguaranteed_mask: ResourceMask
) -> SortKey | None:
    """Return a key that sorts the queue furthest over its guarantee first, or None if it is not
    over.
    """
    guaranteed = get_greater_mask(queue.effective_guarantee, 0)
    excess_mask = get_greater_mask(used, queue.effective_guarantee)
    if not excess_mask & mask:
        return None
    if not excess_mask & mask & ~guaranteed:
        return (
            -get_dominant_share(used, apply_mask(queue.effective_guarantee, mask)),
            0.0,
            queue.path,
        )
    # Each queue holds what only the other is guaranteed, so they would preempt each other forever.
    if guaranteed & unguaranteed_mask and not excess_mask & guaranteed:
        return None
    return (
        -math.inf,
        -get_dominant_share(apply_mask(used, mask), queue.partition.capacity),
        queue.path,
    )


def _translate_priority(path: tuple[Queue, ...], priority: int) -> float:
    """Return what `priority` equals in the leaf at the end of `path`, after offsets and fences."""
    for queue in path:
        if queue.policy.priority_fence:
            return math.inf if queue.policy.priority_offset <= priority else -math.inf
        priority -= queue.policy.priority_offset
    return priority


def get_excess_keys(
    leaf: Queue, insufficient_mask: ResourceMask, usage: ProjectedUsage
) -> list[SortKey]:
    """Return a key that sorts leaves by excess over guarantee, comparing from the root down."""
    return [
        _get_excess_key(queue, usage[queue], insufficient_mask, 0) or (0.0, 0.0, queue.path)
        for queue in leaf.path_to_root[::-1]
    ]
