"""Queue entries: what the scheduling queue orders, and what sleeps in wait queues."""

from enum import IntEnum
from typing import Any, Generic, Protocol, TypeVar

from ....projections.resource_vector import ResourceVector
from ....projections.state.workloads import Request


class SchedulingAction(IntEnum):
    """What a queue entry tries to do for its unit."""

    ALLOCATE = 0
    # Reserve nodes, and with them headroom.
    RESERVE_NODE = 1
    # Reserve only headroom, when only a quota blocks the unit.
    RESERVE_HEADROOM = 2


class Schedulable(Protocol):
    """What the scheduling queue and the wait queues read from a scheduling unit."""

    key: Any
    request: Request
    min_requirement: ResourceVector


class EntryContainer(Protocol):
    """The collection that holds an entry."""

    def remove(self, entry: "QueueEntry[Any]") -> None: ...


UnitT = TypeVar("UnitT", bound=Schedulable)


class QueueEntry(Generic[UnitT]):
    """A unit's entry for one action. It sleeps in the wait queue of whatever last blocked it."""

    __slots__ = ("action", "bucket", "feasible_step", "key", "unit")

    def __init__(self, unit: UnitT, action: SchedulingAction) -> None:
        self.unit = unit
        self.action = action
        self.key = (unit.key, action)
        self.bucket: EntryContainer | None = None
        # The number of the step in which it was last found feasible.
        self.feasible_step = -1
