"""Maintains a partition's scheduler nodes and candidate sets as its nodes change."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable

from ....events.specs import Constraints
from ....projections.state.nodes import Node
from ....projections.state.queues import Partition
from ....projections.state.workloads import Request
from ..wait_queue import WaitQueue
from .candidate_set import CandidateSet, FitCache, NodeMatcher
from .filters import find_mismatch, is_schedulable
from .gpu_binpacking import GpuBinPacker
from .keyed_wait_queues import KeyedWaitQueues
from .node_snapshot import NodeSnapshot
from .scheduler_node import SchedulerNode
from .scoring import NodeScorer
from .trial_allocation import TrialAllocation
from .wake_event import WakeEvent

_MAX_IDLE_MATCHERS = 32
# Evaluating this many requirements on a node costs about as much as keeping it in a candidate set.
_REQUIREMENTS_PER_NODE_COST = 16

_MatcherKey = tuple[Constraints, str | None, bool]


class NodeIndex:
    """The scheduler nodes of one partition, by id and by label, and the candidate sets in use."""

    def __init__(self, partition: Partition) -> None:
        self._node_order = partition.config.node_order
        weights = partition.config.resource_weights
        # By whether they pack. If the queue file sets no node order, only work without GPUs is
        # spread.
        self._scorers = {
            False: NodeScorer(
                weights,
                partition.resource_registry,
                is_binpacking=False,
                gpu_nodes_last=not self._node_order,
            ),
            True: NodeScorer(weights, partition.resource_registry, is_binpacking=True),
        }
        self.packer = GpuBinPacker()
        self.by_id: dict[str, SchedulerNode] = {}
        # Lost nodes by id. They have no scheduler node, but may return.
        self.lost_nodes: dict[str, Node] = {}
        self._nodes_by_label: dict[tuple[str, str], set[SchedulerNode]] = {}
        self._labels: dict[SchedulerNode, dict[str, str]] = {}
        self._matchers: dict[_MatcherKey, NodeMatcher] = {}
        # By the id of the node that their constraints name, or None.
        self._matchers_by_pinned_node: dict[str | None, dict[NodeMatcher, None]] = {}
        self._idle_matchers: OrderedDict[NodeMatcher, None] = OrderedDict()
        self._candidate_sets: dict[CandidateSet, None] = {}
        # Each list is also the node's `observers`.
        self._sets_by_node: dict[SchedulerNode, list[CandidateSet]] = {}
        self._open_trials: list[TrialAllocation] = []
        self._freed_sets: list[CandidateSet] = []
        # The nodes that are reserved, other than for preemptors.
        self.reserved: dict[SchedulerNode, None] = {}
        self.keyed_wait_queues = KeyedWaitQueues()

    def begin_trial(self) -> TrialAllocation:
        """Return a context manager that drops the placements made in it, unless it is committed."""
        return TrialAllocation(self._open_trials)

    def record_failure(self, key: Hashable, wake_event: WakeEvent) -> WaitQueue:
        """Record that the placement of `key` fails until `wake_event`. Return its wait queue."""
        if self._open_trials:
            # Tentative containers may be the cause, and no entry is enqueued during a trial.
            return WaitQueue()
        return self.keyed_wait_queues.close_wait_queue(key, wake_event)

    def get_fit_cache(self, request: Request) -> FitCache:
        """Return the fit cache for `request`, and index its constraints on first use."""
        constraints, spec = request.options.constraints, request.application.spec
        user = spec.user if constraints.agent and not spec.by_admin else None
        is_binpacking = (
            self._node_order == "binpacking" if self._node_order else bool(request.requirement.gpu)
        )
        key = (constraints, user, is_binpacking)
        return (self._matchers.get(key) or self._create_matcher(key)).get_fit_cache(request)

    def _create_matcher(self, key: _MatcherKey) -> NodeMatcher:
        constraints, user, is_binpacking = key
        matching = dict.fromkeys(
            scheduler_node
            for scheduler_node in self._preselect_nodes(constraints)
            if not find_mismatch(scheduler_node.node.spec, constraints, user)
        )
        equal_sets = (
            candidate_set
            for candidate_set in (self._sets_by_node[next(iter(matching))] if matching else ())
            if candidate_set.is_binpacking == is_binpacking
            and candidate_set.nodes.keys() == matching.keys()
        )
        candidate_set = next(equal_sets, None) or self._create_set(
            matching, is_binpacking=is_binpacking
        )
        matcher = self._matchers[key] = NodeMatcher(constraints, user, candidate_set)
        self._matchers_by_pinned_node.setdefault(constraints.node, {})[matcher] = None
        self._idle_matchers[matcher] = None
        return matcher

    def _create_set(
        self, scheduler_nodes: Iterable[SchedulerNode], *, is_binpacking: bool
    ) -> CandidateSet:
        candidate_set = CandidateSet(
            self._scorers[is_binpacking], self.packer if is_binpacking else None, self._open_trials
        )
        self._candidate_sets[candidate_set] = None
        for scheduler_node in scheduler_nodes:
            self._add_to_set(scheduler_node, candidate_set)
        return candidate_set

    def _add_to_set(self, scheduler_node: SchedulerNode, candidate_set: CandidateSet) -> None:
        candidate_set.add(scheduler_node)
        self._sets_by_node[scheduler_node].append(candidate_set)

    def _split_set(self, candidate_set: CandidateSet, matchers: list[NodeMatcher]) -> CandidateSet:
        """Move `matchers` to a copy of `candidate_set`, and return the copy."""
        duplicate = self._create_set(candidate_set.nodes, is_binpacking=candidate_set.is_binpacking)
        for matcher in matchers:
            matcher.move_to_set(duplicate)
        candidate_set.replace_wait_queues()
        return duplicate

    def estimate_index_cost(self, constraints: Constraints) -> int:
        """Return the cost, in nodes, of a candidate set for `constraints`. One node is free."""
        node_count = len(self._preselect_nodes(constraints))
        requirement_count = len(constraints.selector) + len(constraints.tolerations)
        requirement_count += sum(map(len, constraints.affinity))
        return (
            node_count * (1 + requirement_count // _REQUIREMENTS_PER_NODE_COST)
            if node_count > 1
            else 0
        )

    def _preselect_nodes(self, constraints: Constraints) -> Collection[SchedulerNode]:
        """Return a superset of the matching nodes, by the selector's most selective label."""
        if constraints.node:
            return [self.by_id[constraints.node]] if constraints.node in self.by_id else []
        choices = [
            [
                self._nodes_by_label.get((requirement.key, value), set())
                for value in requirement.values
            ]
            for requirement in constraints.selector
        ]
        if not choices:
            return self.by_id.values()
        return set().union(*min(choices, key=lambda sets: sum(map(len, sets))))

    def count_unit(self, matcher: NodeMatcher, change: int) -> None:
        """Add `change` to the unit count of `matcher`. Only a few unused matchers stay cached."""
        if not matcher.unit_count:
            self._idle_matchers.pop(matcher, None)
        matcher.unit_count += change
        if not matcher.unit_count:
            self._idle_matchers[matcher] = None

    def end_pass(self) -> None:
        """Reset the record of freed nodes, and evict the oldest unused matchers."""
        for candidate_set in self._freed_sets:
            candidate_set.end_pass()
        self._freed_sets.clear()
        while len(self._idle_matchers) > _MAX_IDLE_MATCHERS:
            self._remove_matcher(self._idle_matchers.popitem(last=False)[0])

    def _remove_matcher(self, matcher: NodeMatcher) -> None:
        candidate_set, pinned_node = matcher.candidate_set, matcher.constraints.node
        del self._matchers[matcher.constraints, matcher.user, candidate_set.is_binpacking]
        del self._matchers_by_pinned_node[pinned_node][matcher]
        if not self._matchers_by_pinned_node[pinned_node]:
            del self._matchers_by_pinned_node[pinned_node]
        del candidate_set.matchers[matcher]
        if not candidate_set.matchers:
            del self._candidate_sets[candidate_set]
            for scheduler_node in candidate_set.nodes:
                self._sets_by_node[scheduler_node].remove(candidate_set)

    def add(self, node: Node) -> SchedulerNode:
        """Index a node that is new or has changed. The caller must refresh the result."""
        scheduler_node = self.remove(node.id) or SchedulerNode(node)
        self.by_id[node.id] = scheduler_node
        scheduler_node.observers = self._sets_by_node[scheduler_node] = []
        self._labels[scheduler_node] = node.spec.labels
        for label in node.spec.labels.items():
            self._nodes_by_label.setdefault(label, set()).add(scheduler_node)
        matchers_by_set: dict[CandidateSet, list[NodeMatcher]] = {}
        for pinned_node in (None, node.id):
            for matcher in self._matchers_by_pinned_node.get(pinned_node, ()):
                if not find_mismatch(node.spec, matcher.constraints, matcher.user):
                    matchers_by_set.setdefault(matcher.candidate_set, []).append(matcher)
        for candidate_set, matchers in matchers_by_set.items():
            if len(matchers) < len(candidate_set.matchers):
                candidate_set = self._split_set(candidate_set, matchers)
            self._add_to_set(scheduler_node, candidate_set)
        return scheduler_node

    def remove(self, id: str) -> SchedulerNode | None:
        self.lost_nodes.pop(id, None)
        scheduler_node = self.by_id.pop(id, None)
        if scheduler_node:
            scheduler_node.observers = ()
            for candidate_set in self._sets_by_node.pop(scheduler_node):
                candidate_set.remove(scheduler_node)
            for label in self._labels.pop(scheduler_node).items():
                self._nodes_by_label[label].remove(scheduler_node)
                if not self._nodes_by_label[label]:
                    del self._nodes_by_label[label]
        return scheduler_node

    def update_capacity(self, scheduler_node: SchedulerNode) -> None:
        """Recompute what depends on the node itself. Call it after any change but to its
        containers.
        """
        scheduler_node.is_schedulable = is_schedulable(scheduler_node.node)
        scheduler_node.allocatable = (
            NodeSnapshot(scheduler_node.node).remove_all_containers().available
        )
        self.wake_reservation_waiters(self._sets_by_node[scheduler_node])

    def record_gain(self, scheduler_node: SchedulerNode) -> None:
        """Wake the units that may fit on `scheduler_node` now."""
        for candidate_set in self._sets_by_node.get(scheduler_node, ()):
            if candidate_set.record_gain(scheduler_node):
                self._freed_sets.append(candidate_set)
        self.keyed_wait_queues.wake_on_gain()

    def wake_reservation_waiters(
        self, candidate_sets: Iterable[CandidateSet] | None = None
    ) -> None:
        for candidate_set in self._candidate_sets if candidate_sets is None else candidate_sets:
            candidate_set.wake_reservation_waiters()
