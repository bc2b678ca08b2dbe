"""Routes that list containers, report their start and end, and adopt running ones."""

from ....projections.state.cluster import Cluster
from ....projections.state.workloads import WAITING_STATES, Container, get_serial
from ....projections.summaries import ContainerSummary
from ...audit.application_filter import ApplicationFilter
from ...engine.commands.applications import CancelWorkload
from ...engine.commands.containers import (
    AdoptContainers,
    RefusePreemption,
    ReleaseContainers,
    StartContainers,
)
from ...engine.reason_formatting import describe_container, format_reason_code
from ...engine.views import to_container_info, to_live_container_info
from ...scheduling.prebind_check import list_rejected_allocations
from ...wire.errors import NotFoundError, TooLargeError
from ...wire.queries import MAX_PAGE_SIZE, ContainerQuery
from ...wire.requests import AdoptionSpec, Id, ReasonInfo, ReleaseSpec, StartSpec
from ...wire.responses import (
    AdoptedContainer,
    ContainerInfo,
    EmptyResponse,
    InvalidAllocation,
    Items,
    Page,
)
from ..request_context import RequestContext
from ..routing import ADMINS, ALL_ROLES, NODES, WRITERS, HandlerResult, RouteTable

routes = RouteTable()

# Computing a pending reason's details may visit every node, so both are limited per page.
_MAX_REASONS_PER_PAGE, _MAX_NODE_VISITS_PER_PAGE = 32, 20_000
# Above this many matches, scanning all containers is faster than sorting the matches.
_MAX_SORTED = 20_000


@routes.add("GET", "/v1/containers", ALL_ROLES, operation_id="list_containers")
async def list_containers(
    context: RequestContext, query: ContainerQuery
) -> HandlerResult[Page[ContainerInfo]]:
    """List live containers, oldest first. With a node token, `node` must be that token's node."""
    context.require_node(query.node)
    cluster = context.engine.cluster
    application_filter = ApplicationFilter(
        cluster, user=query.user, partition=query.partition, queue=query.queue
    )
    state, node, application = query.state, query.node, query.application

    def filter_items(containers: list[Container]) -> list[Container]:
        if state:
            containers = [container for container in containers if container.state == state]
        if node:
            containers = [
                container
                for container in containers
                if container.node and container.node.id == node
            ]
        if application:
            containers = [
                container
                for container in containers
                if container.request.application.id == application
            ]
        return application_filter.select_containers(containers)

    return await context.service.container_paginator.get_page(
        context.engine,
        query,
        lambda _, containers: _build_container_infos(context, containers),
        filter_items if state or node or application or application_filter.is_active else None,
        candidates=await _find_candidates(context, query, application_filter),
        max_count=cluster.container_counts[state] if state else None,
    )


async def _find_candidates(
    context: RequestContext, query: ContainerQuery, application_filter: ApplicationFilter
) -> list[Container] | None:
    """Return an ordered superset of the matches, or None if all containers must be scanned."""
    cluster = context.engine.cluster
    if query.node:
        node = cluster.nodes.get(query.node)
        node_containers = (
            (*node.containers.values(), *node.reserved_containers.values()) if node else ()
        )
        return sorted(node_containers, key=get_serial)
    if query.application:
        application = cluster.applications.get(query.application)
        return list(application.containers.values()) if application else []
    return await _collect_if_few(context, application_filter)


async def _collect_if_few(
    context: RequestContext, application_filter: ApplicationFilter
) -> list[Container] | None:
    """Return the containers of the selected applications in order, or None if they are many."""
    has_many_applications = (
        not application_filter.user and (application_filter.max_count or 0) >= _MAX_SORTED
    )
    if not application_filter.is_active or has_many_applications:
        return None
    limit = 0 if application_filter.max_count == 0 else _MAX_SORTED
    paginator = context.service.application_paginator
    applications = await paginator.find_items(
        context.engine.cluster, 0, limit, application_filter.select_applications
    )
    if len(applications) + sum(len(item.containers) for item in applications) >= _MAX_SORTED:
        return None
    return sorted((c for item in applications for c in item.containers.values()), key=get_serial)


def _build_container_infos(
    context: RequestContext, containers: list[Container]
) -> list[ContainerInfo]:
    """Return each container's info, with pending reasons computed once per equivalence class."""
    engine = context.engine
    now = engine.clock.now()
    reasons: dict[object, ReasonInfo | None] = {}
    max_detailed_reasons = min(
        _MAX_REASONS_PER_PAGE, 1 + _MAX_NODE_VISITS_PER_PAGE // (1 + len(engine.cluster.nodes))
    )
    infos = [to_live_container_info(container, context.caller, now) for container in containers]
    for container, info in zip(containers, infos, strict=True):
        if container.state not in WAITING_STATES:
            continue
        equivalence_class = container.request.equivalence_class
        key = (equivalence_class, container.state, container.node)
        if key not in reasons:
            if len(reasons) < max_detailed_reasons:
                reasons[key] = describe_container(engine.scheduler, container)
            elif equivalence_class and equivalence_class.pending_reason:
                reasons[key] = format_reason_code(equivalence_class.pending_reason)
        info.waiting = reasons.get(key)
    return infos


@routes.add("GET", "/v1/containers/{id}", ALL_ROLES, operation_id="get_container")
async def get_container(context: RequestContext, id: Id) -> HandlerResult[ContainerInfo]:
    """Get one container, live or finished."""

    def build_response(cluster: Cluster) -> ContainerInfo | None:
        container = cluster.containers.get(id) or cluster.finished.get(id)
        if isinstance(container, ContainerSummary):
            return to_container_info(container, context.caller)
        return (
            _build_container_infos(context, [container])[0]
            if isinstance(container, Container)
            else None
        )

    info, position = await context.read_state(build_response)
    if info is None:
        if not isinstance(summary := await context.find_in_history(id), ContainerSummary):
            raise NotFoundError(f"there is no container {id}")
        info, position = to_container_info(summary, context.caller), context.engine.durable_position
    context.require_node(info.node)
    return info, position


@routes.add("DELETE", "/v1/containers/{id}", WRITERS, operation_id="cancel_container")
async def cancel_container(context: RequestContext, id: Id) -> HandlerResult[ContainerInfo]:
    """Cancel one container. This has no effect on one that has ended."""
    if id not in context.engine.cluster.containers:
        # Respond with 404 for an application id, which the command would also accept.
        await get_container(context, id)
    await context.execute_command(CancelWorkload(id))
    return await get_container(context, id)


@routes.add("POST", "/v1/containers/start", (*WRITERS, "node"), operation_id="start_containers")
async def start_containers(
    context: RequestContext, body: StartSpec
) -> HandlerResult[EmptyResponse]:
    """Report that allocated containers are running. The call is idempotent."""
    _, position = await context.execute_command(StartContainers(body.ids))
    return EmptyResponse(), position


@routes.add("POST", "/v1/containers/release", (*WRITERS, "node"), operation_id="release_containers")
async def release_containers(
    context: RequestContext, body: ReleaseSpec
) -> HandlerResult[EmptyResponse]:
    """Report that containers have ended, or cancel pending ones. The call is idempotent."""
    _, position = await context.execute_command(ReleaseContainers(body))
    return EmptyResponse(), position


@routes.add("POST", "/v1/containers/refuse", NODES, operation_id="refuse_preemption")
async def refuse_preemption(
    context: RequestContext, body: StartSpec
) -> HandlerResult[EmptyResponse]:
    """Report that victims will not be evicted, so that their preemptor selects other victims."""
    _, position = await context.execute_command(RefusePreemption(body.ids))
    return EmptyResponse(), position


@routes.add("POST", "/v1/containers/recheck", ADMINS, operation_id="recheck_containers")
async def recheck_containers(
    context: RequestContext, body: StartSpec
) -> HandlerResult[Items[InvalidAllocation]]:
    """List the allocated containers in `ids` that no longer fit their nodes. It changes nothing."""
    if len(body.ids) > MAX_PAGE_SIZE:
        raise TooLargeError(f"ids: the limit is {MAX_PAGE_SIZE} containers per request")
    return await context.read_state(
        lambda cluster: Items(
            [InvalidAllocation(*item) for item in list_rejected_allocations(cluster, body.ids)]
        )
    )


@routes.add("POST", "/v1/containers/adopt", ADMINS, operation_id="adopt_containers")
async def adopt_containers(
    context: RequestContext, body: list[AdoptionSpec]
) -> HandlerResult[list[AdoptedContainer]]:
    """Adopt containers that are already running, or resize known ones, regardless of limits."""
    _, position = await context.execute_command(AdoptContainers(body))
    return [AdoptedContainer(spec.id, spec.application, spec.node) for spec in body], position
