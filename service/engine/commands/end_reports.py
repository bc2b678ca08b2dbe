"""Converts a node's reports of container terminations into events."""

from collections.abc import Iterable
from typing import Literal

from ....events import event_types
from ....events.units import SECOND, Instant, to_microseconds
from ....projections.state.nodes import Node
from ....projections.state.workloads import Container
from ...scheduling import lifecycle
from ...scheduling.lifecycle import Measurement
from ...wire.agent_protocol import ContainerExit
from .transaction import Transaction

# `requeued` means lost before it started, or through a fault of the node.
EndKind = Literal[event_types.ReleaseReason, "preempted", "lost", "requeued"]

MISSING_MESSAGE = "its node no longer reports it"
# The cap on the time that a report waited in the service, which a clock step could inflate.
_MAX_QUEUE_TIME = 3600 * SECOND


def get_node_containers(node: Node, ids: Iterable[str]) -> list[Container]:
    return [node.containers[id] for id in dict.fromkeys(ids) if id in node.containers]


def measure_end(
    end: ContainerExit, now: Instant, received_at: Instant | None
) -> Measurement | None:
    """Return the measured runtime and delay, or None if absent, as from a 1.0.0 agent."""
    if end.never_started:
        return Measurement(0, 0)
    if end.runtime is None:
        return None
    queue_time = 0 if received_at is None else min(max(now - received_at, 0), _MAX_QUEUE_TIME)
    return Measurement(to_microseconds(end.runtime), to_microseconds(end.age or 0) + queue_time)


def _classify_end(end: ContainerExit, container: Container, ended_at: Instant) -> EndKind:
    """Return how `container` ended, from the node's report and any eviction notice."""
    notice = container.eviction_notice
    if end.lost:
        return "requeued" if end.never_started or end.blame == "node" else "lost"
    if end.signalled:
        # The node's stop reason takes precedence if its time limit expired first, whatever notice
        # the service has issued since. It also does over the service's fallback notice for that
        # limit, which must not replace a stop that the node has already executed.
        is_backstop = lifecycle.is_time_limit_order(container)
        if end.stop_reason and (not notice or is_backstop or end.stop_reason == "expired"):
            return end.stop_reason
        if notice:
            return notice.reason or "preempted"
    elif end.exit_code and notice and container.state == "preempting":
        # A gang member fails once its peers have exited, which may be before its own signal
        # arrives.
        is_gang = container.request.options.on_member_failure == "stop_gang"
        if is_gang and ended_at >= notice.deadline - notice.grace_period:
            return "preempted"
    return "failed" if end.exit_code else "completed"


def record_ends(
    tx: Transaction, node: Node, ends: list[ContainerExit], received_at: Instant | None
) -> None:
    """Emit the events for `ends`. An end of a container that is not on `node` is ignored."""
    measurements: dict[str, Measurement] = {}
    groups: dict[tuple[object, ...], list[ContainerExit]] = {}
    for end in ends:
        if measurement := measure_end(end, tx.now, received_at):
            measurements[end.id] = measurement
        key = (end.exit_code, end.message, end.signalled, end.stop_reason, end.lost)
        groups.setdefault((*key, end.never_started, end.blame), []).append(end)

    def get_end_kind(end: ContainerExit, container: Container) -> EndKind:
        _, delay = measurements.get(container.id, (0, 0))
        return _classify_end(end, container, tx.now - delay)

    for group in groups.values():
        end, remaining = group[0], get_node_containers(node, (end.id for end in group))
        # The end of a master or a member may stop others, so those are classified after it.
        while remaining := [container for container in remaining if not container.termination]:
            kind = get_end_kind(end, remaining[0])
            containers = [c for c in remaining if get_end_kind(end, c) == kind]
            _end_containers(tx, containers, kind, end, measurements)


def _end_containers(
    tx: Transaction,
    containers: list[Container],
    kind: EndKind,
    end: ContainerExit,
    measurements: lifecycle.Measurements,
) -> None:
    emitter, cause = tx.emitter, tx.cause
    if kind in ("lost", "requeued"):
        message, requeue = end.message or MISSING_MESSAGE, kind == "requeued"
        lifecycle.lose_containers(
            emitter, containers, cause, message, requeue=requeue, measurements=measurements
        )
    elif kind == "preempted":
        # The eviction notice that the node acted on is missing from a restored log, or the time
        # limit's fallback notice has replaced it.
        for _, fields in lifecycle.split_batches(c for c in containers if c.state != "preempting"):
            tx.emit(event_types.ContainerPreempting(*fields, deadline=tx.now))
        lifecycle.preempt_containers(emitter, containers, cause, end.exit_code, measurements)
    else:
        lifecycle.release_containers(
            emitter, containers, cause, kind, end.exit_code, end.message, measurements
        )
