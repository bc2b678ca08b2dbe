"""The queue tree of a partition, and the accounts that containers are charged to."""

from collections.abc import Iterator
from typing import Literal

from ...events.queue_config import Limit, PartitionConfig, Policy, QueueConfig, Quota
from ...events.units import Instant
from ..resource_vector import (
    ResourceMask,
    ResourceRegistry,
    ResourceVector,
    apply_mask,
    get_amount,
    get_elementwise_min,
    get_greater_mask,
    get_guard_bit,
    list_resource_indexes,
    pack_vector,
    scale_vector,
)
from .fair_share_usage import DecayedUsage

AccountKind = Literal["queue", "user", "group", "masters", "user-share"]
QueueState = Literal["active", "stopped", "draining"]


class Account:
    """Usage totals and limits of a queue's subtree, or of one user, group or the masters in it."""

    __slots__ = (
        "allocated",
        "application_count",
        "kind",
        "limit",
        "limit_mask",
        "max_applications",
        "name",
        "nominated",
        "pending",
        "queue",
        "reserved",
        "running_application_count",
    )

    def __init__(self, queue: "Queue", kind: AccountKind, name: str) -> None:
        self.queue = queue
        self.kind: AccountKind = kind
        self.name = name
        self.allocated: ResourceVector = 0
        # `pending` includes `reserved`, which includes `nominated`: the reservations of preemptors.
        self.pending: ResourceVector = 0
        self.reserved: ResourceVector = 0
        self.nominated: ResourceVector = 0
        self.application_count = 0
        # The number of live applications that have had an allocation.
        self.running_application_count = 0
        # The maximum allocation. It applies only to the resources in `limit_mask`.
        self.limit: ResourceVector = 0
        self.limit_mask: ResourceMask = 0
        self.max_applications: int | None = None


class Queue(Account):
    """A queue in the hierarchy, which is also the account of its whole subtree."""

    __slots__ = (
        "accounts",
        "children",
        "config",
        "draining",
        "dynamic",
        "effective_guarantee",
        "effective_max",
        "guaranteed",
        "idle_since",
        "last_allocation_sequence",
        "parent",
        "partition",
        "path",
        "path_to_root",
        "percent_base",
        "policy",
        "quota_preemption_at",
        "usage",
    )

    def __init__(self, partition: "Partition", parent: "Queue | None", config: QueueConfig) -> None:
        self.path: str = f"{parent.path}.{config.name}" if parent else config.name
        super().__init__(self, "queue", self.path)
        self.partition = partition
        self.parent = parent
        # This queue, its parent, and so on up to root.
        self.path_to_root: tuple[Queue, ...] = (self, *parent.path_to_root) if parent else (self,)
        self.set_config(config)
        self.children: dict[str, Queue] = {}
        self.accounts: dict[tuple[AccountKind, str], Account] = {}
        self.dynamic = False
        # True if it was removed from the queue file. It is deleted when its applications end.
        self.draining = False
        self.guaranteed: ResourceVector = 0
        # `guaranteed` or, if that is empty, the sum of the children's effective guarantees.
        self.effective_guarantee: ResourceVector = 0
        # The lowest maximum on the path to root, or else the partition's capacity.
        self.effective_max: ResourceVector = 0
        # The amount that the percentages in a child's guarantee refer to.
        self.percent_base: ResourceVector = 0
        # `Partition.allocation_count` at this queue's latest allocation. It breaks ties between
        # siblings.
        self.last_allocation_sequence = 0
        self.idle_since: Instant = 0
        # The time at which quota preemption starts if the queue still exceeds its maximum.
        self.quota_preemption_at: Instant | None = None
        # The fair-share usage by user.
        self.usage: dict[str, DecayedUsage] = {}

    def set_config(self, config: QueueConfig) -> None:
        self.config = config
        self.policy: Policy = config.policy

    @property
    def exists(self) -> bool:
        """False once the queue is removed, even if a new queue has the same path."""
        return self.partition.queues.get(self.path) is self

    @property
    def state(self) -> QueueState:
        if self.draining:
            return "draining"
        for queue in self.path_to_root:
            if queue.config.stopped:
                return "stopped"
        return "active"

    def walk_subtree(self) -> Iterator["Queue"]:
        """Yield this queue and its descendants in pre-order."""
        yield self
        for child in self.children.values():
            yield from child.walk_subtree()

    def find_user_limit(self, user: str) -> Limit | None:
        return self._find_limit("users", user) or self._find_limit("users", "*")

    def find_group_limit(self, group: str) -> Limit | None:
        return self._find_limit("groups", group)

    def _find_limit(self, field: str, name: str) -> Limit | None:
        return next((limit for limit in self.config.limits if name in getattr(limit, field)), None)


class Partition:
    """A set of nodes with its own queue tree."""

    def __init__(self, config: PartitionConfig, resource_registry: ResourceRegistry) -> None:
        self.name = config.name
        self.config = config
        self.resource_registry = resource_registry
        self.root = Queue(self, None, config.root)
        self.queues = {self.root.path: self.root}
        # The total capacity and the number of the nodes that are not lost.
        self.capacity: ResourceVector = 0
        self.node_count = 0
        self.allocation_count = 0
        # For rate limiting: the second of the latest reservation, and the number made in that
        # second.
        self.reservation_rate_window: tuple[int, int] = (0, 0)
        self.preempted_at: Instant | None = None
        # Quotas depend on the capacity. `resolve_quotas` recomputes them lazily.
        self.has_stale_quotas = True
        self.quota_version = 0

    def add_queue(self, parent: Queue, config: QueueConfig) -> Queue:
        queue = parent.children[config.name] = Queue(self, parent, config)
        self.queues[queue.path] = queue
        if config.guaranteed or self.has_stale_quotas:
            self.has_stale_quotas = True
        else:
            self._resolve_subtree(queue)
        return queue

    def remove_queue(self, queue: Queue) -> None:
        assert queue.parent
        del queue.parent.children[queue.config.name]
        for descendant in queue.walk_subtree():
            del self.queues[descendant.path]
        self.has_stale_quotas |= bool(queue.effective_guarantee)

    def resolve_quotas(self) -> None:
        """Recompute the quotas if they are stale. Call it before reading a quota."""
        if self.has_stale_quotas:
            self.has_stale_quotas = False
            self.quota_version += 1
            self._resolve_subtree(self.root)

    def _resolve_subtree(self, queue: Queue) -> None:
        config, parent = queue.config, queue.parent
        parent_max = parent.effective_max if parent else self.capacity
        queue.limit, queue.limit_mask = self._resolve_quota(config.max, parent_max)
        queue.max_applications = config.max_applications
        queue.effective_max = _merge_by_mask(
            parent_max, get_elementwise_min(parent_max, queue.limit), queue.limit_mask
        )
        percent_base = parent.percent_base if parent else parent_max
        guaranteed, guarantee_mask = self._resolve_quota(config.guaranteed, percent_base)
        queue.guaranteed = _merge_by_mask(
            guaranteed, get_elementwise_min(guaranteed, queue.limit), queue.limit_mask
        )
        queue.percent_base = _merge_by_mask(queue.effective_max, queue.guaranteed, guarantee_mask)
        for account in queue.accounts.values():
            self.set_account_limit(account)
        for child in queue.children.values():
            self._resolve_subtree(child)
        queue.effective_guarantee = queue.guaranteed or sum(
            child.effective_guarantee for child in queue.children.values()
        )

    def set_account_limit(self, account: Account) -> None:
        """Set the limit of a user, group, masters or user-share account."""
        queue, policy = account.queue, account.queue.policy
        if account.kind in ("user", "group"):
            find_limit = queue.find_user_limit if account.kind == "user" else queue.find_group_limit
            if limit := find_limit(account.name):
                account.limit, account.limit_mask = self._resolve_quota(
                    Quota(limit.max_resources), 0
                )
                account.max_applications = limit.max_applications
        elif account.kind == "masters" and policy.master_share_max is not None:
            account.limit = scale_vector(queue.effective_max, policy.master_share_max)
            account.limit_mask = get_greater_mask(queue.effective_max, 0)
        elif account.kind == "user-share" and policy.user_share_factor is not None:
            percent_base = queue.guaranteed or queue.effective_max
            account.limit, account.limit_mask = (
                scale_vector(percent_base, policy.user_share_factor),
                get_greater_mask(percent_base, 0),
            )

    def _resolve_quota(
        self, quota: Quota | None, percent_base: ResourceVector
    ) -> tuple[ResourceVector, ResourceMask]:
        """Return the amounts of `quota`, with percentages of `percent_base`, and their mask."""
        if quota is None:
            return 0, 0
        percents = {
            self.resource_registry.register_resource(name): p
            for name, p in quota.percent.items()
            if name != "*"
        }
        absolute_mask = self.resource_registry.get_mask(quota.amounts)
        if "*" in quota.percent:
            other_indexes = list_resource_indexes(
                get_greater_mask(self.capacity, 0) & ~absolute_mask
            )
            percents = dict.fromkeys(other_indexes, quota.percent["*"]) | percents
        shares = pack_vector(
            (
                resource_index,
                (get_amount(percent_base, resource_index) * round(percent * 10**9) + 10**11 // 2)
                // 10**11,
            )
            for resource_index, percent in percents.items()
        )
        return self.resource_registry.get_requirement(
            quota.amounts
        ).vector + shares, absolute_mask + sum(map(get_guard_bit, percents))


def _merge_by_mask(
    base: ResourceVector, override: ResourceVector, mask: ResourceMask
) -> ResourceVector:
    """Return the amounts of `override` for the resources in `mask`, and of `base` for the rest."""
    return base - apply_mask(base, mask) + apply_mask(override, mask)
