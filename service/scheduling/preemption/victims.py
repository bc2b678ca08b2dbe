"""Which containers can be preempted, and their eviction order."""

from collections.abc import Iterable

from msgspec import Struct

from ....events.units import Instant
from ....projections.resource_vector import ResourceVector
from ....projections.state.queues import Queue
from ....projections.state.workloads import Container, Request
from ..pending.ordering_policy import get_effective_priority

# From least to most protected: ordinary containers, `preemptible: false`, and masters.
PROTECTION_TIERS = range(3)

# Ascending: protection tier, effective priority, newest application, requested priority, and
# newest container.
VictimKey = tuple[int, ...]


class Victim(Struct, eq=False):
    """A container, or a gang, which is preempted whole."""

    containers: list[Container]
    leaf: Queue
    vector: ResourceVector
    protection_tier: int
    priority: int
    sort_key: VictimKey
    is_selected: bool = False


def group_victims(containers: Iterable[Container], now: Instant) -> list[Victim]:
    """Group the running containers of one application into victims, omitting exempt ones."""
    groups: dict[object, list[Container]] = {}
    for container in containers:
        if container.allocated_at is not None and not container.eviction_notice:
            groups.setdefault(container.request.options.gang or container, []).append(container)
    return [_create_victim(group) for group in groups.values() if not _is_exempt(group, now)]


def _is_exempt(containers: list[Container], now: Instant) -> bool:
    return any(c.exempt_until > now or c.request.options.is_privileged_pin for c in containers)


def get_request_victim_key(request: Request) -> VictimKey:
    tier = 2 if request.master else 0 if request.options.preemptible else 1
    return (
        tier,
        get_effective_priority(request),
        -request.application.sequence,
        request.options.priority,
    )


def get_victim_key(container: Container) -> VictimKey:
    return (
        *get_request_victim_key(container.request),
        -(container.allocated_at or 0),
        -container.serial,
    )


def _create_victim(containers: list[Container]) -> Victim:
    """Return one `Victim` for `containers`, with their highest tier and priority, and the
    allocation time of the last of them.
    """
    newest = containers[-1]
    vector, sort_key = newest.request.requirement.vector, get_victim_key(newest)
    if len(containers) > 1:
        vector = sum(container.request.requirement.vector for container in containers)
        request_keys = map(get_request_victim_key, {container.request for container in containers})
        sort_key = (*map(max, zip(*request_keys, strict=True)), *sort_key[-2:])
    return Victim(
        containers, newest.request.application.queue, vector, sort_key[0], sort_key[1], sort_key
    )
