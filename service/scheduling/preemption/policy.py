"""The protocols through which a reason to preempt directs the victim search."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from msgspec import Struct

from ....events.records import Cause
from ....projections.resource_vector import ResourceMask
from ....projections.state.queues import Account, Queue
from ..pending.scheduling_unit import SchedulingUnit
from .eligibility import VictimQueue
from .victims import Victim

# Yields a leaf's candidates in eviction order, from the first that is not selected.
VictimSource = Callable[[Queue], Iterator[Victim]]


class QuotaDeficit(Struct, frozen=True):
    """Resources that victims must still free under a quota."""

    mask: ResourceMask
    # If set, only victims that are charged to this account help.
    account: Account | None = None


class PreemptionPolicy(Protocol):
    """Which victims may be selected, in which order, and which quotas they must relieve."""

    # The cause of the events that it leads to.
    cause: Cause

    def iterate_victims(
        self,
        leaves: Iterable[Queue],
        source: VictimSource,
        insufficient_mask: ResourceMask,
        max_tier: int,
    ) -> Iterator[tuple[Victim, VictimQueue]]:
        """Yield the permitted, unselected victims in `leaves` that hold some of
        `insufficient_mask`.
        """
        ...

    def list_deficits(self, selected: Iterable[Victim]) -> list[QuotaDeficit]:
        """Return the quotas that are still exceeded once the `selected` victims have ended."""
        ...


class UnitPreemptionPolicy(PreemptionPolicy, Protocol):
    """A policy that preempts so that one waiting container or gang fits on nodes."""

    # For each attempt, the highest protection tier that it may select from.
    tiers: range

    def iterate_victim_queues(
        self, leaves: Iterable[Queue], insufficient_mask: ResourceMask
    ) -> Iterator[VictimQueue]:
        """Yield those of `leaves` that may have victims, each with its highest victim priority."""
        ...

    def may_take_reservation(self, reservation: SchedulingUnit) -> bool:
        """Return whether the containers of `reservation` would be victims if they were running."""
        ...
