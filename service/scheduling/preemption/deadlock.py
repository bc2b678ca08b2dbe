"""Resolves the deadlock in which masters hold all that their applications request.

The oldest application preempts the masters of newer ones, so no two preempt each other.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import attrgetter

from ....events.units import to_microseconds
from ....projections.resource_vector import (
    ResourceMask,
    apply_mask,
    get_greater_mask,
    has_capacity,
    subtract_saturating,
)
from ....projections.state.nodes import Node
from ....projections.state.queues import Account, Queue
from ....projections.state.workloads import Application, Container, Request
from ..allocator import find_hard_blocker, find_node_blocker
from ..event_emitter import create_rule_cause
from ..nodes.candidate_set import FitCache
from ..pending.scheduling_unit import SchedulingUnit
from .cycle_state import PreemptionState, get_nominated_requests, get_termination_deadline
from .eligibility import VictimQueue
from .policy import QuotaDeficit, VictimSource
from .unit_policies import PinnedPolicy
from .victim_selection import MAX_FAILED_SEARCHES, PreemptionPlan, VictimSearch
from .victims import PROTECTION_TIERS, Victim

_DEADLOCK = create_rule_cause("master-deadlock")


class DeadlockDetector:
    """One search for a deadlock, on the state of one preemption cycle."""

    def __init__(self, state: PreemptionState) -> None:
        self._state = state
        self._index = state.index
        # The applications in which only masters hold resources.
        self._idle_applications = {
            application
            for application, masters in self._index.running.masters.items()
            if application.allocated == sum(master.request.requirement.vector for master in masters)
        }
        self._results_by_fit_cache: dict[FitCache, bool] = {}

    def find_plan(self) -> PreemptionPlan | None:
        """Return the preemption that lets the oldest deadlocked application run, if any."""
        plans = (
            self._search_victims(unit, members)
            for application in sorted(self._idle_applications, key=attrgetter("sequence"))
            for unit, members in self._list_preemptors(application)
            if self._is_deadlocked(unit)
        )
        return next(filter(None, islice(plans, MAX_FAILED_SEARCHES)), None)

    def _search_victims(
        self, unit: SchedulingUnit, members: list[Container]
    ) -> PreemptionPlan | None:
        policy = MasterDeadlockPolicy(self._state, unit, members, self._idle_applications)
        return VictimSearch(self._state, policy, unit, members).select_victims()

    def _list_preemptors(
        self, application: Application
    ) -> Iterator[tuple[SchedulingUnit, list[Container]]]:
        """Yield the first container, or the gang, of each unit past `preemption.delay`."""
        index, policy = self._index, application.queue.policy
        requested_by = self._state.now - to_microseconds(policy.preemption_delay)
        seen_units: set[SchedulingUnit] = set()
        for request, containers in groupby(application.containers.values(), attrgetter("request")):
            if not (
                request.equivalence_class
                and request.options.preempts
                and request.ordering_time <= requested_by
            ):
                continue
            container = next(c for c in containers if c.allocated_at is None)
            unit = index.get_unit(container)
            members = unit.get_members() if unit.is_gang else [container]
            is_observed = policy.preemption_observe and members[0].is_preemption_observed
            if not (unit in seen_units or unit.is_preemptor or is_observed):
                seen_units.add(unit)
                yield unit, members

    def _is_deadlocked(self, unit: SchedulingUnit) -> bool:
        """Return whether only masters hold what `unit` lacks, on nodes and under quotas."""
        now, is_limited = self._state.now, False
        for quota in unit.quotas:
            if insufficient_mask := quota.get_lacking_mask(unit, now):
                is_limited = True
                if not self._is_account_held_by_masters(quota.account, insufficient_mask):
                    return False
        if find_hard_blocker(self._index, unit):
            return False
        if all(
            self._are_nodes_held_by_masters(fit_cache, request)
            for request, fit_cache, _ in unit.parts
        ):
            return True
        return is_limited and find_node_blocker(self._index, unit, now) is None

    def _is_account_held_by_masters(self, account: Account, mask: ResourceMask) -> bool:
        held_by_masters = sum(
            master.request.requirement.vector
            for masters in self._index.running.masters.values()
            for master in masters
            if account in master.request.accounts and self._is_staying(master)
        )
        return not apply_mask(account.allocated + account.nominated - held_by_masters, mask)

    def _are_nodes_held_by_masters(self, fit_cache: FitCache, request: Request) -> bool:
        if fit_cache not in self._results_by_fit_cache:
            self._results_by_fit_cache[fit_cache] = all(
                self._is_node_held_by_masters(scheduler_node.node, request.requirement.mask)
                for scheduler_node in fit_cache.candidate_set.nodes
                if scheduler_node.is_schedulable
                and fit_cache.accepts_node(scheduler_node)
                and request.requirement.fits_in(scheduler_node.allocatable)
            )
        return self._results_by_fit_cache[fit_cache]

    def _is_node_held_by_masters(self, node: Node, mask: ResourceMask) -> bool:
        containers = (c for c in node.containers.values() if c.request.requirement.mask & mask)
        return (
            all(c.request.master and self._is_staying(c) for c in containers)
            and all(foreign.static for foreign in node.foreign.values())
            and not get_nominated_requests(node)
        )

    def _is_staying(self, container: Container) -> bool:
        return get_termination_deadline(container) <= self._state.now


class MasterDeadlockPolicy(PinnedPolicy):
    """Preempts the masters of newer applications that run nothing else."""

    tiers = PROTECTION_TIERS[-1:]

    def __init__(
        self,
        state: PreemptionState,
        unit: SchedulingUnit,
        members: list[Container],
        candidate_applications: set[Application],
    ) -> None:
        super().__init__(state, unit, members)
        self.cause = _DEADLOCK
        self._candidate_applications = candidate_applications
        self._application = members[0].request.application

    def iterate_victims(
        self,
        leaves: Iterable[Queue],
        source: VictimSource,
        insufficient_mask: ResourceMask,
        max_tier: int,
    ) -> Iterator[tuple[Victim, VictimQueue]]:
        pairs = super().iterate_victims(leaves, source, insufficient_mask, max_tier)
        return (pair for pair in pairs if self._is_eligible(pair[0]))

    def _is_eligible(self, victim: Victim) -> bool:
        application = victim.containers[0].request.application
        if (
            application not in self._candidate_applications
            or application.sequence <= self._application.sequence
        ):
            return False
        options = [container.request.options for container in victim.containers]
        if not all(item.preemptible and item.requeue for item in options):
            return False
        own_queues, victim_queues = set(self._leaf.path_to_root), set(victim.leaf.path_to_root)
        if victim.leaf.policy.preemption == "disabled" or any(
            queue.policy.preemption == "fence" for queue in own_queues - victim_queues
        ):
            return False
        # A queue that fell below its guarantee would preempt in return.
        usage, mask = self._state.usage, get_greater_mask(victim.vector, 0)
        return all(
            has_capacity(usage[queue] - victim.vector, apply_mask(queue.effective_guarantee, mask))
            for queue in victim_queues - own_queues
        )

    def list_deficits(self, selected: Iterable[Victim]) -> list[QuotaDeficit]:
        """Return each quota that blocks the unit, including those of its user and group."""
        requests = [container.request for victim in selected for container in victim.containers]
        deficits: list[QuotaDeficit] = []
        for quota in self._unit.quotas:
            account = quota.account
            freed = sum(
                request.requirement.vector for request in requests if account in request.accounts
            )
            headroom = subtract_saturating(
                account.limit, account.allocated + account.nominated - freed
            )
            if (
                insufficient_mask := self._unit.get_requirement(quota).get_insufficient_mask(
                    headroom
                )
                & account.limit_mask
            ):
                deficits.append(QuotaDeficit(insufficient_mask, account))
        return deficits
