"""Finds the quotas and admission checks that apply to a request."""

from collections.abc import Iterable, Sequence

from ....projections.state.queues import Account, Queue
from ....projections.state.workloads import Application, Request
from ..wait_queue import WaitQueue
from .admission_checks import AdmissionCheck, ApplicationLimitCheck, QuotaSizeCheck, UserShareCheck
from .quota_rule import QUOTA_RULES
from .quota_tracker import QuotaTracker


class QuotaIndex:
    """The quota trackers of one partition, created on first use."""

    def __init__(self) -> None:
        self._trackers: dict[Account, QuotaTracker] = {}
        self._trackers_by_accounts: dict[tuple[Account, ...], tuple[QuotaTracker, ...]] = {}
        self._checks_by_quota: dict[QuotaTracker, tuple[AdmissionCheck, ...]] = {}
        self._share_checks: dict[Queue, UserShareCheck] = {}
        # Whether any quota limits the number of applications.
        self.has_application_limits = False
        # For requests that are larger than a quota, and so wait for it to change.
        self.quota_wait_queue = WaitQueue()

    def get_quotas(self, request: Request) -> tuple[QuotaTracker, ...]:
        """Return the trackers of all quotas that apply to `request`."""
        quotas = self._trackers_by_accounts.get(request.accounts)
        if quotas is None:
            if len(self._trackers_by_accounts) > 20_000:
                self._trackers_by_accounts.clear()
            quotas = tuple(
                self._get_tracker(account) for account in request.accounts if _has_quota(account)
            )
            self._trackers_by_accounts[request.accounts] = quotas
        return quotas

    def get_admission_checks(
        self, quotas: tuple[QuotaTracker, ...], leaf: Queue
    ) -> Sequence[AdmissionCheck]:
        """Return the checks of a unit in `leaf` under `quotas`, in the order of evaluation."""
        checks: tuple[AdmissionCheck, ...] = ()
        for quota in quotas:
            checks += self._checks_by_quota[quota]
        if leaf.policy.user_share_min is not None:
            if leaf not in self._share_checks:
                self._share_checks[leaf] = UserShareCheck()
            checks += (self._share_checks[leaf],)
        return checks

    def has_application_limit(self, request: Request) -> bool:
        """Return whether a check of `request` depends on whether its application has started."""
        quotas = self.get_quotas(request)
        return self.has_application_limits and any(
            check.depends_on_application_start
            for check in self.get_admission_checks(quotas, request.application.queue)
        )

    def _get_tracker(self, account: Account) -> QuotaTracker:
        quota = self._trackers.get(account)
        if quota is None:
            quota = self._trackers[account] = QuotaTracker(account)
            checks: list[AdmissionCheck] = []
            if account.max_applications is not None:
                self.has_application_limits = True
                checks.append(ApplicationLimitCheck(quota))
            if not quota.rule.admits_first_container:
                checks.append(QuotaSizeCheck(quota, self.quota_wait_queue))
            self._checks_by_quota[quota] = tuple(checks)
        return quota

    def _remove_tracker(self, account: Account) -> None:
        if quota := self._trackers.pop(account, None):
            del self._checks_by_quota[quota]

    def handle_share_change(self, leaf: Queue) -> None:
        if check := self._share_checks.get(leaf):
            check.wait_queue.wake_all()

    def handle_application_removal(self, accounts: tuple[Account, ...]) -> None:
        for account in accounts:
            if quota := self._trackers.get(account):
                quota.application_wait_queue.wake_all()
                if not account.application_count and account is not account.queue:
                    self._remove_tracker(account)

    def discard_dry_run(self, application: Application, requests: Iterable[Request]) -> None:
        """Drop what a dry run added for `application`, whose accounts must be closed."""
        self.handle_application_removal(application.accounts)
        for request in requests:
            self._trackers_by_accounts.pop(request.accounts, None)
            for account in request.accounts:
                if not account.queue.exists:
                    self._remove_tracker(account)
        if not application.queue.exists:
            self._share_checks.pop(application.queue, None)

    def drop_removed_queues(self) -> None:
        for account in [account for account in self._trackers if not account.queue.exists]:
            self._remove_tracker(account)
        self._share_checks = {
            leaf: check for leaf, check in self._share_checks.items() if leaf.exists
        }

    def handle_quota_change(self) -> None:
        self.quota_wait_queue.wake_all()
        for quota in self._trackers.values():
            quota.handle_change(has_more_headroom=True)
        for check in self._share_checks.values():
            check.wait_queue.wake_all()


def _has_quota(account: Account) -> bool:
    return QUOTA_RULES[account.kind].has_quota(account)
