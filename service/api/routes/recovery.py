"""Routes that review and end the pause after a restore."""

from ....events.units import format_rfc3339
from ....projections.state.cluster import Cluster
from ...engine.commands.recovery import ResumeService, is_reconciled
from ...engine.views import to_token_info
from ...wire.recovery import HeldApplication, ResumeReview
from ..request_context import RequestContext
from ..routing import ADMINS, HandlerResult, RouteTable

routes = RouteTable()


@routes.add("GET", "/v1/resume", ADMINS, operation_id="get_resume_review")
async def get_resume_review(context: RequestContext) -> HandlerResult[ResumeReview]:
    """List what would start, and which tokens would be valid again, if the service resumed."""
    return await context.read_state(_build_review)


@routes.add("POST", "/v1/resume", ADMINS, operation_id="resume_service")
async def resume_service(context: RequestContext) -> HandlerResult[ResumeReview]:
    """Resume the service if it is paused. The response is the review from just before."""
    review, _ = await context.read_state(_build_review)
    _, position = await context.execute_command(ResumeService())
    return review, position


def _build_review(cluster: Cluster) -> ResumeReview:
    if cluster.paused_at is None:
        return ResumeReview(None)
    applications = [
        HeldApplication(
            application.id,
            application.spec.name,
            application.spec.user,
            application.queue.path,
            format_rfc3339(application.submitted_at),
            count,
        )
        for application in cluster.applications.values()
        if (count := sum(c.allocated_at is None for c in application.containers.values()))
    ]
    tokens = [t for t in cluster.tokens.values() if t.id in cluster.suspended_tokens]
    nodes = [node.id for node in cluster.nodes.values() if not is_reconciled(node, cluster)]
    return ResumeReview(
        format_rfc3339(cluster.paused_at), applications, [*map(to_token_info, tokens)], nodes
    )
