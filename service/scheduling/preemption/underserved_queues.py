"""Finds the queues that hold less than their guarantee."""

from collections.abc import Mapping

from ....projections.resource_vector import ResourceVector, has_capacity
from ....projections.state.queues import Partition, Queue


class UnderservedQueues:
    """Checks again only the queues whose usage has changed."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._quota_version = -1
        self._underserved: set[Queue] = set()
        # The leaves whose usage has changed since the last call of `find_underserved`.
        self.changed_leaves: dict[Queue, None] = {}

    def invalidate_all(self) -> None:
        self._quota_version = -1
        self.changed_leaves.clear()

    def find_underserved(self, usage: Mapping[Queue, ResourceVector]) -> set[Queue]:
        """Return the queues that are below their guarantee under `usage`.

        `usage` has a value for every queue, and iterates over those where it differs from the
        state.
        """
        partition = self._partition
        candidates = self._underserved.union(
            usage, *(leaf.path_to_root for leaf in self.changed_leaves)
        )
        if self._quota_version != partition.quota_version:
            self._quota_version = partition.quota_version
            candidates = set(partition.queues.values())
        self.changed_leaves.clear()
        underserved = {
            q
            for q in candidates
            if q.effective_guarantee
            and q.parent
            and not has_capacity(usage[q], q.effective_guarantee)
        }
        self._underserved = underserved.union(usage)
        return underserved
