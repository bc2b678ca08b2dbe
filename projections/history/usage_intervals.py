"""Derives usage intervals from the log's events."""

from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ...events import event_types
from ...events.clock_steps import ClockStep
from ...events.records import Record
from ...events.units import Instant, Resources
from ..reducers.dispatch import apply_record
from ..state.cluster import Cluster
from ..state.nodes import Node
from ..state.workloads import Container
from .codec import decode_compressed, encode_compressed
from .interval_columns import (
    ENDED,
    NO_WAIT,
    NOT_MEASURED,
    PREEMPTED,
    RUNNING,
    UNALLOCATED,
    UsageIntervals,
    UsageIntervalsBuilder,
)

T = TypeVar("T")

END_EVENT_TYPES = (
    event_types.ContainerReleased,
    event_types.ContainerPreempted,
    event_types.ContainerLost,
)
_SPLITTING_EVENT_TYPES = {
    event_types.ApplicationMoved,
    event_types.NodeRegistered,
    event_types.ContainerResized,
}
_RECORDED_EVENT_TYPES = {
    *END_EVENT_TYPES,
    *_SPLITTING_EVENT_TYPES,
    event_types.ContainerCorrected,
    event_types.ClockStepped,
}


class _Segment(Struct, array_like=True, gc=False):
    """The part of an attempt from `start` to the next segment."""

    start: Instant
    queue: str
    labels: dict[str, str]
    resources: Resources


class _Attempt(Struct, array_like=True):
    spec: event_types.ApplicationSubmitted
    node: str
    requested_at: Instant
    # The first segment starts at the allocation.
    segments: list[_Segment]
    end: Instant


class SplitPoints(Struct, array_like=True):
    """The changes that split live attempts into intervals, each as (time, previous value)."""

    queues: dict[str, list[tuple[Instant, str]]] = {}
    labels: dict[str, list[tuple[Instant, dict[str, str]]]] = {}
    sizes: dict[str, list[tuple[Instant, Resources]]] = {}
    # The attempts in `Cluster.lost_work`. They are recorded once no correction can change them.
    lost_attempts: dict[str, _Attempt] = {}

    def shift_instants(self, step: ClockStep) -> None:
        tables: list[dict[str, Any]] = [self.queues, self.labels, self.sizes]
        for table in tables:
            for key, changes in table.items():
                table[key] = [(step.shift_instant(at), previous) for at, previous in changes]
        for attempt in self.lost_attempts.values():
            attempt.requested_at, attempt.end = map(
                step.shift_instant, (attempt.requested_at, attempt.end)
            )
            for segment in attempt.segments:
                segment.start = step.shift_instant(segment.start)


_split_points_decoder = msgspec.msgpack.Decoder(SplitPoints)


class UsageRecorder:
    """Applies records to `cluster`, and records usage intervals for each attempt that ends.

    The intervals have the same clock as `cluster`. A reader must apply the clock steps that follow
    the call of `take_intervals`.
    """

    def __init__(self, cluster: Cluster, split_points: bytes | None = None) -> None:
        self.cluster = cluster
        self._split_points = (
            SplitPoints()
            if split_points is None
            else decode_compressed(split_points, _split_points_decoder)
        )
        self._builder = UsageIntervalsBuilder()

    def apply(self, record: Record) -> None:
        cluster, event = self.cluster, record.event
        event_class = type(event)
        if event_class not in _RECORDED_EVENT_TYPES:
            apply_record(cluster, record)
            return
        if event_class in _SPLITTING_EVENT_TYPES:
            self._add_split_point(event, record.at)
        apply_record(cluster, record)
        if isinstance(event, event_types.ContainerCorrected):
            self._record_correction(event, record.at)
        elif isinstance(event, event_types.ContainerEnded):
            self._record_end(event, record.at)
        elif isinstance(event, event_types.ClockStepped):
            self._shift_instants(ClockStep.from_event(record.position, event))

    def _add_split_point(self, event: event_types.Event, at: Instant) -> None:
        if isinstance(event, event_types.ApplicationMoved):
            previous = self.cluster.applications[event.application].queue.path
            self._split_points.queues.setdefault(event.application, []).append((at, previous))
        elif isinstance(event, event_types.NodeRegistered):
            node = self.cluster.nodes.get(event.node)
            if node and node.containers and node.spec.labels != event.labels:
                self._split_points.labels.setdefault(node.id, []).append((at, node.spec.labels))
        elif isinstance(event, event_types.ContainerResized):
            for id in event.containers:
                self._split_points.sizes.setdefault(id, []).append((at, event.previous))

    def _shift_instants(self, step: ClockStep) -> None:
        from .interval_correction import shift_rows

        self._split_points.shift_instants(step)
        with memoryview(self._builder.rows) as rows:
            shift_rows(rows, step)

    def _record_end(self, event: event_types.ContainerEnded, at: Instant) -> None:
        ended: Any = map(self.cluster.finished.__getitem__, event.containers)
        if type(event) is event_types.ContainerLost:
            ended = self._defer_correctable(ended, at)
        self._record_containers(
            ended, at, PREEMPTED if type(event) is event_types.ContainerPreempted else ENDED
        )

    def _defer_correctable(self, containers: Iterable[Container], at: Instant) -> list[Container]:
        """Defer the attempts that a correction may change, and return the other containers."""
        correctable, attempts = (
            self.cluster.lost_workloads.containers,
            self._split_points.lost_attempts,
        )
        for id in list(takewhile(lambda id: id not in correctable, attempts)):
            self._record_attempt(attempts.pop(id), ENDED)
        others: list[Container] = []
        for container in containers:
            if container.id in correctable:
                attempts[container.id] = self._split_attempt(container, at)
            else:
                others.append(container)
        return others

    def _record_correction(self, event: event_types.ContainerCorrected, at: Instant) -> None:
        for index, id in enumerate(event.containers):
            attempt, runtime = self._split_points.lost_attempts.pop(id), None
            if event.runtimes:
                attempt.end, runtime = at - event.delays[index], event.runtimes[index]
            self._record_attempt(attempt, ENDED, runtime)

    def record_running(self, now: Instant) -> None:
        """Add provisional intervals for live containers, and for correctable lost ones."""
        self._record_containers(self.cluster.containers.values(), now, RUNNING)
        for attempt in self._split_points.lost_attempts.values():
            self._record_attempt(attempt, ENDED)

    def _record_containers(
        self, containers: Iterable[Container], now: Instant, end_state: int
    ) -> None:
        split_points, builder = self._split_points, self._builder
        add_row = builder.rows.fromlist
        last_request, is_moved, owner, requirement = None, False, 0, 0
        has_split_points = split_points.queues or split_points.labels or split_points.sizes
        node_indexes: dict[Node, int] = {}
        for container in containers:
            allocated_at, node, request = container.allocated_at, container.node, container.request
            if request is not last_request:
                last_request, application = request, request.application
                is_moved = application.id in split_points.queues
                owner = builder.index_owner(application.spec, application.queue.path)
                requirement = builder.index_requirement(request.requirement.vector)
            if allocated_at is None or node is None:
                wait, no_node = now - request.requested_at, builder.index_node("", {})
                add_row([now, now, wait, NOT_MEASURED, UNALLOCATED, owner, no_node, requirement])
                continue
            ending = container.termination
            end, runtime = (ending.at, ending.runtime) if ending else (now, None)
            if has_split_points and (
                is_moved or node.id in split_points.labels or container.id in split_points.sizes
            ):
                self._record_attempt(self._split_attempt(container, end), end_state, runtime)
                continue
            if (node_index := node_indexes.get(node)) is None:
                node_index = node_indexes[node] = builder.index_node(node.id, node.spec.labels)
            start, wait, latency = _get_start(request.requested_at, allocated_at, end, runtime)
            add_row([start, end, wait, latency, end_state, owner, node_index, requirement])

    def _split_attempt(self, container: Container, end: Instant) -> _Attempt:
        split_points, start, node = self._split_points, container.allocated_at, container.node
        assert node and start is not None
        request, application = container.request, container.request.application
        moves, relabels = (
            split_points.queues.get(application.id, ()),
            split_points.labels.get(node.id, ()),
        )
        resizes = split_points.sizes.get(container.id, ())
        changes = {at for at, _ in (*moves, *relabels) if at > start} | {at for at, _ in resizes}
        segments = [
            _Segment(
                at,
                _get_value_at(at, moves, application.queue.path),
                _get_value_at(at, relabels, node.spec.labels),
                # The first segment has the requested resources, even if its length is zero.
                _get_value_at(at if index else at - 1, resizes, request.requirement.resources),
            )
            for index, at in enumerate((start, *sorted(changes)))
        ]
        return _Attempt(application.spec, node.id, request.requested_at, segments, end)

    def _record_attempt(
        self, attempt: _Attempt, end_state: int, runtime: int | None = None
    ) -> None:
        builder, segments, end = self._builder, attempt.segments, attempt.end
        start, wait, latency = _get_start(attempt.requested_at, segments[0].start, end, runtime)
        stops = (*(segment.start for segment in segments[1:]), end)
        for segment, stop in zip(segments, stops, strict=True):
            stop = max(start, min(stop, end))
            if stop > start or wait != NO_WAIT:
                owner = builder.index_owner(attempt.spec, segment.queue)
                node = builder.index_node(attempt.node, segment.labels)
                requirement = builder.index_requirement(
                    self.cluster.resource_registry.get_requirement(segment.resources).vector
                )
                builder.rows.fromlist(
                    [start, stop, wait, latency, end_state, owner, node, requirement]
                )
            start, wait, latency = stop, NO_WAIT, min(latency, 0)

    def take_intervals(self) -> UsageIntervals:
        """Return and clear the intervals recorded since the previous call."""
        builder, self._builder = self._builder, UsageIntervalsBuilder()
        return builder.build_intervals(self.cluster.resource_registry)

    def encode_split_points(self) -> bytes:
        """Drop the split points of finished work, and encode the others for a snapshot."""
        split_points, cluster = self._split_points, self.cluster
        split_points.queues = {
            id: points for id, points in split_points.queues.items() if id in cluster.applications
        }
        split_points.sizes = {
            id: points for id, points in split_points.sizes.items() if id in cluster.containers
        }
        labels, split_points.labels = split_points.labels, {}
        for name, changes in labels.items():
            containers = cluster.nodes[name].containers.values() if name in cluster.nodes else ()
            oldest = min(
                (container.allocated_at or 0 for container in containers),
                default=cluster.last_event_at,
            )
            if live_changes := [change for change in changes if change[0] > oldest]:
                split_points.labels[name] = live_changes
        return encode_compressed(split_points)


def compute_usage(records: Iterable[Record]) -> dict[str, int]:
    """Return each application's billed container-microseconds, up to the last record of a log."""
    recorder = UsageRecorder(Cluster())
    for record in records:
        recorder.apply(record)
    recorder.record_running(recorder.cluster.last_event_at)
    intervals, totals = recorder.take_intervals(), Counter[str]()
    applications, owners = intervals.get_dimension("application") or ([], ())
    for owner, start, end in zip(
        owners, intervals.get_column("start"), intervals.get_column("end"), strict=True
    ):
        totals[applications[owner]] += end - start
    return dict(totals)


def _get_start(
    requested_at: Instant, allocated_at: Instant, end: Instant, runtime: int | None
) -> tuple[Instant, int, int]:
    """Return the `start`, `wait` and `latency` of an attempt's first interval."""
    if runtime is None:
        return allocated_at, max(allocated_at - requested_at, 0), NOT_MEASURED
    start = end - runtime
    allocated_at = min(allocated_at, start)
    return start, max(allocated_at - requested_at, 0), start - allocated_at


def _get_value_at(instant: Instant, changes: Iterable[tuple[Instant, T]], current: T) -> T:
    """Return the value at `instant`, given `changes` as (time, previous value) in order."""
    return next((previous for at, previous in changes if at > instant), current)
