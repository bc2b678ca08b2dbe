"""Encodes the live state as a snapshot, and decodes it. Decoding recomputes the totals."""

import hashlib
from itertools import groupby
from operator import attrgetter

import msgspec
import zstandard
from msgspec import Struct

from ..events import event_types
from ..events.queue_config import QueueConfig
from ..events.specs import LaunchSpec, SchedulingOptions
from ..events.units import Instant, Resources
from .reducers.clock import ClockState
from .reducers.corrections import LostWorkloads
from .reducers.nodes import (
    apply_foreign_added,
    apply_node_drained,
    apply_node_lost,
    apply_node_registered,
)
from .reducers.queues import apply_config_changed
from .resource_vector import ResourceRegistry
from .state.accounting import (
    add_to_node,
    get_request_accounts,
    open_accounts,
    update_pending,
    update_reserved,
)
from .state.cluster import Cluster
from .state.fair_share_usage import DecayedUsage
from .state.queues import Partition, Queue
from .state.workloads import (
    Application,
    Container,
    ContainerState,
    EvictionNotice,
    PreviousAttempt,
    Request,
    Reservation,
)


class InvalidSnapshotError(Exception):
    """A snapshot is corrupt, has another format, or does not match the log."""


class _Row(Struct, array_like=True, omit_defaults=True, gc=False):
    """Rows are encoded as arrays, so the order of the fields is part of the format."""


class _ContainerRow(_Row):
    id: str
    serial: int
    state: ContainerState
    node: str | None
    devices: tuple[int, ...]
    allocated_at: Instant | None
    started_at: Instant | None
    reservation_count: int
    reservation: Reservation | None
    eviction_notice: EvictionNotice | None
    exempt_until: Instant
    is_preemption_observed: bool


class _RequestRow(_Row):
    resources: Resources
    options: SchedulingOptions
    master: bool
    launch: LaunchSpec | None
    serial: int
    first_index: int
    requested_at: Instant
    ordering_serial: int
    ordering_time: Instant
    attempt: int
    retried: int
    replaces: str | None
    size: int
    containers: list[_ContainerRow]
    logged_at: Instant
    failed_nodes: tuple[str, ...]


class _ApplicationRow(_Row):
    spec: event_types.ApplicationSubmitted
    queue: str
    sequence: int
    submitted_at: Instant
    renewed_at: Instant
    started_at: Instant | None
    outcome: event_types.Outcome | None
    completed: int
    unsuccessful: int
    requests: list[_RequestRow]
    logged_at: Instant
    gang_timeout_from: Instant
    completed_members: list[PreviousAttempt]


class _NodeRow(_Row):
    spec: event_types.NodeRegistered
    sequence: int
    drained: bool
    lost: bool
    unhealthy_devices: list[int]
    foreign: list[event_types.ForeignAdded]


class _QueueRow(_Row):
    path: str
    # Set only for a dynamic or draining queue, which is not in the queue file.
    config: QueueConfig | None
    dynamic: bool
    draining: bool
    last_allocation_sequence: int
    idle_since: Instant
    quota_preemption_at: Instant | None
    usage: dict[str, DecayedUsage]


class _PartitionRow(_Row):
    name: str
    allocation_count: int
    reservation_rate_window: tuple[int, int]
    preempted_at: Instant | None
    queues: list[_QueueRow]


class _SchedulingRow(_Row):
    """The part of the state that scheduling decisions depend on."""

    config_event: event_types.ConfigChanged
    sequence_counters: tuple[int, int, int, int]
    partitions: list[_PartitionRow]
    nodes: list[_NodeRow]
    applications: list[_ApplicationRow]


class _SnapshotRow(_Row):
    format: int
    position: int
    last_event_at: Instant
    incarnation: str
    config_file_text: str | None
    resource_registry: list[str]
    tokens: list[event_types.TokenCreated]
    # Keyed by the id of one container of each equivalence class.
    pending_reasons: dict[str, str]
    scheduling: _SchedulingRow
    past_incarnations: dict[str, int]
    paused_at: Instant | None
    suspended_tokens: list[str]
    clock: ClockState
    lost_workloads: LostWorkloads


_encoder = msgspec.msgpack.Encoder(order="deterministic")
_decoder = msgspec.msgpack.Decoder(_SnapshotRow)


def compute_digest(cluster: Cluster) -> str:
    """Return a hash of the scheduling state only, which a restart does not change."""
    return hashlib.sha256(_encoder.encode(_to_scheduling_row(cluster))).hexdigest()


def encode_snapshot(cluster: Cluster) -> bytes:
    first_waiting = {
        c.request.equivalence_class: c
        for c in reversed(cluster.containers.values())
        if c.request.equivalence_class
    }
    snapshot = _SnapshotRow(
        event_types.STORAGE_FORMAT,
        cluster.position,
        cluster.last_event_at,
        cluster.incarnation,
        cluster.config_file_text,
        cluster.resource_registry.names,
        list(cluster.tokens.values()),
        {
            c.id: equivalence_class.pending_reason
            for equivalence_class, c in first_waiting.items()
            if equivalence_class and equivalence_class.pending_reason
        },
        _to_scheduling_row(cluster),
        cluster.past_incarnations,
        cluster.paused_at,
        sorted(cluster.suspended_tokens),
        cluster.clock,
        cluster.lost_workloads,
    )
    # Dicts keep their insertion order, as in a replay. The checksum detects a corrupt snapshot.
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    return compressor.compress(msgspec.msgpack.encode(snapshot))


def _to_scheduling_row(cluster: Cluster) -> _SchedulingRow:
    return _SchedulingRow(
        cluster.config_event,
        (
            cluster.node_sequence,
            cluster.application_sequence,
            cluster.container_sequence,
            cluster.reservation_sequence,
        ),
        [_to_partition_row(partition) for partition in cluster.partitions.values()],
        [
            _NodeRow(
                n.spec,
                n.sequence,
                n.drained,
                n.lost,
                sorted(n.unhealthy_devices),
                [*n.foreign.values()],
            )
            for n in cluster.nodes.values()
        ],
        [_to_application_row(application) for application in cluster.applications.values()],
    )


def _to_partition_row(partition: Partition) -> _PartitionRow:
    queues = [
        _QueueRow(
            path,
            queue.config if queue.dynamic or queue.draining else None,
            queue.dynamic,
            queue.draining,
            queue.last_allocation_sequence,
            queue.idle_since,
            queue.quota_preemption_at,
            queue.usage,
        )
        for path, queue in sorted(partition.queues.items())
    ]
    return _PartitionRow(
        partition.name,
        partition.allocation_count,
        partition.reservation_rate_window,
        partition.preempted_at,
        queues,
    )


def _to_application_row(application: Application) -> _ApplicationRow:
    groups = groupby(application.containers.values(), attrgetter("request"))
    return _ApplicationRow(
        application.spec,
        application.queue.path,
        application.sequence,
        application.submitted_at,
        application.renewed_at,
        application.started_at,
        application.outcome,
        application.completed,
        application.unsuccessful,
        [
            _to_request_row(request, [_to_container_row(c) for c in group])
            for request, group in groups
        ],
        application.logged_at,
        application.gang_timeout_from,
        [*(application.completed_members or {}).values()],
    )


def _to_request_row(request: Request, containers: list[_ContainerRow]) -> _RequestRow:
    return _RequestRow(
        request.requirement.resources,
        request.options,
        request.master,
        request.launch,
        request.serial,
        request.first_index,
        request.requested_at,
        request.ordering_serial,
        request.ordering_time,
        request.attempt,
        request.retried,
        request.replaces,
        request.size,
        containers,
        request.logged_at,
        request.failed_nodes,
    )


def _to_container_row(container: Container) -> _ContainerRow:
    return _ContainerRow(
        container.id,
        container.serial,
        container.state,
        container.node and container.node.id,
        container.devices,
        container.allocated_at,
        container.started_at,
        container.reservation_count,
        container.reservation,
        container.eviction_notice,
        container.exempt_until,
        container.is_preemption_observed,
    )


def decode_snapshot(data: bytes) -> Cluster:
    """Return the state that `encode_snapshot` encoded, or raise `InvalidSnapshotError`."""
    try:
        snapshot = _decoder.decode(zstandard.decompress(data))
    except (zstandard.ZstdError, MemoryError, msgspec.DecodeError) as error:
        raise InvalidSnapshotError(str(error)) from None
    if snapshot.format != event_types.STORAGE_FORMAT:
        raise InvalidSnapshotError(
            f"it has format {snapshot.format}, not {event_types.STORAGE_FORMAT}"
        )
    cluster, state = Cluster(), snapshot.scheduling
    cluster.resource_registry = ResourceRegistry(snapshot.resource_registry)
    apply_config_changed(cluster, state.config_event)
    cluster.position, cluster.last_event_at = snapshot.position, snapshot.last_event_at
    cluster.incarnation, cluster.config_file_text = snapshot.incarnation, snapshot.config_file_text
    cluster.past_incarnations, cluster.paused_at = snapshot.past_incarnations, snapshot.paused_at
    cluster.suspended_tokens = frozenset(snapshot.suspended_tokens)
    cluster.clock, cluster.lost_workloads = snapshot.clock, snapshot.lost_workloads
    cluster.tokens = {token.hash: token for token in snapshot.tokens}
    for partition in state.partitions:
        _load_partition(cluster.partitions[partition.name], partition)
    for node in state.nodes:
        _load_node(cluster, node)
    _intern_options(state.applications)
    containers: list[Container] = []
    for application in state.applications:
        containers += _load_application(cluster, application)
    containers.sort(key=attrgetter("serial"))
    cluster.containers = {container.id: container for container in containers}
    for id, reason in snapshot.pending_reasons.items():
        if equivalence_class := cluster.containers[id].request.equivalence_class:
            equivalence_class.pending_reason = reason
    (
        cluster.node_sequence,
        cluster.application_sequence,
        cluster.container_sequence,
        cluster.reservation_sequence,
    ) = state.sequence_counters
    return cluster


def _intern_options(applications: list[_ApplicationRow]) -> None:
    """Make requests with the same options share one instance, as they do after admission."""
    # Keyed by the encoding: equal options can differ in the defaults that they omit, which
    # `compute_digest` would detect.
    interned: dict[bytes, SchedulingOptions] = {}
    for application in applications:
        for row in application.requests:
            row.options = interned.setdefault(_encoder.encode(row.options), row.options)


def _load_partition(partition: Partition, row: _PartitionRow) -> None:
    partition.allocation_count = row.allocation_count
    partition.reservation_rate_window = row.reservation_rate_window
    partition.preempted_at = row.preempted_at
    for stored in row.queues:
        if stored.config:
            partition.add_queue(partition.queues[stored.path.rpartition(".")[0]], stored.config)
        queue: Queue = partition.queues[stored.path]
        queue.dynamic, queue.draining = stored.dynamic, stored.draining
        queue.last_allocation_sequence, queue.idle_since = (
            stored.last_allocation_sequence,
            stored.idle_since,
        )
        queue.quota_preemption_at, queue.usage = stored.quota_preemption_at, stored.usage


def _load_node(cluster: Cluster, row: _NodeRow) -> None:
    apply_node_registered(cluster, row.spec)
    node = cluster.nodes[row.spec.node]
    node.sequence, node.unhealthy_devices = row.sequence, frozenset(row.unhealthy_devices)
    if row.drained:
        apply_node_drained(cluster, event_types.NodeDrained(node.id))
    if row.lost:
        apply_node_lost(cluster, event_types.NodeLost(node.id))
    for foreign in row.foreign:
        apply_foreign_added(cluster, foreign)


def _load_application(cluster: Cluster, row: _ApplicationRow) -> list[Container]:
    spec = row.spec
    application = cluster.applications[spec.application] = Application(
        spec.application,
        spec,
        cluster.partitions[spec.partition].queues[row.queue],
        row.sequence,
        row.submitted_at,
        row.renewed_at,
        row.started_at,
        None,
        row.outcome,
        row.completed,
        row.unsuccessful,
        logged_at=row.logged_at,
        gang_timeout_from=row.gang_timeout_from,
        completed_members={member.id: member for member in row.completed_members} or None,
    )
    open_accounts(application)
    containers = [
        c for request in row.requests for c in _load_request(cluster, application, request)
    ]
    application.containers = {container.id: container for container in containers}
    return containers


def _load_request(cluster: Cluster, application: Application, row: _RequestRow) -> list[Container]:
    request = Request(
        application,
        cluster.resource_registry.get_requirement(row.resources),
        row.options,
        row.master,
        row.launch,
        row.serial,
        row.first_index,
        row.requested_at,
        row.ordering_serial,
        row.ordering_time,
        row.attempt,
        row.retried,
        row.replaces,
        get_request_accounts(application, row.master),
        row.size,
        logged_at=row.logged_at,
        failed_nodes=row.failed_nodes,
    )
    containers = [
        Container(
            c.id,
            request,
            c.serial,
            c.state,
            cluster.nodes[c.node] if c.node else None,
            c.devices,
            c.allocated_at,
            c.started_at,
            c.reservation_count,
            c.reservation,
            c.eviction_notice,
            c.exempt_until,
            c.is_preemption_observed,
        )
        for c in row.containers
    ]
    request.members = [container for container in containers if container.allocated_at is None]
    if request.members:
        update_pending(cluster, request, len(request.members))
    for container in containers:
        cluster.container_counts[container.state] += 1
        if container.reservation:
            update_reserved(container, 1)
        elif container.node:
            add_to_node(container.node, container)
    # `update_allocated` is not used, because it would also advance the stored fair-share usage.
    allocated = request.requirement.vector * (len(containers) - len(request.members))
    application.allocated += allocated
    for account in request.accounts:
        account.allocated += allocated
    return containers
