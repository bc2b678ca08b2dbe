"""Loads the events of one container or application, and groups them into timeline steps."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from msgspec import Struct

from ....events import event_types
from ....events.public_events import TYPE_NAMES
from ....events.records import Record
from ....events.units import Instant, format_rfc3339
from ....projections.history.filters import HistoryFilter
from ...scheduling.scheduler import Scheduler
from ...storage.query_store import QueryStore
from ...wire.audit_responses import ExplanationStep
from ...wire.requests import ReasonInfo
from ..attempt_fold import AttemptRecord, CreationEvent, fold_attempts
from ..formatting import format_duration, format_pending_reason, format_timestamp
from ..query_context import PointInTime, QueryContext, iter_matching_records
from ..state_cache import get_cached_state
from .decision_details import compute_pending_reasons, describe_node_choice, describe_victim_choice
from .event_messages import EventFormatter

# Above this step count, all events with the same coarse group key become one step.
_MAX_STEPS = 40
# Limits on the lookups for one explanation: pending reasons and victims of requests, owners of
# other containers, and decision details of steps.
_MAX_REQUESTS, _MAX_OWNER_LOOKUPS, _MAX_DETAILED_STEPS = 5, 3, 8
_OMITTED_EVENTS = (event_types.RequestWaiting, event_types.ApplicationRenewed)
_FINAL_EVENTS = (event_types.ApplicationEnded, event_types.ApplicationRejected)
_PREEMPTION_EVENTS = ("container.preempting", "preemption.observed")
_QUEUE_ASSIGNMENT_EVENTS = ("application.submitted", "application.moved")
_SERVICE_EVENTS = ("service.paused", "service.resumed", "clock.stepped")


class PendingInterval(Struct):
    """A time interval during which one container was pending for one reason."""

    container: str
    position: int
    since: Instant
    until: Instant
    reason: ReasonInfo


class EventTimeline:
    """The events and pending intervals of one subject, a container or an application."""

    def __init__(self, store: QueryStore, point: PointInTime, container_id: str | None) -> None:
        """`container_id` is the subject, or None if the subject is an application."""
        self._store, self._point, self._container_id = store, point, container_id
        # `records` has `subject_records` plus related events, in position order.
        self.subject_records: list[Record] = []
        self.records: list[Record] = []
        self.attempts: dict[str, AttemptRecord] = {}
        self.pending_intervals: list[PendingInterval] = []
        self.formatter = EventFormatter({}, container_id, False)
        # Text by the position of the decision.
        self._decision_details: dict[int, str] = {}

    async def load_records(self, id: str, context: QueryContext) -> None:
        """Load the events, attempts and pending intervals of the subject `id`."""
        self.subject_records = (
            await self._read_records(container=id)
            if self._container_id
            else await self._read_records(application=id)
        )
        self.records, self.attempts = [*self.subject_records], fold_attempts(self.subject_records)
        if self._container_id and self.subject_records:
            await self._add_application_records(self.attempts[id])
        self.records += await self._read_victim_records()
        self.records += await self._read_service_events()
        self.records.sort(key=lambda record: record.position)
        users = [
            record.event.user
            for record in self.records
            if type(record.event) is event_types.ApplicationSubmitted
        ]
        self.formatter = EventFormatter(
            self.attempts, self._container_id, context.viewer in (None, *users)
        )
        others = (getattr(record.event, "by", None) for record in reversed(self.subject_records))
        for other in [*dict.fromkeys(filter(None, others))][:_MAX_OWNER_LOOKUPS]:
            self.formatter.owners[other] = await self._describe_owner(other)
        await self._read_pending_intervals()

    async def _read_records(self, after: int = 0, **criteria: Any) -> list[Record]:
        event_filter = HistoryFilter(until=self._point.position + 1, **criteria)
        return [record async for record in iter_matching_records(self._store, event_filter, after)]

    async def _add_application_records(self, attempt: AttemptRecord) -> None:
        """Add the queue assignments of `attempt`'s application, and its replacement's request."""
        application, end_record = attempt.creation_event.application, attempt.end_record
        last_position = end_record.position if end_record else self._point.position
        queue_records = await self._read_records(
            application=application, types=_QUEUE_ASSIGNMENT_EVENTS
        )
        self.records += [record for record in queue_records if record.position <= last_position]
        if end_record is None:
            return
        until = self._point.position + 1
        # Unless the whole gang is retried, a retry is requested at the time of the end or never.
        if attempt.creation_event.terms.on_member_failure != "stop_gang":
            if getattr(end_record.event, "reason", "failed") != "failed":
                return
            until = min(await self._store.find_position_at(end_record.at) + 1, until)
        event_filter = HistoryFilter(
            types=("container.requested",), application=application, until=until
        )
        async for record in iter_matching_records(self._store, event_filter, end_record.position):
            if getattr(record.event, "replaces", None) == attempt.id:
                self.records.append(record)
                break

    async def _read_service_events(self) -> list[Record]:
        """Return the pauses, resumes and clock steps during the subject's lifetime."""
        if not self.subject_records:
            return []
        if self._container_id:
            is_finished = self.attempts[self._container_id].end_record is not None
        else:
            is_finished = any(
                isinstance(record.event, _FINAL_EVENTS) for record in self.subject_records
            )
        last_position = self.subject_records[-1].position if is_finished else self._point.position
        event_filter = HistoryFilter(types=_SERVICE_EVENTS, until=last_position + 1)
        return [
            record
            async for record in iter_matching_records(
                self._store, event_filter, self.subject_records[0].position
            )
        ]

    async def _read_victim_records(self) -> list[Record]:
        """Return the events that selected victims for the subject.

        A gang's preemptions are recorded under the id of its first member.
        """
        preemptor_ids = [
            event.containers[0]
            for record in self.subject_records
            if isinstance(event := record.event, event_types.ContainerReserved) and event.taker
        ]
        records: list[Record] = []
        for preemptor_id in [*dict.fromkeys(preemptor_ids)][:_MAX_REQUESTS]:
            records += await self._read_records(by=preemptor_id, types=_PREEMPTION_EVENTS)
        return [record for record in records if record not in self.subject_records]

    async def _describe_owner(self, container: str) -> str:
        creation_event = (
            (await self._store.query_records(HistoryFilter(container=container), 0, 1))
            .items[0]
            .event
        )
        assert isinstance(creation_event, CreationEvent)
        submitted: Any = await self._read_records(
            application=creation_event.application, types=_QUEUE_ASSIGNMENT_EVENTS[:1]
        )
        return f"{submitted[0].event.user}'s application {creation_event.application}"

    async def _read_pending_intervals(self) -> None:
        """Load the pending intervals of the requests that waited longest.

        The last container of a request represents it, because that one waits longest.
        """
        now = self._point.at
        last_attempts = {
            id(attempt.creation_event): attempt for attempt in self.attempts.values()
        }.values()
        longest = sorted(
            last_attempts, key=lambda attempt: attempt.requested_at - (attempt.wait_ended_at or now)
        )
        seen: set[tuple[int, str]] = set()
        for attempt in longest[:_MAX_REQUESTS]:
            if attempt.allocated_at == attempt.requested_at:
                continue
            reasons = await self._store.find_reason_changes(attempt.id, self._point.position + 1)
            ends = [reason.at for reason in reasons[1:]] + [attempt.wait_ended_at or now]
            for reason, end in zip(reasons, ends, strict=False):
                is_final = reason is reasons[-1] and attempt.allocated_at is None
                if (end > reason.at or is_final) and (reason.position, reason.code) not in seen:
                    seen.add((reason.position, reason.code))
                    recorded = ReasonInfo(reason.code, format_pending_reason(reason.code))
                    self.pending_intervals.append(
                        PendingInterval(attempt.id, reason.position, reason.at, end, recorded)
                    )
        self.pending_intervals.sort(key=lambda interval: interval.position)

    async def add_decision_details(self) -> None:
        """Add details to the latest decisions, by rebuilding the state at each.

        Decisions are visited in position order, so that the cached state advances incrementally.
        """
        single_records = [group[0] for group in self._group_records() if len(group) == 1]
        decisions = [*self.pending_intervals, *filter(self._is_scheduler_choice, single_records)]
        for decision in sorted(decisions, key=lambda decision: decision.position)[
            -_MAX_DETAILED_STEPS:
        ]:
            if isinstance(decision, PendingInterval):
                await self.add_reason_details(decision)
                continue
            event: Any = decision.event
            scheduler = Scheduler(
                await get_cached_state(self._store, decision.position - 1), decision.at
            )
            if isinstance(event, event_types.VictimSelectionEvent):
                text = describe_victim_choice(scheduler, event.containers[0], event)
            else:
                text = describe_node_choice(scheduler, event.containers[0], event.nodes[0])
            self._decision_details[decision.position] = text

    def _is_scheduler_choice(self, record: Record) -> bool:
        """Return whether `record` selects a node for the subject, or the subject as a victim."""
        event = record.event
        if isinstance(event, event_types.ContainerAllocated):
            is_chosen = record.cause.kind == "rule" and record.cause.name != "reservation"
            return len(event.containers) == 1 and is_chosen
        if isinstance(event, event_types.ContainerPreempting):
            is_ranked = record.cause.kind != "node" and record.cause.name != "master-deadlock"
            return event.containers[0] in self.attempts and is_ranked
        return False

    async def add_reason_details(self, interval: PendingInterval) -> None:
        """Recompute `interval.reason` with details, unless that changes its code."""
        if not interval.reason.figures:
            scheduler = Scheduler(
                await get_cached_state(self._store, interval.position), interval.since
            )
            reason = compute_pending_reasons(scheduler, interval.container).get(interval.container)
            if reason and reason.code == interval.reason.code:
                interval.reason = reason

    def _group_records(self) -> list[list[Record]]:
        """Group consecutive records with the same key and second, or coarsely if too many."""
        records = [
            record for record in self.records if not isinstance(record.event, _OMITTED_EVENTS)
        ]
        groups = [
            [*group]
            for _, group in groupby(
                records, lambda record: (_get_group_key(record), record.at // 10**6)
            )
        ]
        if len(groups) <= _MAX_STEPS:
            return groups
        groups_by_key: dict[object, list[Record]] = {}
        for record in records:
            groups_by_key.setdefault(_get_group_key(record, coarse=True), []).append(record)
        return [*groups_by_key.values()]

    def build_steps(self) -> list[ExplanationStep]:
        steps = [*map(self._build_step, self._group_records()), *self._build_pending_steps()]
        return sorted(steps, key=lambda step: step.position)

    def _build_step(self, group: list[Record]) -> ExplanationStep:
        first, last = group[0], group[-1]
        parts = [self.formatter.format_records(group), self._decision_details.get(first.position)]
        if last.at - first.at >= 10**6:
            parts.append(f"The last was at {format_timestamp(last.at)}.")
        text = " ".join(filter(None, parts))
        return ExplanationStep(
            first.position, format_rfc3339(first.at), TYPE_NAMES[type(first.event)], text
        )

    def _build_pending_steps(self) -> Iterable[ExplanationStep]:
        intervals = self.pending_intervals
        if len(intervals) > _MAX_STEPS:
            intervals = sorted(intervals, key=lambda interval: interval.since - interval.until)[
                :_MAX_STEPS
            ]
        for interval in intervals:
            gang = self.attempts[interval.container].creation_event.terms.gang
            subject = "It" if self._container_id else f"Gang {gang}" if gang else interval.container
            duration_text, reason_text = (
                format_duration(interval.until - interval.since),
                format_pending_reason(interval.reason.code),
            )
            text = f"{subject} waited {duration_text}, because {reason_text}."
            if interval.reason.figures:
                text += f" Pending reason at the time: {interval.reason.summary}."
            yield ExplanationStep(
                interval.position, format_rfc3339(interval.since), "request.waiting", text
            )


def _get_group_key(record: Record, coarse: bool = False) -> object:
    """Return a key that is equal for records that can share a sentence."""
    event = record.event
    if not isinstance(event, event_types.BatchEvent):
        return record.position
    key_parts = [getattr(event, name, None) for name in ("reason", "exit_code")]
    if isinstance(event, event_types.ContainerReserved):
        key_parts.append(event.taker)
    if isinstance(event, event_types.ContainerResized):
        key_parts += [tuple(event.previous.items()), tuple(event.resources.items())]
    if isinstance(event, CreationEvent):
        key_parts += [tuple(event.resources.items()), event.terms, event.master]
        key_parts.append(getattr(event, "attempt", 1) > 1)
    if not coarse:
        key_parts += [getattr(event, name, None) for name in ("by", "message", "attempt")]
    has_nodes = bool(getattr(event, "nodes", None))
    return (type(event), event.application, record.cause, has_nodes, *key_parts)
