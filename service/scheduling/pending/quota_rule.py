"""How the kinds of quota differ: queue maxima, and the limits on users, groups and masters."""

from collections.abc import Callable

from msgspec import Struct

from ....events.pending_reason import PendingReason
from ....projections.state.queues import Account, AccountKind


class QuotaRule(Struct, frozen=True, kw_only=True):
    """The behavior of the quota on one kind of account."""

    # The reason of a request that exceeds the quota.
    reason: PendingReason
    # What an account of this kind belongs to: "queue", "user", "group" or "masters".
    subject: str
    # Returns whether an account of this kind has a quota.
    has_quota: Callable[[Account], bool] = lambda _: True
    # Whether the first container may start, however small the quota is.
    admits_first_container: bool = False
    counts_only_masters: bool = False
    # Whether it counts all containers of its queue, so that any of them frees headroom by ending.
    covers_whole_queue: bool = False


def _has_queue_maximum(account: Account) -> bool:
    config = account.queue.config
    return config.max is not None or config.max_applications is not None


def _has_user_share_factor(account: Account) -> bool:
    return account.queue.config.policy.user_share_factor is not None


QUOTA_RULES: dict[AccountKind, QuotaRule] = {
    "queue": QuotaRule(
        reason=PendingReason.QUEUE_MAX,
        subject="queue",
        has_quota=_has_queue_maximum,
        covers_whole_queue=True,
    ),
    "user": QuotaRule(reason=PendingReason.USER_LIMIT, subject="user"),
    "group": QuotaRule(reason=PendingReason.GROUP_LIMIT, subject="group"),
    "masters": QuotaRule(
        reason=PendingReason.MASTER_SHARE,
        subject="masters",
        admits_first_container=True,
        counts_only_masters=True,
    ),
    "user-share": QuotaRule(
        reason=PendingReason.USER_LIMIT,
        subject="user",
        has_quota=_has_user_share_factor,
        admits_first_container=True,
    ),
}
