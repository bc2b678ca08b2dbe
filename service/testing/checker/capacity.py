"""Feasibility tests: node filters, node and GPU capacity, and queue, user and group limits."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ....events.queue_config import Limit, QueueConfig
from ....events.specs import SERVICE_TAINT_KEYS, Requirement, Taint, Toleration
from .reference_model import (
    MILLI_PER_GPU,
    MilliResources,
    ModelApplication,
    ModelContainer,
    ModelNode,
    ReferenceModel,
    sum_resources,
    to_milli_resources,
)


def passes_node_filters(node: ModelNode, container: ModelContainer) -> bool:
    """Return whether `container` may be placed on `node`, ignoring available resources."""
    spec, constraints = node.spec, container.options.constraints
    return (
        not (node.is_lost or node.is_drained)
        and spec.partition == container.application.spec.partition
        and constraints.node in (None, spec.node)
        and (spec.agent is not None or not constraints.agent)
        and _matches_selector(spec.labels, constraints.selector)
        and any(_matches_selector(spec.labels, term) for term in constraints.affinity or [()])
        and all(_is_tolerated(taint, constraints.tolerations) for taint in spec.taints)
    )


def _matches_selector(labels: dict[str, str], requirements: Sequence[Requirement]) -> bool:
    return all(_matches_requirement(labels, requirement) for requirement in requirements)


def _matches_requirement(labels: dict[str, str], requirement: Requirement) -> bool:
    value = labels.get(requirement.key)
    if requirement.operator in ("In", "NotIn"):
        return (value in requirement.values) == (requirement.operator == "In")
    if requirement.operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (requirement.operator == "Exists")
    try:
        difference = int(value or "") - int(requirement.values[0])
    except ValueError:
        return False
    return difference > 0 if requirement.operator == "Gt" else difference < 0


def _is_tolerated(taint: Taint, tolerations: Sequence[Toleration]) -> bool:
    if taint.key in SERVICE_TAINT_KEYS:
        return False
    return taint.effect == "PreferNoSchedule" or any(
        toleration.key in ("", taint.key)
        and toleration.effect in (None, taint.effect)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
        for toleration in tolerations
    )


def _count_devices(container: ModelContainer) -> int:
    return math.ceil(container.resources["gpu"] / MILLI_PER_GPU)


class NodeCapacity:
    """The available resources, GPUs and ports of `node`, with `evicted` counted as released."""

    def __init__(self, node: ModelNode, evicted: Collection[ModelContainer] = ()) -> None:
        self.available = to_milli_resources(node.spec.capacity)
        count = self.available["gpu"] // MILLI_PER_GPU
        self.available_by_device = {
            index: MILLI_PER_GPU for index in range(count) if index not in node.unhealthy_devices
        }
        self.used_ports: set[int] = set()
        for foreign in node.foreign.values():
            self._subtract_resources(to_milli_resources(foreign.resources), foreign.devices)
            self.used_ports.update(foreign.ports)
        for container in node.containers.values():
            if container not in evicted:
                self.add_container(container, container.devices)

    def _subtract_resources(self, resources: MilliResources, devices: Sequence[int]) -> None:
        for name, amount in resources.items():
            self.available[name] -= amount
        for index in devices:
            if index in self.available_by_device:
                self.available_by_device[index] -= min(resources["gpu"], MILLI_PER_GPU)

    def add_container(
        self, container: ModelContainer, devices: Sequence[int] | None = None
    ) -> None:
        """Subtract the resources of `container`, on `devices` or else on the best-fitting GPUs."""
        self._subtract_resources(
            container.resources, self._select_devices(container) if devices is None else devices
        )
        self.used_ports.update(container.options.ports)

    def _select_devices(self, container: ModelContainer) -> list[int]:
        gpu = container.resources["gpu"]
        eligible_devices = [
            index
            for index, available in self.available_by_device.items()
            if available >= min(gpu, MILLI_PER_GPU)
        ]
        eligible_devices.sort(key=self.available_by_device.__getitem__)
        return eligible_devices[: _count_devices(container)]

    def find_shortage(
        self, container: ModelContainer, devices: Sequence[int] | None = None
    ) -> str | None:
        """Return what `container` lacks, on `devices` or else the best-fitting GPUs, or None."""
        for name, amount in container.resources.items():
            if amount > self.available[name]:
                return name
        gpu = container.resources["gpu"]
        selected_devices = set(self._select_devices(container) if devices is None else devices)
        if len(selected_devices) != _count_devices(container) or any(
            self.available_by_device.get(index, 0) < min(gpu, MILLI_PER_GPU)
            for index in selected_devices
        ):
            return "capacity on healthy GPUs"
        return "a free port" if self.used_ports.intersection(container.options.ports) else None


def list_feasible_nodes(model: ReferenceModel, container: ModelContainer) -> list[ModelNode]:
    """Return the nodes that pass the filters and fit `container` if their containers end."""
    nodes = (node for node in model.nodes.values() if passes_node_filters(node, container))
    return [
        node
        for node in nodes
        if not NodeCapacity(node, node.containers.values()).find_shortage(container)
    ]


class ModelQuota(NamedTuple):
    """One queue, user or group limit, with the applications that count against it."""

    name: str
    # Contains only the resources that are limited, in thousandths.
    max_resources: dict[str, float]
    max_applications: int | None
    applications: list[ModelApplication]

    def is_exceeded_by(
        self, added: Sequence[ModelContainer], evicted: Collection[ModelContainer], tolerance: float
    ) -> bool:
        """Return whether the limit blocks the application of `added[0]`.

        All of `added` count as allocated and all of `evicted` as released. Usage may exceed the
        limit by `tolerance` thousandths.
        """
        application, applications = added[0].application, self.applications
        counted = [container for container in added if container.application in applications]
        if self.max_applications is not None and not application.has_started:
            running = {other for other in applications if other.has_started}
            running.update(container.application for container in counted)
            if len(running) > self.max_applications:
                return True
        released = [container for container in evicted if container.application in applications]
        usage = sum_resources(counted)
        usage.subtract(sum_resources(released))
        requested = sum_resources(
            container for container in added if container.application is application
        )
        return any(
            usage[name] + sum(other.allocated[name] for other in applications) > maximum + tolerance
            for name, maximum in self.max_resources.items()
            if requested[name]
        )


def iter_quotas(model: ReferenceModel, application: ModelApplication) -> Iterator[ModelQuota]:
    """Yield the queue, user and group limits that apply to `application`."""
    partition, user = application.spec.partition, application.spec.user
    group = _find_limit_group(model, application)
    effective_max: dict[str, float] = dict(+model.capacity[partition])
    for path, config in model.iter_queue_chain(application):
        if not (config.max or config.max_applications or config.limits):
            continue
        subtree_applications = [
            other for other in model.applications.values() if other.is_in_subtree(partition, path)
        ]
        max_resources = _resolve_max_resources(config, effective_max)
        effective_max |= {
            name: min(effective_max.get(name, 0), amount) for name, amount in max_resources.items()
        }
        yield ModelQuota(
            f"the limits of {path}", max_resources, config.max_applications, subtree_applications
        )
        user_limits = [
            user_limit
            for name in (user, "*")
            for user_limit in config.limits
            if name in user_limit.users
        ]
        if user_limits:
            user_applications = [other for other in subtree_applications if other.spec.user == user]
            yield _build_quota(f"user {user} in {path}", user_limits[0], user_applications)
        for limit in config.limits:
            if group in limit.groups:
                group_applications = [
                    other
                    for other in subtree_applications
                    if _find_limit_group(model, other) == group
                ]
                yield _build_quota(f"group {group} in {path}", limit, group_applications)


def _build_quota(subject: str, limit: Limit, applications: list[ModelApplication]) -> ModelQuota:
    max_resources: dict[str, float] = dict(to_milli_resources(limit.max_resources))
    return ModelQuota(
        f"the limit of {subject}", max_resources, limit.max_applications, applications
    )


def _resolve_max_resources(
    config: QueueConfig, effective_max: dict[str, float]
) -> dict[str, float]:
    """Return the queue's maximum, with percentages resolved against the parent's maximum."""
    if config.max is None:
        return {}
    percent = dict(config.max.percent)
    if (default_percent := percent.pop("*", None)) is not None:
        percent = dict.fromkeys(effective_max, default_percent) | percent
    shares = {name: effective_max.get(name, 0) * share / 100 for name, share in percent.items()}
    return shares | to_milli_resources(config.max.amounts)


def _find_limit_group(model: ReferenceModel, application: ModelApplication) -> str | None:
    """Return the group that `application` counts against: the first match from the leaf up."""
    for _, config in reversed(list(model.iter_queue_chain(application))):
        for limit in config.limits:
            for group in limit.groups:
                if group == "*" or group in application.spec.groups:
                    return group
    return None


def has_only_static_limits(model: ReferenceModel, container: ModelContainer) -> bool:
    """Return whether `iter_quotas` yields every limit that can block `container`.

    User shares and master shares vary with demand, and are not modeled.
    """
    policy = model.queues[container.application.spec.partition, container.application.queue].policy
    has_user_share = policy.user_share_min is not None or policy.user_share_factor is not None
    return not (has_user_share or (container.is_master and policy.master_share_max is not None))


def find_certain_placement(
    model: ReferenceModel,
    containers: list[ModelContainer],
    reservations: Sequence[ModelContainer],
    evicted: Collection[ModelContainer] = (),
    required_node_ids: Sequence[str] = (),
) -> list[str] | None:
    """Return a node id for each of `containers` if they certainly all fit, or else None.

    `reservations` count as allocated and `evicted` as released. If `required_node_ids` is given,
    each container may use only the node at its index. None does not prove that no placement exists.
    """
    if not all(has_only_static_limits(model, container) for container in containers):
        return None
    node_ids = find_placement_ignoring_quotas(
        model, containers, reservations, evicted, required_node_ids
    )
    if not node_ids:
        return None
    quotas = iter_quotas(model, containers[0].application)
    if any(quota.is_exceeded_by([*containers, *reservations], evicted, 0) for quota in quotas):
        return None
    return node_ids


def find_placement_ignoring_quotas(
    model: ReferenceModel,
    containers: list[ModelContainer],
    reservations: Sequence[ModelContainer],
    evicted: Collection[ModelContainer] = (),
    required_node_ids: Sequence[str] = (),
) -> list[str] | None:
    """Like `find_certain_placement`, but ignore queue, user and group limits."""
    reservations_by_node: defaultdict[str | None, list[ModelContainer]] = defaultdict(list)
    for reservation in reservations:
        reservations_by_node[reservation.node_id].append(reservation)
    capacities: dict[str, NodeCapacity] = {}
    avoided_nodes = {node_id for container in containers for node_id in container.failed_nodes}
    node_ids: list[str] = []
    for index, container in enumerate(containers):
        for id in required_node_ids[index : index + 1] or model.nodes:
            node = model.nodes[id]
            # The log does not record which GPUs a reservation will get.
            if not passes_node_filters(node, container) or (
                container.resources["gpu"] and sum_resources(reservations_by_node[id])["gpu"]
            ):
                continue
            # A retry may be avoiding the node on which it failed.
            if id in avoided_nodes:
                continue
            if id not in capacities:
                capacities[id] = NodeCapacity(node, evicted)
                for reservation in reservations_by_node[id]:
                    capacities[id].add_container(reservation)
            if not capacities[id].find_shortage(container):
                capacities[id].add_container(container)
                node_ids.append(id)
                break
        else:
            return None
    return node_ids
