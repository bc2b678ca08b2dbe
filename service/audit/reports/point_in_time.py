"""Point-in-time queries of the cluster state, and diffs between two points."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from ....events.units import format_rfc3339
from ....projections.snapshot import compute_digest
from ....projections.state.cluster import Cluster
from ....projections.state.workloads import Container
from ...engine.commands.transaction import Caller
from ...engine.engine import VERSION
from ...engine.views import (
    to_cluster_info,
    to_live_application_info,
    to_live_container_info,
    to_node_info,
    to_queue_info,
)
from ...storage.query_store import QueryStore
from ...wire.audit_queries import DiffQuery, StateFilter, StateQuery
from ...wire.audit_responses import ObjectChange, StateDiff, StateReport
from ...wire.requests import ReasonInfo
from ...wire.responses import ContainerInfo, QueueInfo
from ..application_filter import ApplicationFilter
from ..event_search import normalize_queue_path
from ..formatting import format_pending_reason
from ..query_context import QueryContext, is_in_subtree, resolve_point_in_time
from ..state_cache import get_cached_state

_LIST_PARTS = ("nodes", "queues", "applications", "containers")
_END_FIELDS = ("state", "reason", "exit_code", "by")


class _Listing(Struct):
    """The selected state objects of one part, and the function that builds their responses."""

    items: list[Any]
    view: Callable[[Any], Any]


async def get_state(
    store: QueryStore, context: QueryContext, query: StateQuery
) -> tuple[StateReport, int]:
    point = await resolve_point_in_time(store, query.at, context)
    cluster = await get_cached_state(store, point.position)
    parts = query.parts or ("digest", *_LIST_PARTS)
    reply = StateReport(point.position)
    if "digest" in parts:
        reply.digest = compute_digest(cluster)
    if "cluster" in parts:
        reply.cluster, reply.at = (
            to_cluster_info(cluster, VERSION),
            format_rfc3339(cluster.last_event_at or point.at),
        )
    if "config" in parts:
        reply.config = cluster.config_event.text
    listings = _build_listings(cluster, query, context.caller)
    end = None if query.limit is None else query.offset + query.limit
    for part, listing in listings.items():
        setattr(reply, part, [*map(listing.view, listing.items[query.offset : end])])
    if end is not None:
        reply.totals = {part: len(listing.items) for part, listing in listings.items()}
    return reply, point.position


def _build_listings(cluster: Cluster, query: StateFilter, viewer: Caller) -> dict[str, _Listing]:
    """Return a listing for each requested part.

    A filter applies only to the parts whose objects have the filtered attribute.
    """
    queue_path = normalize_queue_path(query.queue)
    application_filter = ApplicationFilter(
        cluster, user=query.user, queue=queue_path, search=query.search
    )

    def describe_container(container: Container) -> ContainerInfo:
        info = to_live_container_info(container, viewer, cluster.last_event_at)
        equivalence_class = container.request.equivalence_class
        if (
            equivalence_class
            and equivalence_class.pending_reason
            and container.allocated_at is None
        ):
            info.waiting = ReasonInfo(
                equivalence_class.pending_reason,
                format_pending_reason(equivalence_class.pending_reason),
            )
        return info

    selected = application_filter.select_applications(list(cluster.applications.values()))
    applications = {item: None for item in selected if query.application in (None, item.id)}
    sources: dict[str, tuple[Iterator[Any], Callable[[Any], Any]]] = {
        "nodes": (
            (node for node in cluster.nodes.values() if query.node in (None, node.id)),
            lambda node: to_node_info(cluster, node),
        ),
        "queues": (
            (
                partition.queues[path]
                for partition in cluster.partitions.values()
                for path in sorted(partition.queues, key=lambda path: path.split("."))
                if queue_path is None or is_in_subtree(path, queue_path)
            ),
            lambda queue: to_queue_info(cluster, queue),
        ),
        "applications": (
            iter(applications),
            lambda application: to_live_application_info(cluster, application),
        ),
        "containers": (
            (
                container
                for container in cluster.containers.values()
                if container.request.application in applications
                and (query.node is None or (container.node and container.node.id == query.node))
            ),
            describe_container,
        ),
    }
    return {
        part: _Listing([item for item in items if query.state in (None, item.state)], view)
        for part, (items, view) in sources.items()
        if part in (query.parts or _LIST_PARTS)
    }


async def diff_states(
    store: QueryStore, context: QueryContext, query: DiffQuery
) -> tuple[StateDiff, int]:
    base = (await resolve_point_in_time(store, query.base, context, "base")).position
    position = (await resolve_point_in_time(store, query.at, context)).position
    before = _describe_state(await get_cached_state(store, base), query, context.caller)
    cluster = await get_cached_state(store, position)
    after = _describe_state(cluster, query, context.caller)
    changes = [
        change for part in after for change in _diff_objects(part, before[part], after[part])
    ]
    listed_changes = changes[: query.limit]
    removals = {
        change.id: change
        for change in listed_changes
        if change.change == "removed"
        and change.kind in ("application", "container")
        # An object that only stopped matching the filter is also reported as removed.
        and not (change.id in cluster.containers or change.id in cluster.applications)
    }
    for id, summary in (await store.find_finished([*removals] if base < position else [])).items():
        end_fields = {name: getattr(summary, name, None) for name in _END_FIELDS}
        removals[id].after = {
            name: value for name, value in end_fields.items() if value is not None
        }
    return StateDiff(base, position, listed_changes, len(changes)), position


def _describe_state(
    cluster: Cluster, query: StateFilter, viewer: Caller
) -> dict[str, dict[str, Any]]:
    return {
        part: {_get_object_id(info): info for info in map(listing.view, listing.items)}
        for part, listing in _build_listings(cluster, query, viewer).items()
    }


def _get_object_id(info: Any) -> str:
    if isinstance(info, QueueInfo):
        return f"{info.partition}:{info.path}".removeprefix("default:")
    return info.id


def _diff_objects(
    part: str, before: dict[str, Any], after: dict[str, Any]
) -> Iterator[ObjectChange]:
    kind: Any = part.removesuffix("s")
    for id in before | after:
        if before.get(id) == after.get(id):
            continue
        old, new = (msgspec.to_builtins(side.get(id, {})) for side in (before, after))
        if old and new:
            names = [name for name in new if old[name] != new[name]]
            yield ObjectChange(kind, id, "changed", *({n: s[n] for n in names} for s in (old, new)))
        else:
            yield ObjectChange(kind, id, "added" if new else "removed", old, new)
