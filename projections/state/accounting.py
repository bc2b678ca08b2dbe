"""Maintains the resource totals of accounts, applications and nodes."""

from collections.abc import Sequence
from itertools import islice

from ...events.units import Instant
from ..resource_vector import ResourceVector
from .cluster import Cluster
from .fair_share_usage import DecayedUsage
from .nodes import Node
from .queues import Account, AccountKind, Queue
from .workloads import ALLOCATED_STATES, Application, Container, EquivalenceClass, Request

_USERS_PER_EVICTION = 4


def open_accounts(application: Application) -> None:
    """Set `application.accounts` to its queues and limits, and count it in each.

    Its containers are not charged.
    """
    leaf, user = application.queue, application.spec.user
    policy = leaf.policy
    # An application without user or group accounts shares the tuple of its queue.
    accounts: tuple[Account, ...] = leaf.path_to_root
    for queue in leaf.path_to_root:
        if queue.config.limits:
            accounts += _get_limit_accounts(application)
            break
    tracks_usage = policy.sort == "fair-share"
    if tracks_usage or policy.user_share_min is not None or policy.user_share_factor is not None:
        accounts += (_get_or_create_account(leaf, "user-share", user),)
    application.usage_account = accounts[-1] if tracks_usage else None
    application.accounts = accounts
    started = application.started_at is not None
    for account in accounts:
        account.application_count += 1
        account.running_application_count += started


def _get_limit_accounts(application: Application) -> tuple[Account, ...]:
    """Return the accounts of the user and group limits that apply to `application`."""
    user, accounts = application.spec.user, list[Account]()
    limited = [queue for queue in application.queue.path_to_root if queue.config.limits]
    group = _find_charged_group(limited, application.spec.groups)
    for queue in limited:
        if queue.find_user_limit(user):
            accounts.append(_get_or_create_account(queue, "user", user))
        if group and queue.find_group_limit(group):
            accounts.append(_get_or_create_account(queue, "group", group))
    return tuple(accounts)


def close_accounts(application: Application, now: Instant) -> None:
    """Reverse `open_accounts`, and delete the user and group accounts that become empty."""
    started = application.started_at is not None
    for account in application.accounts:
        account.application_count -= 1
        account.running_application_count -= started
        if not account.application_count:
            if isinstance(account, Queue):
                account.idle_since = now
            else:
                del account.queue.accounts[account.kind, account.name]


def get_request_accounts(application: Application, master: bool) -> tuple[Account, ...]:
    """Return the accounts that a request of `application` is charged to."""
    if master and application.queue.policy.master_share_max is not None:
        return (*application.accounts, _get_or_create_account(application.queue, "masters", ""))
    return application.accounts


def _get_or_create_account(queue: Queue, kind: AccountKind, name: str) -> Account:
    account = queue.accounts.get((kind, name))
    if account is None:
        account = queue.accounts[kind, name] = Account(queue, kind, name)
        queue.partition.set_account_limit(account)
    return account


def _find_charged_group(queues: list[Queue], groups: Sequence[str]) -> str | None:
    """Return the one group that an application is charged to: the first match from leaf to root."""
    for queue in queues:
        for limit in queue.config.limits:
            for group in limit.groups:
                if group == "*" or group in groups:
                    return group
    return None


def update_pending(cluster: Cluster, request: Request, count: int) -> None:
    """Add `count` containers of `request`, which may be negative, to the pending totals.

    The request belongs to an equivalence class while it has a pending or reserved container.
    """
    delta = request.requirement.vector * count
    for account in request.accounts:
        account.pending += delta
    request.pending_count += count
    equivalence_class = request.equivalence_class
    if equivalence_class is None:
        equivalence_class = request.equivalence_class = _get_equivalence_class(cluster, request)
        equivalence_class.request_count += 1
    elif not (request.pending_count or request.reserved_count):
        request.equivalence_class = None
        equivalence_class.request_count -= 1
        if not equivalence_class.request_count:
            del cluster.equivalence_classes[equivalence_class.key]


def _get_equivalence_class(cluster: Cluster, request: Request) -> EquivalenceClass:
    application = request.application
    spec = application.spec
    key = (
        spec.partition,
        application.queue.path,
        spec.user,
        spec.groups,
        spec.by_admin,
        request.requirement.vector,
        request.options,
        request.master,
        request.options.gang and application.id,
    )
    equivalence_class = cluster.equivalence_classes.get(key)
    if equivalence_class is None:
        equivalence_class = cluster.equivalence_classes[key] = EquivalenceClass(key)
    return equivalence_class


def update_reserved(container: Container, sign: int) -> None:
    """Move `container` from pending to reserved (`sign` 1), or back (`sign` -1), in all totals."""
    request, reservation = container.request, container.reservation
    assert reservation
    delta = request.requirement.vector * sign
    for account in request.accounts:
        account.reserved += delta
        if reservation.is_preemptor:
            account.nominated += delta
    request.application.reserved += delta
    request.reserved_count += sign
    request.pending_count -= sign
    if container.node and sign > 0:
        container.node.reserved_containers[container.id] = container
    elif container.node:
        del container.node.reserved_containers[container.id]


def update_allocated(request: Request, delta: ResourceVector, now: Instant) -> None:
    """Add `delta`, which may be negative, to the allocated totals that `request` is charged to."""
    application = request.application
    if application.usage_account:
        accrue_usage(application.usage_account, now)
    application.allocated += delta
    for account in request.accounts:
        account.allocated += delta


def accrue_usage(usage_account: Account, now: Instant) -> None:
    """Advance the user's decayed usage to `now`. Call it before their allocation changes."""
    queue = usage_account.queue
    usage = queue.usage.get(usage_account.name)
    if usage is None:
        _evict_expired_usage(queue, now)
        usage = queue.usage[usage_account.name] = DecayedUsage(now)
    usage.advance_to(now, usage_account.allocated, queue.policy.usage_halflife)


def _evict_expired_usage(queue: Queue, now: Instant) -> None:
    """Examine the next few users in rotation, and drop those whose usage has decayed.

    It runs for each new user and examines more than one, so the map tracks the recent users.
    """
    for user in list(islice(queue.usage, _USERS_PER_EVICTION)):
        usage = queue.usage.pop(user)
        usage_account = queue.accounts.get(("user-share", user))
        if (usage_account and usage_account.allocated) or not usage.is_expired(
            now, queue.policy.usage_halflife
        ):
            queue.usage[user] = usage


def add_to_node(node: Node, container: Container) -> None:
    requirement = container.request.requirement
    node.allocated += requirement.vector
    node.containers[container.id] = container
    if container.devices:
        node.update_device_usage(container.devices, requirement.gpu, 1)


def remove_from_node(node: Node, container: Container) -> None:
    requirement = container.request.requirement
    node.allocated -= requirement.vector
    del node.containers[container.id]
    if container.devices:
        node.update_device_usage(container.devices, requirement.gpu, -1)


def uncharge_application(cluster: Cluster, application: Application) -> None:
    """Subtract `application` and its containers from all of its accounts."""
    for container in application.containers.values():
        if container.reservation:
            update_reserved(container, -1)
        _update_container_totals(cluster, container, -1)
    close_accounts(application, cluster.last_event_at)


def charge_application(cluster: Cluster, application: Application) -> None:
    """Add `application` and its containers to the accounts of its current queue and limits."""
    open_accounts(application)
    for container in application.containers.values():
        request = container.request
        request.accounts = get_request_accounts(application, request.master)
        _update_container_totals(cluster, container, 1)
        if container.reservation:
            update_reserved(container, 1)


def _update_container_totals(cluster: Cluster, container: Container, sign: int) -> None:
    request = container.request
    if container.state in ALLOCATED_STATES:
        update_allocated(request, request.requirement.vector * sign, cluster.last_event_at)
    else:
        update_pending(cluster, request, sign)
