"""Query parameters. As in a request body, an unknown one is rejected."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...events.queue_config import DEFAULT_PARTITION
from .errors import InvalidError
from .requests import Id, Name

MAX_PAGE_SIZE = 10_000

PageSize = Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)]
Position = Annotated[int, Meta(ge=0, le=2**62)]


class Query(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class DryRunQuery(Query):
    dry_run: bool = False


class PageQuery(Query):
    limit: PageSize = 1000
    # The `next` of the previous page.
    cursor: Name | None = None


class ClusterQuery(Query):
    # The partition whose resources to total; all by default. Counts always cover the whole cluster.
    partition: Name | None = None


class PartitionQuery(Query):
    partition: Name = DEFAULT_PARTITION


class QueueQuery(PageQuery):
    partition: Name = DEFAULT_PARTITION


class NodeQuery(PageQuery):
    partition: Name | None = None
    state: Literal["active", "draining", "lost"] | None = None
    connected: bool | None = None


class WorkloadQuery(PageQuery):
    partition: Name | None = None
    # This queue and its descendants.
    queue: Name | None = None
    user: Name | None = None


class ApplicationQuery(WorkloadQuery):
    state: Literal["pending", "running"] | None = None
    # A case-insensitive substring of an id or name.
    search: Name | None = None


class ContainerQuery(WorkloadQuery):
    application: Id | None = None
    node: Id | None = None
    state: (
        Literal["pending", "reserved", "allocated", "running", "preempting", "stopping"] | None
    ) = None


class EventFilter(Query):
    # Comma separated or repeated. `container.*` matches every type with that prefix.
    type: tuple[Name, ...] = ()
    application: Id | None = None
    container: Id | None = None
    node: Id | None = None
    queue: Name | None = None
    user: Name | None = None
    # A log position, a time, or a duration before now.
    since: Name | None = None
    until: Name | None = None


class StreamQuery(EventFilter):
    # An event id from the stream, or a log position.
    after: Name = "0"
    # The stream ends after this many events.
    limit: Annotated[int, Meta(ge=1)] | None = None


class EventQuery(EventFilter):
    after: Position = 0
    # Start this many matching events before the end.
    last: PageSize | None = None
    limit: PageSize = 1000
    cursor: Name | None = None


def parse_cursor(cursor: str | None) -> int:
    """Return the sequence number that `cursor` encodes, or 0 for the first page."""
    if cursor is None:
        return 0
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise InvalidError("cursor: expected the `next` of a previous page of this list")
    return int(cursor)
