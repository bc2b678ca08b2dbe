"""Wait queues, in which blocked entries cost nothing until their blocking condition changes.

A wait queue has a bucket for each share entity. A bucket is asleep once a search has found all its
entries blocked. It is awake again after a `wake_all` at which the bound may admit one of them. A
wait queue whose bound excludes all its entries is closed: its awake buckets are then suspended, so
no search needs to visit them, and the next `wake_all` reopens them all in constant time.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, Generic, Protocol

from ...projections.resource_vector import (
    ResourceMask,
    ResourceRegistry,
    ResourceVector,
    get_elementwise_min,
    has_capacity,
)
from .first_fit_list import FirstFitList
from .pending.queue_entry import QueueEntry, UnitT

# A bucket with more entries than this is woken by any bound but 0.
_MAX_MERGED_REQUIREMENTS = 8


class BucketOwner(Protocol):
    """What a wait queue needs of a share entity."""

    wake_index: "WakeIndex"

    def wake_bucket(self, bucket: "WaitBucket[Any]") -> None: ...

    def discard_bucket(self, bucket: "WaitBucket[Any]") -> None: ...


def _get_no_bound() -> None:
    return None


class WaitQueue:
    """The entries that one condition blocks, such as a quota's headroom, in a bucket per entity."""

    __slots__ = (
        "_blocked_buckets",
        "_distinct_requirements",
        "_requirement_counts",
        "_wake_index",
        "awake_buckets",
        "buckets",
        "get_bound",
    )

    # It is set by the first `enqueue_entry`.
    _wake_index: "WakeIndex"

    def __init__(self, get_bound: Callable[[], ResourceVector | None] = _get_no_bound) -> None:
        # Returns an upper bound on the requirement that could pass the condition now, or None if
        # there is no bound. It may be too high, but never too low.
        self.get_bound = get_bound
        self.buckets: dict[BucketOwner, WaitBucket[Any]] = {}
        # The buckets in which an entry has been blocked since their last wake, by `blocked_vector`.
        self._blocked_buckets: dict[ResourceVector, dict[WaitBucket[Any], None]] = {}
        # The buckets that may hold an entry that has not been blocked since their last wake.
        self.awake_buckets: dict[WaitBucket[Any], None] = {}
        # The number of entries with each negated requirement.
        self._requirement_counts: dict[ResourceVector, int] = {}
        # An index of those requirements. It is None until `admits_any_entry` needs it.
        self._distinct_requirements: FirstFitList[bool] | None = None

    def wake_all(self) -> None:
        """Make every entry a candidate again, because the condition has changed."""
        if self.buckets:
            self._wake_index.woken_wait_queues[self] = None

    def wake_admitted_buckets(self) -> None:
        """Complete a `wake_all`. The buckets that the bound excludes wait for a later one."""
        wake_index, awake_buckets = self._wake_index, self.awake_buckets
        if self._blocked_buckets and (fit_test := self._get_fit_test()):
            bias, mask = fit_test
            wake_index.awake_bucket_count -= len(awake_buckets)
            for vector in [v for v in self._blocked_buckets if (v + bias) & mask == mask]:
                for bucket in self._blocked_buckets.pop(vector):
                    bucket.resume_key = bucket.blocked_vector = awake_buckets[bucket] = None
                    bucket.owner.wake_bucket(bucket)
            wake_index.awake_bucket_count += len(awake_buckets)
        if awake_buckets:
            wake_index.open_wait_queues[self] = None

    def get_entry_requirement(self, entry: QueueEntry[Any]) -> ResourceVector:
        """Return the requirement of `entry` that the bound is compared with."""
        return entry.unit.min_requirement

    def enqueue_entry(self, entry: QueueEntry[Any], owner: BucketOwner) -> None:
        vector = -self.get_entry_requirement(entry)
        bucket = self.buckets.get(owner)
        if bucket is None:
            self._wake_index = owner.wake_index
            bucket = self.buckets[owner] = WaitBucket(self, owner)
        bucket.entries.add(entry.key, entry, vector)
        entry.bucket = bucket
        # The bucket's lower bound must cover the new requirement.
        if bucket.blocked_vector is None or not has_capacity(-vector, -bucket.blocked_vector):
            self._unmark_blocked(bucket)
            self.mark_blocked(bucket)
        count = self._requirement_counts.get(vector, 0)
        self._requirement_counts[vector] = count + 1
        if not count and self._distinct_requirements is not None:
            self._distinct_requirements.add(vector, True, vector)

    def dequeue_entry(self, entry: QueueEntry[Any], bucket: "WaitBucket[Any]") -> None:
        vector = bucket.entries.remove(entry.key)
        entry.bucket = None
        if count := self._requirement_counts.pop(vector) - 1:
            self._requirement_counts[vector] = count
        elif self._distinct_requirements is not None:
            self._distinct_requirements.remove(vector)
        if not bucket.entries.chunks:
            del self.buckets[bucket.owner]
            self._unmark_blocked(bucket)
            self.mark_asleep(bucket)
            if not self.buckets:
                self._wake_index.woken_wait_queues.pop(self, None)

    def mark_blocked(self, bucket: "WaitBucket[Any]") -> None:
        """Record that `bucket` has a blocked entry, which a later `wake_all` must reconsider."""
        if bucket.blocked_vector is None:
            vector = bucket.blocked_vector = bucket.compute_blocked_vector()
            self._blocked_buckets.setdefault(vector, {})[bucket] = None

    def _unmark_blocked(self, bucket: "WaitBucket[Any]") -> None:
        vector, bucket.blocked_vector = bucket.blocked_vector, None
        if vector is not None:
            del self._blocked_buckets[vector][bucket]
            if not self._blocked_buckets[vector]:
                del self._blocked_buckets[vector]

    def mark_asleep(self, bucket: "WaitBucket[Any]") -> None:
        """Record that `bucket` is asleep, because it has no candidate left."""
        if bucket in self.awake_buckets:
            del self.awake_buckets[bucket]
            self._wake_index.awake_bucket_count -= 1
            bucket.owner.discard_bucket(bucket)
            if not self.awake_buckets:
                self._wake_index.open_wait_queues.pop(self, None)

    def admits_any_entry(self) -> bool:
        """Return whether the bound admits the requirement of at least one entry."""
        if self._distinct_requirements is None:
            self._distinct_requirements = FirstFitList(_merge_negated_requirements)
            for vector in self._requirement_counts:
                self._distinct_requirements.add(vector, True, vector)
        return bool(self.find_admitted(self._distinct_requirements))

    def find_admitted(self, items: FirstFitList[Any], start_key: Any = None) -> Any:
        """Return the first of `items` from `start_key` on whose requirement the bound admits."""
        fit_test = self._get_fit_test()
        return fit_test and items.find_first(*fit_test, start_key)

    def _get_fit_test(self) -> tuple[ResourceVector, ResourceMask] | None:
        """Return the bias and mask that test a negated requirement, or None if none can pass."""
        bound = self.get_bound()
        if bound is None:
            return 0, 0
        mask = self._wake_index.registry.full_mask
        return (bound | mask, mask) if bound else None


class WaitBucket(Generic[UnitT]):
    """One share entity's entries in one wait queue, in scheduling order."""

    __slots__ = ("blocked_vector", "entries", "owner", "resume_key", "wait_queue")

    def __init__(self, wait_queue: WaitQueue, owner: BucketOwner) -> None:
        self.wait_queue = wait_queue
        self.owner = owner
        # Each entry's vector is its negated requirement, so that adding the bound tests the fit.
        self.entries: FirstFitList[QueueEntry[UnitT]] = FirstFitList(_merge_negated_requirements)
        # Entries before this key have been found blocked since the last `wake_all`.
        self.resume_key: Any = None
        # A negated lower bound on its requirements, or None if it has no blocked entry.
        self.blocked_vector: ResourceVector | None = None

    def compute_blocked_vector(self) -> ResourceVector:
        """Return the negated elementwise minimum of its requirements, or 0 if there are many."""
        chunks = self.entries.chunks
        if len(chunks[0].vectors) > _MAX_MERGED_REQUIREMENTS or len(chunks) > 1:
            return 0
        return reduce(_merge_negated_requirements, chunks[0].vectors)

    def remove(self, entry: QueueEntry[UnitT]) -> None:
        self.wait_queue.dequeue_entry(entry, self)

    def peek_entry(self) -> QueueEntry[UnitT] | None:
        """Return the first entry that has not been blocked since the last `wake_all`."""
        return self.entries.find_first(0, 0, self.resume_key)

    def find_candidate(self) -> QueueEntry[UnitT] | None:
        """Return the first entry that might be feasible now, and skip those before it."""
        entry = self.wait_queue.find_admitted(self.entries, self.resume_key)
        # If no entry was skipped, the next `wake_all` has nothing to add.
        if entry is not self.entries.chunks[0].items[0]:
            self.wait_queue.mark_blocked(self)
            if entry:
                self.resume_key = entry.key
        return entry

    def skip_entry(self, entry: QueueEntry[UnitT]) -> None:
        """Record that `entry` is still blocked by the same condition."""
        # A longer tuple sorts immediately after the key.
        self.resume_key = (*entry.key, 0)
        self.wait_queue.mark_blocked(self)


class WakeIndex:
    """The open wait queues of one partition: those whose awake buckets a search must visit."""

    __slots__ = ("awake_bucket_count", "open_wait_queues", "registry", "woken_wait_queues")

    def __init__(self, registry: ResourceRegistry) -> None:
        self.registry = registry
        # Those with a `wake_all` since the last search. Their bounds are read only once an event
        # has been handled completely.
        self.woken_wait_queues: dict[WaitQueue, None] = {}
        self.open_wait_queues: dict[WaitQueue, None] = {}
        # Includes the suspended buckets of closed wait queues.
        self.awake_bucket_count = 0

    def apply_wakes(self) -> None:
        """Complete every `wake_all`. Call it before a search."""
        while self.woken_wait_queues:
            self.woken_wait_queues.popitem()[0].wake_admitted_buckets()

    def list_open_buckets(self, max_count: int) -> list[WaitBucket[Any]] | None:
        """Return the awake buckets of open wait queues, or None if there are over `max_count`.

        It closes each wait queue that it finds to admit no entry.
        """
        open_wait_queues = self.open_wait_queues
        admitting: list[WaitQueue] = []
        bucket_count = 0
        while open_wait_queues and bucket_count <= max_count:
            wait_queue = open_wait_queues.popitem()[0]
            if wait_queue.admits_any_entry():
                admitting.append(wait_queue)
                bucket_count += len(wait_queue.awake_buckets)
        open_wait_queues.update(dict.fromkeys(reversed(admitting)))
        if bucket_count > max_count:
            return None
        return [bucket for wait_queue in admitting for bucket in wait_queue.awake_buckets]


def _merge_negated_requirements(a: ResourceVector, b: ResourceVector) -> ResourceVector:
    return -get_elementwise_min(-a, -b)
