"""Sets of timers, sorted by deadline, and the registry that finds the next one due."""

import math
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from sortedcontainers import SortedList

from ...events.units import Instant

T = TypeVar("T")


def get_earliest(*deadlines: Instant | None) -> Instant | None:
    """Return the earliest of `deadlines` that is not None."""
    result = None
    for deadline in deadlines:
        if deadline is not None and (result is None or deadline < result):
            result = deadline
    return result


class Timers(Generic[T]):
    """At most one deadline for each item. `tie_breaker` is unique, and orders equal deadlines."""

    __slots__ = ("_entries", "_registry", "_sorted_entries", "next_deadline")

    def __init__(self, registry: "TimerRegistry | None" = None) -> None:
        self._registry = registry
        self._entries: dict[T, tuple[Instant, Any, T]] = {}
        self._sorted_entries: Any = SortedList()
        self.next_deadline: Instant | None = None

    def set_timer(self, item: T, deadline: Instant, tie_breaker: Any) -> None:
        self.cancel(item)
        entry = self._entries[item] = (deadline, tie_breaker, item)
        self._sorted_entries.add(entry)
        if self.next_deadline is None or deadline < self.next_deadline:
            self.next_deadline = deadline
            if self._registry and deadline < self._registry.lower_bound:
                self._registry.lower_bound = deadline

    def cancel(self, item: T) -> None:
        if entry := self._entries.pop(item, None):
            self._sorted_entries.remove(entry)
            if entry[0] == self.next_deadline:
                self.next_deadline = self._sorted_entries[0][0] if self._entries else None

    def pop_due(self, now: Instant, limit: int = 1000) -> list[T]:
        """Remove and return up to `limit` items that are due, earliest first."""
        due: list[T] = []
        while self.next_deadline is not None and self.next_deadline <= now and len(due) < limit:
            due.append(self._sorted_entries[0][2])
            self.cancel(due[-1])
        return due

    def __iter__(self) -> Iterator[tuple[Instant, Any, T]]:
        return iter(self._sorted_entries)


class TimerRegistry:
    """The timer sets that wake the scheduler. One comparison shows that no timer is due."""

    __slots__ = ("_timer_sets", "lower_bound")

    def __init__(self) -> None:
        self._timer_sets: list[Timers[Any]] = []
        # No timer is due before this time.
        self.lower_bound: float = math.inf

    def create_timers(self) -> Timers[Any]:
        """Return a new timer set. Its owner must pop the timers that are due."""
        timers: Timers[Any] = Timers(self)
        self._timer_sets.append(timers)
        return timers

    def is_due(self, now: Instant) -> bool:
        """Return whether any timer is due at `now`."""
        if now < self.lower_bound:
            return False
        deadline = self.get_next_deadline()
        return deadline is not None and deadline <= now

    def get_next_deadline(self) -> Instant | None:
        """Return the earliest deadline of all sets, and raise `lower_bound` to it."""
        deadline = get_earliest(*[timers.next_deadline for timers in self._timer_sets])
        self.lower_bound = math.inf if deadline is None else deadline
        return deadline
