"""Builds the explanation of a container or an application: state, reason and timeline."""

from collections import Counter
from itertools import islice
from typing import Literal

import msgspec

from ....events import event_types
from ....events.log_reader import slice_record
from ....events.records import Record
from ....events.units import format_rfc3339
from ....projections.history.filters import HistoryFilter
from ...scheduling.scheduler import Scheduler
from ...storage.query_store import QueryStore
from ...wire.audit_queries import ExplainQuery
from ...wire.audit_responses import Explanation
from ...wire.errors import NotFoundError
from ...wire.quantities import format_resources
from ...wire.requests import ReasonInfo
from ..attempt_fold import AttemptRecord
from ..formatting import format_duration, format_timestamp, join_with_and
from ..query_context import PointInTime, QueryContext, resolve_point_in_time
from ..state_cache import get_cached_state
from .attempts import build_attempt_info
from .decision_details import compute_pending_reasons
from .event_timeline import EventTimeline

_MAX_LISTED_ITEMS = 1000

_Kind = Literal["container", "application"]
# State, summary text and reason.
_Status = tuple[str, str, ReasonInfo]


async def explain_container(
    store: QueryStore, context: QueryContext, query: ExplainQuery, id: str
) -> tuple[Explanation, int]:
    return await _build_explanation(store, context, query, id, "container")


async def explain_application(
    store: QueryStore, context: QueryContext, query: ExplainQuery, id: str
) -> tuple[Explanation, int]:
    return await _build_explanation(store, context, query, id, "application")


async def _build_explanation(
    store: QueryStore, context: QueryContext, query: ExplainQuery, id: str, kind: _Kind
) -> tuple[Explanation, int]:
    point = await resolve_point_in_time(store, query.at, context)
    if context.live_reasons:
        point = PointInTime(context.live_reasons[0], point.at)
    timeline = EventTimeline(store, point, id if kind == "container" else None)
    await timeline.load_records(id, context)
    if not timeline.subject_records:
        raise await _build_not_found_error(store, id, kind)
    if query.detail:
        await timeline.add_decision_details()
    reasons = context.live_reasons[1] if context.live_reasons else {}
    if not context.live_reasons and any(
        attempt.is_waiting for attempt in timeline.attempts.values()
    ):
        reasons = compute_pending_reasons(
            Scheduler(await get_cached_state(store, point.position), point.at), id
        )
    if kind == "container":
        state, summary, reason = await _compute_container_status(
            timeline, timeline.attempts[id], reasons, point
        )
    else:
        state, summary, reason = await _compute_application_status(timeline, id, reasons, point)
    attempt_page = islice(
        timeline.attempts.values(), query.offset, query.offset + _MAX_LISTED_ITEMS
    )
    attempt_responses = [build_attempt_info(attempt) for attempt in attempt_page]
    events = await store.to_public_events(
        _truncate_records(timeline.subject_records, _MAX_LISTED_ITEMS), context.viewer
    )
    steps = timeline.build_steps()
    reply = Explanation(
        id, kind, state, format_rfc3339(point.at), summary, reason, steps, attempt_responses, events
    )
    reply.attempt_count = len(timeline.attempts)
    reply.event_count = sum(
        record.last_position - record.position + 1 for record in timeline.subject_records
    )
    return reply, point.position


async def _build_not_found_error(store: QueryStore, id: str, kind: _Kind) -> NotFoundError:
    """Return the error for an `id` that is unknown, or was created after the requested point."""
    event_filter = (
        HistoryFilter(container=id) if kind == "container" else HistoryFilter(application=id)
    )
    for first in (await store.query_records(event_filter, 0, 1)).items:
        creation = f"it was created at {format_timestamp(first.at)}, position {first.position}"
        return NotFoundError(
            f"at: {kind} {id} did not exist by then: {creation}", "not_yet_created"
        )
    return NotFoundError(f"there is no {kind} {id}")


def _truncate_records(records: list[Record], max_events: int) -> list[Record]:
    """Return the first `max_events` events of `records`, splitting a batch event if needed."""
    truncated: list[Record] = []
    for record in records:
        if max_events <= 0:
            break
        truncated.append(slice_record(record, record.position, record.position + max_events - 1))
        max_events -= record.last_position - record.position + 1
    return truncated


async def _compute_container_status(
    timeline: EventTimeline,
    attempt: AttemptRecord,
    reasons: dict[str, ReasonInfo],
    point: PointInTime,
) -> _Status:
    id, outcome_record, stop_record, formatter = (
        attempt.id,
        attempt.outcome_record,
        attempt.stop_record,
        timeline.formatter,
    )
    if attempt.is_waiting:
        prefix = f"{id} has waited {format_duration(point.at - attempt.requested_at)}"
        return attempt.state, format_pending_sentence(prefix, reasons[id]), reasons[id]
    last_record = outcome_record or stop_record
    if last_record is None:
        allocation = f"{format_resources(attempt.resources)} on {attempt.node}"
        elapsed = format_duration(point.at - (attempt.allocated_at or 0))
        summary = f"{id} has been allocated {allocation} for {elapsed}."
        return (
            attempt.state,
            summary,
            ReasonInfo(attempt.state, summary, figures={"node": attempt.node}),
        )
    container_record = _slice_container_record(last_record, id)
    summary = formatter.format_records([container_record], id)
    details = {"node": attempt.node, "cause": msgspec.structs.asdict(last_record.cause)}
    if attempt.state in ("preempting", "preempted"):
        if stop_record and isinstance(
            preemption := stop_record.event, event_types.ContainerPreempting
        ):
            if outcome_record:
                summary += f" {formatter.format_preemption(stop_record)}"
            details = {
                "node": attempt.node,
                "rule": stop_record.cause.name,
                **_get_preemption_details(preemption),
            }
        return attempt.state, summary, ReasonInfo("preempted", summary, figures=details)
    intervals = [interval for interval in timeline.pending_intervals if interval.container == id]
    if attempt.allocated_at is None and intervals:
        await timeline.add_reason_details(intervals[-1])
        reason = intervals[-1].reason
        return attempt.state, f"{summary} It never started: {reason.summary}.", reason
    details["exit_code"] = getattr(last_record.event, "exit_code", None)
    code = getattr(last_record.event, "reason", attempt.state)
    return attempt.state, summary, ReasonInfo(code, summary, figures=details)


def _slice_container_record(record: Record, id: str) -> Record:
    """Return the single event of the batch `record` that refers to container `id`."""
    assert isinstance(record.event, event_types.BatchEvent)
    position = record.position + record.event.containers.index(id)
    return slice_record(record, position, position)


def _get_preemption_details(event: event_types.ContainerPreempting) -> dict[str, object]:
    fields = {name: getattr(event, name) for name in ("by", "lacking", "giver", "taker")}
    return msgspec.to_builtins(fields) | {"deadline": format_rfc3339(event.deadline)}


def format_pending_sentence(prefix: str, reason: ReasonInfo) -> str:
    """Return `prefix` followed by `reason`, stating whether the request can ever start."""
    if reason.never:
        return f"{prefix}, and can never start on this cluster as it is: {reason.summary}."
    if reason.figures:
        return f"{prefix}, and cannot start yet: {reason.summary}."
    return f"{prefix}: {reason.summary}."


async def _compute_application_status(
    timeline: EventTimeline, id: str, reasons: dict[str, ReasonInfo], point: PointInTime
) -> _Status:
    attempts, last = [*timeline.attempts.values()], timeline.subject_records[-1]
    records_by_type = {type(record.event): record for record in timeline.subject_records}
    if event_types.ApplicationSubmitted not in records_by_type:
        summary = timeline.formatter.format_records([last])
        return "rejected", summary, ReasonInfo("rejected", summary)
    counts = Counter(map(_get_status_label, attempts))
    counts_text = join_with_and(f"{count:,} {label}" for label, count in counts.items())
    containers_text = f"Containers: {counts_text}." if len(attempts) > 1 else ""
    if ended := records_by_type.get(event_types.ApplicationEnded):
        assert isinstance(ended.event, event_types.ApplicationEnded)
        state = ended.event.state
        elapsed = format_duration(ended.at - records_by_type[event_types.ApplicationSubmitted].at)
        prefix = (
            f"{timeline.formatter.format_records([ended])[:-1]}, {elapsed} after it was submitted."
        )
        for record in timeline.subject_records:
            event = record.event
            if (
                isinstance(event, event_types.ApplicationCorrected)
                and record.position > ended.position
            ):
                state = event.state or state
                prefix += f" {timeline.formatter.format_records([record])}" if event.state else ""
    else:
        state = "running" if any(attempt.allocated_at for attempt in attempts) else "pending"
        prefix = f"{id} is {state}." if attempts else f"{id} has requested no containers yet."
    representatives = [
        timeline.attempts[container] for container in reasons
    ] or _select_representative(attempts)
    statuses = [
        await _compute_container_status(timeline, attempt, reasons, point)
        for attempt in representatives
    ]
    summary = " ".join(filter(None, (prefix, containers_text, *(item[1] for item in statuses))))
    return state, summary, statuses[0][2] if statuses else ReasonInfo(state, summary)


def _get_status_label(attempt: AttemptRecord) -> str:
    if attempt.outcome_record is None:
        return "waiting" if attempt.is_waiting else attempt.state
    return getattr(attempt.outcome_record.event, "reason", attempt.state)


def _select_representative(attempts: list[AttemptRecord]) -> list[AttemptRecord]:
    """Return at most one attempt that explains an application with no pending container."""
    replaced = {getattr(attempt.creation_event, "replaces", None) for attempt in attempts}
    latest = [attempt for attempt in attempts if attempt.id not in replaced]
    if len(latest) == 1:
        return latest
    for label in ("preempting", "failed", "lost", "preempted", "expired"):
        if matches := [attempt for attempt in latest if _get_status_label(attempt) == label]:
            return matches[:1]
    return [attempt for attempt in latest[-1:] if not any(item.allocated_at for item in attempts)]
