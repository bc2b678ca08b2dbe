"""Converts log records into the rows of history's tables. It does no I/O."""

import zlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, assert_never

from msgspec import Struct

from ...events import event_types
from ...events.log_reader import slice_record
from ...events.public_events import TYPE_NAMES
from ...events.records import Record
from ...events.units import Instant
from ..idempotency import get_idempotency_time
from ..state.workloads import Application, Request
from ..summaries import (
    ApplicationSummary,
    ContainerSummary,
    summarize_application,
    summarize_container,
)
from .codec import encode, encode_compressed
from .event_blocks import BLOCK_SIZE, BlockEntry, EventBlock
from .filters import MAX_REPORT_DELAY
from .inverted_index import (
    EQUIVALENCE_CLASS,
    FINISHED_CORRECTED,
    LATE,
    NAME,
    PREEMPTOR,
    SEGMENT_SIZE,
    SERIAL_BUCKET_SIZE,
    Facet,
    IndexSegment,
    make_key,
    make_tag_key,
)
from .usage_intervals import END_EVENT_TYPES, UsageRecorder

_FINAL_STATES: dict[type, str] = {
    event_class: TYPE_NAMES[event_class].partition(".")[2] for event_class in END_EVENT_TYPES
}
_OFFSETS = array("H", range(SEGMENT_SIZE))
_BIT_MASKS = [(1 << count) - 1 for count in range(BLOCK_SIZE + 1)]

_ApplicationEvent = (
    event_types.ApplicationSubmitted
    | event_types.ApplicationRejected
    | event_types.ApplicationMoved
    | event_types.ApplicationRenewed
    | event_types.ApplicationStopping
    | event_types.ApplicationEnded
    | event_types.ApplicationCorrected
    | event_types.RequestWaiting
)


class RowBatch(Struct):
    """Rows to upsert. Each field has the name of its table."""

    blocks: list[tuple[int, Instant, bytes, bytes]] = []
    postings: list[tuple[int, str, bytes]] = []
    names: list[tuple[str, int, int | None]] = []
    receipts: list[tuple[str, Instant, bytes]] = []


def parse_serial(id: str) -> int | None:
    """Return the serial number at the end of a generated container id, or None."""
    digits = id.rpartition("-")[2]
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 16 else None


def has_serial_suffix(id: str, serial: int) -> bool:
    """Return whether `id` ends in `serial`. If so, it needs no row in `names` until it ends."""
    return id.endswith(f"-{serial}")


def _hash_equivalence_class(request: Request) -> int:
    """Return a hash of the request's equivalence class without its queue, which can change."""
    spec = request.application.spec
    gang = request.options.gang and spec.application
    identity = (spec.partition, spec.user, spec.groups, spec.by_admin)
    encoded = encode(
        (identity, request.requirement.resources, request.options, request.master, gang)
    )
    return zlib.crc32(encoded) << 32 | zlib.adler32(encoded)


def _get_pending_reasons(requests: Iterable[Request]) -> dict[int, str | None]:
    """Return the pending reasons of `requests`, by the hash of their equivalence class."""
    return {
        _hash_equivalence_class(request): request.equivalence_class.pending_reason
        for request in requests
        if request.equivalence_class
    }


class HistoryIndexer:
    """Applies records to the cluster state, and accumulates the rows that they produce."""

    def __init__(
        self,
        recorder: UsageRecorder,
        block: EventBlock | None = None,
        segment: IndexSegment | None = None,
    ) -> None:
        """Resume from the `block` and `segment` of the last indexed position, if there is one."""
        self._recorder = recorder
        self._cluster = recorder.cluster
        self._block = block or EventBlock(-1, 0)
        self._segment = segment or IndexSegment(0)
        self._batch = RowBatch()

    def add_record(self, record: Record) -> None:
        """Apply `record` to the cluster state, and index it."""
        cluster, event, position = self._cluster, record.event, record.position
        if idempotency_record := record.idempotency_record:
            at = get_idempotency_time(cluster, record.at)
            body = encode_compressed(idempotency_record)
            self._batch.receipts.append((idempotency_record.key, at, body))
            record = Record(position, record.at, record.cause, event)
        previous_queue = None
        if type(event) is event_types.ApplicationMoved:
            previous_queue = cluster.applications[event.application].queue.path
        self._recorder.apply(record)
        if position // BLOCK_SIZE == cluster.position // BLOCK_SIZE:
            self._index_record(record, previous_queue)
            return
        for start in range(position - position % BLOCK_SIZE, cluster.position + 1, BLOCK_SIZE):
            self._index_record(slice_record(record, start, start + BLOCK_SIZE - 1), None)

    def take_completed_rows(self) -> RowBatch:
        """Return and clear the accumulated rows, except those of the open block and segment."""
        batch, self._batch = self._batch, RowBatch()
        return batch

    def take_changed_rows(self) -> RowBatch:
        """Return and clear all rows that have changed since the previous call."""
        batch = self.take_completed_rows()
        if self._block.entries:
            batch.blocks.append(self._block.to_row())
        batch.postings += self._segment.take_changed_rows()
        return batch

    def _open_block(self, record: Record) -> EventBlock:
        if self._block.entries:
            self._batch.blocks.append(self._block.to_row())
        self._block = EventBlock(record.position // BLOCK_SIZE, record.at)
        if record.position // SEGMENT_SIZE != self._segment.number:
            self._batch.postings += self._segment.take_changed_rows()
            self._segment = IndexSegment(record.position // SEGMENT_SIZE)
        return self._block

    def _index_record(self, record: Record, previous_queue: str | None) -> None:
        """Index an applied `record` within one block. `previous_queue` is the origin of a move."""
        position, event, block = record.position, record.event, self._block
        if position // BLOCK_SIZE != block.number:
            block = self._open_block(record)
        entry = block.entries[position % BLOCK_SIZE] = BlockEntry(record)
        # The cases are tested in order, so the most frequent types come first.
        match event:
            case event_types.ContainerRequested():
                self._add_containers(position, event, ())
                self._add_request(entry, event)
            case event_types.ContainerAllocated() | event_types.ContainerStarted():
                self._add_containers(position, event, event.nodes)
            case event_types.ContainerReleased():
                self._add_container_ends(position, event, event.by, event.reason)
            case event_types.ApplicationSubmitted():
                self._add_application(position, event, event.user, event.queue)
            case event_types.ApplicationEnded():
                application = self._cluster.finished[event.application]
                assert isinstance(application, Application)
                self._add_application_end(position, event, summarize_application(application))
            case event_types.RequestWaiting():
                self._add_pending_reason(position, entry, event)
            case (
                event_types.ContainerReserved()
                | event_types.ContainerDeallocated()
                | event_types.ContainerResized()
                | event_types.ContainerSpared()
            ):
                self._add_containers(position, event, event.nodes)
            case (
                event_types.ContainerUnreserved()
                | event_types.ContainerPreempting()
                | event_types.PreemptionObserved()
                | event_types.ContainerStopping()
            ):
                self._add_containers(position, event, event.nodes, event.by)
            case event_types.ContainerAdopted():
                self._add_containers(position, event, event.nodes)
                self._add_request(entry, event)
            case event_types.ContainerPreempted():
                self._add_container_ends(position, event, event.by, None)
            case event_types.ContainerLost():
                self._add_container_ends(position, event, None, None)
            case event_types.ContainerCorrected():
                self._add_container_corrections(position, event)
            case event_types.ApplicationRenewed() | event_types.ApplicationStopping():
                application = self._cluster.applications[event.application]
                self._add_application(
                    position, event, application.spec.user, application.queue.path
                )
            case event_types.ApplicationRejected():
                self._add_application(position, event, event.user, event.queue)
            case event_types.ApplicationMoved():
                self._add_move(position, entry, event, previous_queue)
            case event_types.ApplicationCorrected():
                self._add_application_correction(position, event)
            case (
                event_types.NodeRegistered()
                | event_types.NodeDrained()
                | event_types.NodeUndrained()
                | event_types.NodeLost()
                | event_types.NodeRemoved()
                | event_types.DeviceChanged()
                | event_types.ForeignAdded()
                | event_types.ForeignResized()
                | event_types.ForeignRemoved()
            ):
                self._add_cluster_event(record, node=event.node)
            case (
                event_types.QueueCreated()
                | event_types.QueueRemoved()
                | event_types.QueueExceeded()
                | event_types.QueueRestored()
            ):
                self._add_cluster_event(record, queue=event.queue)
            case event_types.TokenCreated():
                self._add_cluster_event(record, user=event.user, node=event.node)
            case (
                event_types.ServiceStarted()
                | event_types.ClockStepped()
                | event_types.ServicePaused()
                | event_types.ServiceResumed()
                | event_types.ConfigChanged()
                | event_types.TokenRevoked()
            ):
                self._add_cluster_event(record)
            case _:
                assert_never(event)

    def _add_containers(
        self,
        position: int,
        event: event_types.BatchEvent,
        node_ids: Sequence[str],
        preemptor: str | None = None,
        final_state: str | None = None,
        reason: str | None = None,
    ) -> None:
        """Add the postings that every container event has."""
        cluster, segment, ids = self._cluster, self._segment, event.containers
        application, start = cluster.applications[event.application], position % SEGMENT_SIZE
        user, queue = application.spec.user, application.queue.path
        facet: Facet = (TYPE_NAMES[type(event)], user, queue, None, final_state, reason)
        segment.facets[facet][start // BLOCK_SIZE] |= _BIT_MASKS[len(ids)] << position % BLOCK_SIZE
        offsets = _OFFSETS[start : start + len(ids)]
        segment.applications[application.id] += offsets
        if preemptor:
            segment.offsets_by_key[PREEMPTOR + preemptor] += offsets
        nodes, serial_buckets = segment.nodes, segment.serial_buckets
        if node_ids:
            for offset, node_id in enumerate(node_ids, start):
                nodes[node_id].append(offset)
        containers: dict[str, Any] = cluster.finished if final_state else cluster.containers
        for offset, id in enumerate(ids, start):
            serial_buckets[containers[id].serial // SERIAL_BUCKET_SIZE].append(offset)

    def _add_request(self, entry: BlockEntry, event: event_types.BatchEvent) -> None:
        """Add the initial pending reason of new containers, and the ids that lack a serial."""
        first = self._cluster.containers[event.containers[0]]
        request = first.request
        if equivalence_class := request.equivalence_class:
            entry.queue = request.application.queue.path
            entry.reasons = {_hash_equivalence_class(request): equivalence_class.pending_reason}
        for serial, id in enumerate(event.containers, first.serial):
            if not has_serial_suffix(id, serial):
                self._batch.names.append((id, serial, None))

    def _add_container_ends(
        self,
        first_position: int,
        event: event_types.ContainerEnded,
        preemptor: str | None,
        reason: str | None,
    ) -> None:
        final_state = _FINAL_STATES[type(event)]
        self._add_containers(first_position, event, event.nodes, preemptor, final_state, reason)
        finished: dict[str, Any] = self._cluster.finished
        summaries, names = self._block.summaries, self._batch.names
        for position, id in enumerate(event.containers, first_position):
            container = finished[id]
            summaries[position % BLOCK_SIZE] = summarize_container(container)
            names.append((id, container.serial, position))
        if event.delays:
            self._add_late_reports(first_position, event.delays)

    def _add_late_reports(self, first_position: int, delays: list[int]) -> None:
        for position, delay in enumerate(delays, first_position):
            if delay > MAX_REPORT_DELAY:
                self._segment.offsets_by_key[LATE].append(position % SEGMENT_SIZE)

    def _add_container_corrections(
        self, first_position: int, event: event_types.ContainerCorrected
    ) -> None:
        segment = self._segment
        for position, id in enumerate(event.containers, first_position):
            summary, offset = self._cluster.finished[id], position % SEGMENT_SIZE
            assert isinstance(summary, ContainerSummary) and summary.node
            type_name = TYPE_NAMES[type(event)]
            facet = (type_name, summary.user, summary.queue, None, summary.state, summary.reason)
            self._add_facet(position, facet)
            segment.applications[event.application].append(offset)
            segment.nodes[summary.node].append(offset)
            segment.serial_buckets[summary.serial // SERIAL_BUCKET_SIZE].append(offset)
            segment.offsets_by_key[LATE].append(offset)
            self._block.summaries[position % BLOCK_SIZE] = summary
            self._batch.names.append((id, summary.serial, position))

    def _add_application(
        self,
        position: int,
        event: _ApplicationEvent,
        user: str,
        queue: str | None,
        previous_queue: str | None = None,
        state: str | None = None,
    ) -> None:
        """Add the postings that every application event has."""
        segment, offset = self._segment, position % SEGMENT_SIZE
        if event.application:
            segment.applications[event.application].append(offset)
        facet = (TYPE_NAMES[type(event)], user, queue, previous_queue, state, None)
        segment.facets[facet][offset // BLOCK_SIZE] |= 1 << offset % BLOCK_SIZE

    def _add_application_end(
        self, position: int, event: _ApplicationEvent, summary: ApplicationSummary
    ) -> None:
        spec, offset = summary.spec, position % SEGMENT_SIZE
        self._add_application(position, event, spec.user, summary.queue, None, summary.state)
        self._block.summaries[position % BLOCK_SIZE] = summary
        self._batch.names.append((summary.id, 0, position))
        offsets_by_key = self._segment.offsets_by_key
        for tag in spec.tags.items():
            offsets_by_key[make_tag_key(*tag)].append(offset)
        if spec.name is not None:
            offsets_by_key[make_key(NAME, spec.name)].append(offset)

    def _add_application_correction(
        self, position: int, event: event_types.ApplicationCorrected
    ) -> None:
        if application := self._cluster.applications.get(event.application):
            self._add_application(position, event, application.spec.user, application.queue.path)
            return
        summary = self._cluster.finished[event.application]
        assert isinstance(summary, ApplicationSummary)
        self._add_application_end(position, event, summary)
        self._add_facet(position, (FINISHED_CORRECTED, None, None, None, None, None))
        self._segment.offsets_by_key[LATE].append(position % SEGMENT_SIZE)

    def _add_pending_reason(
        self, position: int, entry: BlockEntry, event: event_types.RequestWaiting
    ) -> None:
        segment, offset = self._segment, position % SEGMENT_SIZE
        container = self._cluster.containers[event.container]
        application = container.request.application
        entry.queue = application.queue.path
        entry.reasons = _get_pending_reasons([container.request])
        self._add_application(position, event, application.spec.user, entry.queue)
        segment.serial_buckets[container.serial // SERIAL_BUCKET_SIZE].append(offset)
        for class_hash in entry.reasons:
            segment.offsets_by_key[make_key(EQUIVALENCE_CLASS, class_hash)].append(offset)

    def _add_move(
        self,
        position: int,
        entry: BlockEntry,
        event: event_types.ApplicationMoved,
        previous_queue: str | None,
    ) -> None:
        application = self._cluster.applications[event.application]
        requests = dict.fromkeys(c.request for c in application.containers.values())
        entry.queue, entry.reasons = event.queue, _get_pending_reasons(requests)
        self._add_application(position, event, application.spec.user, event.queue, previous_queue)

    def _add_cluster_event(
        self,
        record: Record,
        *,
        user: str | None = None,
        node: str | None = None,
        queue: str | None = None,
    ) -> None:
        """Index an event that has no application. `user` defaults to the requesting user."""
        if user is None and record.cause.kind == "user":
            user = record.cause.name
        if node:
            self._segment.nodes[node].append(record.position % SEGMENT_SIZE)
        facet = (TYPE_NAMES[type(record.event)], user, queue, None, None, None)
        self._add_facet(record.position, facet)

    def _add_facet(self, position: int, facet: Facet) -> None:
        bitmap = self._segment.facets[facet]
        bitmap[position % SEGMENT_SIZE // BLOCK_SIZE] |= 1 << position % BLOCK_SIZE
