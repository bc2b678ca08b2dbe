"""Routes that submit, list, move and cancel applications."""

from ....projections.state.cluster import Cluster
from ....projections.state.workloads import Application
from ....projections.summaries import ApplicationSummary
from ...audit.application_filter import ApplicationFilter
from ...engine.commands.applications import AddRequests, CancelWorkload, MoveApplication, RenewLease
from ...engine.commands.submit import DryRunSubmit, SubmitApplications
from ...engine.views import to_application_info, to_live_application_info
from ...wire.errors import NotFoundError
from ...wire.queries import ApplicationQuery, DryRunQuery
from ...wire.requests import (
    ApplicationSpec,
    DryRun,
    Id,
    MoveSpec,
    RequestedContainers,
    RequestSpec,
    Submission,
)
from ...wire.responses import ApplicationInfo, Page
from ..request_context import RequestContext
from ..routing import READERS, WRITERS, HandlerResult, RouteTable

routes = RouteTable()


@routes.add("POST", "/v1/applications", WRITERS, operation_id="submit")
async def submit_applications(
    context: RequestContext, query: DryRunQuery, body: list[ApplicationSpec]
) -> HandlerResult[list[Submission] | list[DryRun]]:
    """Submit applications. A dry run reports whether and where each would start."""
    if query.dry_run:
        return await context.execute_command(DryRunSubmit(body), use_idempotency_key=False)
    return await context.execute_command(SubmitApplications(body))


@routes.add("GET", "/v1/applications", READERS, operation_id="list_applications")
async def list_applications(
    context: RequestContext, query: ApplicationQuery
) -> HandlerResult[Page[ApplicationInfo]]:
    """List live applications, oldest first."""
    application_filter = ApplicationFilter(
        context.engine.cluster,
        user=query.user,
        partition=query.partition,
        queue=query.queue,
        search=query.search,
    )

    def filter_items(applications: list[Application]) -> list[Application]:
        if state := query.state:
            applications = [item for item in applications if item.state == state]
        return application_filter.select_applications(applications)

    def to_infos(cluster: Cluster, applications: list[Application]) -> list[ApplicationInfo]:
        return [to_live_application_info(cluster, application) for application in applications]

    is_filtered = application_filter.is_active or query.state
    return await context.service.application_paginator.get_page(
        context.engine,
        query,
        to_infos,
        filter_items if is_filtered else None,
        max_count=application_filter.max_count,
    )


@routes.add("GET", "/v1/applications/{id}", READERS, operation_id="get_application")
async def get_application(context: RequestContext, id: Id) -> HandlerResult[ApplicationInfo]:
    """Get one application, live or finished."""

    def build_response(cluster: Cluster) -> ApplicationInfo | None:
        application = cluster.applications.get(id) or cluster.finished.get(id)
        if isinstance(application, ApplicationSummary):
            return to_application_info(application)
        return (
            to_live_application_info(cluster, application)
            if isinstance(application, Application)
            else None
        )

    info, position = await context.read_state(build_response)
    if info:
        return info, position
    if not isinstance(summary := await context.find_in_history(id), ApplicationSummary):
        raise NotFoundError(f"there is no application {id}")
    return to_application_info(summary), context.engine.durable_position


@routes.add("DELETE", "/v1/applications/{id}", WRITERS, operation_id="cancel_application")
async def cancel_application(context: RequestContext, id: Id) -> HandlerResult[ApplicationInfo]:
    """Cancel an application. This has no effect on one that has ended."""
    if id not in context.engine.cluster.applications:
        # Respond with 404 for a container id, which the command would also accept.
        await get_application(context, id)
    await context.execute_command(CancelWorkload(id))
    return await get_application(context, id)


@routes.add("POST", "/v1/applications/{id}/requests", WRITERS, operation_id="add_requests")
async def add_requests(
    context: RequestContext, id: Id, body: list[RequestSpec]
) -> HandlerResult[list[RequestedContainers]]:
    """Request more containers for an application."""
    return await context.execute_command(AddRequests(id, body))


@routes.add("POST", "/v1/applications/{id}/move", WRITERS, operation_id="move_application")
async def move_application(
    context: RequestContext, id: Id, body: MoveSpec
) -> HandlerResult[ApplicationInfo]:
    """Move an application and its containers to another queue."""
    await context.execute_command(MoveApplication(id, body.queue))
    return await get_application(context, id)


@routes.add("POST", "/v1/applications/{id}/renew", WRITERS, operation_id="renew_lease")
async def renew_lease(context: RequestContext, id: Id) -> HandlerResult[ApplicationInfo]:
    """Renew an application's lease."""
    await context.execute_command(RenewLease(id))
    return await get_application(context, id)
