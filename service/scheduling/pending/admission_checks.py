"""Admission checks: conditions, independent of nodes, that no reservation can overcome.

A new kind of limit implements `AdmissionCheck`, and `QuotaIndex.get_admission_checks` attaches it
to the units to which it applies. Other units never evaluate it.
"""

from typing import Protocol

from ....events.pending_reason import PendingReason
from ....projections.resource_vector import ResourceVector, get_dominant_share, get_elementwise_max
from ....projections.state.workloads import Request
from ..wait_queue import WaitQueue
from .quota_tracker import QuotaTracker, QuotaUnit


class AdmissionCheck(Protocol):
    """One condition that a unit must meet before it may be allocated or reserve."""

    reason: PendingReason
    # Where a blocked unit sleeps. Whatever can change the result must wake it.
    wait_queue: WaitQueue
    # One result holds for all equivalent requests. If this is set, the cache key also includes
    # whether the request's application has started.
    depends_on_application_start: bool

    @property
    def quota(self) -> QuotaTracker | None:
        """The quota that it enforces, if any."""
        ...

    def blocks_unit(self, unit: QuotaUnit) -> bool: ...


class ApplicationLimitCheck:
    """Blocks applications that have not started while a quota is at `max_applications`."""

    reason = PendingReason.MAX_APPLICATIONS
    depends_on_application_start = True

    def __init__(self, quota: QuotaTracker) -> None:
        self.quota = quota
        self.wait_queue = quota.application_wait_queue

    def blocks_unit(self, unit: QuotaUnit) -> bool:
        return unit.request.application.started_at is None and self.quota.is_at_max_applications()


class QuotaSizeCheck:
    """Blocks a unit that is larger than a whole quota, until the quota changes."""

    depends_on_application_start = False

    def __init__(self, quota: QuotaTracker, wait_queue: WaitQueue) -> None:
        self.quota = quota
        self.reason = quota.rule.reason
        self.wait_queue = wait_queue

    def blocks_unit(self, unit: QuotaUnit) -> bool:
        account, requirement = self.quota.account, unit.get_requirement(self.quota)
        return bool(requirement.get_insufficient_mask(account.limit) & account.limit_mask)


class UserShareCheck:
    """Blocks a user who holds a full share of a leaf while other users wait in it."""

    reason = PendingReason.USER_LIMIT
    depends_on_application_start = False
    quota = None

    def __init__(self) -> None:
        self.wait_queue = WaitQueue()

    def blocks_unit(self, unit: QuotaUnit) -> bool:
        if unit.reserved_containers:
            return False
        held_share, allowed_share = compute_user_share(unit.request, unit.requirement.vector)
        return held_share >= allowed_share and allowed_share < 1


def compute_user_share(request: Request, need: ResourceVector) -> tuple[float, float]:
    """Return the fraction of its leaf that the request's user holds, and may hold while others
    wait.
    """
    application = request.application
    leaf = application.queue
    waiting_user_count = sum(
        bool(a.pending) for a in leaf.accounts.values() if a.kind == "user-share"
    )
    total = get_elementwise_max(leaf.guaranteed or leaf.effective_max, leaf.allocated + need)
    share = get_dominant_share(leaf.accounts["user-share", application.spec.user].allocated, total)
    return share, max(leaf.policy.user_share_min or 0, 1 / max(1, waiting_user_count))
