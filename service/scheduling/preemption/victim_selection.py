"""Victim selection: chooses the containers to preempt, as a `PreemptionPolicy` permits."""

from collections.abc import Collection, Iterable, Iterator
from functools import reduce
from operator import or_

from msgspec import Struct

from ....projections.resource_vector import ResourceMask, ResourceVector, apply_mask
from ....projections.state.nodes import Node
from ....projections.state.queues import Account, Queue
from ....projections.state.workloads import Container, Request
from ..nodes.candidate_set import FitCache
from ..nodes.gang_placer import select_gang_placer
from ..nodes.node_snapshot import ContainerSet, NodeSnapshot
from ..pending.scheduling_unit import SchedulingUnit
from .candidate_index import CandidateList, CandidatesByLeaf
from .cycle_state import PreemptionState
from .eligibility import VictimQueue
from .policy import PreemptionPolicy, QuotaDeficit, UnitPreemptionPolicy
from .victims import PROTECTION_TIERS, Victim

# After this many nodes have failed, a search checks whether any remaining node could succeed.
_FEASIBILITY_CHECK_AFTER = 16
# A failed search has examined every victim, so a leaf gets only this many in one cycle.
MAX_FAILED_SEARCHES = 32


class VictimChoice(Struct, frozen=True):
    """A selected victim, with the state that the eviction event records as its justification."""

    victim: Victim
    victim_queue: VictimQueue
    # The usage of the victim's leaf, and of the preemptor's scope queue, when it was selected.
    victim_queue_usage: ResourceVector
    preemptor_queue_usage: ResourceVector


class PreemptionPlan(Struct, frozen=True):
    """The victims to evict, and the node on which each of `preemptors` then fits."""

    unit: SchedulingUnit
    policy: UnitPreemptionPolicy
    preemptors: list[Container]
    nodes: list[Node]
    choices: list[VictimChoice]


class VictimSelection:
    """Selects victims for the quota deficits of `policy`, and deducts them from `state.usage`."""

    def __init__(self, state: PreemptionState, policy: PreemptionPolicy, queue: Queue) -> None:
        self._state = state
        self._policy = policy
        # The queue for which the victims are selected.
        self._queue = queue
        self._choices: list[VictimChoice] = []
        # For each list, the index of the first candidate that is not selected.
        self._start_indexes: dict[CandidateList, int] = {}
        self._max_tier = PROTECTION_TIERS[-1]

    def reduce_deficits(self) -> list[Victim]:
        """Return the victims that remove the deficits, or reduce them as far as is possible."""
        self._select_victims_for_queue_maxima()
        self._reprieve_victims()
        return [choice.victim for choice in self._choices]

    def _select_victims_for_queue_maxima(self) -> bool:
        """Select victims until no deficit remains. Return whether that worked."""
        while deficits := self._list_deficits():
            deficit = deficits[0]
            if not self._select_next_victim(self._get_candidates(), deficit.mask, deficit.account):
                return False
        return True

    def _list_deficits(self) -> list[QuotaDeficit]:
        return self._policy.list_deficits(
            choice.victim for choice in self._choices if choice.victim.is_selected
        )

    def _get_exceeded_mask(self) -> ResourceMask:
        return reduce(or_, (deficit.mask for deficit in self._list_deficits()), 0)

    def _get_candidates(self, node: Node | None = None) -> CandidatesByLeaf:
        candidate_index = self._state.candidate_index
        return (
            {}
            if candidate_index is None
            else candidate_index.get_node_candidates(node)
            if node
            else candidate_index.all_candidates
        )

    def _iterate_victims(
        self, candidates: CandidatesByLeaf, insufficient_mask: ResourceMask
    ) -> Iterator[tuple[Victim, VictimQueue]]:
        def iterate_remaining(leaf: Queue) -> Iterator[Victim]:
            candidate_list = candidates[leaf]
            start = self._start_indexes[candidate_list] = candidate_list.skip_selected(
                self._start_indexes.get(candidate_list, candidate_list.finalized_count)
            )
            return candidate_list.iterate_from(start)

        return self._policy.iterate_victims(
            candidates, iterate_remaining, insufficient_mask, self._max_tier
        )

    def _select_next_victim(
        self,
        candidates: CandidatesByLeaf,
        insufficient_mask: ResourceMask,
        account: Account | None = None,
    ) -> bool:
        """Select the first victim that holds some of `insufficient_mask`, in `account` if one is
        given.
        """
        for victim, victim_queue in self._iterate_victims(candidates, insufficient_mask):
            if account is None or account in victim.containers[0].request.accounts:
                self._select_victim(victim, victim_queue)
                return True
        return False

    def _select_victim(self, victim: Victim, victim_queue: VictimQueue) -> None:
        usage = self._state.usage
        preemptor_usage = usage[victim_queue.scope.queue if victim_queue.scope else self._queue]
        self._choices.append(
            VictimChoice(victim, victim_queue, usage[victim.leaf], preemptor_usage)
        )
        self._set_selected(victim, is_selected=True)

    def _set_selected(self, victim: Victim, *, is_selected: bool) -> None:
        victim.is_selected = is_selected
        self._state.usage.add(victim.leaf, -victim.vector if is_selected else victim.vector)
        if not is_selected:
            self._start_indexes.clear()

    def _reprieve_victims(self) -> None:
        """Deselect each victim that the others make unnecessary, the most protected first."""
        if len(self._choices) < 2:
            return
        remaining_mask = self._get_exceeded_mask()
        for choice in sorted(self._choices, key=lambda choice: choice.victim.protection_tier)[::-1]:
            self._set_selected(choice.victim, is_selected=False)
            if self._is_needed(choice.victim, remaining_mask):
                self._set_selected(choice.victim, is_selected=True)
        self._choices = [choice for choice in self._choices if choice.victim.is_selected]

    def _is_needed(self, victim: Victim, remaining_mask: ResourceMask) -> bool:
        """Return whether deselecting `victim` has added a deficit, or increased a remaining one."""
        return self._get_exceeded_mask() != remaining_mask or bool(
            apply_mask(victim.vector, remaining_mask)
        )


class VictimSearch(VictimSelection):
    """Also selects victims so that `members` fit on nodes. On failure, `state` is unchanged."""

    def __init__(
        self,
        state: PreemptionState,
        policy: UnitPreemptionPolicy,
        unit: SchedulingUnit,
        members: list[Container],
    ) -> None:
        super().__init__(state, policy, unit.request.application.queue)
        self._unit_policy = policy
        self._unit = unit
        self._members = members
        self._member_nodes: list[Node] = []
        # For each node that has been changed: its snapshot without the victims, and the members on
        # it.
        self._snapshots: dict[Node, NodeSnapshot] = {}
        self._members_by_node: dict[Node, ContainerSet] = {}

    def select_victims(self) -> PreemptionPlan | None:
        """Return a plan, or None if no permitted victims make the unit fit.

        It selects victims until each member fits on a node and every maximum has headroom, and then
        reprieves those that are not needed. A higher protection tier is tried only if the lower
        ones fail.
        """
        for tier in self._unit_policy.tiers:
            self._max_tier = tier
            if self._place_members() and self._select_victims_for_queue_maxima():
                self._reprieve_victims()
                self._state.usage.add(self._queue, self._unit.requirement.vector)
                if self._choices and self._state.candidate_index:
                    self._state.candidate_index.finalize_victims(
                        choice.victim for choice in self._choices
                    )
                return PreemptionPlan(
                    self._unit, self._unit_policy, self._members, self._member_nodes, self._choices
                )
            self._member_nodes.clear()
            self._members_by_node.clear()
            self._undo_choices(0, self._snapshots)
            if not self._has_feasible_node(self._unit.parts[0][1], self._members[0].request, ()):
                break
        return None

    def _place_members(self) -> bool:
        unit, request = self._unit, self._members[0].request
        parts = unit.parts if unit.is_gang else [(request, unit.parts[0][1], len(self._members))]
        nodes = select_gang_placer(request).place_members(parts, self._place_part)
        return nodes is not None

    def _place_part(self, request: Request, fit_cache: FitCache, count: int) -> list[Node]:
        """Find a node for each of `count` members of `request`, until one has none."""
        nodes: list[Node] = []
        while len(nodes) < count and (node := self._find_node(fit_cache, request)):
            nodes.append(node)
            self._member_nodes.append(node)
            self._members_by_node[node] = self._members_by_node.get(
                node, ContainerSet()
            ).with_request(request)
            self._try_rebuild_snapshot(node)
        return nodes

    def _find_node(self, fit_cache: FitCache, request: Request) -> Node | None:
        """Return a node for one member, selecting victims only if no node fits without them."""
        reserved_nodes: list[Node] = []
        for node in self._state.iterate_feasible_nodes(fit_cache, request):
            if self._may_use_node(node):
                return node
            reserved_nodes.append(node)
        choice_count = len(self._choices)
        node = self._select_victims_for_request(fit_cache, request)
        # Preempting on `node` cancels its reservation. If that reservation also holds one of
        # `reserved_nodes`, use that node, which needs no victims.
        cancelled_reservations = (
            set(self._get_other_reservations(node))
            if node and len(self._choices) > choice_count
            else ()
        )
        if not cancelled_reservations:
            return node
        for other in reserved_nodes:
            if self._get_other_reservations(other)[0] in cancelled_reservations:
                self._undo_choices(choice_count, ())
                return other
        return node

    def _get_other_reservations(self, node: Node) -> list[SchedulingUnit]:
        reservations = self._state.index.reserved.get_node_reservations(node)
        return [unit for unit in reservations if not unit.is_preemptor and unit is not self._unit]

    def _may_use_node(self, node: Node) -> bool:
        """Return whether `node` is unreserved, or its reservation would be a permitted victim."""
        if node in self._snapshots:
            return True
        others = self._get_other_reservations(node)
        return not others or self._unit_policy.may_take_reservation(others[0])

    def _select_victims_for_request(self, fit_cache: FitCache, request: Request) -> Node | None:
        """Select victims on one node until `request` fits, trying nodes in the order of their
        victims.
        """
        state, tried_nodes = self._state, set[Node]()
        pinned_node = request.options.constraints.node
        candidates = self._get_candidates(
            next(iter(fit_cache.candidate_set.nodes)).node if pinned_node else None
        )
        for victim, _ in self._iterate_victims(candidates, request.requirement.mask):
            for container in victim.containers:
                node = container.node
                assert node
                scheduler_node = state.index.nodes.by_id[node.id]
                if (
                    node in tried_nodes
                    or not scheduler_node.is_schedulable
                    or not fit_cache.accepts_node(scheduler_node)
                ):
                    continue
                tried_nodes.add(node)
                if request.requirement.fits_in(
                    scheduler_node.allocatable
                ) and self._select_victims_on_node(node, request):
                    return node
                if len(tried_nodes) == _FEASIBILITY_CHECK_AFTER and not self._has_feasible_node(
                    fit_cache, request, tried_nodes
                ):
                    return None
        return None

    def _has_feasible_node(
        self, fit_cache: FitCache, request: Request, tried_nodes: Collection[Node]
    ) -> bool:
        """Return whether `request` could fit outside `tried_nodes` with all victims evicted."""
        state = self._state
        victim_queues = self._unit_policy.iterate_victim_queues(
            self._get_candidates(), request.requirement.mask
        )
        priorities = {
            victim_queue.leaf: victim_queue.max_priority for victim_queue in victim_queues
        }
        nodes = (
            scheduler_node.node
            for scheduler_node in filter(fit_cache.accepts_node, fit_cache.candidate_set.nodes)
            if scheduler_node.node not in tried_nodes
        )
        return bool(priorities) and any(
            state.could_fit_after_eviction(n, request, priorities) for n in nodes
        )

    def _select_victims_on_node(self, node: Node, request: Request) -> bool:
        """Select victims on `node` until `request` fits, or else undo that and return False."""
        state, start = self._state, len(self._choices)
        while insufficient_mask := request.requirement.get_insufficient_mask(
            state.get_snapshot(node).available
        ):
            if not self._select_next_victim(self._get_candidates(node), insufficient_mask):
                break
        if state.get_snapshot(node).fits_request(request):
            return True
        self._undo_choices(start, ())
        return False

    def _set_selected(self, victim: Victim, *, is_selected: bool) -> None:
        super()._set_selected(victim, is_selected=is_selected)
        for container in victim.containers:
            assert container.node
            if is_selected:
                self._get_snapshot(container.node).remove_containers((container,))
            else:
                self._get_snapshot(container.node).restore_container(container)
        for node in {c.node: None for c in victim.containers if c.node}:
            self._try_rebuild_snapshot(node)

    def _get_snapshot(self, node: Node) -> NodeSnapshot:
        if node not in self._snapshots:
            self._snapshots[node] = self._state.get_snapshot(node).copy()
        return self._snapshots[node]

    def _try_rebuild_snapshot(self, node: Node) -> bool:
        """Recompute a node's snapshot from the victims and members so far. Return whether those
        fit.
        """
        snapshot = self._get_snapshot(node).copy()
        self._state.replace_snapshot(snapshot)
        return snapshot.add_containers(self._members_by_node.get(node, ContainerSet()))

    def _undo_choices(self, choice_count: int, nodes: Iterable[Node]) -> None:
        """Deselect all but the first `choice_count` victims, and refresh `nodes`."""
        while len(self._choices) > choice_count:
            self._set_selected(self._choices.pop().victim, is_selected=False)
        for node in nodes:
            self._try_rebuild_snapshot(node)

    def _is_needed(self, victim: Victim, remaining_mask: ResourceMask) -> bool:
        nodes = {container.node for container in victim.containers if container.node}
        return super()._is_needed(victim, remaining_mask) or not all(
            map(self._try_rebuild_snapshot, nodes)
        )
