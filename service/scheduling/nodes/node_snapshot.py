"""A scratch copy of a node's usage, on which containers are added and removed in trials."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from ....projections.resource_vector import (
    GPU_INDEX,
    MILLI_PER_DEVICE,
    ResourceRequirement,
    ResourceVector,
    get_amount,
    has_capacity,
    subtract_saturating,
)
from ....projections.state.nodes import Node, replace_gpu_amount
from ....projections.state.workloads import Container, Request
from .devices import choose_devices, get_largest_fit
from .node_filter import NODE_FILTERS, FilterState, NodeFilter, select_filters


class ContainerSet(Struct, frozen=True):
    """Containers that must fit together.

    Those with GPUs or filters are `itemized`, and checked one by one. The rest are summed in
    `fungible`.
    """

    fungible: ResourceVector = 0
    itemized: tuple[Request, ...] = ()

    @classmethod
    def from_requests(cls, requests: list[Request]) -> "ContainerSet":
        fungible = sum(
            request.requirement.vector
            for request in requests
            if not _needs_devices_or_filters(request)
        )
        return cls(fungible, tuple(filter(_needs_devices_or_filters, requests)))

    def with_request(self, request: Request) -> "ContainerSet":
        if _needs_devices_or_filters(request):
            return ContainerSet(self.fungible, (*self.itemized, request))
        return ContainerSet(self.fungible + request.requirement.vector, self.itemized)

    @property
    def vector(self) -> ResourceVector:
        return self.fungible + sum(request.requirement.vector for request in self.itemized)


def _needs_devices_or_filters(request: Request) -> bool:
    return bool(request.requirement.gpu or select_filters(request))


class NodeSnapshot:
    """A copy of a node's usage. In `available`, GPU is the most that one container could get."""

    __slots__ = ("_filter_states", "available", "device_usage", "node", "used")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.reset_usage()

    def reset_usage(self) -> None:
        """Copy the node's present usage again."""
        node = self.node
        self.used: ResourceVector = node.allocated + node.occupied
        self.device_usage = node.device_usage.copy()
        # Created on first use, as most requests have no filter.
        self._filter_states: dict[NodeFilter, FilterState] | None = None
        self._update_available()

    def remove_all_containers(self) -> Self:
        """Remove every container. Foreign allocations remain, as they are not known to end."""
        self.used = self.node.occupied
        self._filter_states = {item: item.create_state(self.node, ()) for item in NODE_FILTERS}
        if self.device_usage:
            for container in self.node.containers.values():
                self._free_devices(container)
        self._update_available()
        return self

    def _free_devices(self, container: Container) -> None:
        for index in container.devices:
            self.device_usage[index] -= min(container.request.requirement.gpu, MILLI_PER_DEVICE)

    def _update_available(self) -> None:
        free = subtract_saturating(self.node.capacity, self.used)
        if self.device_usage:
            devices = get_largest_fit(self.node.get_device_availability(self.device_usage))
            free = replace_gpu_amount(free, min(get_amount(free, GPU_INDEX), devices))
        self.available: ResourceVector = free

    def copy(self) -> "NodeSnapshot":
        duplicate = NodeSnapshot.__new__(NodeSnapshot)
        duplicate.node, duplicate.used, duplicate.available = self.node, self.used, self.available
        duplicate.device_usage = self.device_usage.copy()
        states = self._filter_states
        duplicate._filter_states = states and {item: state.copy() for item, state in states.items()}
        return duplicate

    def _get_filter_state(self, node_filter: NodeFilter) -> FilterState:
        if self._filter_states is None:
            self._filter_states = {}
        state = self._filter_states.get(node_filter)
        if state is None:
            requests = (container.request for container in self.node.containers.values())
            state = self._filter_states[node_filter] = node_filter.create_state(
                self.node, (r for r in requests if getattr(r.options, node_filter.option_name))
            )
        return state

    def find_rejecting_filter(self, request: Request) -> NodeFilter | None:
        """Return the first filter that rejects one more container of `request`, or None."""
        for node_filter in select_filters(request):
            if not self._get_filter_state(node_filter).accepts_request(request):
                return node_filter
        return None

    def fits_request(self, request: Request) -> bool:
        return request.requirement.fits_in(self.available) and not self.find_rejecting_filter(
            request
        )

    def add_container(self, request: Request) -> tuple[int, ...]:
        """Add one container, which must fit, and return the indexes of its GPUs."""
        for node_filter in select_filters(request):
            self._get_filter_state(node_filter).add_container(request)
        return self._add_resources(request.requirement)

    def _add_resources(self, requirement: ResourceRequirement) -> tuple[int, ...]:
        self.used += requirement.vector
        if not requirement.gpu:
            self.available -= requirement.vector
            return ()
        devices = choose_devices(
            self.node.get_device_availability(self.device_usage), requirement.gpu
        )
        for index in devices:
            self.device_usage[index] += min(requirement.gpu, MILLI_PER_DEVICE)
        self._update_available()
        return devices

    def add_containers(self, containers: ContainerSet) -> bool:
        """Add `containers`, and return False, with some already added, if they do not all fit."""
        for request in containers.itemized:
            if not self.fits_request(request):
                return False
            self.add_container(request)
        if not has_capacity(self.available, containers.fungible):
            return False
        self.used += containers.fungible
        self.available -= containers.fungible
        return True

    def fits_containers(self, containers: ContainerSet) -> bool:
        return has_capacity(self.available, containers.fungible) and (
            not containers.itemized or self.copy().add_containers(containers)
        )

    def add_nominated(self, requests: Iterable[Request]) -> Self:
        """Add a container of each of `requests`, even one that does not fit."""
        for request in requests:
            if self.fits_request(request):
                self.add_container(request)
            else:
                self.used += request.requirement.vector
                self._update_available()
        return self

    def fits_requests(self, requests: list[Request]) -> bool:
        return self.fits_request(requests[0]) and (
            len(requests) == 1 or self.fits_containers(ContainerSet.from_requests(requests))
        )

    def remove_containers(self, containers: Iterable[Container]) -> Self:
        """Remove `containers`, which are allocated on this node."""
        for container in containers:
            request = container.request
            self.used -= request.requirement.vector
            self._free_devices(container)
            for node_filter in select_filters(request):
                self._get_filter_state(node_filter).remove_container(request)
        self._update_available()
        return self

    def restore_container(self, container: Container) -> None:
        """Undo `remove_containers` for one container."""
        request = container.request
        self.used += request.requirement.vector
        for index in container.devices:
            self.device_usage[index] += min(request.requirement.gpu, MILLI_PER_DEVICE)
        for node_filter in select_filters(request):
            self._get_filter_state(node_filter).add_container(request)
        self._update_available()


def get_terminating_containers(node: Node) -> list[Container]:
    """Return the node's containers that are being preempted or stopped."""
    return [container for container in node.containers.values() if container.eviction_notice]
