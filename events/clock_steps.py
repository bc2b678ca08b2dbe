"""Corrects stored timestamps for the steps of the wall clock that the log recorded after them."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from . import event_types
from .records import Record
from .units import Instant

# The fields of events that hold a future instant.
DEADLINE_FIELDS = ("deadline", "expires", "refused_until")


class ClockStep(Struct, frozen=True, array_like=True):
    """A `clock.stepped` event with its position."""

    position: int
    offset: int
    since: int
    outage_start: Instant | None

    @classmethod
    def from_event(cls, position: int, event: event_types.ClockStepped) -> Self:
        return cls(position, event.offset, event.since, event.outage_start)

    def shift_instant(self, instant: Instant) -> Instant:
        """Convert `instant` from the wall clock before this step to the wall clock after it."""
        is_affected = self.outage_start is None or instant > self.outage_start
        return instant + self.offset if is_affected else instant

    def shift_optional(self, instant: Instant | None) -> Instant | None:
        return None if instant is None else self.shift_instant(instant)


def extract_steps(records: Iterable[Record]) -> list[ClockStep]:
    return [
        ClockStep.from_event(record.position, record.event)
        for record in records
        if isinstance(record.event, event_types.ClockStepped)
    ]


def get_later_steps(steps: Sequence[ClockStep], position: int) -> Sequence[ClockStep]:
    return steps[bisect_right(steps, position, key=attrgetter("position")) :]


def get_offset(steps: Sequence[ClockStep], position: int) -> int:
    """Return the correction, in microseconds, for the timestamp of the event at `position`."""
    return sum(step.offset for step in get_later_steps(steps, position) if step.since <= position)


def correct_record(steps: Sequence[ClockStep], record: Record) -> Record:
    """Return `record` with its timestamp, and any deadline in its event, corrected."""
    if not steps or not (offset := get_offset(steps, record.position)):
        return record
    event = record.event
    for name in DEADLINE_FIELDS:
        deadline = getattr(event, name, None)
        if deadline is not None and not getattr(event, "is_expiry_absolute", False):
            event = replace(event, **{name: deadline + offset})
    return Record(
        record.position, record.at + offset, record.cause, event, record.idempotency_record
    )
