"""The codes of the reasons for which a request is pending."""

from enum import StrEnum


class PendingReason(StrEnum):
    """Why a request cannot be allocated. The values are stored in `request.waiting` events."""

    QUEUE_MAX = "queue_max"
    USER_LIMIT = "user_limit"
    GROUP_LIMIT = "group_limit"
    MASTER_SHARE = "master_share"
    MAX_APPLICATIONS = "max_applications"
    NO_ROOM = "no_room"
    TOO_LARGE = "too_large"
    NO_MATCHING_NODE = "no_matching_node"
    GANG_INCOMPLETE = "gang_incomplete"
    RESERVED_FOR_OTHER = "reserved_for_other"
    RESTORED = "restored"

    @property
    def is_quota(self) -> bool:
        """Whether a configured limit blocks the request, so that more nodes would not help."""
        return self in _QUOTA_REASONS


_QUOTA_REASONS = frozenset(
    {
        PendingReason.QUEUE_MAX,
        PendingReason.USER_LIMIT,
        PendingReason.GROUP_LIMIT,
        PendingReason.MASTER_SHARE,
        PendingReason.MAX_APPLICATIONS,
    }
)
