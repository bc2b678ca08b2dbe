"""The starvation report of a queue or user: wait time, pending reasons and competitors."""

from collections.abc import Iterator

from ....events.event_types import ContainerResized
from ....events.units import MILLI, SECOND, format_rfc3339
from ....projections.history.filters import HistoryFilter
from ....projections.resource_vector import get_amount
from ...storage.query_store import QueryStore
from ...wire.audit_queries import StarvationQuery
from ...wire.audit_responses import CompetitorUsage, PreemptorInfo, StarvationReport
from ...wire.errors import InvalidError, NotFoundError, TooLargeError
from ..event_search import normalize_queue_path
from ..formatting import (
    format_count,
    format_duration,
    format_pending_reason,
    format_resource_hours,
    format_timestamp,
)
from ..query_context import (
    QueryContext,
    get_current_point,
    iter_matching_records,
    resolve_time_range,
)
from .starvation_accumulator import ResourceTime, StarvationAccumulator

_DAY = 86400 * SECOND
_MAX_LISTED_ITEMS, _MAX_TEXT_ITEMS = 100, 5


async def build_starvation_report(
    store: QueryStore, context: QueryContext, query: StarvationQuery
) -> tuple[StarvationReport, int]:
    """Replay the requested time range, by default the last day, and report on it."""
    queue, partition = normalize_queue_path(query.queue), query.partition.lower()
    if not (queue or query.user):
        raise InvalidError("queue or user is required")
    time_range = await resolve_time_range(store, query.since, query.until, context)
    since = time_range.since if query.since else max(time_range.since, time_range.until - _DAY)
    until = max(since, min(time_range.until, time_range.now))
    start, last = (
        await store.find_position_at(since - 1),
        await store.find_position_at(time_range.until - 1),
    )
    if last - start > (max_events := context.limits.replayed_events):
        raise TooLargeError(
            f"the period has {last - start:,} events, and the limit is {max_events:,}: "
            "shorten it, or query offline with --data or --database"
        )
    accumulator = StarvationAccumulator(
        await store.load_state_at(start), since, partition, queue, query.user
    )
    async for record in iter_matching_records(store, HistoryFilter(until=last + 1), start):
        accumulator.apply_record(record)
    accumulator.finish_at(until)
    if (victim_start := accumulator.earliest_victim_start) is not None:
        resizes = HistoryFilter(types=("container.resized",), until=last + 1)
        async for record in iter_matching_records(
            store, resizes, await store.find_position_at(victim_start - 1)
        ):
            assert isinstance(record.event, ContainerResized)
            accumulator.correct_for_resize(record.event, record.at)
    await _check_names_exist(store, accumulator, partition, queue, query.user)
    report = _build_report(accumulator, partition, format_rfc3339(since), format_rfc3339(until))
    subject = " in ".join(filter(None, (query.user and f"user {query.user}", queue)))
    report.summary = _format_summary(
        report,
        subject,
        f"from {format_timestamp(since)} to {format_timestamp(until)}",
        until - since,
    )
    report.lines = [*_format_lines(report, subject, accumulator.has_guarantee)]
    return report, (await get_current_point(store, context)).position


async def _check_names_exist(
    store: QueryStore,
    accumulator: StarvationAccumulator,
    name: str,
    queue: str | None,
    user: str | None,
) -> None:
    """Raise `NotFoundError` for an unknown name, which would otherwise report no waiting."""
    partition = accumulator.cluster.partitions.get(name)
    if partition is None and accumulator.cluster.partitions and not accumulator.waiting_time:
        raise NotFoundError(f"partition: there is no partition {name}")
    is_configured = partition and queue in partition.queues
    if queue and not (
        is_configured or (await store.query_records(HistoryFilter(queue=queue), 0, 1)).items
    ):
        raise NotFoundError(f"queue: there was no queue {queue}")
    if user and not (await store.query_records(HistoryFilter(user=user), 0, 1)).items:
        raise NotFoundError(f"user: the log has no user {user}")


def _build_report(
    accumulator: StarvationAccumulator, partition: str, since: str, until: str
) -> StarvationReport:
    names, partitions = accumulator.cluster.resource_registry.names, accumulator.cluster.partitions
    capacity = partitions[partition].capacity if partition in partitions else 0

    def to_resource_seconds(usage: ResourceTime) -> dict[str, float]:
        return {
            names[resource_index]: total / (MILLI * SECOND)
            for resource_index, total in usage.items()
            if total
        }

    def compute_pressure(resource_index: int) -> float:
        # A resource with no capacity has no competitors.
        total = get_amount(capacity, resource_index)
        return accumulator.demand[resource_index] / total if total else 0

    resource_index = max(+accumulator.demand, key=compute_pressure, default=0)
    competitors = sorted(
        (
            (queue_user, usage)
            for queue_user, usage in accumulator.usage.items()
            if queue_user and +usage
        ),
        key=lambda competitor: (-competitor[1][resource_index], competitor[0]),
    )
    return StarvationReport(
        since=since,
        until=until,
        summary="",
        lines=[],
        waiting_seconds=accumulator.waiting_time / SECOND,
        below_guarantee_seconds=accumulator.below_guarantee_time / SECOND,
        container_seconds={
            code: n / SECOND for code, n in accumulator.time_by_reason.most_common() if n
        },
        contested=names[resource_index] if +accumulator.demand else None,
        own_resource_seconds=to_resource_seconds(accumulator.usage[None]),
        rivals=[
            CompetitorUsage(*queue_user, to_resource_seconds(usage))
            for queue_user, usage in competitors[:_MAX_LISTED_ITEMS]
        ],
        takers=[
            PreemptorInfo(
                *(queue_user or (None, None)),
                count,
                to_resource_seconds(accumulator.lost_work[queue_user]),
            )
            for queue_user, count in accumulator.victim_counts.most_common(_MAX_LISTED_ITEMS)
        ],
        config_changes=accumulator.config_changes[-_MAX_LISTED_ITEMS:],
    )


def _format_seconds(seconds: float) -> str:
    return format_duration(seconds * SECOND)


def _format_summary(report: StarvationReport, subject: str, range_text: str, length: int) -> str:
    if not report.waiting_seconds:
        return f"No request of {subject} waited {range_text}."
    waited = f"{_format_seconds(report.waiting_seconds)} of the {format_duration(length)}"
    text = f"Requests of {subject} waited for {waited} {range_text}"
    if report.below_guarantee_seconds:
        is_all = report.below_guarantee_seconds == report.waiting_seconds
        part = "all" if is_all else _format_seconds(report.below_guarantee_seconds)
        text += f", {part} of it below its guarantee"
    text += f", mostly because {format_pending_reason(next(iter(report.container_seconds)))}."
    resource, top_competitor = report.contested or "", next(iter(report.rivals), None)
    competitor_seconds = top_competitor.resource_seconds.get(resource, 0) if top_competitor else 0
    if top_competitor and competitor_seconds > report.own_resource_seconds.get(resource, 0):
        name = f"{top_competitor.user} in {top_competitor.queue}"
        text += f" The largest {resource} consumer during the wait was {name}."
    return text


def _format_heading(title: str, *, is_empty: bool) -> str:
    return f"{title}: none." if is_empty else f"{title}:"


def _format_lines(report: StarvationReport, subject: str, has_guarantee: bool) -> Iterator[str]:
    """Yield the text report: headings, each followed by indented lines."""
    resource = report.contested or "cpu"
    if report.waiting_seconds:
        if not report.below_guarantee_seconds:
            yield (
                "It never waited while below its guarantee."
                if has_guarantee
                else "It has no guarantee for the requested resources, so it could not preempt."
            )
        total = sum(report.container_seconds.values())
        yield f"Its containers waited {_format_seconds(total)} in total:"
        for code, seconds in report.container_seconds.items():
            reason = format_pending_reason(code)
            yield f"  {_format_seconds(seconds)} ({seconds / total:.0%}): {reason} ({code})"
        consumers = [
            (f"{competitor.user} in {competitor.queue}", competitor.resource_seconds)
            for competitor in report.rivals[:_MAX_TEXT_ITEMS]
        ]
        consumers.append((f"{subject} itself", report.own_resource_seconds))
        consumers = [consumer for consumer in consumers if resource in consumer[1]]
        yield _format_heading(f"Usage of {resource} during the wait", is_empty=not consumers)
        for name, usage in sorted(consumers, key=lambda consumer: -consumer[1][resource]):
            yield f"  {name}: {format_resource_hours(resource, usage)}"
    yield _format_heading("Preempted containers", is_empty=not report.takers)
    for preemptor in report.takers[:_MAX_TEXT_ITEMS]:
        by = (
            f"by {preemptor.user} in {preemptor.queue}"
            if preemptor.user
            else "to meet a lowered maximum"
        )
        reported_resource = (
            resource
            if resource in preemptor.resource_seconds
            else min(preemptor.resource_seconds, default=resource)
        )
        lost_work = format_resource_hours(reported_resource, preemptor.resource_seconds)
        yield f"  {format_count(preemptor.containers, 'container')} {by}, after {lost_work} of work"
    yield _format_heading("Changes to the queue file", is_empty=not report.config_changes)
    for change in report.config_changes[-_MAX_TEXT_ITEMS:]:
        listed_changes = change.changes[:_MAX_TEXT_ITEMS]
        if omitted_count := len(change.changes) - len(listed_changes):
            listed_changes.append(f"and {omitted_count:,} more")
        changes_text = "; ".join(listed_changes) or "no setting changed"
        yield f"  {change.at[:19]}Z by {change.by}: {changes_text}"
