"""Structured pending reasons. They hold no text and no live state, and the engine formats them."""

from msgspec import Struct

from ...events.pending_reason import PendingReason
from ...events.specs import Constraints
from ...events.units import Resources


class QuotaOwner(Struct, frozen=True):
    """The account to which a quota applies."""

    queue: str
    # The `QuotaRule.subject` of the account, and the name of its user or group.
    subject: str
    name: str


class ApplicationLimitReached(Struct, frozen=True):
    owner: QuotaOwner
    running_count: int
    limit: int


class QuotaExceeded(Struct, frozen=True):
    """The amounts are only those of the resources that the request lacks."""

    owner: QuotaOwner
    needed: Resources
    limit: Resources
    used: Resources
    # Whether the request is larger than the whole quota.
    exceeds_limit: bool
    # If only reserved headroom blocks it: the amount, and a container of the first reservation.
    reserved: Resources | None = None
    reserved_by: str | None = None


class UserShareExceeded(Struct, frozen=True):
    queue: str
    user: str
    held_share: float
    allowed_share: float


class GangBlocked(Struct, frozen=True):
    gang: str | None
    member_count: int
    # How many members fit now. None if the gang is too large, or other members are terminating.
    fitting_count: int | None = None


class NodesMismatched(Struct, frozen=True):
    """No node of `partition` satisfies `constraints`."""

    partition: str
    node_count: int
    matching_count: int
    constraints: Constraints
    # The number of nodes that each kind of constraint excludes.
    excluded_counts: dict[str, int]
    # Whether the node that `constraints` names is outside the partition's live nodes, or lost.
    is_pinned_node_absent: bool
    is_pinned_node_lost: bool


class NodesTooSmall(Struct, frozen=True):
    needed: Resources
    node_count: int
    matching_count: int
    # The node with the smallest deficit for the request, and its capacity.
    largest_node: str
    largest_capacity: Resources
    # The largest amount of each resource on any matching node.
    max_capacity: Resources


class ReservedFit(Struct, frozen=True):
    """A node on which the request would fit if `reserved_by` had not reserved it."""

    node: str
    reserved_by: str
    # In microseconds, the longest `max_runtime` that may backfill there, or 0.
    backfill_runtime: int


class NodesFull(Struct, frozen=True):
    needed: Resources
    node_count: int
    matching_count: int
    # The number of matching nodes that lack each resource, or that each filter rejects.
    lacking_counts: dict[str, int]
    # The number of matching nodes in each condition that makes them unschedulable.
    condition_counts: dict[str, int]
    reserved_fit: ReservedFit | None


class ServicePaused(Struct, frozen=True):
    """The service is paused after a restore."""


BlockerDetails = (
    ApplicationLimitReached
    | QuotaExceeded
    | UserShareExceeded
    | GangBlocked
    | NodesMismatched
    | NodesTooSmall
    | NodesFull
    | ServicePaused
)


class UnavailableNode(Struct, frozen=True):
    """A node that could hold the request, but accepts no containers at present."""

    id: str
    condition: str
    problem: str | None


class OwnReservation(Struct, frozen=True):
    # Empty if it has reserved only headroom.
    nodes: list[str]
    is_preemptor: bool


class PendingExplanation(Struct, frozen=True):
    """Why a unit is pending. Without `details`, only `code` and `never` are set."""

    code: PendingReason
    # It cannot start on the current cluster even if all running containers end.
    never: bool = False
    details: BlockerDetails | None = None
    requested: Resources = {}
    unavailable_nodes: list[UnavailableNode] = []
    avoided_nodes: list[str] = []
    reservation: OwnReservation | None = None


class RequestForecast(Struct):
    """The predicted placement of one request in a dry run."""

    count: int
    # A node for each container that would start now.
    nodes: list[str]
    # Why the remaining containers would stay pending.
    reason: PendingExplanation | None = None
