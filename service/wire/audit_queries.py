"""Query parameters of the audit routes."""

from typing import Annotated, Literal

from msgspec import Meta

from ...events.queue_config import DEFAULT_PARTITION
from .queries import EventFilter, PageQuery, Position, Query
from .requests import Id, Name

# A log position, a date or time, or a duration before now.
PointInTimeText = Name
StatePart = Literal["digest", "nodes", "queues", "applications", "containers", "cluster", "config"]
ExportKind = Literal["events", "applications", "containers"]
ExportFormat = Literal["jsonl", "csv"]


class PointInTimeQuery(Query):
    at: PointInTimeText | None = None


class ExplainQuery(PointInTimeQuery):
    # Also replay the state at each step of the explanation, to compute its details.
    detail: bool = False
    # The number of attempts to skip.
    offset: Position = 0


class StateFilter(PointInTimeQuery):
    # By default, all but `cluster` and `config`.
    parts: tuple[StatePart, ...] = ()
    # This queue and its descendants.
    queue: Name | None = None
    user: Name | None = None
    node: Id | None = None
    application: Id | None = None
    state: Name | None = None
    # A case-insensitive substring of an application's id or name.
    search: Name | None = None


class StateQuery(StateFilter):
    # Both apply to each list. A past state is immutable, so an offset is a stable cursor.
    limit: Position | None = None
    offset: Position = 0


class DiffQuery(StateFilter):
    # The point in time that `at` is compared with. The default is the empty cluster.
    base: PointInTimeText = "0"
    limit: Position | None = None


class PeriodQuery(Query):
    since: PointInTimeText | None = None
    until: PointInTimeText | None = None
    queue: Name | None = None
    user: Name | None = None


class StarvationQuery(PeriodQuery):
    partition: Name = DEFAULT_PARTITION


class TimelineQuery(PeriodQuery):
    buckets: Annotated[int, Meta(ge=1, le=2000)] = 120


class HistoryPageQuery(PageQuery):
    since: PointInTimeText | None = None
    until: PointInTimeText | None = None


class GpuAllocationQuery(HistoryPageQuery):
    at: PointInTimeText | None = None


class UsageQuery(HistoryPageQuery):
    # Any of user, group, queue, application, partition, node, tag:K and label:K.
    by: tuple[Name, ...] = ()
    period: Literal["total", "day", "month"] = "total"
    # The time zone of the periods, and of a `since` or `until` that has none.
    timezone: Name = "UTC"
    queue: Name | None = None
    user: Name | None = None
    application: Id | None = None
    # CSV is not paginated.
    format: Literal["json", "csv"] = "json"


class FinishedQuery(HistoryPageQuery):
    """`since` and `until` bound the end time."""

    queue: Name | None = None
    user: Name | None = None
    application: Id | None = None
    # A case-insensitive substring of an id or name.
    search: Name | None = None


ApplicationOutcome = Literal["succeeded", "failed", "cancelled"]
ContainerOutcome = Literal[
    "released", "preempted", "lost", "completed", "failed", "cancelled", "expired"
]


class FinishedApplicationQuery(FinishedQuery):
    state: ApplicationOutcome | None = None
    name: Name | None = None
    # NAME=VALUE, comma separated or repeated.
    tag: tuple[Name, ...] = ()


class FinishedContainerQuery(FinishedQuery):
    # A final state, or the reason for a release.
    state: ContainerOutcome | None = None
    node: Id | None = None


class ExportQuery(EventFilter):
    """The filters of the list that is exported."""

    format: ExportFormat = "jsonl"
    after: Position | None = None
    state: Name | None = None
    name: Name | None = None
    tag: tuple[Name, ...] = ()
    search: Name | None = None
