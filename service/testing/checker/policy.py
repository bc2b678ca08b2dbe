"""Checks the default policy: node choice, backfill, missing members and deadlocked masters."""

from msgspec.structs import replace

from ....events import event_types
from ....events.queue_config import PartitionConfig, Policy
from ....events.records import Record
from ....events.units import Instant, to_microseconds
from .capacity import NodeCapacity, find_certain_placement, list_feasible_nodes, passes_node_filters
from .preemption import is_deadlock_victim
from .reference_model import (
    ACTIVE_STATES,
    ALLOCATED_STATES,
    WAITING_STATES,
    ModelContainer,
    ReferenceModel,
    ViolationError,
)


class PolicyChecker:
    """Checks only the cases in which the documented policy allows a single outcome."""

    def __init__(self, model: ReferenceModel) -> None:
        self._model = model
        self._partitions: dict[str, PartitionConfig] = {}
        self._last_event_at: Instant = 0

    def check_record(self, record: Record) -> None:
        """Check `record`. Call it before `record` is applied to the model."""
        event, self._last_event_at = record.event, record.at
        if isinstance(event, event_types.ConfigChanged):
            self._partitions = {config.name: config for config in event.config.partitions}
        elif isinstance(event, event_types.ContainerAllocated) and record.cause.kind == "rule":
            # The model does not yet include this event, so it is accurate only for the first
            # container.
            container = self._model.containers[event.containers[0]]
            if not container.options.gang:
                self._check_node_choice(container, event.nodes[0], record.at)
            if not _is_missing_member(container):
                self._check_missing_members()

    def _check_missing_members(self) -> None:
        """Raise if the only missing member of a gang fits, ignoring ordinary reservations."""
        waiting = [
            container
            for container in self._model.containers.values()
            if container.state in WAITING_STATES
        ]
        missing_members = [container for container in waiting if _is_missing_member(container)]
        for member in missing_members:
            if not member.is_preemptor and len(member.get_gang_members(WAITING_STATES)) == 1:
                reservations = [
                    container
                    for container in waiting
                    if container.state == "reserved" and container is not member
                    if container.is_preemptor or container in missing_members
                ]
                self._check_does_not_fit(member, reservations, "its gang runs without it")

    def _check_node_choice(self, container: ModelContainer, node_id: str, now: Instant) -> None:
        """Raise if `node_id` is a failed node or a GPU node that `container` must avoid."""
        model = self._model
        if node_id in container.failed_nodes and self._avoids_failed_nodes(container, now):
            raise ViolationError(
                f"{container.id} returns to {node_id}, where it failed", container.id
            )
        has_node_order = (
            self._partitions[container.application.spec.partition].node_order is not None
        )
        has_gpus = model.nodes[node_id].spec.capacity.get("gpu")
        if (
            has_node_order
            or not has_gpus
            or container.resources["gpu"]
            or container.node_id == node_id
        ):
            return
        excluded = {
            other.node_id for other in model.containers.values() if other.state == "reserved"
        }
        excluded.update(container.failed_nodes)
        for other_node_id, node in model.nodes.items():
            is_candidate = other_node_id not in excluded and not node.spec.capacity.get("gpu")
            if (
                is_candidate
                and passes_node_filters(node, container)
                and not NodeCapacity(node).find_shortage(container)
            ):
                message = (
                    f"{container.id} is allocated on the GPU node {node_id}, "
                    f"but fits on {other_node_id}"
                )
                raise ViolationError(message, container.id, other_node_id)

    def _get_policy(self, container: ModelContainer) -> Policy:
        return self._model.queues[
            container.application.spec.partition, container.application.queue
        ].policy

    def _is_within_avoid_timeout(self, container: ModelContainer, now: Instant) -> bool:
        return now < container.requested_at + to_microseconds(
            self._get_policy(container).retry_avoid_timeout
        )

    def _avoids_failed_nodes(self, container: ModelContainer, now: Instant) -> bool:
        nodes = list_feasible_nodes(self._model, container)
        has_other_node = any(node.spec.node not in container.failed_nodes for node in nodes)
        return has_other_node and self._is_within_avoid_timeout(container, now)

    def check_idle_state(self, now: Instant) -> None:
        """Raise if the engine is idle although the policy requires an allocation or eviction."""
        model = self._model
        reservations = [
            container for container in model.containers.values() if container.state == "reserved"
        ]
        is_backfill_allowed = reservations and all(
            self._allows_backfill(reservation, now) for reservation in reservations
        )
        self._check_missing_members()
        for container in model.containers.values():
            if (
                container.state not in WAITING_STATES
                or container.is_preemptor
                or container.options.gang
            ):
                continue
            other_reservations = [
                reservation for reservation in reservations if reservation is not container
            ]
            if container.failed_nodes and not self._is_within_avoid_timeout(container, now):
                self._check_does_not_fit(
                    container, other_reservations, "its retry.avoid.timeout has passed"
                )
            if is_backfill_allowed and container.state == "pending" and not container.failed_nodes:
                max_runtime = min(
                    self._get_policy(reservation).backfill_runtime for reservation in reservations
                )
                if container.options.max_runtime and container.options.max_runtime <= max_runtime:
                    self._check_does_not_fit(container, [], "it may backfill")
            self._check_deadlock(container, reservations, now)

    def _check_does_not_fit(
        self, container: ModelContainer, reservations: list[ModelContainer], context: str
    ) -> None:
        if node_ids := find_certain_placement(
            self._model, [replace(container, failed_nodes=())], reservations
        ):
            message = f"{container.id} waits, though {context} and it fits on {node_ids[0]}"
            raise ViolationError(message, container.id, node_ids[0])

    def _allows_backfill(self, reservation: ModelContainer, now: Instant) -> bool:
        """Return whether `reservation` is past `backfill.delay` and has no finite shadow time."""
        eligible_at = reservation.requested_at + to_microseconds(
            self._get_policy(reservation).backfill_delay
        )
        if (
            reservation.is_preemptor
            or reservation.options.gang
            or reservation.node_id is None
            or now < eligible_at
        ):
            return False
        node = self._model.nodes[reservation.node_id]
        time_limited_containers = [
            container for container in node.containers.values() if container.options.max_runtime
        ]
        return NodeCapacity(node, time_limited_containers).find_shortage(reservation) is not None

    def _check_deadlock(
        self, container: ModelContainer, reservations: list[ModelContainer], now: Instant
    ) -> None:
        """Raise if only masters run, and preempting one in its leaf would let `container` fit."""
        model, policy, partition = (
            self._model,
            self._get_policy(container),
            container.application.spec.partition,
        )
        if not any(
            other.state in ACTIVE_STATES
            for other in container.application.containers.values()
            if other.is_master
        ):
            return
        # If the state has not changed since this time, a preemption cycle has examined it.
        last_cycle_at = now - to_microseconds(
            model.queues[partition, "root"].policy.preemption_interval
        )
        eligible_at = max(
            self._last_event_at, container.requested_at + to_microseconds(policy.preemption_delay)
        )
        is_enabled = self._partitions[partition].preemption and not policy.preemption_observe
        allocated_containers = [
            other for other in model.containers.values() if other.state in ALLOCATED_STATES
        ]
        if (
            not (is_enabled and container.options.preempts and eligible_at <= last_cycle_at)
            or any(
                not allocated.is_master or allocated.state not in ACTIVE_STATES
                for allocated in allocated_containers
            )
            or any(node.foreign for node in model.nodes.values())
            or any(
                reservation.is_preemptor or reservation.options.priority > 0
                for reservation in reservations
            )
            or container.options.priority < 0
        ):
            return
        for victim in allocated_containers:
            is_simple = (
                victim.application.queue == container.application.queue and not victim.options.gang
            )
            is_exempt = victim.exempt_until > last_cycle_at or victim.options.is_privileged_pin
            if (
                is_simple
                and not is_exempt
                and victim.options.priority <= 0
                and is_deadlock_victim(model, victim, container)
                and find_certain_placement(model, [container], [], [victim])
            ):
                message = (
                    f"{container.id} is deadlocked, though the master {victim.id} is preemptible"
                )
                raise ViolationError(message, container.id, victim.id)


def _is_missing_member(container: ModelContainer) -> bool:
    """Return whether `container` replaces a member of a gang that is still running."""
    is_replacement = bool(container.options.gang) and container.first_attempt_id != container.id
    if not is_replacement or container.options.on_member_failure != "continue":
        return False
    return bool(container.get_gang_members(ACTIVE_STATES)) and not container.get_gang_members(
        ("preempting", "stopping")
    )
