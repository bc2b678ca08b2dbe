"""Capacity, allocation and backlog over time, as the mean of each time bucket."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ....events import event_types
from ....events.units import SECOND, Resources, format_rfc3339
from ....projections.history.filters import HistoryFilter
from ....projections.history.interval_columns import NO_WAIT, PREEMPTED, UsageIntervals
from ...storage.query_store import QueryStore
from ...wire.audit_queries import TimelineQuery
from ...wire.audit_responses import ResourceTimeline, TimelineAnnotation
from ..query_context import QueryContext, iter_matching_records, resolve_time_range
from .array_ops import Column, build_filter_mask, get_column

_NODE_EVENTS = ("node.registered", "node.lost", "node.removed")
_MARKER_EVENTS = ("service.started", "config.changed")


class _BucketGrid:
    """Divides a time range into buckets of equal width."""

    def __init__(self, since: int, until: int, buckets: int) -> None:
        self.since, self.until = since, max(until, since + 1)
        self.count = min(buckets, self.until - since)
        self.width = (self.until - since) / self.count

    def to_bucket_offsets(self, times: Column) -> NDArray[np.float64]:
        """Return `times` in bucket widths from `since`, clamped to the range."""
        return np.clip((times - self.since) / self.width, 0, self.count)


class _StepSeries:
    """A step function for each resource, reduced to its mean in each bucket."""

    def __init__(self, grid: _BucketGrid) -> None:
        self._grid = grid
        # For each resource, the difference between each bucket's mean and the previous one.
        self._deltas = defaultdict[str, NDArray[np.float64]](lambda: np.zeros(grid.count + 2))

    def add_steps(
        self, times: Column, requirements: Sequence[Resources], indexes: Column, sign: int
    ) -> None:
        """Add `sign * requirements[indexes[i]]` from `times[i]` on, for each i."""
        fraction, bucket = np.modf(self._grid.to_bucket_offsets(times))
        bucket, size = bucket.astype(np.int64), self._grid.count + 2
        for name in {name for requirement in requirements for name in requirement}:
            amounts = np.array(
                [sign * float(requirement.get(name, 0)) for requirement in requirements]
            )[indexes]
            self._deltas[name] += np.bincount(bucket, amounts * (1 - fraction), size)
            self._deltas[name] += np.bincount(bucket + 1, amounts * fraction, size)

    def compute_means(self, names: list[str]) -> dict[str, list[float]]:
        return {
            name: _round_means(np.cumsum(self._deltas[name][:-2]), self._compute_tolerance(name))
            for name in names
        }

    def _compute_tolerance(self, name: str) -> float:
        """Return the floating-point error below which a mean of resource `name` counts as zero."""
        return float(np.abs(self._deltas[name]).max()) * 1e-10

    @property
    def names(self) -> list[str]:
        return [*self._deltas]


def _round_means(means: NDArray[np.float64], tolerance: float) -> list[float]:
    return np.where(means > tolerance, means.round(4), 0.0).tolist()


async def build_timeline(
    store: QueryStore, context: QueryContext, query: TimelineQuery
) -> tuple[ResourceTimeline, int]:
    head = (await store.read_head()).position
    time_range = await resolve_time_range(store, query.since, query.until, context)
    grid = _BucketGrid(time_range.since, time_range.until, query.buckets)
    allocated, pending = _StepSeries(grid), _StepSeries(grid)
    preemptions: list[Column] = []
    # A container that was allocated after the range may have been pending within it.
    async for intervals in store.read_intervals(time_range.since, now=time_range.now + 1):
        if intervals.shapes:
            preemptions.append(_add_intervals(intervals, query, grid, allocated, pending))
    end = await store.find_position_at(grid.until - 1) + 1
    capacity = await _read_capacity(store, grid, end)
    names = sorted({*capacity.names, *allocated.names, *pending.names})
    markers = await _read_markers(store, grid, end) + _build_preemption_markers(grid, preemptions)
    reply = ResourceTimeline(
        format_rfc3339(grid.since),
        format_rfc3339(grid.until),
        grid.width / SECOND,
        [format_rfc3339(grid.since + round(bucket * grid.width)) for bucket in range(grid.count)],
        capacity.compute_means(names),
        allocated.compute_means(names),
        pending.compute_means(names),
        sorted(markers, key=lambda marker: marker.at),
    )
    return reply, head


def _add_intervals(
    intervals: UsageIntervals,
    query: TimelineQuery,
    grid: _BucketGrid,
    allocated: _StepSeries,
    pending: _StepSeries,
) -> Column:
    """Add a chunk of `intervals` to both series, and return its preemption times."""
    start, end, wait, requirement = (
        get_column(intervals, name) for name in ("start", "end", "wait", "shape")
    )
    mask = build_filter_mask(intervals, query.queue, query.user)
    allocated_at = start - np.maximum(get_column(intervals, "latency"), 0)
    series_bounds = ((allocated, start, end), (pending, allocated_at - wait, allocated_at))
    for series, starts, ends in series_bounds:
        within = mask & (starts < ends) & (starts < grid.until) & (ends > grid.since)
        series.add_steps(starts[within], intervals.shapes, requirement[within], 1)
        series.add_steps(ends[within], intervals.shapes, requirement[within], -1)
    is_last = np.append(wait[1:] != NO_WAIT, True)
    preempted = mask & is_last & (get_column(intervals, "fate") == PREEMPTED)
    return end[preempted & (end >= grid.since) & (end < grid.until)]


async def _read_capacity(store: QueryStore, grid: _BucketGrid, end: int) -> _StepSeries:
    capacities: dict[str, Resources] = {}
    steps: dict[int, list[tuple[int, Resources]]] = {1: [], -1: []}
    async for record in iter_matching_records(store, HistoryFilter(types=_NODE_EVENTS, until=end)):
        event = record.event
        assert isinstance(
            event, event_types.NodeRegistered | event_types.NodeLost | event_types.NodeRemoved
        )
        if previous := capacities.pop(event.node, None):
            steps[-1].append((record.at, previous))
        if isinstance(event, event_types.NodeRegistered):
            capacities[event.node] = event.capacity
            steps[1].append((record.at, event.capacity))
    series = _StepSeries(grid)
    for sign, changes in steps.items():
        times = np.array([at for at, _ in changes], np.int64)
        series.add_steps(
            times, [requirement for _, requirement in changes], np.arange(len(changes)), sign
        )
    return series


async def _read_markers(store: QueryStore, grid: _BucketGrid, end: int) -> list[TimelineAnnotation]:
    markers: dict[tuple[str, int], TimelineAnnotation] = {}
    # The `service.started` at position 1 is not a restart.
    after = max(1, await store.find_position_at(grid.since - 1))
    async for record in iter_matching_records(
        store, HistoryFilter(types=_MARKER_EVENTS, until=end), after
    ):
        is_config = isinstance(record.event, event_types.ConfigChanged)
        kind, by = ("config", record.cause.name) if is_config else ("restart", None)
        first = TimelineAnnotation(
            "config" if is_config else "restart", format_rfc3339(record.at), 0, record.position, by
        )
        markers.setdefault((kind, int((record.at - grid.since) / grid.width)), first).count += 1
    return [*markers.values()]


def _build_preemption_markers(grid: _BucketGrid, chunks: list[Column]) -> list[TimelineAnnotation]:
    times = np.sort(np.concatenate([np.zeros(0, np.int64), *chunks]))
    _, first_indexes, counts = np.unique(
        np.floor(grid.to_bucket_offsets(times)), True, return_counts=True
    )
    buckets = zip(times[first_indexes].tolist(), counts.tolist(), strict=True)
    return [TimelineAnnotation("preemption", format_rfc3339(at), count) for at, count in buckets]
