"""The headroom under one quota, and the wait queues of the units that lack it."""

from collections.abc import Sequence
from typing import Any, Protocol

from ....events.units import Instant
from ....projections.resource_vector import (
    ResourceMask,
    ResourceRequirement,
    ResourceVector,
    apply_mask,
    get_elementwise_max,
    get_elementwise_min,
    get_greater_mask,
    has_capacity,
    subtract_saturating,
)
from ....projections.state.queues import Account
from ....projections.state.workloads import Container, Request
from ..timers import Timers
from ..wait_queue import WaitQueue
from .quota_rule import QUOTA_RULES


class QuotaUnit(Protocol):
    """What quotas and admission checks read of a scheduling unit."""

    key: Any
    request: Request
    requirement: ResourceRequirement
    quotas: tuple["QuotaTracker", ...]
    is_preemptor: bool

    @property
    def runtime(self) -> float | None: ...

    @property
    def reserved_containers(self) -> Sequence[Container]: ...

    @property
    def reserved_nodes(self) -> Sequence[object]: ...

    def get_requirement(self, quota: "QuotaTracker") -> ResourceRequirement: ...


class QuotaReservation(QuotaUnit, Protocol):
    """A unit that has reserved headroom."""

    backfill_runtime: int
    is_node_time_unknown: bool


class QuotaTracker:
    """One account that has a quota, with the reservations and wait queues on it.

    Reservations hold headroom as they hold nodes, and other work backfills by the same rule.
    """

    def __init__(self, account: Account) -> None:
        self.account = account
        self.rule = QUOTA_RULES[account.kind]
        self.end_times: Timers[Container] = Timers()
        self.reservations: dict[QuotaReservation, None] = {}
        self._backfill_window: tuple[Instant | None, ResourceVector] | None = None
        # Work with a `max_runtime` up to this may use reserved headroom. Valid with
        # `_backfill_window`.
        self._backfill_runtime = 0
        self.headroom_wait_queue = WaitQueue(self._get_unreserved_headroom_bound)
        # For units that have a reservation, and so are not limited by reserved headroom in the same
        # way.
        self.reserved_wait_queue = WaitQueue(self._get_headroom_bound)
        self.reserve_wait_queue = WaitQueue(self._get_reservable_bound)
        self.application_wait_queue = WaitQueue(
            lambda: 0 if self.is_at_max_applications() else None
        )

    def handle_change(self, *, has_more_headroom: bool) -> None:
        """Discard the cached backfill window, and wake blocked units if there is more headroom."""
        self._backfill_window = None
        if has_more_headroom:
            self.headroom_wait_queue.wake_all()
            self.reserved_wait_queue.wake_all()
            self.reserve_wait_queue.wake_all()

    def _get_unbounded_except(self, mask: ResourceMask) -> ResourceVector:
        """Return a vector with the maximum amount of every resource outside `mask`."""
        return (self.account.queue.partition.resource_registry.full_mask & ~mask) >> 1

    def _get_headroom_bound(self) -> ResourceVector | None:
        account = self.account
        if self.rule.admits_first_container and not account.allocated:
            return None
        return subtract_saturating(account.limit, account.allocated) + self._get_unbounded_except(
            account.limit_mask
        )

    def _get_unreserved_headroom_bound(self) -> ResourceVector | None:
        if self.account.reserved:
            shadow_time, backfill_capacity = (
                self._backfill_window or self._compute_backfill_window()
            )
            if not (shadow_time or self._backfill_runtime):
                return backfill_capacity + self._get_unbounded_except(self.account.limit_mask)
        return self._get_headroom_bound()

    def _get_reservable_bound(self) -> ResourceVector:
        return self._get_unbounded_except(self.get_overcommitted_mask())

    def is_at_max_applications(self) -> bool:
        max_applications = self.account.max_applications
        return (
            max_applications is not None
            and self.account.running_application_count >= max_applications
        )

    def get_overcommitted_mask(self, without: ResourceVector = 0) -> ResourceMask:
        """Return the resources in which allocations and reservations exceed the quota.

        No other unit may reserve those. `without` is subtracted first.
        """
        account = self.account
        return (
            get_greater_mask(account.allocated + account.reserved - without, account.limit)
            & account.limit_mask
        )

    def get_headroom(
        self, unit: QuotaUnit, requirement: ResourceRequirement, now: Instant
    ) -> ResourceVector:
        """Return what `unit` may be allocated now, of the resources that the quota limits.

        This decides backfill on reserved headroom.
        """
        account = self.account
        free = subtract_saturating(account.limit, account.allocated)
        if self.rule.admits_first_container and not account.allocated:
            free = get_elementwise_max(free, requirement.vector)
        if not account.reserved or unit.is_preemptor:
            return free
        if unit.reserved_containers:
            return subtract_saturating(
                free,
                account.nominated if unit.reserved_nodes else self._sum_earlier_reservations(unit),
            )
        shadow_time, backfill_capacity = self._backfill_window or self._compute_backfill_window()
        if unit.runtime and unit.runtime <= max((shadow_time or now) - now, self._backfill_runtime):
            return subtract_saturating(free, account.nominated)
        return get_elementwise_min(free, backfill_capacity)

    def get_lacking_mask(self, unit: QuotaUnit, now: Instant) -> ResourceMask:
        """Return the resources in which `unit` needs more than its headroom."""
        requirement = unit.get_requirement(self)
        headroom = self.get_headroom(unit, requirement, now)
        return requirement.get_insufficient_mask(headroom) & self.account.limit_mask

    def _sum_earlier_reservations(self, unit: QuotaUnit) -> ResourceVector:
        # Only a unit that has reserved no node waits for earlier reservations, so there is no
        # deadlock.
        return sum(
            other.get_requirement(self).vector
            for other in self.reservations
            if other.key < unit.key
        )

    def _compute_backfill_window(self) -> tuple[Instant | None, ResourceVector]:
        """Return when the first reservation will have its headroom, and what all of them leave
        over.
        """
        account = self.account
        first = min(self.reservations, key=lambda unit: unit.key)
        need = apply_mask(first.get_requirement(self).vector, account.limit_mask)
        shadow_time, allocated = None, account.allocated
        if not has_capacity(subtract_saturating(account.limit, allocated), need):
            remaining = allocated
            for at, _, container in self.end_times:
                if shadow_time and at > shadow_time:
                    break
                remaining -= container.request.requirement.vector
                if has_capacity(subtract_saturating(account.limit, remaining), need):
                    shadow_time, allocated = at, remaining
        allocated = get_elementwise_min(
            allocated, account.allocated - self._get_freed_by_inner_quotas(first)
        )
        self._backfill_window = (
            shadow_time,
            subtract_saturating(account.limit, allocated + account.reserved),
        )
        self._backfill_runtime = self._get_backfill_runtime()
        return self._backfill_window

    def _get_backfill_runtime(self) -> int:
        """Return the reservations' least `backfill_runtime`, or 0 if any has a known start time."""
        if not all(unit.backfill_runtime for unit in self.reservations):
            return 0
        account = self.account
        bounded_usage = sum(
            container.request.requirement.vector for _, _, container in self.end_times
        )
        eventual_headroom = subtract_saturating(account.limit, account.allocated - bounded_usage)
        is_start_unknown = (
            unit.is_node_time_unknown
            or unit.get_requirement(self).get_insufficient_mask(eventual_headroom)
            & account.limit_mask
            for unit in self.reservations
        )
        return (
            min(unit.backfill_runtime for unit in self.reservations) if all(is_start_unknown) else 0
        )

    def _get_freed_by_inner_quotas(self, unit: QuotaUnit) -> ResourceVector:
        """Return what must end under a descendant's quota before `unit` starts, and so is freed
        here.
        """
        freed = 0
        if not self.rule.covers_whole_queue:
            return freed
        for inner in unit.quotas:
            inner_account = inner.account
            if self.account in inner_account.queue.path_to_root and inner is not self:
                excess = subtract_saturating(
                    inner_account.allocated + unit.get_requirement(inner).vector,
                    inner_account.limit,
                )
                freed = get_elementwise_max(
                    freed,
                    get_elementwise_min(
                        apply_mask(excess, inner_account.limit_mask), inner_account.allocated
                    ),
                )
        return freed
