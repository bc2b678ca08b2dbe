"""Computes a pod's effective resource request and host ports, by Kubernetes' rules."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

import msgspec
from msgspec import Struct

from ...events.units import MILLI, from_milli
from ..wire.errors import InvalidError
from ..wire.quantities import MAX_AMOUNT, Quantity, canonicalize_resource_name, parse_quantity
from .objects import Pod, PodContainer, PodContainerStatus, ResourceRequests


def convert_quantities(quantities: Mapping[str, str]) -> dict[str, Quantity]:
    """Convert `quantities` to Clew's resource names and units, omitting zeros."""
    return _round_amounts(_parse_quantities(quantities))


class _RequestInputs(Struct, array_like=True):
    """The pod fields that determine its effective request. Encoded, they are the cache key."""

    containers: tuple[PodContainer, ...]
    init_containers: tuple[PodContainer, ...]
    resources: ResourceRequests
    overhead: dict[str, str]
    statuses: tuple[PodContainerStatus, ...]
    is_resize_infeasible: bool


def compute_pod_resources(pod: Pod) -> dict[str, Quantity]:
    spec, status = pod.spec, pod.status
    inputs = _RequestInputs(
        spec.containers,
        spec.init_containers,
        spec.resources,
        spec.overhead,
        status.container_statuses + status.init_container_statuses,
        "Infeasible" in (status.resize, status.get_condition("PodResizePending").reason),
    )
    return dict(_sum_requests(msgspec.msgpack.encode(inputs)))


@lru_cache(maxsize=1024)
def _sum_requests(encoded_inputs: bytes) -> dict[str, Quantity]:
    """Return the effective request. It is cached, because replicas have identical inputs."""
    spec = msgspec.msgpack.decode(encoded_inputs, type=_RequestInputs)
    statuses, is_resize_infeasible = (
        {status.name: status for status in spec.statuses},
        spec.is_resize_infeasible,
    )
    running, init_peak = Counter[str](), Counter[str]()
    for container in spec.init_containers:
        request = _compute_container_request(
            container, statuses.get(container.name), is_resize_infeasible
        )
        if container.restart_policy == "Always":
            running += request
        else:
            # Sidecars that were declared before it are already running.
            init_peak |= running + request
    for container in spec.containers:
        running += _compute_container_request(
            container, statuses.get(container.name), is_resize_infeasible
        )
    total = running | init_peak
    for name, amount in _parse_quantities(spec.resources.requests).items():
        total[name] = amount
    total += _parse_quantities(spec.overhead)
    total["pods"] = MILLI
    return _round_amounts(total)


def get_host_ports(pod: Pod) -> tuple[int, ...]:
    sidecars = (c for c in pod.spec.init_containers if c.restart_policy == "Always")
    ports = {port.host_port for c in (*pod.spec.containers, *sidecars) for port in c.ports}
    return tuple(sorted(ports - {0}))


def _compute_container_request(
    container: PodContainer, status: PodContainerStatus | None, is_resize_infeasible: bool
) -> Counter[str]:
    """Return the maximum of the desired, allocated and actual requests, which a resize changes."""
    desired = _parse_quantities(container.resources.requests)
    if status is None:
        return desired
    allocated = _parse_quantities(status.allocated_resources)
    if status.resources:
        allocated |= _parse_quantities(status.resources.requests)
    return allocated if is_resize_infeasible and status.resources else allocated | desired


def _parse_quantities(quantities: Mapping[str, str]) -> Counter[str]:
    return Counter({name: _parse_milli(text) for name, text in quantities.items()})


@lru_cache(maxsize=4096)
def _parse_milli(text: str) -> int:
    try:
        return math.ceil(min(parse_quantity(text), MAX_AMOUNT) * MILLI)
    except InvalidError:
        # The API server has validated the syntax, so the value must be too large for any node.
        return MAX_AMOUNT * MILLI


def _round_amounts(milli_amounts: Counter[str]) -> dict[str, Quantity]:
    """Convert from milli-units. Only CPU is fractional; others, such as 1.2Gi, are rounded up."""
    amounts: dict[str, Quantity] = {}
    for name, amount in milli_amounts.items():
        if amount > 0:
            value = from_milli(amount) if name == "cpu" else -(-amount // MILLI)
            amounts[_convert_resource_name(name)] = min(value, MAX_AMOUNT)
    return amounts


@lru_cache(maxsize=256)
def _convert_resource_name(name: str) -> str:
    try:
        return canonicalize_resource_name(name)
    except InvalidError:
        # The name is too long. The service rejects it, and that error appears in the pod's
        # condition.
        return name
