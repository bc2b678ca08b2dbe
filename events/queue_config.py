"""The queue file after validation: names are lower case and inheritance is resolved."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from .units import Resources

DEFAULT_PARTITION = "default"
DEFAULT_QUEUE = "root.default"
RECOVERY_QUEUE = "root.@recovery@"

SortPolicy = Literal["fifo", "fair", "fair-share", "short-first"]
NodeOrder = Literal["fair", "binpacking"]


class _ConfigStruct(Struct, frozen=True, omit_defaults=True):
    """Defaults are omitted from the log, so changing one changes the meaning of stored data."""


class Quota(_ConfigStruct, frozen=True):
    """A guarantee or a maximum. An omitted resource is unbounded, and 0 means zero."""

    amounts: Resources = {}
    # Percent (0 to 100) of the parent's guarantee or maximum. "*" covers every other resource.
    percent: dict[str, float] = {}


class Acl(_ConfigStruct, frozen=True):
    everyone: bool = False
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    def allows_user(self, user: str, groups: Collection[str]) -> bool:
        return self.everyone or user in self.users or any(name in groups for name in self.groups)


class Limit(_ConfigStruct, frozen=True):
    """A limit for each listed user or group.

    User "*" limits each unlisted user separately. Group "*" is one limit that all other groups
    share.
    """

    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    max_resources: Resources = {}
    max_applications: int | None = None


class Policy(_ConfigStruct, frozen=True):
    """A queue's properties. Durations are seconds, and shares are fractions of one."""

    sort: SortPolicy = "fifo"
    sort_by_priority: bool = True
    usage_halflife: float = 7 * 86400.0
    priority_fence: bool = False
    priority_offset: int = 0
    priority_max: int = 0
    runtime_default: float | None = None
    runtime_max: float | None = None
    reservation_delay: float = 2.0
    reservation_share: float = 0.25
    preemption: Literal["default", "fence", "disabled"] = "default"
    preemption_delay: float = 30.0
    preemption_grace: float = 15.0
    preemption_deadzone: float = 0.0
    preemption_damping: float = 1.0
    preemption_round_limit: float = 1.0
    preemption_interval: float = 3.0
    preemption_observe: bool = False
    quota_preemption_delay: float | None = None
    master_share_max: float | None = None
    user_share_min: float | None = None
    user_share_factor: float | None = None
    starvation_timeout: float | None = 32 * 3600.0
    backfill_delay: float = 900.0
    backfill_runtime: float = 3600.0
    retry_avoid_timeout: float = 1800.0

    def get_child_policy(self) -> "Policy":
        """Return the policy of a child that sets no properties.

        Fences and the priority offset are not inherited.
        """
        preemption = "disabled" if self.preemption == "disabled" else "default"
        return replace(self, priority_fence=False, priority_offset=0, preemption=preemption)


class QueueConfig(_ConfigStruct, frozen=True):
    name: str
    leaf: bool = True
    guaranteed: Quota | None = None
    max: Quota | None = None
    weight: float = 1.0
    # If True, neither this queue nor its descendants accept new applications.
    stopped: bool = False
    max_applications: int | None = None
    submit_acl: Acl = Acl()
    admin_acl: Acl = Acl()
    limits: tuple[Limit, ...] = ()
    policy: Policy = Policy()
    # On a parent queue: the config, except the name, of the leaves that placement rules create
    # under it.
    template: "QueueConfig | None" = None
    children: "tuple[QueueConfig, ...]" = ()

    def get_resource_names(self) -> set[str]:
        names = {name for limit in self.limits for name in limit.max_resources}
        for quota in filter(None, (self.guaranteed, self.max)):
            names.update(quota.amounts, quota.percent)
        for child in filter(None, (self.template, *self.children)):
            names |= child.get_resource_names()
        return names - {"*"}


class RuleFilter(_ConfigStruct, frozen=True):
    """Matches a user or group by list or by regular expression search.

    An empty filter matches all.
    """

    allow: bool = True
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    user_pattern: str | None = None
    group_pattern: str | None = None


class PlacementRule(_ConfigStruct, frozen=True):
    name: Literal["provided", "user", "fixed", "tag"]
    value: str = ""
    create: bool = False
    parent: "PlacementRule | None" = None
    filter: RuleFilter | None = None


class PartitionConfig(_ConfigStruct, frozen=True):
    name: str
    root: QueueConfig
    rules: tuple[PlacementRule, ...] = (PlacementRule("provided"),)
    # None if the queue file sets no order: GPU requests are then bin-packed, and others are spread.
    node_order: NodeOrder | None = None
    # Empty if the queue file sets no weights.
    resource_weights: dict[str, float] = {}
    preemption: bool = True
    quota_preemption: bool = False


class ClusterConfig(_ConfigStruct, frozen=True):
    partitions: tuple[PartitionConfig, ...] = ()

    def get_resource_names(self) -> list[str]:
        names: set[str] = set()
        for partition in self.partitions:
            names.update(partition.root.get_resource_names(), partition.resource_weights)
        return sorted(names)
