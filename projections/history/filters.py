"""The filter of a history query."""

from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from ...events.public_events import EVENT_TYPES
from ...events.units import SECOND

MAX_REPORT_DELAY = 5 * SECOND


class HistoryFilter(Struct, frozen=True, kw_only=True):
    """An event matches if it satisfies every field that is set."""

    # Glob patterns such as `container.*`, of which the event's type must match one.
    types: tuple[str, ...] = ()
    application: str | None = None
    container: str | None = None
    node: str | None = None
    # The queue at the time of the event, or an ancestor. A move matches both of its queues.
    queue: str | None = None
    # The owner of the application or token; for other events, the requesting user.
    user: str | None = None
    # The preemptor's container id, for actual and observed preemptions.
    by: str | None = None
    # An exclusive upper bound on the position.
    until: int | None = None
    # Matches end events by final state, application outcome or release reason.
    state: str | None = None
    # `name` and `tags` match the end events of applications.
    name: str | None = None
    tags: dict[str, str] = {}
    # Selects the end events of applications or of containers, and their corrections.
    finished: Literal["applications", "containers"] | None = None
    # Selects the events that report an end more than `MAX_REPORT_DELAY` after it happened.
    is_late: bool = False

    @property
    def is_selective(self) -> bool:
        """Whether any field other than `until` is set, so that the query needs the index."""
        return self != HistoryFilter(until=self.until)


def find_matching_types(pattern: str) -> list[str]:
    return [name for name in EVENT_TYPES if fnmatchcase(name, pattern)]
