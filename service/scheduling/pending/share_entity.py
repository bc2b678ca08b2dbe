"""Share entities, which compete within a leaf: users or, under `fair`, applications."""

import math
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from typing import Any, Generic, Protocol

from ....events.units import Instant
from ..wait_queue import WaitBucket, WaitQueue, WakeIndex
from .ordering_policy import EntityName, SortKey
from .queue_entry import QueueEntry, UnitT

# A heap with lazy deletion is compacted at twice its number of valid items, plus this many.
HEAP_SLACK = 8

_push_numbers = count()


class FeasibilityChecker(Protocol[UnitT]):
    """Decides for the scheduling queue whether an entry is feasible."""

    now: Instant
    # Counts steps. An entry that was found feasible in this step is not checked again.
    step_number: int

    def find_blocking_queue(self, entry: QueueEntry[UnitT]) -> WaitQueue | None:
        """Return the wait queue in which `entry` must sleep, or None if it is feasible."""
        ...

    def handle_blocked_entry(self, entry: QueueEntry[UnitT], wait_queue: WaitQueue) -> None: ...


class ParentNode(Protocol):
    """What a share entity needs of the queue node that orders it."""

    def invalidate_child(self, child: Any) -> None: ...


class UncheckedEntries(Generic[UnitT]):
    """An entity's entries that have not been found blocked yet, as a heap with lazy deletion."""

    __slots__ = ("_entry_count", "heap")

    def __init__(self) -> None:
        # The first item is always valid.
        self.heap: list[tuple[SortKey, int, QueueEntry[UnitT]]] = []
        self._entry_count = 0

    def add(self, entry: QueueEntry[UnitT]) -> None:
        heappush(self.heap, (entry.key, next(_push_numbers), entry))
        entry.bucket = self
        self._entry_count += 1

    def remove(self, entry: QueueEntry[UnitT]) -> None:
        heap = self.heap
        entry.bucket = None
        self._entry_count -= 1
        while heap and heap[0][2].bucket is not self:
            heappop(heap)
        if len(heap) > 2 * self._entry_count + HEAP_SLACK:
            heap[:] = [item for item in heap if item[2].bucket is self]
            heapify(heap)


class ShareEntity(Generic[UnitT]):
    """One user's or application's units in a leaf, with their entries in buckets by wait queue."""

    __slots__ = (
        "_awake_buckets",
        "_bucket_heap",
        "_unchecked_entities",
        "capped_unit_counts",
        "earliest_since",
        "heap_entry",
        "name",
        "queue_node",
        "unchecked",
        "units",
        "wake_index",
    )

    def __init__(
        self,
        queue_node: ParentNode | None,
        name: EntityName,
        wake_index: WakeIndex,
        unchecked_entities: "dict[ShareEntity[UnitT], None]",
    ) -> None:
        self.queue_node = queue_node
        self.name = name
        self.wake_index = wake_index
        # The set in which it registers whenever it gets an unchecked entry.
        self._unchecked_entities = unchecked_entities
        self.units: dict[UnitT, None] = {}
        # By priority, the number of units whose priority exceeds `priority.max`, and so counts in
        # full only within this entity.
        self.capped_unit_counts: dict[int, int] = {}
        self.unchecked: UncheckedEntries[UnitT] = UncheckedEntries()
        # Its awake buckets, each with the number of its valid heap item. No entry of a bucket that
        # might be feasible precedes that item's key.
        self._awake_buckets: dict[WaitBucket[UnitT], int] = {}
        self._bucket_heap: list[tuple[SortKey, int, WaitBucket[UnitT]]] = []
        # Its valid item in the heap of `queue_node`.
        self.heap_entry: object = None
        # A lower bound on the `ordering_time` of its entries' requests.
        self.earliest_since: float = math.inf

    @property
    def has_mixed_priorities(self) -> bool:
        """Whether a later entry of it may be older, and so rank better against other entities."""
        return any(unit_count < len(self.units) for unit_count in self.capped_unit_counts.values())

    def count_capped_units(self, priority: int, change: int) -> None:
        if unit_count := self.capped_unit_counts.pop(priority, 0) + change:
            self.capped_unit_counts[priority] = unit_count

    def add_entry(self, entry: QueueEntry[UnitT]) -> None:
        """Add an `entry` that needs a feasibility check."""
        ordering_time = entry.unit.request.ordering_time
        if ordering_time < self.earliest_since:
            self.earliest_since = ordering_time
        self.unchecked.add(entry)
        if self.queue_node:
            self._unchecked_entities[self] = None
            self.queue_node.invalidate_child(self)

    def wake_bucket(self, bucket: WaitBucket[UnitT]) -> None:
        heap, awake_buckets = self._bucket_heap, self._awake_buckets
        number = awake_buckets[bucket] = next(_push_numbers)
        heappush(heap, (bucket.entries.chunks[0].keys[0], number, bucket))
        if len(heap) > 2 * len(awake_buckets) + HEAP_SLACK:
            heap[:] = [item for item in heap if awake_buckets.get(item[2]) == item[1]]
            heapify(heap)
        if self.queue_node:
            self.queue_node.invalidate_child(self)

    def discard_bucket(self, bucket: WaitBucket[UnitT]) -> None:
        del self._awake_buckets[bucket]
        if not self._awake_buckets:
            self._bucket_heap.clear()

    def peek_entry(self, *, applies_bounds: bool = False) -> QueueEntry[UnitT] | None:
        """Return its first entry that is not known to be blocked, without checking it.

        With `applies_bounds`, entries that the bound of their wait queue excludes are blocked.
        """
        unchecked, heap = self.unchecked.heap, self._bucket_heap
        best = unchecked[0][2] if unchecked else None
        while heap and (best is None or heap[0][0] < best.key):
            _, number, bucket = heap[0]
            if self._awake_buckets.get(bucket) != number:
                heappop(heap)
            elif entry := bucket.find_candidate() if applies_bounds else bucket.peek_entry():
                heapreplace(heap, (entry.key, number, bucket))
                if heap[0][1] == number and (best is None or entry.key < best.key):
                    return entry
            else:
                bucket.wait_queue.mark_asleep(bucket)
        return best

    def find_feasible_entry(self, checker: FeasibilityChecker[UnitT]) -> QueueEntry[UnitT] | None:
        """Return its first feasible entry, moving each blocked one to its wait queue."""
        while self.unchecked.heap or self._bucket_heap:
            best = self.peek_entry(applies_bounds=True)
            if best is None or best.feasible_step == checker.step_number:
                return best
            wait_queue, bucket = checker.find_blocking_queue(best), best.bucket
            if wait_queue is None:
                best.feasible_step = checker.step_number
                return best
            assert bucket
            if isinstance(bucket, WaitBucket) and bucket.wait_queue is wait_queue:
                bucket.skip_entry(best)
            else:
                bucket.remove(best)
                wait_queue.enqueue_entry(best, self)
                checker.handle_blocked_entry(best, wait_queue)
        return None
