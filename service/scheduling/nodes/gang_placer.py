"""Gang placers, which choose the nodes for all members of a gang."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, TypeVar

from ....events.pending_reason import PendingReason
from ....projections.state.workloads import Request
from .candidate_set import FitCache
from .wake_event import WakeEvent

# Each request of a gang, with its fit cache and container count, in the order of placement.
GangParts = Sequence[tuple[Request, FitCache, int]]
T = TypeVar("T")
# Assigns nodes to up to `count` containers of a request, and returns an item for each.
PartPlacer = Callable[[Request, FitCache, int], list[T]]

# A larger gang is checked again only when resources are freed, not after every allocation.
_MAX_EAGER_GANG_SIZE = 64


class GangPlacer(Protocol):
    """A strategy for placing a gang. `select_gang_placer` chooses it."""

    @property
    def reason(self) -> PendingReason:
        """The pending reason of a gang that it cannot place."""
        ...

    def get_cache_key(self, parts: GangParts) -> Hashable:
        """Return a key that is equal for gangs that it places alike."""
        ...

    def get_wake_event(self, parts: GangParts) -> WakeEvent:
        """Return the change after which a placement that has just failed may succeed."""
        ...

    def place_members(self, parts: GangParts, place_part: PartPlacer[T]) -> list[T] | None:
        """Return an item for every member, in the order of `parts`, or None.

        `place_part` allocates nodes, chooses nodes to reserve, or selects victims. After a failure
        the caller discards what it has done.
        """
        ...


class GreedyGangPlacer:
    """Gives each member in turn its best node, and never backtracks."""

    reason = PendingReason.GANG_INCOMPLETE

    def get_cache_key(self, parts: GangParts) -> Hashable:
        return tuple([(fit_cache, count) for _, fit_cache, count in parts])

    def get_wake_event(self, parts: GangParts) -> WakeEvent:
        return get_greedy_wake_event(parts)

    def place_members(self, parts: GangParts, place_part: PartPlacer[T]) -> list[T] | None:
        placements: list[T] = []
        for request, fit_cache, count in parts:
            placed = place_part(request, fit_cache, count)
            if len(placed) < count:
                return None
            placements += placed
        return placements


_GREEDY_PLACER = GreedyGangPlacer()


def select_gang_placer(request: Request) -> GangPlacer:
    """Return the placer for the gang of `request`. Every gang is placed greedily."""
    return _GREEDY_PLACER


def get_greedy_wake_event(parts: GangParts) -> WakeEvent:
    """Return what ends the failure of a greedy choice of nodes for `parts`.

    For heterogeneous members, another allocation can change the choice so that it succeeds.
    """
    is_small = sum(count for _, _, count in parts) <= _MAX_EAGER_GANG_SIZE
    is_uniform = all(fit_cache is parts[0][1] for _, fit_cache, _ in parts)
    return WakeEvent.NODE_CHANGE if is_small and not is_uniform else WakeEvent.NODE_GAIN
