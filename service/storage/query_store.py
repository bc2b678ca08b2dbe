"""Read-only queries on a log and its history, shared by the HTTP API and offline commands."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ...events import event_types
from ...events.clock_steps import correct_record, get_later_steps, get_offset
from ...events.log import StoreError
from ...events.log_reader import read_records, slice_record
from ...events.public_events import PublicEvent, build_public_events, is_private
from ...events.records import CorruptLogError, Record
from ...events.units import Instant
from ...projections.history import pending_reasons as waiting
from ...projections.history.codec import encode
from ...projections.history.event_blocks import BlockEntry, Summary
from ...projections.history.filters import HistoryFilter
from ...projections.history.finished_search import ALL_TIME, EndPeriod, FinishedSearch
from ...projections.history.interval_columns import UsageIntervals, correct_intervals
from ...projections.history.inverted_index import build_key_groups
from ...projections.history.snapshots import load_state, load_usage_recorder
from ...projections.history.usage_intervals import UsageRecorder
from ...projections.reducers.clock import correct_past_state
from ...projections.reducers.dispatch import apply_record
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Application
from ...projections.summaries import ApplicationSummary, ContainerSummary
from .corruption import read_checked_revision
from .history_access import HistoryAccess
from .location import Location
from .protocol import Finished
from .query_worker_pool import QueryWorkerPool
from .schema_version import select_history

T = TypeVar("T")


MATCH_ALL = HistoryFilter()

_MAX_INT64 = 2**63 - 1
_EVENTS_PER_SLICE = 1000
# A batch event repeats its request for each container, so pages are also limited in bytes.
_PAGE_BYTES = 16 * 2**20
# The `finished` map of a past state retains the work that ended within this many events.
_FINISHED_RETENTION_EVENTS = 10_000
_MAX_TAIL_CHUNKS = 100


class QueryPage(Struct, Generic[T]):
    """One page of query results."""

    items: list[T]
    # The cursor of the next page, or None if this page is the last.
    next: int | None
    # The log's head position when the query ran.
    position: int


class _UsageTail(Struct):
    """The usage intervals since the last snapshot, cached so that the next query extends them."""

    start: int
    recorder: UsageRecorder
    # Ended intervals, each with the position at which they were taken from `recorder`.
    chunks: list[tuple[int, UsageIntervals]] = []

    def can_extend_to(self, head: int, stored_position: int) -> bool:
        is_short = len(self.chunks) < _MAX_TAIL_CHUNKS
        return is_short and self.start == stored_position and self.recorder.cluster.position <= head


class QueryStore(HistoryAccess):
    """One method per query. All returned times are corrected for the log's clock steps."""

    _tail: _UsageTail | None = None

    async def query_events(
        self,
        event_filter: HistoryFilter = MATCH_ALL,
        after: int = 0,
        limit: int = 1000,
        viewer: str | None = None,
    ) -> QueryPage[PublicEvent]:
        """Return a page of public events after position `after`.

        Launch commands are included only for the applications of `viewer`, or for all if it is
        None.
        """
        page = _truncate_page(await self.query_records(event_filter, after, limit))
        return QueryPage(await self.to_public_events(page.items, viewer), page.next, page.position)

    async def query_records(
        self, event_filter: HistoryFilter = MATCH_ALL, after: int = 0, limit: int = 1000
    ) -> QueryPage[Record]:
        """Return the records of up to `limit` events. Only a selective filter needs history."""

        def get_position_range(head: int) -> range:
            return range(max(after, 0) + 1, min(head + 1, _get_until(event_filter)))

        async def run_query(head: int) -> QueryPage[Record]:
            history = self.history
            if event_filter.container is not None:
                matches = await waiting.find_container_entries(
                    history, event_filter, get_position_range(head)
                )
            else:
                positions = await history.find_positions(
                    build_key_groups(event_filter, None), get_position_range(head), limit + 1
                )
                matches = list(zip(positions, await history.read_entries(positions), strict=True))
            next_position = matches[limit - 1][0] if len(matches) > limit else None
            return QueryPage(
                await self.correct_records(_merge_adjacent_entries(matches[:limit])),
                next_position,
                head,
            )

        if event_filter.is_selective:
            return await self.query_history(run_query, event_filter.until)
        head = (await self.read_head()).position
        page = get_position_range(head)[:limit]
        records = (
            [r async for r in read_records(self.log, page.start - 1, page.stop)] if page else []
        )
        next_position = page[-1] if len(get_position_range(head)) > limit else None
        return QueryPage(await self.correct_records(records), next_position, head)

    async def correct_records(self, records: list[Record]) -> list[Record]:
        """Return `records`, as they are stored, with their times corrected for clock steps."""
        steps = await self.load_clock_steps()
        return [correct_record(steps, record) for record in records] if steps else records

    async def find_tail_position(self, event_filter: HistoryFilter, count: int) -> int:
        """Return a position that is followed by only the last `count` matching events."""

        async def run_query(head: int) -> int:
            position_range = range(min(head, _get_until(event_filter) - 1), 0, -1)
            if event_filter.container is not None:
                matches = [
                    p
                    for p, _ in await waiting.find_container_entries(
                        self.history, event_filter, position_range
                    )
                ]
            else:
                matches = await self.history.find_positions(
                    build_key_groups(event_filter, None), position_range, count
                )
            return matches[count - 1] - 1 if len(matches) >= count else 0

        if event_filter.is_selective:
            return await self.query_history(run_query, event_filter.until)
        return max(0, min((await self.read_head()).position, _get_until(event_filter) - 1) - count)

    async def to_public_events(
        self, records: Iterable[Record], viewer: str | None
    ) -> list[PublicEvent]:
        """Convert `records`, omitting the launch commands that `viewer` may not see."""
        records = list(records)
        with_launch = {
            record.event.application
            for record in records
            if isinstance(record.event, event_types.BatchEvent) and is_private(record)
        }
        visible = (
            with_launch
            if viewer is None
            else await self._select_owned_applications(with_launch, viewer)
        )
        events: list[PublicEvent] = []
        yielded_at = 0
        for record in records:
            events += build_public_events(
                record, getattr(record.event, "application", None) in visible
            )
            if len(events) - yielded_at > _EVENTS_PER_SLICE:
                yielded_at = len(events)
                await asyncio.sleep(0)
        return events

    async def _select_owned_applications(self, applications: set[str], user: str) -> set[str]:
        """Return the ids in `applications` that `user` owns."""
        if not (user and applications):
            return set()
        owners: dict[str, str] = {}
        if live := self.live_cluster:
            for id in applications:
                application = live.applications.get(id) or live.finished.get(id)
                if isinstance(application, Application):
                    owners[id] = application.spec.user
        for id, summary in (await self.find_finished([*applications - owners.keys()])).items():
            if isinstance(summary, ApplicationSummary):
                owners[id] = summary.spec.user
        for id in applications - owners.keys():
            submitted = HistoryFilter(types=("application.submitted",), application=id, user=user)
            if (await self.query_records(submitted)).items:
                owners[id] = user
        return {id for id, owner in owners.items() if owner == user}

    async def find_position_at(self, at: Instant) -> int:
        """Return the last position at or before the time `at`, or 0."""

        async def run_query(head: int) -> int:
            steps = await self.load_clock_steps()
            return await self.history.find_position_at(
                max(-_MAX_INT64, min(at, _MAX_INT64)), head, steps
            )

        return await self.query_history(run_query)

    async def find_finished(self, ids: Sequence[str]) -> dict[str, Finished]:
        """Return the summaries of the finished applications and containers among `ids`."""
        ids = [id for id in ids if "/" not in id]

        async def run_query(_: int) -> dict[str, Finished]:
            return (await self.history.find_finished(ids, await self.load_clock_steps()))[0]

        return await self.query_history(run_query) if ids else {}

    async def query_finished_applications(
        self,
        event_filter: HistoryFilter = MATCH_ALL,
        before: int | None = None,
        limit: int = 1000,
        period: EndPeriod = ALL_TIME,
    ) -> QueryPage[ApplicationSummary]:
        """Return a page of summaries, newest first. `before` is the previous page's `next`."""
        return await self._query_finished(
            replace(event_filter, finished="applications"), before, limit, period
        )

    async def query_finished_containers(
        self,
        event_filter: HistoryFilter = MATCH_ALL,
        before: int | None = None,
        limit: int = 1000,
        period: EndPeriod = ALL_TIME,
    ) -> QueryPage[ContainerSummary]:
        return await self._query_finished(
            replace(event_filter, finished="containers"), before, limit, period
        )

    async def _query_finished(
        self, event_filter: HistoryFilter, before: int | None, limit: int, period: EndPeriod
    ) -> QueryPage[Any]:
        async def run_query(head: int) -> QueryPage[Summary]:
            steps = await self.load_clock_steps()
            end = min(head + 1, _get_until(event_filter), _MAX_INT64 if before is None else before)
            finished_search = FinishedSearch(self.history, head, steps, event_filter, period)
            return QueryPage(*await finished_search.find_page(end, limit, _PAGE_BYTES), head)

        return await self.query_history(run_query)

    async def find_reason_changes(
        self, container: str, until: int | None = None
    ) -> list[waiting.ReasonChange]:
        """Return each change of the pending reason of `container` before position `until`."""
        end = _get_until(HistoryFilter(until=until))
        reasons = await self.query_history(
            lambda head: waiting.find_reason_changes(self.history, container, min(head + 1, end))
        )
        steps = await self.load_clock_steps()
        return [
            replace(change, at=change.at + get_offset(steps, change.position)) for change in reasons
        ]

    async def load_state_at(self, position: int | None = None) -> Cluster:
        """Return the state after `position`, or at the head. It is slow: use `query_in_worker`."""

        async def replay_state(head: int) -> Cluster:
            last = head if position is None else min(position, head)
            cluster, _ = await load_state(self.log, self.history.database, last)
            await self._replay_records(cluster, lambda record: apply_record(cluster, record), last)
            later_steps = get_later_steps(await self.load_clock_steps(), last)
            correct_past_state(cluster, [step for step in later_steps if step.position <= head])
            cluster.resolve_quotas()
            return cluster

        return await self.query_history(replay_state)

    async def read_intervals(
        self, since: Instant = 0, until: Instant = _MAX_INT64, now: Instant | None = None
    ) -> AsyncIterator[UsageIntervals]:
        """Yield a superset of the intervals that overlap the period. The caller must clip them.

        Running containers are counted up to `now`, by default the time of the last event.
        """
        head = (await self.read_head()).position
        await self.wait_for_history(head)
        steps = await self.load_clock_steps()
        tail, self._tail = self._tail, None
        if not (
            tail and tail.can_extend_to(head, await self.history.find_last_intervals_position(head))
        ):
            recorder, _ = await load_usage_recorder(self.log, self.history.database, head)
            tail = _UsageTail(recorder.cluster.position, recorder)
        async for stored in self.history.read_intervals(tail.start, since, until, steps):
            yield stored
        recorder = tail.recorder
        await self._replay_records(recorder.cluster, recorder.apply, head)
        if (ended := recorder.take_intervals()).shapes:
            tail.chunks.append((head, ended))
        recorder.record_running(max(now or 0, recorder.cluster.last_event_at))
        for position, intervals in (*tail.chunks, (head, recorder.take_intervals())):
            yield correct_intervals(intervals, get_later_steps(steps, position))
        self._tail = tail

    async def _replay_records(
        self, cluster: Cluster, apply_record: Callable[[Record], None], last: int
    ) -> None:
        async for record in read_records(self.log, cluster.position, last + 1):
            # A retry refers to the attempt that it replaces, which ended at the same instant.
            if record.at != cluster.last_event_at:
                cluster.prune_finished(cluster.position - _FINISHED_RETENTION_EVENTS)
            apply_record(record)


def _get_until(event_filter: HistoryFilter) -> int:
    return _MAX_INT64 if event_filter.until is None else event_filter.until


def _truncate_page(page: QueryPage[Record]) -> QueryPage[Record]:
    """Return `page`, truncated to about `_PAGE_BYTES` of events but to at least one."""
    remaining_bytes = _PAGE_BYTES
    for index, record in enumerate(page.items):
        first, last = record.position, record.last_position
        event_bytes = len(
            encode((record if first == last else slice_record(record, first, first)).event)
        )
        if (remaining_bytes := remaining_bytes - event_bytes * (last - first + 1)) < 0:
            end = max(first, last + remaining_bytes // event_bytes)
            return QueryPage(
                [*page.items[:index], slice_record(record, first, end)], end, page.position
            )
    return page


def _merge_adjacent_entries(matches: list[tuple[int, BlockEntry]]) -> list[Record]:
    """Return the records for `matches`, merging adjacent positions of one batch event."""
    batches: list[tuple[BlockEntry, int, int]] = []
    for position, entry in matches:
        if batches and batches[-1][0] is entry and batches[-1][2] == position - 1:
            batches[-1] = (entry, batches[-1][1], position)
        else:
            batches.append((entry, position, position))
    return [slice_record(entry.record, first, last) for entry, first, last in batches]


@asynccontextmanager
async def open_store(
    data: Path | None,
    database: str | None = None,
    *,
    use_workers: bool = False,
    allow_corruption: bool = False,
) -> AsyncIterator[QueryStore]:
    """Open a log for queries, which is safe while a service is running.

    `use_workers` adds a worker pool for `query_in_worker`. `allow_corruption` opens a corrupt log
    instead of raising.
    """
    async with select_history(Location.from_options(data, database)) as location:
        store = QueryStore(location, worker_pool=QueryWorkerPool(location) if use_workers else None)
        try:
            with suppress(*([CorruptLogError] if allow_corruption else [])):
                if await read_checked_revision(store.log, location) is None:
                    raise StoreError(f"there is no log in {location}")
            yield store
        finally:
            await store.close()
