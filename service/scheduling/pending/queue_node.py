"""One level of the scheduling queue: a heap of a queue's children, or of a leaf's entities.

Heaps persist between passes. A child is keyed again only if it has been invalidated, if the quotas
have changed, or if its key depends on the time and has expired.
"""

from bisect import bisect_left, insort
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count

from ....events.units import SECOND, Instant
from ....projections.state.queues import Queue
from .aging import AgingIndex, has_timed_out
from .ordering_policy import (
    EntityName,
    SortKey,
    compute_weights,
    get_lower_bound_key,
    get_ordering_policy,
    get_promoted_key,
    get_queue_key,
)
from .queue_entry import QueueEntry
from .scheduling_unit import SchedulingUnit
from .share_entity import HEAP_SLACK, FeasibilityChecker, ShareEntity

Entity = ShareEntity[SchedulingUnit]
Entry = QueueEntry[SchedulingUnit]
Checker = FeasibilityChecker[SchedulingUnit]
# A lower bound on the child's key, a tie-breaker, the child, and the entry for which the key is
# exact, if there is one.
_HeapEntry = tuple[SortKey, int, "QueueNode | Entity", Entry | None]

# For how long a lower bound on a time-dependent key is valid. A longer one is looser, so that each
# search computes more exact keys.
_KEY_BOUND_DURATION = 60 * SECOND
# With more stale entities than this, few can come first, so all get lower bounds.
_MAX_EXACT_KEYS = 32

_push_numbers = count()


class QueueNode:
    """A queue that has, or has had, pending work, with a heap of its children."""

    __slots__ = (
        "_aging",
        "_bounds_expire_at",
        "_child_weights",
        "_current_entities",
        "_heap",
        "_keyed_at",
        "_policy",
        "_priority_counts",
        "_quota_version",
        "_sorted_priorities",
        "_stale_children",
        "_step_number",
        "_volatile_entities",
        "_weight",
        "_weight_version",
        "competitor_count",
        "entities",
        "heap_entry",
        "parent",
        "path_to_root",
        "priority",
        "queue",
    )

    def __init__(self, queue: Queue, parent: "QueueNode | None", aging: AgingIndex) -> None:
        self._aging = aging
        self._policy = get_ordering_policy(queue)
        self.queue = queue
        self.parent = parent
        self.path_to_root: tuple[QueueNode, ...] = (self, *(parent.path_to_root if parent else ()))
        self.entities: dict[EntityName, Entity] = {}
        # The number of share entities in this queue and its descendants.
        self.competitor_count = 0
        # By priority, the number of a leaf's units or of a parent's children.
        self._priority_counts: dict[int, int] = {}
        self._sorted_priorities: list[int] = []
        self.priority: int | None = None
        # Its valid item in the heap of `parent`.
        self.heap_entry: object = None
        self._heap: list[_HeapEntry] = []
        self._stale_children: dict[QueueNode | Entity, None] = {}
        # The quota version and the time for which the keys in the heap were computed.
        self._quota_version = -1
        self._keyed_at: Instant = 0
        # Entities with mixed priorities, whose keys are valid for step `_step_number` only.
        self._volatile_entities: dict[Entity, None] = {}
        self._step_number = -1
        # Under a time-dependent policy, the entities whose keys are valid at `_keyed_at` only. The
        # others have lower bounds, which are valid up to `_bounds_expire_at`.
        self._current_entities: dict[Entity, None] = {}
        self._bounds_expire_at: Instant = 0
        # Its own weight and those of its children, each with the quota version that it is for.
        self._weight, self._weight_version = 1.0, -1
        self._child_weights: tuple[int, dict[Queue, float]] = (-1, {})

    def invalidate_child(self, child: "QueueNode | Entity") -> None:
        """Mark the key of `child` as stale, and that of each ancestor in its own parent."""
        for queue_node in self.path_to_root:
            queue_node._stale_children[child] = None
            child = queue_node

    def discard_child(self, child: "QueueNode | Entity") -> None:
        """Remove `child` from the order until it is next invalidated."""
        child.heap_entry = None
        self._stale_children.pop(child, None)

    def remove_child(self, child: "QueueNode | Entity") -> None:
        """Release the references to a `child` that no longer exists."""
        self.discard_child(child)
        if not isinstance(child, QueueNode):
            self._current_entities.pop(child, None)
            self._volatile_entities.pop(child, None)
        if not self.competitor_count:
            self._clear_heap()
        elif len(self._heap) > HEAP_SLACK:
            self._compact_heap()

    def _clear_heap(self) -> None:
        for item in self._heap:
            item[2].heap_entry = None
        self._heap.clear()

    def _compact_heap(self) -> None:
        """Drop the invalid items of the heap, if they are the majority."""
        heap = self._heap
        if len(heap) > 2 * len(self.entities or self.queue.children) + HEAP_SLACK:
            heap[:] = [item for item in heap if item[2].heap_entry is item]
            heapify(heap)

    def count_priority(self, priority: int, change: int) -> None:
        """Count a unit or child of `priority` in or out, and pass a new maximum to the parent."""
        counts, priorities = self._priority_counts, self._sorted_priorities
        previous_count = counts.get(priority, 0)
        counts[priority] = previous_count + change
        if not previous_count:
            insort(priorities, priority)
        elif not previous_count + change:
            del counts[priority], priorities[bisect_left(priorities, priority)]
        else:
            return
        policy, before = self.queue.policy, self.priority
        self.priority = None
        if counts:
            self.priority = policy.priority_offset + (
                0 if policy.priority_fence else priorities[-1]
            )
        if self.parent and self.priority != before:
            if self.priority is not None:
                self.parent.count_priority(self.priority, 1)
            if before is not None:
                self.parent.count_priority(before, -1)
            self.parent.invalidate_child(self)

    def compute_key(self) -> SortKey:
        """Return the sort key among its siblings."""
        queue = self.queue
        if self._weight_version != queue.partition.quota_version:
            assert self.parent
            self._weight_version = queue.partition.quota_version
            self._weight = self.parent._get_child_weight(queue)
        return get_queue_key(queue, self.priority or 0, self._weight)

    def _get_child_weight(self, child: Queue) -> float:
        version = child.partition.quota_version
        if self._child_weights[0] != version:
            self._child_weights = (version, compute_weights(self.queue))
        return self._child_weights[1].get(child, child.config.weight)

    def peek_child(self, checker: Checker) -> "QueueNode | Entity | None":
        """Return the child with the lowest key, or None if all are known to be blocked."""
        heap, stale_children = self._heap, self._stale_children
        if len(stale_children) == 1 and len(heap) <= 1:
            (child,) = stale_children
            # A child without competitors needs no key, and so stays stale.
            if not heap or heap[0][2] is child:
                heap.clear()
                child.heap_entry = None
                return child
        if (
            self._keyed_at != checker.now
            or self._quota_version != self.queue.partition.quota_version
            or self._volatile_entities
        ):
            self._expire_keys(checker)
        while True:
            if stale_children:
                until = checker.now
                if len(stale_children) > _MAX_EXACT_KEYS:
                    until = max(until, self._bounds_expire_at)
                for child in stale_children:
                    self._push_child(child, checker, until)
                stale_children.clear()
            while heap and heap[0][2].heap_entry is not heap[0]:
                heappop(heap)
            if not heap:
                return None
            child = heap[0][2]
            if (
                not (self.entities and self._policy.is_time_dependent)
                or child in self._current_entities
            ):
                return child
            stale_children[child] = None

    def confirm_entry(self, entity: Entity, entry: Entry, checker: Checker) -> bool:
        """Return whether `entity`, from `peek_child`, was keyed by its first feasible `entry`.

        If not, it is keyed by `entry` now, and another entity may precede it.
        """
        if entity.heap_entry is None:
            return True
        # The checks may have added entries, which the search of `entity` has already seen.
        self._stale_children.pop(entity, None)
        if self._heap[0][3] is entry:
            return True
        self._push_child(entity, checker, checker.now, entry)
        return False

    def _expire_keys(self, checker: Checker) -> None:
        """Replace or invalidate the keys that were computed for another step, time or quotas."""
        now, stale_children = checker.now, self._stale_children
        if self._step_number != checker.step_number:
            stale_children.update(dict.fromkeys(self._volatile_entities))
            self._volatile_entities.clear()
        quota_version = self.queue.partition.quota_version
        if self._quota_version != quota_version:
            self._quota_version = quota_version
            stale_children.update(dict.fromkeys(self._list_keyed_children()))
            self._clear_heap()
        if self._keyed_at != now and self.entities and self._policy.is_time_dependent:
            expired = [*self._current_entities]
            if not self._keyed_at < now < self._bounds_expire_at:
                self._bounds_expire_at = now + _KEY_BOUND_DURATION
                expired = self._list_keyed_children()
            for entity in expired:
                if entity.heap_entry and entity not in stale_children:
                    self._push_child(entity, checker, self._bounds_expire_at)
            self._current_entities.clear()
        self._keyed_at = now

    def _list_keyed_children(self) -> "list[QueueNode | Entity]":
        return [item[2] for item in self._heap if item[2].heap_entry is item]

    def _push_child(
        self,
        child: "QueueNode | Entity",
        checker: Checker,
        until: Instant,
        entry: Entry | None = None,
    ) -> None:
        """Key `child` for the time up to `until`. An entity's default `entry` is its first.

        There is no feasibility check, as most children never come first.
        """
        if isinstance(child, QueueNode):
            if not child.competitor_count:
                child.heap_entry = None
                return
            key = child.compute_key()
        elif entry := entry or child.peek_entry():
            key, entry = self._compute_entity_key(child, entry, checker, until)
        else:
            child.heap_entry = None
            return
        heap = self._heap
        child.heap_entry = item = (key, next(_push_numbers), child, entry)
        if heap and heap[0][2] is child:
            heapreplace(heap, item)
        else:
            heappush(heap, item)
            self._compact_heap()

    def _compute_entity_key(
        self, entity: Entity, entry: Entry, checker: Checker, until: Instant
    ) -> tuple[SortKey, Entry | None]:
        """Return the key of `entity` with `entry`, or a lower bound with None.

        It is a lower bound if a later entry of `entity` could rank better.
        """
        request, request_key, now = entry.unit.request, entry.unit.key, checker.now
        application, policy = request.application, self._policy
        has_mixed_priorities = entity.capped_unit_counts and entity.has_mixed_priorities
        may_starve = is_starved = False
        if policy.is_time_dependent:
            if until == now:
                self._current_entities[entity] = None
            else:
                self._current_entities.pop(entity, None)
            # Later entries belong to applications that are no older, unless priorities are mixed.
            may_starve = has_timed_out(application, entity.earliest_since, until) and (
                has_mixed_priorities or has_timed_out(application, application.submitted_at, until)
            )
            is_starved = may_starve and self._aging.is_starved(request, now)
        if has_mixed_priorities or (
            may_starve and not is_starved and self._aging.has_allowance(application)
        ):
            if entry.feasible_step != checker.step_number or until != now:
                request_key = get_lower_bound_key(request_key)
                if may_starve:
                    return get_promoted_key(request_key), None
                return policy.get_entity_key(application, request_key, now, until), None
            self._volatile_entities[entity] = None
            self._step_number = checker.step_number
        if is_starved:
            return get_promoted_key(request_key), entry
        return policy.get_entity_key(application, request_key, now, until), entry
