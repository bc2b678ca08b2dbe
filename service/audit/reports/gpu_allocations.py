"""Lists the allocations of one GPU, at a point in time or over a time range."""

from ....events import event_types
from ....events.records import Record
from ....events.units import Instant
from ....projections.history.filters import HistoryFilter
from ....projections.summaries import ContainerSummary, summarize_container
from ...storage.query_store import QueryStore
from ...wire.audit_queries import GpuAllocationQuery
from ...wire.audit_responses import GpuAllocationInfo
from ...wire.errors import InvalidError, NotFoundError
from ...wire.queries import parse_cursor
from ...wire.responses import Page
from ..attempt_fold import get_measured_interval
from ..formatting import format_optional_time
from ..query_context import (
    QueryContext,
    iter_matching_records,
    resolve_point_in_time,
    resolve_position_range,
    resolve_time_range,
)
from ..state_cache import get_cached_state

_ALLOCATION_EVENTS = (
    "container.allocated",
    "container.adopted",
    "foreign.added",
    "foreign.resized",
)
_FOREIGN_END_EVENTS = ("foreign.removed", "foreign.resized")

# A container id, or a foreign allocation with a position at which it existed and its start time, if
# known.
_AllocationRef = str | tuple[event_types.ForeignAdded, int, Instant | None]


async def list_gpu_allocations(
    store: QueryStore, context: QueryContext, query: GpuAllocationQuery, id: str, index: int
) -> tuple[Page[GpuAllocationInfo], int]:
    """List the allocations of GPU `index` on node `id`, in allocation order.

    Without `at`, `since` and `until`, the list covers the whole log.
    """
    head = (await store.read_head()).position
    await _check_device(store, id, index)
    if query.at and (query.since or query.until):
        raise InvalidError("at: cannot be combined with `since` or `until`")
    if query.at:
        point = await resolve_point_in_time(store, query.at, context)
        after, until, since = point.position, point.position + 1, point.at
    else:
        after, until = await resolve_position_range(store, query.since, query.until, context)
        since = (
            (await resolve_time_range(store, query.since, None, context)).since
            if query.since
            else 0
        )
    allocations: list[_AllocationRef] = []
    if not query.cursor:
        allocations += await _find_allocations_at(store, min(after, head), id, index)
        allocations += await _find_corrected_containers(store, after, since, id)
    next_cursor = None
    event_filter = HistoryFilter(types=_ALLOCATION_EVENTS, node=id, until=until)
    async for record in iter_matching_records(
        store, event_filter, max(after, parse_cursor(query.cursor))
    ):
        if len(allocations) >= query.limit:
            next_cursor = str(record.position - 1)
            break
        allocations += _get_new_allocations(record, index)
    ids = [item for item in allocations if isinstance(item, str)]
    summaries = dict(await store.find_finished(ids))
    if live_ids := [id for id in ids if id not in summaries]:
        containers = (await get_cached_state(store, head)).containers
        # The history projection may be ahead of `head`, but is never behind it.
        summaries |= {id: summarize_container(containers[id]) for id in live_ids}
    items: list[GpuAllocationInfo] = []
    for item in allocations:
        if not isinstance(item, str):
            items.append(await _describe_foreign_allocation(store, *item))
        # A container that was allocated twice is listed once.
        elif _was_allocated_device(summary := summaries.pop(item, None), id, index, since):
            items.append(_describe_container_allocation(summary))
    return Page(items, next_cursor), head


async def _find_corrected_containers(
    store: QueryStore, after: int, since: Instant, node: str
) -> list[str]:
    """Return the containers that a later correction shows to have run on `node` at `since`."""
    ids: list[str] = []
    async for record in iter_matching_records(
        store, HistoryFilter(types=("container.corrected",), node=node), after
    ):
        event = record.event
        assert isinstance(event, event_types.ContainerCorrected)
        for index, id in enumerate(event.containers):
            interval = get_measured_interval(event, record.at, index)
            if interval and interval[0] <= since < interval[1]:
                ids.append(id)
    return ids


def _was_allocated_device(summary: object, node: str, index: int, since: Instant) -> bool:
    """Return False if the container was deallocated, or its measured end is before `since`."""
    if not isinstance(summary, ContainerSummary):
        return False
    has_ended = summary.runtime is not None and (summary.ended_at or 0) < since
    return summary.node == node and index in summary.devices and not has_ended


async def _check_device(store: QueryStore, node: str, index: int) -> None:
    """Raise `NotFoundError` unless `node` has at some time had a GPU `index`."""
    max_gpu_count = None
    async for record in iter_matching_records(
        store, HistoryFilter(types=("node.registered",), node=node)
    ):
        assert isinstance(record.event, event_types.NodeRegistered)
        max_gpu_count = max(max_gpu_count or 0, record.event.capacity.get("gpu", 0))
        if index < max_gpu_count:
            return
    if max_gpu_count is None:
        raise NotFoundError(f"there has never been a node {node}")
    raise NotFoundError(
        f"node {node} has had at most {max_gpu_count} GPUs, numbered from 0: not {index}"
    )


async def _find_allocations_at(
    store: QueryStore, position: int, id: str, index: int
) -> list[_AllocationRef]:
    """Return the allocations of GPU `index` on node `id` in the state at `position`."""
    node = (await get_cached_state(store, position)).nodes.get(id) if position else None
    if node is None:
        return []
    containers = sorted(node.containers.values(), key=lambda c: (c.allocated_at, c.serial))
    return [
        *((item, position, None) for item in node.foreign.values() if index in item.devices),
        *(container.id for container in containers if index in container.devices),
    ]


def _get_new_allocations(record: Record, index: int) -> list[_AllocationRef]:
    event = record.event
    if isinstance(event, event_types.ForeignAdded):
        return [(event, record.position, record.at)] if index in event.devices else []
    assert isinstance(event, event_types.ContainerAllocated | event_types.ContainerAdopted)
    return [id for id, gpus in zip(event.containers, event.devices, strict=False) if index in gpus]


def _describe_container_allocation(summary: object) -> GpuAllocationInfo:
    assert isinstance(summary, ContainerSummary)
    since, until = (
        format_optional_time(summary.allocated_at),
        format_optional_time(summary.ended_at),
    )
    share = min(1, summary.resources.get("gpu", 1))
    return GpuAllocationInfo(summary.id, summary.application, summary.user, share, since, until)


async def _describe_foreign_allocation(
    store: QueryStore, foreign: event_types.ForeignAdded, position: int, since: Instant | None
) -> GpuAllocationInfo:
    until = None
    async for record in iter_matching_records(
        store, HistoryFilter(types=_FOREIGN_END_EVENTS, node=foreign.node), position
    ):
        if getattr(record.event, "key", None) == foreign.key:
            until = record.at
            break
    share = min(1, foreign.resources.get("gpu", 1))
    return GpuAllocationInfo(
        foreign.key, None, None, share, format_optional_time(since), format_optional_time(until)
    )
