"""The wait queue for gangs that need more than their candidate nodes have in total."""

from functools import partial
from typing import Any, Protocol

from ....projections.resource_vector import AMOUNT_MASK, ResourceVector
from ....projections.state.nodes import replace_gpu_amount
from ..pending.queue_entry import QueueEntry
from ..wait_queue import WaitQueue


class NodeGroup(Protocol):
    """What this module needs of a candidate set. It wakes `total_wait_queues` after a gain."""

    total_wait_queues: "dict[frozenset[NodeGroup], TotalWaitQueue]"

    @property
    def total_schedulable(self) -> ResourceVector: ...


class TotalWaitQueue(WaitQueue):
    """Compares each gang's total requirement with the total of `groups`, whatever its shape."""

    __slots__ = ("_groups",)

    def __init__(self, groups: frozenset[NodeGroup]) -> None:
        super().__init__(partial(compute_total_bound, groups))
        self._groups = groups
        for group in groups:
            group.total_wait_queues[groups] = self

    def get_entry_requirement(self, entry: QueueEntry[Any]) -> ResourceVector:
        return entry.unit.requirement.vector

    def detach(self) -> None:
        """Remove it from its groups, which then neither wake it nor add entries to it."""
        for group in self._groups:
            del group.total_wait_queues[self._groups]


def get_total_wait_queue(groups: frozenset[NodeGroup]) -> TotalWaitQueue:
    return next(iter(groups)).total_wait_queues.get(groups) or TotalWaitQueue(groups)


def compute_total_bound(groups: frozenset[NodeGroup]) -> ResourceVector:
    """Return an upper bound on what the nodes of `groups` can give one gang.

    GPUs are unbounded, because `schedulable` counts only what one container could get.
    """
    return replace_gpu_amount(sum(group.total_schedulable for group in groups), AMOUNT_MASK)
