"""The log of a run, with containers identified by name and times relative to the run's start."""

import re
from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any

from ....events import event_types
from ....events.public_events import PublicEvent, build_public_events
from ....events.records import Record
from ....events.units import SECOND, Instant, to_instant

TIME_FIELDS = ("at", "deadline")
_NAME_FIELDS = ("container", "by", "replaces")
_GENERATED_ID = re.compile(r"c-\w+-\d+")
# Not compared between runs: a restart or the retry of a rejected submission adds such events, and
# tokens are random.
_UNCOMPARED_EVENT_TYPES = (
    event_types.ServiceStarted,
    event_types.RequestWaiting,
    event_types.ApplicationRejected,
    event_types.TokenCreated,
    event_types.TokenRevoked,
)
_DISPLAYED_FIELDS = (
    "container",
    "node",
    "queue",
    "reason",
    "state",
    "by",
    "deadline",
    "resources",
    "message",
    "runtime",
    "offset",
)
_MAX_DISPLAYED_EVENTS = 40


class EventTrace:
    """Collects records, and maps container ids to names.

    A container with a generated id is named `APPLICATION/N`, and a later attempt is named `NAME#N`.
    """

    def __init__(self) -> None:
        self.records: list[Record] = []
        # The ids of each application's containers, in the order of their requests.
        self.container_ids: defaultdict[str, list[str]] = defaultdict(list)
        self._ids_by_name: dict[str, str] = {}
        self._names_by_id: dict[str, str] = {}
        self._first_attempt_counts: defaultdict[str, int] = defaultdict(int)
        self._events: list[PublicEvent] = []
        self._converted_record_count = 0
        # Pairs of a position and the run's start time on the clock that is in effect from that
        # position. Each clock step adds one.
        self._time_origins: list[tuple[int, Instant]] = []

    def add_records(self, records: list[Record]) -> None:
        self.records += records
        for record in records:
            if not self._time_origins:
                self._time_origins.append((0, record.at))
            elif isinstance(record.event, event_types.ClockStepped) and not record.event.since:
                self._time_origins.append(
                    (record.position, self._time_origins[-1][1] + record.event.offset)
                )
            if isinstance(
                record.event, event_types.ContainerRequested | event_types.ContainerAdopted
            ):
                for id in record.event.containers:
                    self._assign_name(id, record.event)

    def _assign_name(
        self, id: str, event: event_types.ContainerRequested | event_types.ContainerAdopted
    ) -> None:
        application = event.application
        if isinstance(event, event_types.ContainerRequested) and event.replaces:
            name = f"{self.get_name(event.replaces).partition('#')[0]}#{event.attempt}"
        else:
            self._first_attempt_counts[application] += 1
            name = f"{application}/{self._first_attempt_counts[application]}"
        self._ids_by_name[name] = id
        self.container_ids[application].append(id)
        if _GENERATED_ID.fullmatch(id):
            self._names_by_id[id] = name

    def resolve_id(self, name: str) -> str:
        return self._ids_by_name.get(name, name)

    def get_name(self, id: str) -> str:
        return self._names_by_id.get(id, id)

    def replace_ids_with_names(self, text: str) -> str:
        return _GENERATED_ID.sub(lambda match: self.get_name(match[0]), text)

    def get_events(self) -> list[PublicEvent]:
        """Return all public events, with container names and relative times in seconds."""
        for record in self.records[self._converted_record_count :]:
            self._events += map(self._translate_event, build_public_events(record))
        self._converted_record_count = len(self.records)
        return self._events

    def _translate_event(self, event: PublicEvent) -> PublicEvent:
        for field in event.keys() & _NAME_FIELDS:
            event[field] = self.get_name(event[field])
        for field in event.keys() & TIME_FIELDS:
            origin = next(
                at
                for first_position, at in self._time_origins[::-1]
                if first_position <= event["position"]
            )
            event[field] = (to_instant(datetime.fromisoformat(event[field])) - origin) / SECOND
        return event

    def _list_decision_records(self) -> list[Record]:
        return [
            record
            for record in self.records
            if not isinstance(record.event, _UNCOMPARED_EVENT_TYPES)
        ]

    def has_identical_decisions(self, other: "EventTrace") -> bool:
        """Compare the records directly. This fast path returns False if only batching differs."""
        decisions, other_decisions = (
            [(r.at, r.cause, r.event) for r in s._list_decision_records()] for s in (self, other)
        )
        return decisions == other_decisions

    def list_decisions(self, before: Instant | None) -> list[PublicEvent]:
        """Return the events earlier than `before` that a crash must not change.

        They are sorted by time and subject, because at one instant only the order of each object's
        own events is significant.
        """
        events = [
            self._translate_event(event) | {"position": None}
            for record in self._list_decision_records()
            if before is None or record.at < before
            for event in build_public_events(record)
        ]
        return sorted(events, key=lambda event: (event["at"], _get_subject(event)))

    def format_related_events(self, related_ids: Collection[str]) -> list[str]:
        """Format the latest events that refer to `related_ids`, or to anything if it is empty."""
        names = {self.get_name(id) for id in related_ids}
        lines = [
            format_event(event)
            for event in self.get_events()
            if not names
            or event["type"].startswith(("service.", "clock."))
            or any(event.get(f) in names for f in (*_NAME_FIELDS, "application", "node", "queue"))
        ]
        omitted_count = len(lines) - _MAX_DISPLAYED_EVENTS
        return (
            [f"({omitted_count} earlier events)", *lines[omitted_count:]]
            if omitted_count > 0
            else lines
        )


def _get_subject(event: PublicEvent) -> str:
    fields = ("container", "application", "node", "queue", "type")
    return next(event[field] for field in fields if field in event)


def format_event(event: PublicEvent) -> str:
    fields = _DISPLAYED_FIELDS if "container" in event else ("application", *_DISPLAYED_FIELDS)
    details = " ".join(f"{name}={format_value(event[name])}" for name in fields if name in event)
    cause = event["cause"]
    return f"{event['at']:>9.6g}s  {event['type']:<22} {details} ({cause['kind']} {cause['name']})"


def format_value(value: Any) -> str:
    """Format `value` in the flow style of a scenario file."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_value, value)) + "]"
    if value is None or isinstance(value, bool):
        return {None: "nothing", True: "true", False: "false"}[value]
    return f"{value:.12g}" if isinstance(value, float) else str(value)
