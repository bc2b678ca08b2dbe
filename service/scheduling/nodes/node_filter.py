"""Node filters that depend on a node's other containers. `filters` has those that do not.

A filter is one module and one item of `NODE_FILTERS`. Placement, backfill, reservations,
preemption and the pre-bind check all apply it, after the test of resource amounts.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Protocol

from ....events.specs import SchedulingOptions
from ....projections.resource_vector import ResourceVector
from ....projections.state.nodes import Node
from ....projections.state.workloads import Request
from .host_ports import HostPortFilter
from .wake_event import WakeEvent


class FilterState(Protocol):
    """What one filter knows about one `NodeSnapshot`. It sees only requests that it applies to."""

    def accepts_request(self, request: Request) -> bool: ...

    def add_container(self, request: Request) -> None: ...

    def remove_container(self, request: Request) -> None: ...

    def copy(self) -> "FilterState": ...


class NodeFilter(Protocol):
    """A constraint between a container and the other work on its node."""

    @property
    def reason(self) -> str:
        """The code under which explanations and the pre-bind check report a rejected node."""
        ...

    @property
    def option_name(self) -> str:
        """The field of `SchedulingOptions` that it reads, which is its cache key.

        The filter applies to a request only if that field is set.
        """
        ...

    @property
    def wake_event(self) -> WakeEvent:
        """The change after which it may accept a node that it has rejected."""
        ...

    @property
    def max_containers_per_node(self) -> int | None:
        """The most containers of one request that it allows on a node, or None for no limit."""
        ...

    def create_state(self, node: Node, requests: Iterable[Request]) -> FilterState:
        """Return its state for `node` with a container of each of `requests`."""
        ...

    def has_conflict(self, request: Request, other: Request) -> bool:
        """Return whether a container of `request` would keep `other` off a node it reserved."""
        ...


NODE_FILTERS: tuple[NodeFilter, ...] = (HostPortFilter(),)

# Returns a value that is equal for options that every filter treats alike.
get_filter_key = attrgetter(*(node_filter.option_name for node_filter in NODE_FILTERS))
_DEFAULT_FILTER_KEY = get_filter_key(SchedulingOptions())


def select_filters(request: Request) -> Sequence[NodeFilter]:
    """Return the filters that apply to `request`. With none, the cost is one comparison."""
    options = request.options
    if get_filter_key(options) == _DEFAULT_FILTER_KEY:
        return ()
    return [item for item in NODE_FILTERS if getattr(options, item.option_name)]


def count_fitting(request: Request, capacity: ResourceVector) -> int:
    """Return how many containers of `request` an empty node with `capacity` holds."""
    limits = (node_filter.max_containers_per_node for node_filter in select_filters(request))
    return min([request.requirement.count_fitting(capacity), *filter(None, limits)])
