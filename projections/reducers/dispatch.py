"""Dispatches each event to its reducer. This is the only way in which the state changes.

A reducer contains no policy and does not validate, so a replay always reproduces the same state.
"""

from collections.abc import Callable
from typing import Any

from ...events import event_types
from ...events.records import Record
from ..state.accounting import (
    charge_application,
    close_accounts,
    open_accounts,
    uncharge_application,
)
from ..state.cluster import Cluster
from ..state.workloads import Application
from . import clock, containers, corrections, nodes, queues


def apply_record(cluster: Cluster, record: Record) -> None:
    """Apply the event in `record` to `cluster`, and advance `cluster.position`.

    The event emitter calls this for each new event, and recovery for each event that it replays.
    """
    cluster.position = record.last_position
    cluster.previous_event_at, cluster.last_event_at = cluster.last_event_at, record.at
    event = record.event
    REDUCERS[type(event)](cluster, event)
    if record.idempotency_record:
        store_idempotency_record(cluster, record)


def store_idempotency_record(cluster: Cluster, record: Record) -> None:
    """Keep the idempotency record of `record` in `cluster.finished` until history has it."""
    assert record.idempotency_record
    cluster.finished[record.idempotency_record.key] = (record.at, record.idempotency_record)
    cluster.track_finished((record.idempotency_record.key,))


def _apply_service_started(cluster: Cluster, event: event_types.ServiceStarted) -> None:
    if cluster.incarnation not in ("", event.incarnation):
        cluster.past_incarnations[cluster.incarnation] = cluster.position - 1
    cluster.incarnation = event.incarnation
    clock.apply_service_start(cluster, event)


def _apply_service_paused(cluster: Cluster, event: event_types.ServicePaused) -> None:
    if event.lost_incarnation:
        cluster.past_incarnations[event.lost_incarnation] = 0
    if cluster.paused_at is None:
        cluster.paused_at = cluster.last_event_at
        tokens = cluster.tokens.values()
        cluster.suspended_tokens = frozenset(token.id for token in tokens if token.role != "node")


def _apply_service_resumed(cluster: Cluster, event: event_types.ServiceResumed) -> None:
    cluster.paused_at, cluster.suspended_tokens = None, frozenset()


def _apply_token_created(cluster: Cluster, event: event_types.TokenCreated) -> None:
    cluster.tokens[event.hash] = event


def _apply_token_revoked(cluster: Cluster, event: event_types.TokenRevoked) -> None:
    del cluster.tokens[next(key for key, token in cluster.tokens.items() if token.id == event.id)]


def _apply_application_submitted(cluster: Cluster, event: event_types.ApplicationSubmitted) -> None:
    cluster.application_sequence += 1
    queue = cluster.partitions[event.partition].queues[event.queue]
    now = cluster.last_event_at
    application = Application(
        event.application, event, queue, cluster.application_sequence, now, now
    )
    application.logged_at = now
    cluster.applications[application.id] = application
    open_accounts(application)


def _apply_application_moved(cluster: Cluster, event: event_types.ApplicationMoved) -> None:
    application = cluster.applications[event.application]
    uncharge_application(cluster, application)
    application.queue = application.queue.partition.queues[event.queue]
    charge_application(cluster, application)


def _apply_application_renewed(cluster: Cluster, event: event_types.ApplicationRenewed) -> None:
    application = cluster.applications[event.application]
    application.renewed_at = cluster.last_event_at
    if event.restarts_gang_timeout:
        application.gang_timeout_from = cluster.last_event_at


def _apply_application_stopping(cluster: Cluster, event: event_types.ApplicationStopping) -> None:
    cluster.applications[event.application].outcome = event.state


def _apply_application_ended(cluster: Cluster, event: event_types.ApplicationEnded) -> None:
    application = cluster.finished[event.application] = cluster.applications.pop(event.application)
    application.outcome = event.state
    application.ended_at = cluster.last_event_at
    close_accounts(application, cluster.last_event_at)
    cluster.track_finished((application.id,))
    corrections.track_ended_application(cluster, application)


def _ignore_event(cluster: Cluster, event: event_types.BaseEvent) -> None:
    """The reducer of an event that is recorded only for the audit trail."""


# The reducer of each type in `event_types.Event`.
REDUCERS: dict[type, Callable[[Cluster, Any], None]] = {
    event_types.ServiceStarted: _apply_service_started,
    event_types.ClockStepped: clock.apply_clock_step,
    event_types.ServicePaused: _apply_service_paused,
    event_types.ServiceResumed: _apply_service_resumed,
    event_types.TokenCreated: _apply_token_created,
    event_types.TokenRevoked: _apply_token_revoked,
    event_types.ConfigChanged: queues.apply_config_changed,
    event_types.QueueCreated: queues.apply_queue_created,
    event_types.QueueRemoved: queues.apply_queue_removed,
    event_types.QueueExceeded: queues.apply_queue_exceeded,
    event_types.QueueRestored: queues.apply_queue_restored,
    event_types.NodeRegistered: nodes.apply_node_registered,
    event_types.NodeDrained: nodes.apply_node_drained,
    event_types.NodeUndrained: nodes.apply_node_undrained,
    event_types.NodeLost: nodes.apply_node_lost,
    event_types.NodeRemoved: nodes.apply_node_removed,
    event_types.DeviceChanged: nodes.apply_device_changed,
    event_types.ForeignAdded: nodes.apply_foreign_added,
    event_types.ForeignResized: nodes.apply_foreign_resized,
    event_types.ForeignRemoved: nodes.apply_foreign_removed,
    event_types.ApplicationSubmitted: _apply_application_submitted,
    event_types.ApplicationRejected: _ignore_event,
    event_types.ApplicationMoved: _apply_application_moved,
    event_types.ApplicationRenewed: _apply_application_renewed,
    event_types.ApplicationStopping: _apply_application_stopping,
    event_types.ApplicationEnded: _apply_application_ended,
    event_types.ApplicationCorrected: corrections.apply_application_corrected,
    event_types.RequestWaiting: containers.apply_request_waiting,
    event_types.ContainerRequested: containers.apply_container_requested,
    event_types.ContainerReserved: containers.apply_container_reserved,
    event_types.ContainerUnreserved: containers.apply_container_unreserved,
    event_types.ContainerAllocated: containers.apply_container_allocated,
    event_types.ContainerDeallocated: containers.apply_container_deallocated,
    event_types.ContainerAdopted: containers.apply_container_adopted,
    event_types.ContainerResized: containers.apply_container_resized,
    event_types.ContainerStarted: containers.apply_container_started,
    event_types.ContainerPreempting: containers.apply_container_preempting,
    event_types.PreemptionObserved: containers.apply_preemption_observed,
    event_types.ContainerSpared: containers.apply_container_spared,
    event_types.ContainerStopping: containers.apply_container_stopping,
    event_types.ContainerPreempted: containers.apply_container_preempted,
    event_types.ContainerReleased: containers.apply_container_released,
    event_types.ContainerLost: containers.apply_container_lost,
    event_types.ContainerCorrected: corrections.apply_container_corrected,
}
