"""Folds container events into one record for each attempt, without any other cluster state."""

from collections.abc import Iterable
from typing import assert_never

from msgspec import Struct

from ...events import event_types
from ...events.public_events import TYPE_NAMES
from ...events.records import Record
from ...events.units import Instant, Resources

CreationEvent = event_types.ContainerRequested | event_types.ContainerAdopted


class AttemptRecord(Struct, gc=False):
    """The lifecycle of one container, up to the last record that was applied."""

    id: str
    creation_event: CreationEvent
    requested_at: Instant
    # The requested resources, or those of the last resize.
    resources: Resources
    state: str = "pending"
    node: str | None = None
    reserved_at: Instant | None = None
    allocated_at: Instant | None = None
    has_started: bool = False
    # The `container.preempting` or `container.stopping` that is in effect, or was at the end.
    stop_record: Record | None = None
    end_record: Record | None = None
    correction_record: Record | None = None
    # The end time that the node measured, or else the time of `end_record`.
    ended_at: Instant | None = None
    # In microseconds. None unless the node measured it.
    measured_runtime: int | None = None

    @property
    def outcome_record(self) -> Record | None:
        """`correction_record` if it changed the end state, and otherwise `end_record`."""
        if self.correction_record and self.state == "released":
            return self.correction_record
        return self.end_record

    @property
    def is_waiting(self) -> bool:
        return self.allocated_at is None and self.end_record is None

    @property
    def wait_ended_at(self) -> Instant | None:
        return self.allocated_at or (self.end_record.at if self.end_record else None)

    @property
    def runtime(self) -> int | None:
        """Microseconds that it ran, as measured if possible. None unless it ran and has ended."""
        if self.allocated_at is None or self.ended_at is None:
            return None
        if self.measured_runtime is not None:
            return self.measured_runtime
        return self.ended_at - self.allocated_at


def fold_attempts(records: Iterable[Record]) -> dict[str, AttemptRecord]:
    """Return the attempts that `records` create, by container id."""
    attempts: dict[str, AttemptRecord] = {}
    for record in records:
        update_attempts(attempts, record)
    return attempts


def update_attempts(attempts: dict[str, AttemptRecord], record: Record) -> None:
    """Apply `record` to `attempts`, if it is a container event."""
    event = record.event
    if not isinstance(event, event_types.BatchEvent):
        return
    for index, id in enumerate(event.containers):
        if isinstance(event, CreationEvent):
            attempts[id] = AttemptRecord(id, event, record.at, event.resources)
        _update_attempt(attempts[id], record, index)


def get_measured_interval(
    event: event_types.ContainerEnded, at: Instant, index: int
) -> tuple[Instant, Instant] | None:
    """Return the start and end that the node measured for `event.containers[index]`, or None.

    `at` is the time of the event's record.
    """
    if not event.runtimes:
        return None
    end = at - event.delays[index]
    return end - event.runtimes[index], end


def _update_attempt(attempt: AttemptRecord, record: Record, index: int) -> None:
    """Apply the batch event in `record` to `attempt`, whose container is at `index` in it."""
    event = record.event
    assert isinstance(event, event_types.BatchEvent)
    match event:
        case event_types.ContainerRequested() | event_types.PreemptionObserved():
            pass
        case event_types.ContainerAllocated():
            attempt.state = "allocated"
            attempt.node, attempt.allocated_at = _get_node(event, index), record.at
        case (
            event_types.ContainerReleased()
            | event_types.ContainerPreempted()
            | event_types.ContainerLost()
        ):
            attempt.state = _get_state_name(event)
            attempt.end_record, attempt.ended_at = record, record.at
            attempt.node = _get_node(event, index) if attempt.allocated_at else None
            _apply_measurement(attempt, get_measured_interval(event, record.at, index))
        case event_types.ContainerReserved():
            attempt.state, attempt.node = "reserved", _get_node(event, index)
            attempt.reserved_at = attempt.reserved_at or record.at
        case event_types.ContainerUnreserved() | event_types.ContainerDeallocated():
            attempt.state, attempt.node, attempt.allocated_at = "pending", None, None
        case event_types.ContainerAdopted():
            attempt.state, attempt.has_started = "running", True
            attempt.node, attempt.allocated_at = _get_node(event, index), record.at
        case event_types.ContainerResized():
            attempt.resources = event.resources
        case event_types.ContainerStarted():
            attempt.has_started = True
            if attempt.stop_record is None:
                attempt.state = "running"
        case event_types.ContainerSpared():
            attempt.state = "running" if attempt.has_started else "allocated"
            attempt.stop_record = None
        case event_types.ContainerPreempting() | event_types.ContainerStopping():
            attempt.state, attempt.stop_record = _get_state_name(event), record
        case event_types.ContainerCorrected():
            attempt.correction_record = record
            if event.reason:
                attempt.state = "released"
            _apply_measurement(attempt, get_measured_interval(event, record.at, index))
        case _:
            assert_never(event)


def _apply_measurement(attempt: AttemptRecord, interval: tuple[Instant, Instant] | None) -> None:
    if interval is None:
        return
    start, end = interval
    attempt.ended_at, attempt.measured_runtime = end, end - start
    if attempt.allocated_at is not None:
        attempt.allocated_at = min(attempt.allocated_at, start)


def _get_node(event: event_types.NodeBatchEvent, index: int) -> str | None:
    return event.nodes[index] if event.nodes else None


def _get_state_name(event: event_types.Event) -> str:
    return TYPE_NAMES[type(event)].removeprefix("container.")
