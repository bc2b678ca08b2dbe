"""Brings a queue back under a lowered maximum, once `quota.preemption.delay` has passed."""

import math
from collections.abc import Iterable, Iterator
from heapq import merge

from ....events import event_types
from ....events.units import to_microseconds
from ....projections.resource_vector import ResourceMask, apply_mask, get_greater_mask
from ....projections.state.queues import Queue
from ..event_emitter import EventEmitter, create_rule_cause
from ..pending.partition_index import PartitionIndex
from ..timers import get_earliest
from ..wake_timer import WakeTimer
from .eligibility import ProjectedUsage, VictimQueue, get_excess_keys
from .eviction_tracker import EvictionTracker, build_queue_details
from .policy import QuotaDeficit, VictimSource
from .victim_selection import VictimSelection
from .victims import Victim

_QUOTA_PREEMPTION = create_rule_cause("quota-preemption")


class QuotaPreemptor:
    """Records when a queue exceeds its maximum, and evicts the excess at the deadline."""

    def __init__(
        self, index: PartitionIndex, emitter: EventEmitter, evictions: EvictionTracker
    ) -> None:
        self._index = index
        self._emitter = emitter
        self._evictions = evictions
        self._wake_timer = WakeTimer(index.timers)
        queues = sorted(index.partition.queues.items())
        self._queues = [
            q for _, q in queues if _get_delay(q) is not None or q.quota_preemption_at is not None
        ]

    def drop_removed_queues(self) -> None:
        self._queues = [queue for queue in self._queues if queue.exists]

    def run(self) -> bool:
        """Start or cancel one queue's deadline, or evict for one. Return whether it did."""
        emitter = self._emitter
        next_deadline = None
        for queue in self._queues:
            delay, queue_id = _get_delay(queue), (queue.partition.name, queue.path)
            is_over = (
                delay is not None
                and get_greater_mask(queue.allocated, queue.limit) & queue.limit_mask
            )
            if queue.quota_preemption_at is None and is_over:
                deadline = emitter.now + to_microseconds(delay or 0)
                emitter.emit(event_types.QueueExceeded(*queue_id, deadline), _QUOTA_PREEMPTION)
            elif queue.quota_preemption_at is not None and not is_over:
                emitter.emit(event_types.QueueRestored(*queue_id), _QUOTA_PREEMPTION)
            elif queue.quota_preemption_at and queue.quota_preemption_at > emitter.now:
                next_deadline = get_earliest(next_deadline, queue.quota_preemption_at)
                continue
            elif not (queue.quota_preemption_at and self._evict_excess(queue)):
                continue
            return True
        self._wake_timer.set_deadline(next_deadline)
        return False

    def _evict_excess(self, queue: Queue) -> bool:
        """Evict victims until `queue` is within its maximum, reprieving unneeded ones."""
        state = self._evictions.create_state()
        policy = QuotaPolicy(state.usage, queue)
        used = state.usage[queue] - queue.nominated
        insufficient_mask = self._emitter.cluster.resource_registry.get_names(
            policy.get_excess_mask()
        )
        victims = VictimSelection(state, policy, queue).reduce_deficits()
        observe = queue.policy.preemption_observe
        victims = [v for v in victims if not (observe and v.containers[0].is_preemption_observed)]
        for victim in victims:
            details = (None, insufficient_mask, build_queue_details(queue, used), None)
            self._evictions.evict_victim(victim, details, policy.cause, observe=observe)
        return bool(victims)


class QuotaPolicy:
    """Preempts under a queue that exceeds its maximum, whatever the victims' priority."""

    cause = _QUOTA_PREEMPTION

    def __init__(self, usage: ProjectedUsage, queue: Queue) -> None:
        self._usage = usage
        self._queue = queue

    def get_excess_mask(self) -> ResourceMask:
        queue = self._queue
        return (
            get_greater_mask(self._usage[queue] - queue.nominated, queue.limit) & queue.limit_mask
        )

    def list_deficits(self, selected: Iterable[Victim]) -> list[QuotaDeficit]:
        mask = self.get_excess_mask()
        return [QuotaDeficit(mask)] if mask else []

    def iterate_victims(
        self,
        leaves: Iterable[Queue],
        source: VictimSource,
        insufficient_mask: ResourceMask,
        max_tier: int,
    ) -> Iterator[tuple[Victim, VictimQueue]]:
        """Yield victims by tier, and in a tier first from the leaf furthest over its guarantee."""

        def iterate_leaf(leaf: Queue) -> Iterator[tuple[Victim, VictimQueue]]:
            for victim in source(leaf):
                if not victim.is_selected and apply_mask(victim.vector, insufficient_mask):
                    yield victim, VictimQueue(leaf, math.inf, insufficient_mask)

        return merge(
            *(iterate_leaf(leaf) for leaf in leaves if self._queue in leaf.path_to_root),
            key=lambda pair: (
                pair[0].protection_tier,
                get_excess_keys(pair[0].leaf, insufficient_mask, self._usage),
            ),
        )


def _get_delay(queue: Queue) -> float | None:
    is_enabled = queue.partition.config.quota_preemption and queue.config.max and not queue.dynamic
    return queue.policy.quota_preemption_delay if is_enabled else None
