"""The node filter for host ports: a node has at most one user of each port."""

from collections import Counter
from collections.abc import Iterable

from ....projections.state.nodes import Node
from ....projections.state.workloads import Request
from .wake_event import WakeEvent


class UsedPorts:
    """The host ports in use on one node, by containers and by foreign allocations."""

    __slots__ = ("_container_ports", "_foreign_ports")

    def __init__(
        self, foreign_ports: frozenset[int], container_ports: Iterable[int] | Counter[int]
    ) -> None:
        self._foreign_ports = foreign_ports
        # By port, the number of containers. Adopted containers can share a port.
        self._container_ports = Counter(container_ports)

    def accepts_request(self, request: Request) -> bool:
        ports = request.options.ports
        return self._foreign_ports.isdisjoint(ports) and not any(
            map(self._container_ports.get, ports)
        )

    def add_container(self, request: Request) -> None:
        self._container_ports.update(request.options.ports)

    def remove_container(self, request: Request) -> None:
        self._container_ports.subtract(request.options.ports)

    def copy(self) -> "UsedPorts":
        return UsedPorts(self._foreign_ports, self._container_ports)


class HostPortFilter:
    """Rejects a node on which one of the request's host ports is in use."""

    reason = "ports"
    option_name = "ports"
    wake_event = WakeEvent.NODE_GAIN
    max_containers_per_node = 1

    def create_state(self, node: Node, requests: Iterable[Request]) -> UsedPorts:
        return UsedPorts(
            frozenset(port for foreign in node.foreign.values() for port in foreign.ports),
            [port for request in requests for port in request.options.ports],
        )

    def has_conflict(self, request: Request, other: Request) -> bool:
        return not set(request.options.ports).isdisjoint(other.options.ports)
