"""Preemption cycles: when one runs, which requests preempt in it, and how much they take."""

from collections.abc import Collection, Iterator
from heapq import heapify, heappop, heapreplace, merge
from itertools import islice
from typing import Any

from ....events import event_types
from ....events.queue_config import QueueConfig
from ....events.units import Instant, to_microseconds
from ....projections.resource_vector import (
    ResourceVector,
    get_dominant_share,
    has_capacity,
    scale_vector,
)
from ....projections.state.queues import Queue
from ....projections.state.workloads import Container, Request
from .. import lifecycle
from ..allocator import find_hard_blocker
from ..event_emitter import EventEmitter
from ..pending.ordering_policy import SortKey, get_effective_priority, get_request_key
from ..pending.partition_index import PartitionIndex
from ..pending.scheduling_unit import SchedulingUnit
from ..timers import get_earliest
from ..wake_timer import WakeTimer
from .cycle_state import PreemptionState
from .deadlock import DeadlockDetector
from .delay_tracker import DelayTracker
from .eligibility import find_scopes
from .eviction_tracker import EvictionTracker, build_queue_details
from .policy import UnitPreemptionPolicy
from .unit_policies import GuaranteePolicy, PinnedPolicy
from .victim_selection import MAX_FAILED_SEARCHES, PreemptionPlan, VictimSearch

# The number of preemption plans that are considered against a unit that is about to start.
_MAX_TAKEOVER_PLANS = 8

_Candidate = tuple[SortKey, SchedulingUnit, list[Container]]


class Preemptor:
    """Preempts for guarantees and for admins' pinned requests. `VictimSearch` selects the victims.

    A cycle runs at each multiple of `preemption.interval`, and when a request's delay runs out.
    """

    def __init__(
        self, index: PartitionIndex, emitter: EventEmitter, evictions: EvictionTracker
    ) -> None:
        self._index = index
        self._emitter = emitter
        self._evictions = evictions
        self._interval = max(1, to_microseconds(index.partition.root.policy.preemption_interval))
        config = index.partition.config
        self._is_enabled = config.preemption and _has_guarantee(config.root)
        self._resolves_deadlocks = config.preemption
        self._delays = DelayTracker(self._get_delay)
        self._newly_eligible: tuple[Instant, list[Request]] = (0, [])
        self._next_cycle_at: Instant | None = None
        self._wake_timer = WakeTimer(index.timers)
        # Whether anything has changed since a cycle last found nothing to do.
        self.has_changes = True

    def add_request(self, request: Request) -> None:
        if self._is_enabled or request.options.privileged or self._has_running_master(request):
            self._delays.add_request(request, self._emitter.now)

    def _has_running_master(self, request: Request) -> bool:
        return self._resolves_deadlocks and request.application in self._index.running.masters

    def _get_delay(self, request: Request) -> int | None:
        """Return how long `request` must wait before it may preempt, or None if it never may."""
        leaf = request.application.queue
        if not request.options.preempts:
            return None
        if request.options.is_privileged_pin:
            return 0
        may_preempt = self._is_enabled or self._has_running_master(request)
        return to_microseconds(leaf.policy.preemption_delay) if may_preempt else None

    def _is_preemptor(self, request: Request) -> bool:
        return request.equivalence_class is not None and self._get_delay(request) is not None

    def run(self) -> bool:
        """Run a cycle if one is due, and return whether it emitted anything.

        Call it only when no unit can be allocated or reserved.
        """
        has_emitted = self._run_due_cycle()
        self._wake_timer.set_deadline(
            get_earliest(self._next_cycle_at, self._delays.get_next_deadline())
        )
        return has_emitted

    def _run_due_cycle(self) -> bool:
        now, index = self._emitter.now, self._index
        is_due = self._update_eligibility(now)
        if self._delays.eligible_leaves and not index.partition.root.pending:
            self._drop_idle_leaves()
        if self._next_cycle_at is not None and self._next_cycle_at <= now:
            is_due, self._next_cycle_at = True, None
        partition = index.partition
        may_deadlock = self._resolves_deadlocks and index.running.masters
        may_preempt = index.units.pinned_units or self._is_enabled or may_deadlock
        if not (may_preempt and partition.root.pending != partition.root.nominated):
            return False
        is_cycle_boundary = not now % self._interval or any(
            map(self._is_preemptor, self._newly_eligible[1])
        )
        if is_due or (self.has_changes and is_cycle_boundary):
            self.has_changes = False
            if self._run_cycle():
                return True
        if self.has_changes:
            self._next_cycle_at = (now // self._interval + 1) * self._interval
        return False

    def _update_eligibility(self, now: Instant) -> bool:
        """Return whether a request's `preemption.delay` has run out since the last call."""
        new_masters = self._index.running.new_masters
        while new_masters:
            containers = new_masters.popitem()[0].containers.values()
            # With guarantees, every request has been added on arrival.
            if not self._is_enabled:
                for request in {c.request: None for c in containers if c.request.equivalence_class}:
                    self.add_request(request)
        if self._newly_eligible[0] != now:
            self._newly_eligible = (now, [])
        is_due = False
        for at, request in self._delays.pop_due(now):
            is_due |= self._is_preemptor(request)
            if at == now:
                self._newly_eligible[1].append(request)
        return is_due

    def _run_cycle(self) -> bool:
        """Plan and execute preemptions, and return whether any event was emitted."""
        cluster = self._emitter.cluster
        position = cluster.position
        # Plans under `preemption.observe` free nothing, so each pass has its own state. They do
        # not continue a truncated cycle.
        is_truncated = False
        for observing in (True, False):
            state = self._evictions.create_state()
            plans = list(self._iterate_plans(state, observing=observing))
            is_truncated = len(plans) == state.max_plans
            for plan in self._throttle_plans(plans):
                self._execute_plan(plan)
        if is_truncated:
            self._next_cycle_at = self._emitter.now
        is_idle = cluster.position == position
        if is_idle and self._resolves_deadlocks and self._index.running.masters:
            self._resolve_deadlock()
        return cluster.position > position

    def _resolve_deadlock(self) -> None:
        if plan := DeadlockDetector(self._evictions.create_state()).find_plan():
            self._execute_plan(plan)

    def preempt_before_allocation(self, starting_unit: SchedulingUnit) -> bool:
        """If a waiting preemptor could evict `starting_unit`, a reservation or a retry, as soon
        as it starts, nominate that preemptor instead.

        Return whether it did, in which case `starting_unit` must not be allocated.
        """
        is_enabled = self._is_enabled or self._index.units.pinned_units
        if (
            not is_enabled
            or starting_unit.is_preemptor
            or not (starting_unit.reserved_containers or starting_unit.request.attempt > 1)
        ):
            return False
        if not self._list_eligible_leaves():
            return False
        emitter, state = self._emitter, self._evictions.create_state(includes_running=False)
        for plan in islice(self._iterate_plans(state), _MAX_TAKEOVER_PLANS):
            unit = plan.unit
            if unit is starting_unit:
                continue
            starting_nodes = (
                scheduler_node.node for scheduler_node in starting_unit.reserved_nodes
            )
            competes = set(plan.nodes).intersection(starting_nodes) or any(
                unit.get_requirement(quota).get_insufficient_mask(
                    quota.get_headroom(unit, unit.requirement, emitter.now)
                )
                & quota.account.limit_mask
                for quota in set(unit.quotas).intersection(starting_unit.quotas)
            )
            if (
                competes or not starting_unit.reserved_containers
            ) and plan.policy.may_take_reservation(starting_unit):
                lifecycle.unreserve_containers(
                    emitter,
                    starting_unit.reserved_containers,
                    plan.policy.cause,
                    by=plan.preemptors[0].id,
                )
                self._execute_plan(plan)
                return True
        return False

    def _iterate_plans(
        self, state: PreemptionState, *, observing: bool = False
    ) -> Iterator[PreemptionPlan]:
        """Yield plans, each for the leaf that is then furthest below its guarantee."""
        index, leaves = self._index, self._list_eligible_leaves()
        if not leaves:
            return
        underserved = index.underserved_queues.find_underserved(state.usage)
        if not (underserved or index.units.pinned_units):
            return
        searches = [
            (_get_underservice_key(leaf, state), self._iterate_leaf_plans(state, leaf), leaf)
            for leaf in leaves
            if (index.units.pinned_units or not underserved.isdisjoint(leaf.path_to_root))
            and leaf.policy.preemption_observe == observing
            and not self._is_cooling_down(leaf)
        ]
        heapify(searches)
        plan_count = 0
        while searches and plan_count < state.max_plans:
            _, search, leaf = searches[0]
            if plan := next(search, None):
                heapreplace(searches, (_get_underservice_key(leaf, state), search, leaf))
                plan_count += 1
                yield plan
            else:
                heappop(searches)

    def _list_eligible_leaves(self) -> Collection[Queue]:
        """Return the waiting leaves, without those known to have no request past its delay."""
        index, delays = self._index, self._delays
        self._drop_idle_leaves()
        if index.units.pinned_units:
            return index.get_waiting_leaves()
        if not self._is_enabled:
            return ()
        delays.advance(self._emitter.now)
        return delays.eligible_leaves

    def _drop_idle_leaves(self) -> None:
        self._delays.eligible_leaves = {
            leaf
            for leaf in self._delays.eligible_leaves
            if leaf.pending or (leaf.exists and self._index.get_leaf_units(leaf))
        }

    def _is_cooling_down(self, leaf: Queue) -> bool:
        """Return whether a leaf whose preemption is throttled must still wait for the next
        interval.
        """
        last, policy = self._index.partition.preempted_at, leaf.policy
        if last is None or min(policy.preemption_damping, policy.preemption_round_limit) >= 1:
            return False
        is_cooling_down = self._emitter.now < last + to_microseconds(policy.preemption_interval)
        self.has_changes |= is_cooling_down
        return is_cooling_down

    def _iterate_leaf_plans(self, state: PreemptionState, leaf: Queue) -> Iterator[PreemptionPlan]:
        """Yield a plan for each waiting container or gang of `leaf` that can preempt, in order."""
        infeasible_units: set[SchedulingUnit] = set()
        failed: dict[Any, list[ResourceVector]] = {}
        planned_usage: dict[Any, ResourceVector] = {}
        units = self._index.get_leaf_units(leaf)
        candidates = merge(
            *(self._iterate_preemptors(unit, infeasible_units) for unit in units),
            key=lambda candidate: candidate[0],
        )
        failure_count = 0
        for _, unit, members in candidates:
            request = members[0].request
            failure_key = (
                request.options,
                request.application.spec.user,
                unit.is_gang and unit,
                unit.avoided_nodes,
            )
            # A request that is at least as large in every resource as one that failed would fail
            # too.
            is_larger = any(
                has_capacity(unit.requirement.vector, need) for need in failed.get(failure_key, ())
            )
            policy = None if is_larger else self._create_policy(unit, members, state, planned_usage)
            plan = (
                None
                if policy is None
                else VictimSearch(state, policy, unit, members).select_victims()
            )
            if plan is None:
                infeasible_units.add(unit)
                if policy is not None:
                    failed.setdefault(failure_key, []).append(unit.requirement.vector)
                    failure_count += 1
                if failure_count == MAX_FAILED_SEARCHES:
                    return
                continue
            for quota in unit.quotas:
                planned_usage[quota] = (
                    planned_usage.get(quota, 0) + unit.get_requirement(quota).vector
                )
            yield plan

    def _iterate_preemptors(
        self, unit: SchedulingUnit, infeasible_units: set[SchedulingUnit]
    ) -> Iterator[_Candidate]:
        for members in unit.iterate_member_groups():
            if unit in infeasible_units:
                return
            request = members[0].request
            delay = self._get_delay(request)
            if delay is None:
                return
            if request.ordering_time + delay <= self._emitter.now:
                yield (get_request_key(request), members[0].serial), unit, members

    def _create_policy(
        self,
        unit: SchedulingUnit,
        members: list[Container],
        state: PreemptionState,
        planned_usage: dict[Any, ResourceVector],
    ) -> UnitPreemptionPolicy | None:
        """Return the policy under which `members` of `unit` may preempt, or None."""
        request = unit.request
        leaf = request.application.queue
        is_pinned = request.options.is_privileged_pin
        scopes = (
            []
            if is_pinned
            else find_scopes(leaf, unit.requirement, get_effective_priority(request), state.usage)
        )
        if not (scopes or is_pinned) or find_hard_blocker(self._index, unit):
            return None
        for quota in unit.quotas:
            account, requirement = quota.account, unit.get_requirement(quota)
            # Victims can free headroom under a queue's maximum, but under no other quota.
            if not quota.rule.covers_whole_queue or is_pinned:
                used = account.allocated + account.nominated + planned_usage.get(quota, 0)
                if requirement.get_insufficient_mask(
                    account.limit - used
                ) & account.limit_mask and (used or is_pinned):
                    return None
            # Reservations in its own leaf cannot be victims, and would keep it from starting
            # anyway.
            is_reserved = account.queue is leaf and account.reserved and not is_pinned
            if (
                is_reserved
                and requirement.get_insufficient_mask(
                    quota.get_headroom(unit, requirement, state.now)
                )
                & account.limit_mask
            ):
                return None
        if is_pinned:
            return PinnedPolicy(state, unit, members)
        return GuaranteePolicy(state, unit, members, scopes)

    def _throttle_plans(self, plans: list[PreemptionPlan]) -> list[PreemptionPlan]:
        """Apply damping and the cycle's limit, keeping at least one plan.

        Later plans depend on earlier ones, so the result is a prefix of `plans`.
        """
        capacity, evicted = self._index.partition.capacity, 0
        for count, plan in enumerate(plans):
            policy = plan.preemptors[0].request.application.queue.policy
            evicted += sum(choice.victim.vector for choice in plan.choices)
            is_damped = count >= int(len(plans) * policy.preemption_damping + 0.5)
            round_limit = policy.preemption_round_limit
            if count and (
                is_damped
                or (
                    round_limit < 1
                    and not has_capacity(scale_vector(capacity, round_limit), evicted)
                )
            ):
                return plans[:count]
        return plans

    def _execute_plan(self, plan: PreemptionPlan) -> None:
        """Evict the plan's victims, and nominate its preemptors on their nodes."""
        emitter, index, preemptor = self._emitter, self._index, plan.preemptors[0]
        application = preemptor.request.application
        is_observed = application.queue.policy.preemption_observe
        if is_observed and preemptor.is_preemption_observed:
            return
        cause = plan.policy.cause
        for choice in plan.choices:
            scope = choice.victim_queue.scope
            details = (
                preemptor.id,
                emitter.cluster.resource_registry.get_names(choice.victim_queue.mask),
                build_queue_details(choice.victim.leaf, choice.victim_queue_usage),
                build_queue_details(
                    scope.queue if scope else application.queue, choice.preemptor_queue_usage
                ),
            )
            self._evictions.evict_victim(choice.victim, details, cause, observe=is_observed)
        if is_observed:
            return
        for node in dict.fromkeys(plan.nodes):
            for reservation in index.reserved.get_node_reservations(node):
                if (
                    not reservation.is_preemptor
                    and preemptor not in reservation.reserved_containers
                ):
                    lifecycle.unreserve_containers(
                        emitter, reservation.reserved_containers, cause, by=preemptor.id
                    )
        ids, nodes = [c.id for c in plan.preemptors], [node.id for node in plan.nodes]
        emitter.emit(event_types.ContainerReserved(application.id, ids, nodes, taker=True), cause)


def _has_guarantee(queue: QueueConfig) -> bool:
    descendants = filter(None, (queue.template, *queue.children))
    return queue.guaranteed is not None or any(map(_has_guarantee, descendants))


def _get_underservice_key(leaf: Queue, state: PreemptionState) -> SortKey:
    """Return a key that sorts the leaf furthest below its guarantee first, from the root down."""
    return tuple(
        (get_dominant_share(state.usage[q], q.effective_guarantee), q.path)
        for q in leaf.path_to_root[-2::-1]
    )
