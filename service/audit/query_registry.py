"""The table of audit queries, from which both the HTTP API and the offline client dispatch."""

from importlib import import_module
from typing import Any

import msgspec
import orjson
from msgspec import Struct

from ..storage.query_store import QueryStore
from ..wire import audit_queries as queries
from ..wire import audit_responses as replies
from ..wire.queries import EventQuery, Query
from ..wire.requests import ApplicationSpec, Device, Id
from ..wire.responses import ApplicationInfo, ContainerInfo, Page, PublicEvent
from .query_context import QueryContext

JSON, CSV = "application/json", "text/csv"


class QueryDefinition(Struct, frozen=True):
    """The route, parameter types and handler of one audit query."""

    path: str
    # "module:function" in this package. It is imported only in the process that runs it, to keep
    # the service's memory small. It takes a store, a `QueryContext`, and as keywords `query`,
    # `body` and the path parameters.
    handler: str
    # The OpenAPI `operationId`, which must not change.
    operation_id: str
    query: type[Query]
    response: Any
    summary: str
    parameters: dict[str, Any] = {}
    # The method is POST if there is a body type, and otherwise GET.
    body: Any = None


class RenderedResponse(Struct, frozen=True):
    body: bytes
    media_type: str
    position: int


QUERY_DEFINITIONS = [
    QueryDefinition(
        "/v1/state",
        "reports.point_in_time:get_state",
        "reports.past_state",
        queries.StateQuery,
        replies.StateReport,
        "Get the nodes, queues, applications and containers at a position or time.",
    ),
    QueryDefinition(
        "/v1/state/diff",
        "reports.point_in_time:diff_states",
        "reports.past_diff",
        queries.DiffQuery,
        replies.StateDiff,
        "List the state changes between two positions or times.",
    ),
    QueryDefinition(
        "/v1/config/history",
        "reports.config_history:list_config_changes",
        "reports.config_history_config_history",
        queries.HistoryPageQuery,
        Page[replies.ConfigChange],
        "List the changes to the queue file with their authors, oldest first.",
    ),
    QueryDefinition(
        "/v1/nodes/{id}/devices/{index}/holders",
        "reports.gpu_allocations:list_gpu_allocations",
        "reports.holders_holders",
        queries.GpuAllocationQuery,
        Page[replies.GpuAllocationInfo],
        "List the allocations of a GPU at a point in time or over a time range.",
        {"id": Id, "index": Device},
    ),
    QueryDefinition(
        "/v1/containers/{id}/explain",
        "explain.explanation:explain_container",
        "explaining.explain_container",
        queries.ExplainQuery,
        replies.Explanation,
        "Explain a container: its state, the reason for it, and its event timeline.",
        {"id": Id},
    ),
    QueryDefinition(
        "/v1/applications/{id}/explain",
        "explain.explanation:explain_application",
        "explaining.explain_application",
        queries.ExplainQuery,
        replies.Explanation,
        "Explain an application: its state, the reason for it, and its event timeline.",
        {"id": Id},
    ),
    QueryDefinition(
        "/v1/explain",
        "reports.starvation:build_starvation_report",
        "reports.starvation_starvation",
        queries.StarvationQuery,
        replies.StarvationReport,
        "Report the wait time, pending reasons and competitors of a queue or user.",
    ),
    QueryDefinition(
        "/v1/explain",
        "explain.dry_run:explain_submission",
        "explaining.dry_run_dry_run",
        queries.PointInTimeQuery,
        replies.DryRunExplanation,
        "Explain a dry run of a submission, now or at a past time. It changes no state.",
        body=ApplicationSpec,
    ),
    QueryDefinition(
        "/v1/history/applications",
        "reports.finished:list_finished_applications",
        "reports.finished_applications",
        queries.FinishedApplicationQuery,
        Page[ApplicationInfo],
        "List finished applications, most recently ended first.",
    ),
    QueryDefinition(
        "/v1/history/containers",
        "reports.finished:list_finished_containers",
        "reports.finished_containers",
        queries.FinishedContainerQuery,
        Page[ContainerInfo],
        "List finished attempts, most recently ended first.",
    ),
    QueryDefinition(
        "/v1/usage",
        "reports.usage:build_usage_report",
        "reports.usage_usage",
        queries.UsageQuery,
        replies.UsageReport,
        "Report resource-seconds from allocation to end, and wait times, by dimension and period.",
    ),
    QueryDefinition(
        "/v1/timeline",
        "reports.timeline:build_timeline",
        "reports.timeline_timeline",
        queries.TimelineQuery,
        replies.ResourceTimeline,
        "Report capacity, allocation and backlog over time, with restart, configuration and "
        "preemption markers.",
    ),
]
# The API serves this query from a separate route, because it needs no worker process.
EVENTS_QUERY = QueryDefinition(
    "/v1/events",
    "reports.finished:list_events",
    "list_events",
    EventQuery,
    Page[PublicEvent],
    "List events.",
)


async def execute_query(
    store: QueryStore, handler: str, context: QueryContext, arguments: dict[str, Any]
) -> tuple[Any, int]:
    """Run `handler`, and return its response and the position that the response reflects.

    Call it through the store's worker pool, because handlers are CPU-bound.
    """
    module, _, function = handler.partition(":")
    return await getattr(import_module(f".{module}", __package__), function)(
        store, context, **arguments
    )


async def render_query(
    store: QueryStore, handler: str, context: QueryContext, arguments: dict[str, Any]
) -> RenderedResponse:
    """Run `handler` and encode its response, so that the service only forwards bytes."""
    reply, position = await execute_query(store, handler, context, arguments)
    if isinstance(reply, str):
        return RenderedResponse(reply.encode(), CSV, position)
    document = msgspec.to_builtins(reply) | {"position": position}
    return RenderedResponse(orjson.dumps(document), JSON, position)
