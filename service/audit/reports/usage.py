"""Resource-seconds grouped by dimensions and periods. Sums use integers, so they are exact."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta, tzinfo
from itertools import count
from typing import Any

import numpy as np

from ....events.units import (
    MILLI,
    SECOND,
    Instant,
    format_rfc3339,
    to_datetime,
    to_instant,
    to_milli,
)
from ....projections.history.interval_columns import NO_WAIT, PREEMPTED, UNALLOCATED, UsageIntervals
from ...storage.query_store import QueryStore
from ...wire.audit_queries import UsageQuery
from ...wire.audit_responses import UsageReport, UsageRow, WaitPercentiles
from ...wire.errors import InvalidError
from ...wire.exports import format_usage_csv
from ...wire.queries import parse_cursor
from ...wire.time_parsing import parse_timezone
from ..query_context import QueryContext, TimeRange, resolve_time_range
from .array_ops import (
    Column,
    build_filter_mask,
    get_column,
    group_rows,
    map_dimension,
    sum_by_group,
)

_BUILT_IN_DIMENSIONS = ("user", "group", "queue", "application", "partition", "node")
# An interval is split into one segment for each period. This bounds the segments in memory.
_MAX_SEGMENTS_PER_BATCH = 2_000_000
_PERCENTILES = (50, 90, 99, 100)
_PER_UNIT_SECOND = MILLI * SECOND

_Seconds = dict[str, int | float]


async def build_usage_report(
    store: QueryStore, context: QueryContext, query: UsageQuery
) -> tuple[UsageReport | str, int]:
    by, timezone = _parse_dimensions(query.by), parse_timezone(query.timezone, "timezone")
    head = (await store.read_head()).position
    time_range = await resolve_time_range(store, query.since, query.until, context, timezone)
    edges, labels = _split_periods(time_range, query.period, timezone)
    accumulator = _UsageAccumulator(query, by, edges)
    async for intervals in store.read_intervals(time_range.since, time_range.until, time_range.now):
        accumulator.add(intervals)
    report = _UsageTable(accumulator, labels)
    if query.format == "csv":
        return format_usage_csv(
            by, query.period != "total", [*map(report.build_row, report.row_order)]
        ), head
    start = parse_cursor(query.cursor)
    end = start + query.limit
    reply = UsageReport(
        format_rfc3339(time_range.since),
        format_rfc3339(time_range.until),
        query.timezone,
        [*map(report.build_row, report.row_order[start:end])],
        str(end) if end < len(report.row_order) else None,
        report.build_total(),
    )
    return reply, head


def _parse_dimensions(requested: Iterable[str]) -> list[str]:
    names = [*dict.fromkeys(name.strip() for name in requested)]
    for name in names:
        kind, _, key = name.partition(":")
        if name not in _BUILT_IN_DIMENSIONS and not (kind in ("tag", "label") and key):
            raise InvalidError(
                f"by: {name[:80]!r} is not {', '.join(_BUILT_IN_DIMENSIONS)}, tag:K or label:K"
            )
    if len(names) > 16:
        raise InvalidError("by: the limit is 16 names")
    return names


def _split_periods(
    time_range: TimeRange, unit: str, timezone: tzinfo
) -> tuple[list[Instant], list[str | None]]:
    """Return the period boundaries, which are local midnights, and each period's label."""
    if unit == "total":
        return [time_range.since, time_range.until], [None]
    edges: list[Instant] = [time_range.since]
    labels: list[str | None] = []
    day: date = to_datetime(time_range.since).astimezone(timezone).date()
    while not labels or edges[-1] < time_range.until:
        labels.append(day.isoformat()[: 10 if unit == "day" else 7])
        if unit == "day":
            day += timedelta(days=1)
        else:
            day = (day.replace(day=1) + timedelta(days=31)).replace(day=1)
        edges.append(
            max(
                edges[-1],
                min(time_range.until, to_instant(datetime.combine(day, time(), timezone))),
            )
        )
    return edges, labels


def _create_code_table() -> defaultdict[Any, int]:
    """Return a dict that assigns consecutive integer codes to keys on first access."""
    return defaultdict(count().__next__)


class _UsageAccumulator:
    """Reduces chunks of usage intervals to microseconds by row, requirement and preempted flag."""

    def __init__(self, query: UsageQuery, by: list[str], edges: list[Instant]) -> None:
        self._query = query
        self._edges = np.array(edges, np.int64)
        # Values are dictionary-encoded in order of first occurrence. A row key is a period index
        # followed by one code for each dimension.
        self.values = {name: _create_code_table() for name in by}
        self.rows, self.requirements = _create_code_table(), _create_code_table()
        # Chunks of four columns: row, requirement, preempted flag and microseconds.
        self.cells: list[list[Column]] = []
        # Chunks of two columns: row and wait time in microseconds.
        self.waits: list[list[Column]] = []

    def add(self, intervals: UsageIntervals) -> None:
        query, edges = self._query, self._edges
        start, end = get_column(intervals, "start"), get_column(intervals, "end")
        mask = (start < edges[-1]) & ((end > edges[0]) | (start >= edges[0]))
        mask &= get_column(intervals, "fate") != UNALLOCATED
        if not mask.any():
            return
        indexes = np.flatnonzero(
            mask & build_filter_mask(intervals, query.queue, query.user, query.application)
        )
        keys = [self._encode_dimension(intervals, name) for name in self.values]
        batch_size = max(1, _MAX_SEGMENTS_PER_BATCH // len(edges))
        for first in range(0, len(indexes), batch_size):
            self._add_segments(intervals, keys, indexes[first : first + batch_size])

    def _encode_dimension(self, intervals: UsageIntervals, name: str) -> Column:
        codes = self.values[name]
        if name == "group":
            # Only the user's first group is charged, so that the rows sum to the total.
            return map_dimension(
                intervals, "groups", lambda groups: codes[groups[0] if groups else None]
            )
        return map_dimension(intervals, name, codes.__getitem__)

    def _add_segments(self, intervals: UsageIntervals, keys: list[Column], indexes: Column) -> None:
        """Split the intervals at `indexes` at period boundaries, and sum their durations."""
        edges = self._edges
        start, end = get_column(intervals, "start"), get_column(intervals, "end")
        inner_edges = edges[1:-1]
        periods = inner_edges.searchsorted(start[indexes], "right")
        extra_counts = np.maximum(inner_edges.searchsorted(end[indexes], "left") - periods, 0)
        if extra_counts.any():
            indexes, periods = (
                np.repeat(indexes, extra_counts + 1),
                np.repeat(periods, extra_counts + 1),
            )
            periods += np.arange(len(indexes)) - np.repeat(
                np.cumsum(extra_counts + 1) - extra_counts - 1, extra_counts + 1
            )
        start, period_start = start[indexes], edges[periods]
        durations = np.minimum(end[indexes], edges[periods + 1]) - np.maximum(start, period_start)
        distinct, groups = group_rows([periods, *(key[indexes] for key in keys)])
        row_keys = zip(*(item.tolist() for item in distinct), strict=True)
        rows = np.fromiter(map(self.rows.__getitem__, row_keys), np.int64)
        requirements = np.array(
            [self.requirements[tuple(requirement.items())] for requirement in intervals.shapes],
            np.int64,
        )
        preempted = (get_column(intervals, "fate")[indexes] == PREEMPTED).astype(np.int64)
        (row, requirement, is_preempted), sums = sum_by_group(
            [groups, get_column(intervals, "shape")[indexes], preempted], durations
        )
        self.cells.append([rows[row], requirements[requirement], is_preempted, sums])
        wait = get_column(intervals, "wait")[indexes]
        is_first_segment = (wait != NO_WAIT) & (start >= period_start)
        self.waits.append([rows[groups[is_first_segment]], wait[is_first_segment]])


class _UsageTable:
    """The sorted totals, from which response rows are built on demand."""

    def __init__(self, accumulator: _UsageAccumulator, labels: list[str | None]) -> None:
        self._labels = labels
        self._names = [*accumulator.values]
        self._requirements = [
            [(name, to_milli(n)) for name, n in requirement]
            for requirement in accumulator.requirements
        ]
        values = [[*numbers] for numbers in accumulator.values.values()]
        self._keys = [
            (row[0], *(known[code] for known, code in zip(values, row[1:], strict=True)))
            for row in accumulator.rows
        ]
        # Sorted by period and then by key, with None last.
        self.row_order = sorted(
            range(len(self._keys)), key=lambda row: [(v is None, v) for v in self._keys[row]]
        )
        *cells, durations = _concatenate_chunks(accumulator.cells, 4)
        if len(durations):
            cells, durations = sum_by_group(cells, durations)
        self._cells = [*cells[1:], durations]
        self._cell_offsets = _compute_row_offsets(cells[0], len(self._keys))
        waits, self._all_waits = _concatenate_chunks(accumulator.waits, 2)
        self._wait_offsets = _compute_row_offsets(waits, len(self._keys))
        # Sorting integers is much faster than sorting by key, so the row goes in the high bits.
        self._wait_bits = 63 - len(self._keys).bit_length()
        self._dropped_bits = max(
            0, int(self._all_waits.max(initial=0)).bit_length() - self._wait_bits
        )
        waits <<= self._wait_bits
        waits |= self._all_waits >> self._dropped_bits
        waits.sort()
        self._waits = waits

    def build_row(self, row: int) -> UsageRow:
        period, *values = self._keys[row]
        cells = slice(*self._cell_offsets[row : row + 2])
        waits = self._waits[slice(*self._wait_offsets[row : row + 2])]
        waits = (waits - (row << self._wait_bits)) << self._dropped_bits
        key = dict(zip(self._names, values, strict=True))
        seconds = self._sum_seconds(*(item[cells] for item in self._cells))
        return UsageRow(
            key, self._labels[period], *seconds, len(waits), _compute_percentiles(waits)
        )

    def build_total(self) -> UsageRow:
        requirements, preempted_flags, durations = self._cells
        if len(durations):
            (requirements, preempted_flags), durations = sum_by_group(
                [requirements, preempted_flags], durations
            )
        waits, seconds = (
            self._all_waits,
            self._sum_seconds(requirements, preempted_flags, durations),
        )
        waits.sort()
        return UsageRow({}, None, *seconds, len(waits), _compute_percentiles(waits))

    def _sum_seconds(
        self, requirements: Column, preempted_flags: Column, durations: Column
    ) -> tuple[_Seconds, _Seconds]:
        """Return the resource-seconds of all the cells, and of the preempted ones."""
        total, preempted = Counter(), Counter()
        for requirement, is_preempted, microseconds in zip(
            requirements.tolist(), preempted_flags.tolist(), durations.tolist(), strict=True
        ):
            for name, thousandths in self._requirements[requirement]:
                total[name] += thousandths * microseconds
                preempted[name] += thousandths * microseconds * is_preempted
        return _to_resource_seconds(total), _to_resource_seconds(preempted)


def _concatenate_chunks(chunks: list[list[Column]], width: int) -> list[Column]:
    empty = np.zeros(0, np.int64)
    return [np.concatenate([empty, *(chunk[i] for chunk in chunks)]) for i in range(width)]


def _compute_row_offsets(rows: Column, count: int) -> list[int]:
    """Return the start offset of each row in sorted `rows`, followed by the end offset."""
    return [0, *np.cumsum(np.bincount(rows, minlength=count)).tolist()]


def _to_resource_seconds(sums: Counter[str]) -> _Seconds:
    return {
        name: total / _PER_UNIT_SECOND if total % _PER_UNIT_SECOND else total // _PER_UNIT_SECOND
        for name, total in sorted(sums.items())
        if total
    }


def _compute_percentiles(waits: Column) -> WaitPercentiles | None:
    """Return the nearest-rank percentiles of the sorted `waits`, or None if it is empty."""
    if not len(waits):
        return None
    return WaitPercentiles(
        *(int(waits[-(-len(waits) * p // 100) - 1]) / SECOND for p in _PERCENTILES)
    )
