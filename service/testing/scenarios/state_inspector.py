"""Reads an engine's live state, to build API views and to compare it with the reference model."""

from operator import attrgetter
from typing import Any

import msgspec

from ....events.queue_config import DEFAULT_PARTITION
from ....projections.invariants import find_violations
from ....projections.state.cluster import Cluster
from ....projections.state.workloads import Application, Container
from ....projections.summaries import ApplicationSummary, ContainerSummary
from ...engine import views
from ...engine.engine import VERSION, Engine
from ...engine.reason_formatting import describe_container
from ..checker.reference_model import (
    WAITING_STATES,
    ReferenceModel,
    ViolationError,
    to_milli_resources,
)
from .backend import ADMIN, ObjectKind

# The values of `_COMPARED_FIELDS`, by object kind and id.
_ObjectRows = dict[tuple[str, str], tuple[object, ...]]
_COMPARED_FIELDS = {
    "container": (
        *("state", "node_id", "devices", "is_master", "options", "reservation_count"),
        *("is_preemptor", "deadline", "allocated_at", "exempt_until", "retry_count"),
    ),
    "application": ("queue", "renewed_at", "allocated"),
    "node": ("spec", "is_drained", "is_lost", "unhealthy_devices", "foreign"),
}


def split_queue_name(name: str) -> tuple[str, str]:
    """Return the partition and path of `name`, which is `PATH` or `PARTITION:PATH`."""
    partition, colon, path = name.partition(":")
    return (partition, path) if colon and "." not in partition else (DEFAULT_PARTITION, name)


async def get_object_view(engine: Engine, kind: ObjectKind, id: str) -> dict[str, Any] | None:
    """Return the API representation of an object, or None if it does not exist."""
    cluster = engine.cluster
    cluster.resolve_quotas()
    match kind:
        case "cluster":
            view = views.to_cluster_info(cluster, VERSION)
        case "nodes":
            node = cluster.nodes.get(id)
            view = node and views.to_node_info(cluster, node)
        case "queues":
            name, path = split_queue_name(id)
            queue = (
                cluster.partitions[name].queues.get(path) if name in cluster.partitions else None
            )
            view = queue and views.to_queue_info(cluster, queue)
        case "containers" | "applications":
            view = await _get_workload_view(engine, kind, id)
    return msgspec.to_builtins(view)


async def _get_workload_view(engine: Engine, kind: ObjectKind, id: str) -> object:
    cluster = engine.cluster
    workload = (
        cluster.containers.get(id) or cluster.applications.get(id) or cluster.finished.get(id)
    )
    match kind, workload or (await engine.storage.find_finished([id])).get(id):
        case "containers", Container() as container:
            view = views.to_live_container_info(container, ADMIN, engine.clock.now())
            view.waiting = describe_container(engine.scheduler, container)
            return view
        case "containers", ContainerSummary() as summary:
            return views.to_container_info(summary, ADMIN)
        case "applications", Application() as application:
            return views.to_live_application_info(cluster, application)
        case "applications", ApplicationSummary() as summary:
            return views.to_application_info(summary)
        case _:
            return None


def check_pending_reasons(engine: Engine) -> None:
    """Raise unless the idle scheduler has a pending reason for each waiting request."""
    waiting = {
        c.request: c for c in engine.cluster.containers.values() if c.state in WAITING_STATES
    }
    for container in waiting.values():
        if engine.scheduler.explain_container(container) is None:
            raise ViolationError(
                f"{container.id} is waiting, but has no pending reason", container.id
            )


def compare_with_model(cluster: Cluster, model: ReferenceModel) -> None:
    """Raise unless `cluster` satisfies its invariants and equals `model`."""
    for message in find_violations(cluster):
        raise ViolationError(message)
    cluster_rows, model_rows = _build_cluster_rows(cluster), _build_model_rows(model)
    if cluster_rows != model_rows:
        id = min(
            id
            for id in cluster_rows.keys() | model_rows.keys()
            if cluster_rows.get(id) != model_rows.get(id)
        )
        actual, expected = cluster_rows.get(id), model_rows.get(id)
        if actual and expected:
            fields = zip(_COMPARED_FIELDS[id[0]], actual, expected, strict=True)
            differing = [field for field in fields if field[1] != field[2]]
            actual, expected = ({field[0]: field[side] for field in differing} for side in (1, 2))
        message = f"the service has {id[0]} {id[1]} as {actual}, but the log has {expected}"
        raise ViolationError(message, id[1])


def _build_cluster_rows(cluster: Cluster) -> _ObjectRows:
    rows: _ObjectRows = {}
    for id, container in cluster.containers.items():
        rows["container", id] = (
            container.state,
            container.node and container.node.id,
            container.devices,
            container.request.master,
            container.request.options,
            container.reservation_count,
            bool(container.reservation and container.reservation.is_preemptor),
            container.eviction_notice and container.eviction_notice.deadline,
            container.allocated_at or 0,
            container.exempt_until,
            container.request.retried,
        )
    for id, application in cluster.applications.items():
        allocated = dict(
            to_milli_resources(cluster.resource_registry.to_resources(application.allocated))
        )
        rows["application", id] = (application.queue.path, application.renewed_at, allocated)
    for id, node in cluster.nodes.items():
        foreign = {key: allocation.resources for key, allocation in node.foreign.items()}
        rows["node", id] = (node.spec, node.drained, node.lost, node.unhealthy_devices, foreign)
    return rows


def _build_model_rows(model: ReferenceModel) -> _ObjectRows:
    get_row = attrgetter(*_COMPARED_FIELDS["container"])
    rows: _ObjectRows = {
        ("container", id): get_row(container) for id, container in model.containers.items()
    }
    for id, application in model.applications.items():
        allocated = {name: amount for name, amount in application.allocated.items() if amount}
        rows["application", id] = (application.queue, application.renewed_at, allocated)
    for id, node in model.nodes.items():
        foreign = {key: allocation.resources for key, allocation in node.foreign.items()}
        rows["node", id] = (
            node.spec,
            node.is_drained,
            node.is_lost,
            node.unhealthy_devices,
            foreign,
        )
    return rows
