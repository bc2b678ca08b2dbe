"""The sort keys of requests, users, applications and queues. The lowest key is served first."""

import math
from functools import lru_cache
from typing import Any

from ....events.units import SECOND, Instant
from ....projections.resource_vector import ResourceVector, get_dominant_share, unpack_vector
from ....projections.state.queues import Queue
from ....projections.state.workloads import Application, Request

SortKey = tuple[Any, ...]
# A user name, or an application's sequence number.
EntityName = str | int

# Under `short-first`, each doubling of a request's size delays its virtual arrival by this much.
_DELAY_PER_DOUBLING = 8 * 3600 * SECOND
_UNDECLARED_RUNTIME = 7 * 86400
# The thousandths of cpu, memory and gpu that each count as one core.
_CORE_EQUIVALENT = (1000, 4 * 2**30 * 1000, 125)


def get_effective_priority(request: Request) -> int:
    """Return the priority that counts against other users: capped at `priority.max`."""
    options, max_priority = request.options, request.application.queue.policy.priority_max
    return (
        options.priority if options.priority <= max_priority or options.privileged else max_priority
    )


class OrderingPolicy:
    """How a leaf orders its waiting work. This base class is `fifo`: by priority, then by age."""

    # Whether an application moves to a share entity of its own with its first allocation.
    separates_started_applications = False
    # Whether a request takes over the reservation of any request in its leaf that it precedes.
    always_takes_over = False
    # Whether entity keys change with time alone.
    is_time_dependent = False

    def get_age(self, request: Request) -> SortKey:
        """Return the key at equal priority. Its last two items order one application's requests."""
        return (request.application.sequence, request.ordering_serial, request.serial)

    def get_entity_key(
        self, application: Application, request_key: SortKey, now: Instant, until: Instant
    ) -> SortKey:
        """Return the key of an entity in its leaf, given the key of its next request.

        It is a lower bound on the key from `now` to `until`, and exact if those are equal.
        """
        return (request_key[0], request_key[2])


class _ShortFirstPolicy(OrderingPolicy):
    """Orders by arrival time plus a delay for run time and size, so waiting wins in the end."""

    always_takes_over = True

    def get_age(self, request: Request) -> SortKey:
        member_count = request.size if request.options.gang else 1
        delay = _compute_size_delay(
            request.requirement.vector, member_count, request.options.max_runtime
        )
        return (request.ordering_time + delay, *super().get_age(request))


class _FairPolicy(OrderingPolicy):
    """Orders applications by their dominant share of the leaf's guarantee, then of the cluster."""

    separates_started_applications = True

    def get_entity_key(
        self, application: Application, request_key: SortKey, now: Instant, until: Instant
    ) -> SortKey:
        leaf = application.queue
        allocated = (
            0 if application.started_at is None else application.allocated + application.reserved
        )
        return (
            request_key[0],
            get_dominant_share(allocated, leaf.guaranteed),
            get_dominant_share(allocated, leaf.partition.capacity),
            request_key[2],
        )


class _FairSharePolicy(OrderingPolicy):
    """Orders users by the dominant share of their decayed usage, then of what they hold."""

    is_time_dependent = True

    def get_entity_key(
        self, application: Application, request_key: SortKey, now: Instant, until: Instant
    ) -> SortKey:
        leaf, account = application.queue, application.usage_account
        assert account
        capacity, halflife = leaf.partition.capacity, leaf.policy.usage_halflife
        usage = leaf.usage.get(account.name)
        usage_share = 0.0
        # Expired usage may be evicted at any time, which invalidates no key.
        if usage and (until == now or not usage.is_expired(until, halflife)):
            amounts = usage.compute_at(now, account.allocated, halflife)
            if until != now:
                # The usage of each resource is monotonic while the allocation is constant.
                amounts = map(min, amounts, usage.compute_at(until, account.allocated, halflife))
            for amount, total in zip(amounts, _unpack_capacity(capacity), strict=False):
                if total and amount / total > usage_share:
                    usage_share = amount / total
        held_share = get_dominant_share(account.allocated + account.reserved, capacity)
        return (request_key[0], usage_share, held_share, request_key[2])


_POLICIES = {
    "fifo": OrderingPolicy(),
    "short-first": _ShortFirstPolicy(),
    "fair": _FairPolicy(),
    "fair-share": _FairSharePolicy(),
}
_unpack_capacity = lru_cache(maxsize=16)(unpack_vector)


def get_ordering_policy(leaf: Queue) -> OrderingPolicy:
    return _POLICIES[leaf.policy.sort]


def get_entity_name(application: Application) -> EntityName:
    """Return the name of the entity in which `application` competes.

    A user's unstarted applications all hold nothing, so they share one entity under every policy.
    """
    if (
        application.started_at is not None
        and _POLICIES[application.queue.policy.sort].separates_started_applications
    ):
        return application.sequence
    return application.spec.user


def get_request_key(request: Request) -> SortKey:
    """Return the key among one entity's requests: effective priority, own priority, then age."""
    policy = request.application.queue.policy
    age = _POLICIES[policy.sort].get_age(request)
    if policy.sort_by_priority:
        return (-get_effective_priority(request), -request.options.priority, age)
    # With priority sorting disabled, priority orders only the requests of one application.
    return (0, 0, (*age[:-2], -request.options.priority, *age[-2:]))


def get_lower_bound_key(request_key: SortKey) -> SortKey:
    """Return a key that precedes every request key with the same priorities."""
    return (*request_key[:2], ())


@lru_cache(maxsize=1024)
def _compute_size_delay(vector: ResourceVector, member_count: int, runtime: float | None) -> int:
    sizes = zip(unpack_vector(vector), _CORE_EQUIVALENT, strict=False)
    cores = (max((value / unit for value, unit in sizes), default=0) or 1) * member_count
    minutes = (runtime or _UNDECLARED_RUNTIME) / 60
    # Cores count for less than run time, because a wide job already waits longer for resources.
    return round(_DELAY_PER_DOUBLING * math.log2(1 + minutes * math.sqrt(cores)))


def get_promoted_key(request_key: SortKey) -> SortKey:
    """Return a `fair-share` key that precedes those of `get_entity_key` at the same priority."""
    return (request_key[0], -1.0, 0.0, request_key[2])


def get_queue_key(queue: Queue, priority: int, weight: float) -> SortKey:
    """Return the key among sibling queues: priority, share of guarantee, then weighted share.

    The queue that was least recently served wins a tie.
    """
    allocated, guarantee_share = queue.allocated + queue.reserved, 1.0
    if queue.effective_guarantee:
        guarantee_share = min(1.0, get_dominant_share(allocated, queue.effective_guarantee))
    share = get_dominant_share(allocated, queue.partition.capacity) / weight
    if queue.parent and not queue.parent.policy.sort_by_priority:
        return (guarantee_share, share, -priority, queue.last_allocation_sequence, queue.path)
    return (-priority, guarantee_share, share, queue.last_allocation_sequence, queue.path)


def compute_weights(parent: Queue) -> dict[Queue, float]:
    """Return the children's weights: as configured, or else in proportion to their guarantees."""
    children = parent.children.values()
    if any(child.config.weight != 1 for child in children):
        return {child: child.config.weight for child in children}
    shares = {
        child: get_dominant_share(child.effective_guarantee, parent.partition.capacity)
        for child in children
    }
    shares = {child: share for child, share in sorted(shares.items(), key=lambda i: i[1]) if share}
    mean = sum(shares.values()) / max(1, len(shares))
    return {child: share / mean for child, share in shares.items()}
