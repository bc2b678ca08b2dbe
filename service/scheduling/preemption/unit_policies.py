"""The policies that preempt for a queue's guarantee, and for an admin's pinned request."""

from collections.abc import Iterable, Iterator

from ....projections.resource_vector import ResourceMask, apply_mask
from ....projections.state.queues import Queue
from ....projections.state.workloads import Container
from ..event_emitter import create_rule_cause
from ..pending.ordering_policy import get_effective_priority
from ..pending.scheduling_unit import SchedulingUnit
from .cycle_state import PreemptionState
from .eligibility import PreemptionScope, ProjectedUsage, VictimQueue, rank_victim_queues
from .policy import QuotaDeficit, VictimSource
from .victims import PROTECTION_TIERS, Victim

_GUARANTEE_CAUSE = create_rule_cause("preemption")
_PINNED_CAUSE = create_rule_cause("pinned-preemption")


class _BaseUnitPolicy:
    """What the policies for the `members` of one unit share."""

    tiers = PROTECTION_TIERS

    def __init__(
        self, state: PreemptionState, unit: SchedulingUnit, members: list[Container]
    ) -> None:
        self._state = state
        self._unit = unit
        self._leaf = unit.request.application.queue
        is_pinned = members[0].request.options.is_privileged_pin
        self.cause = _PINNED_CAUSE if is_pinned else _GUARANTEE_CAUSE

    def list_deficits(self, selected: Iterable[Victim]) -> list[QuotaDeficit]:
        """Return what the unit lacks under the maxima on its path, as one deficit."""
        requirement, usage = self._unit.requirement, self._state.usage
        insufficient_mask = 0
        for queue in self._leaf.path_to_root:
            if queue.limit_mask:
                insufficient_mask |= (
                    requirement.get_insufficient_mask(queue.limit - usage[queue]) & queue.limit_mask
                )
        return [QuotaDeficit(insufficient_mask)] if insufficient_mask else []

    def _iterate_tier(
        self, victim_queues: list[VictimQueue], source: VictimSource, tier: int
    ) -> Iterator[tuple[Victim, VictimQueue]]:
        """Yield the useful victims of one protection tier, queue by queue."""
        for victim_queue in victim_queues:
            last_key = (tier, victim_queue.max_priority)
            for victim in source(victim_queue.leaf):
                if (victim.protection_tier, victim.priority) > last_key:
                    break
                if (
                    victim.protection_tier == tier
                    and not victim.is_selected
                    and apply_mask(victim.vector, victim_queue.mask)
                    and not self._is_own_gang(victim)
                ):
                    yield victim, victim_queue

    def _is_own_gang(self, victim: Victim) -> bool:
        """Return whether evicting `victim` would only add members to the unit's gang."""
        request, victim_request = self._unit.request, victim.containers[0].request
        is_gang = self._unit.is_gang and request.options.gang == victim_request.options.gang
        return is_gang and request.application is victim_request.application


class GuaranteePolicy(_BaseUnitPolicy):
    """Preempts within `scopes`, first in the queue that is furthest over its guarantee."""

    def __init__(
        self,
        state: PreemptionState,
        unit: SchedulingUnit,
        members: list[Container],
        scopes: list[PreemptionScope],
    ) -> None:
        super().__init__(state, unit, members)
        self._scopes = scopes

    def iterate_victim_queues(
        self, leaves: Iterable[Queue], insufficient_mask: ResourceMask
    ) -> Iterator[VictimQueue]:
        return rank_victim_queues(
            self._scopes, self._unit.requirement, insufficient_mask, leaves, self._state.usage
        )

    def iterate_victims(
        self,
        leaves: Iterable[Queue],
        source: VictimSource,
        insufficient_mask: ResourceMask,
        max_tier: int,
    ) -> Iterator[tuple[Victim, VictimQueue]]:
        """Yield victims by tier, so that no master is evicted if other victims suffice."""
        victim_queues = [
            victim_queue
            for victim_queue in self.iterate_victim_queues(leaves, insufficient_mask)
            if not self._state.is_in_dead_zone(victim_queue)
        ]
        for tier in range(max_tier + 1):
            yield from self._iterate_tier(victim_queues, source, tier)

    def may_take_reservation(self, reservation: SchedulingUnit) -> bool:
        leaf, requirement = reservation.request.application.queue, self._unit.requirement
        usage = ProjectedUsage(self._state.usage)
        usage.add(leaf, reservation.requirement.vector)
        priority = get_effective_priority(reservation.request)
        victim_queues = rank_victim_queues(
            self._scopes, requirement, requirement.mask, [leaf], usage
        )
        return any(priority <= victim_queue.max_priority for victim_queue in victim_queues)


class PinnedPolicy(_BaseUnitPolicy):
    """Preempts in any queue, whatever its guarantee, up to the unit's own priority."""

    def iterate_victim_queues(
        self, leaves: Iterable[Queue], insufficient_mask: ResourceMask
    ) -> Iterator[VictimQueue]:
        priority = get_effective_priority(self._unit.request)
        return (VictimQueue(leaf, priority, insufficient_mask) for leaf in leaves)

    def iterate_victims(
        self,
        leaves: Iterable[Queue],
        source: VictimSource,
        insufficient_mask: ResourceMask,
        max_tier: int,
    ) -> Iterator[tuple[Victim, VictimQueue]]:
        """Yield victims in eviction order, across all queues."""
        victim_queues = list(self.iterate_victim_queues(leaves, insufficient_mask))
        for tier in range(max_tier + 1):
            pairs = self._iterate_tier(victim_queues, source, tier)
            yield from sorted(pairs, key=lambda pair: pair[0].sort_key)

    def may_take_reservation(self, reservation: SchedulingUnit) -> bool:
        priority = get_effective_priority(self._unit.request)
        return get_effective_priority(reservation.request) <= priority
