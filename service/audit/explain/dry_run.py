"""Explains how a submission would be scheduled, now or at a past point in time."""

from ....events.units import format_rfc3339
from ...engine.command_processor import CommandProcessor
from ...engine.commands.submit import DryRunSubmit
from ...storage.query_store import QueryStore
from ...wire.audit_queries import PointInTimeQuery
from ...wire.audit_responses import DryRunExplanation
from ...wire.requests import ApplicationSpec, DryRun
from ..formatting import format_count, format_names
from ..query_context import QueryContext, resolve_point_in_time
from .explanation import format_pending_sentence


async def explain_submission(
    store: QueryStore, context: QueryContext, query: PointInTimeQuery, body: ApplicationSpec
) -> tuple[DryRunExplanation, int]:
    """Run `body` against a copy of the state at `query.at`, and describe the result."""
    point = await resolve_point_in_time(store, query.at, context)
    processor = CommandProcessor(
        await store.load_state_at(point.position), point.at, context.limits
    )
    command = DryRunSubmit([body])
    # The id of finished work conflicts now, but may have been unused at `query.at`.
    finished = {} if query.at else await store.find_finished([*command.get_referenced_ids()])
    result: DryRun = processor.execute(command, context.caller, None, finished)[0]
    lines: list[str] = []
    for index, request in enumerate(result.requests):
        prefix = f"requests[{index}]: " if len(result.requests) > 1 else ""
        if request.nodes:
            allocated_text = format_count(len(request.nodes), "container")
            lines.append(
                f"{prefix}{allocated_text} would start on {format_names(request.nodes, 'node')}."
            )
        if pending_count := request.count - len(request.nodes):
            subject = f"{prefix}{format_count(pending_count, 'container')} would wait"
            lines.append(
                format_pending_sentence(subject, request.reason) if request.reason else subject
            )
    reasons = [request.reason for request in result.requests if request.reason]
    reason = max(reasons, key=lambda reason: reason.never, default=None)
    subject = f"{result.id or 'The application'} would be placed in {result.queue}"
    if reason and any(request.nodes for request in result.requests):
        summary = format_pending_sentence(f"{subject}; part of it would wait", reason)
    elif reason:
        summary = format_pending_sentence(subject, reason)
    else:
        summary = f"{subject} and {'start immediately' if result.would_start else 'wait'}."
    return DryRunExplanation(
        format_rfc3339(point.at), summary, reason, lines, result
    ), point.position
