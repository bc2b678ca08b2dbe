"""Collects the events that commands and scheduling decisions emit."""

from collections.abc import Callable
from typing import Any

from ...events.event_types import Event
from ...events.records import Cause, Record
from ...events.units import Instant
from ...projections.reducers.dispatch import apply_record
from ...projections.state.cluster import Cluster


def create_rule_cause(name: str) -> Cause:
    """Return the cause of an event that the rule `name` decided. Rule names are in the log."""
    return Cause("rule", name)


class EventEmitter:
    """Applies each event as it is emitted, so that the next decision sees it."""

    def __init__(self, cluster: Cluster, now: Instant) -> None:
        self.cluster = cluster
        self.now = now
        # Emitted records that have not been handed to the log yet.
        self.records: list[Record] = []
        # By event type, the handler that is called after the event has been applied.
        self.handlers: dict[type, Callable[[Any], None]] = {}

    def emit(self, event: Event, cause: Cause) -> None:
        record = Record(self.cluster.position + 1, self.now, cause, event)
        self.records.append(record)
        apply_record(self.cluster, record)
        if handle_event := self.handlers.get(type(event)):
            handle_event(event)
