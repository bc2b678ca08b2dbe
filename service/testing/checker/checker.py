"""Checks a log commit by commit, and raises `ViolationError` at the first violated invariant."""

from ....events import event_types
from ....events.records import Record
from ....events.units import Instant
from .capacity import (
    NodeCapacity,
    find_certain_placement,
    find_placement_ignoring_quotas,
    iter_quotas,
    passes_node_filters,
)
from .lifecycle import LifecycleChecker
from .policy import PolicyChecker
from .preemption import PreemptionChecker
from .reference_model import (
    ACTIVE_STATES,
    ALLOCATED_STATES,
    WAITING_STATES,
    ModelContainer,
    ReferenceModel,
    ViolationError,
    to_milli_resources,
)

# The container states in which each event type is valid.
_SOURCE_STATES: dict[type, tuple[str, ...]] = {
    event_types.ContainerRequested: ("pending",),
    event_types.ContainerAdopted: ("pending",),
    event_types.ContainerReserved: WAITING_STATES,
    event_types.ContainerUnreserved: ("reserved",),
    event_types.ContainerAllocated: WAITING_STATES,
    event_types.ContainerDeallocated: ("allocated",),
    event_types.ContainerResized: ALLOCATED_STATES,
    event_types.ContainerStarted: ("allocated", "preempting", "stopping"),
    event_types.ContainerPreempting: (*ACTIVE_STATES, "preempting"),
    event_types.PreemptionObserved: (*ALLOCATED_STATES, "reserved"),
    event_types.ContainerSpared: ("preempting",),
    event_types.ContainerStopping: ALLOCATED_STATES,
    event_types.ContainerPreempted: ("preempting",),
    event_types.ContainerReleased: WAITING_STATES + ALLOCATED_STATES,
    event_types.ContainerLost: ALLOCATED_STATES,
}


def _is_reported_preemption(record: Record) -> bool:
    """Return whether a node reports a preemption that the log has lost or overridden."""
    return record.cause.kind == "node" and isinstance(record.event, event_types.ContainerPreempting)


class LogChecker:
    """Maintains the reference model, and runs every check on each record and each idle state."""

    def __init__(self) -> None:
        self.model = ReferenceModel()
        self.position = 0
        self._last_event_at: Instant = 0
        self._preemption_checker = PreemptionChecker(self.model)
        self._lifecycle_checker = LifecycleChecker(self.model)
        self._policy_checker = PolicyChecker(self.model)
        self._idempotency_keys: set[str] = set()
        # Gang members that were waiting when another member was allocated in this commit.
        self._unallocated_gang_members: dict[ModelContainer, None] = {}

    def check_commit(self, records: list[Record]) -> None:
        for record in records:
            if isinstance(record.event, event_types.ClockStepped):
                self._last_event_at += record.event.offset
            if record.position != self.position + 1 or record.at < self._last_event_at:
                raise ViolationError(f"position {record.position} is out of order in the log")
            self.position, self._last_event_at = record.last_position, record.at
            try:
                if not _is_reported_preemption(record):
                    self._preemption_checker.check_record(record)
                self._policy_checker.check_record(record)
                self._lifecycle_checker.check_record(record)
                self._check_record(record)
            except KeyError as error:
                unknown_id = str(error.args[0])
                message = f"position {record.position} names {unknown_id}, which is not live"
                raise ViolationError(message, unknown_id) from None
        self._preemption_checker.check_commit_end()
        self._lifecycle_checker.check_commit_end()
        gang_members, self._unallocated_gang_members = self._unallocated_gang_members, {}
        for container in gang_members:
            if container.state in WAITING_STATES:
                message = f"a commit allocates part of a gang, and omits {container.id}"
                raise ViolationError(message, container.application.spec.application)

    def _check_record(self, record: Record) -> None:
        event, model = record.event, self.model
        if record.idempotency_record:
            if record.idempotency_record.key in self._idempotency_keys:
                raise ViolationError(f"{record.idempotency_record.key} took effect twice")
            self._idempotency_keys.add(record.idempotency_record.key)
        self._check_ids(event)
        model.apply_event(event, record.at)
        if isinstance(event, event_types.ApplicationSubmitted) and not event.force:
            self._check_admission(event)
        if isinstance(event, event_types.ContainerCorrected):
            return self._check_correction(event)
        if not isinstance(event, event_types.NodeBatchEvent):
            return None
        for index, id in enumerate(event.containers):
            container = model.containers[id]
            if container.state not in (
                ALLOCATED_STATES if _is_reported_preemption(record) else _SOURCE_STATES[type(event)]
            ):
                raise ViolationError(
                    f"{type(event).__name__} is invalid for {id} in state {container.state}", id
                )
            if container.state in ALLOCATED_STATES and event.nodes[index] != container.node_id:
                raise ViolationError(
                    f"{id} is on {container.node_id}, not {event.nodes[index]}", id
                )
            if isinstance(event, event_types.ContainerAllocated):
                # A node's report of a command that already ran is valid regardless of the current
                # limits.
                if not (container.is_command and record.cause.kind == "node"):
                    self._check_allocation(container, event, index)
            elif isinstance(event, event_types.ContainerPreempted):
                self._check_kill(container, record)
            elif isinstance(event, event_types.ContainerResized):
                self._check_resize(container, event)
            model.apply_container_event(container, event, index, record.at)
        return None

    def _check_correction(self, event: event_types.ContainerCorrected) -> None:
        for id in event.containers:
            if id not in self.model.ended:
                raise ViolationError(f"{id} is corrected, but has not ended", id)

    def _check_ids(self, event: event_types.Event) -> None:
        model, new_ids = self.model, []
        match event:
            case event_types.ApplicationSubmitted():
                new_ids = [event.application]
            case event_types.ContainerRequested() | event_types.ContainerAdopted():
                new_ids = event.containers
            case event_types.ApplicationEnded() if model.applications[event.application].containers:
                message = f"{event.application} ends with live containers"
                raise ViolationError(message, event.application)
            case event_types.NodeLost() | event_types.NodeRemoved():
                for container in model.containers.values():
                    if container.node_id == event.node:
                        raise ViolationError(
                            f"{container.id} outlives node {event.node}", container.id
                        )
            case _:
                pass
        for id in new_ids:
            if id in model.containers or id in model.applications or id in model.ended:
                raise ViolationError(f"the id {id} is used twice", id)

    def _check_admission(self, event: event_types.ApplicationSubmitted) -> None:
        id = event.application
        queues = [config for _, config in self.model.iter_queue_chain(self.model.applications[id])]
        acls = [acl for queue in queues for acl in (queue.submit_acl, queue.admin_acl)]
        if any(queue.stopped for queue in queues) or not queues[-1].leaf:
            raise ViolationError(
                f"{id} is admitted to {event.queue}, which accepts no applications", id
            )
        if not (event.by_admin or any(acl.allows_user(event.user, event.groups) for acl in acls)):
            raise ViolationError(f"{id} is admitted to {event.queue}, whose ACLs deny its user", id)

    def _check_allocation(
        self, container: ModelContainer, event: event_types.ContainerAllocated, index: int
    ) -> None:
        id, node_id = container.id, event.nodes[index]
        node = self.model.nodes[node_id]
        if self.model.is_paused:
            raise ViolationError(f"{id} is allocated while the service is paused", id)
        if not passes_node_filters(node, container):
            raise ViolationError(
                f"{id} is allocated on {node_id}, which fails the node filters", id, node_id
            )
        if shortage := NodeCapacity(node).find_shortage(
            container, event.devices[index] if event.devices else ()
        ):
            raise ViolationError(f"{id} overcommits {node_id}, which lacks {shortage}", id, node_id)
        for quota in iter_quotas(self.model, container.application):
            # A percentage may have been rounded up.
            if quota.is_exceeded_by([container], (), tolerance=1):
                raise ViolationError(f"{id} is allocated beyond {quota.name}", id)
        if container.options.gang and container not in self._unallocated_gang_members:
            self._unallocated_gang_members |= dict.fromkeys(
                container.get_gang_members(WAITING_STATES)
            )

    def _check_resize(self, container: ModelContainer, event: event_types.ContainerResized) -> None:
        if to_milli_resources(event.previous) != container.resources:
            raise ViolationError(
                f"{container.id} is resized from a size that it did not have", container.id
            )
        if to_milli_resources(event.resources)["gpu"] != container.resources["gpu"]:
            raise ViolationError(
                f"{container.id} is resized to another amount of GPU", container.id
            )

    def _check_kill(self, container: ModelContainer, record: Record) -> None:
        if record.cause.kind == "rule" and record.at < (container.deadline or 0):
            raise ViolationError(f"{container.id} is killed before its deadline", container.id)

    def check_idle_state(self, now: Instant) -> None:
        """Raise if the engine is idle at `now` although an allocation or a timeout is due."""
        if not self.model.is_paused:
            self._lifecycle_checker.check_idle_state(now)
            self._check_nothing_fits()
            self._policy_checker.check_idle_state(now)

    def _check_nothing_fits(self) -> None:
        """Raise if a waiting container or gang certainly fits alongside all other reservations."""
        model = self.model
        reservations = [
            container for container in model.containers.values() if container.state == "reserved"
        ]
        # If no node has an allocation that could end, reservations that block one another are a
        # deadlock, so they are ignored.
        if not any(node.containers or node.foreign for node in model.nodes.values()):
            reservations = []
        checked_keys: set[object] = set()
        fits_by_class: dict[object, bool] = {}
        for container in model.containers.values():
            key = (
                container.application,
                container.options.gang
                or (id(container.resources), container.state, container.node_id),
            )
            if container.state not in WAITING_STATES or key in checked_keys:
                continue
            checked_keys.add(key)
            members = container.get_gang_members(WAITING_STATES)
            # Placing a heterogeneous gang is a heuristic search, which may miss a solution.
            if any(
                (member.resources, member.options) != (container.resources, container.options)
                for member in members
            ):
                continue
            if container.options.gang and container.get_gang_members(("preempting", "stopping")):
                continue
            required_node_ids: list[str] = []
            if len(members) == 1:
                # If its equivalence class fits on no node, it can fit only on its reserved node.
                equivalence_class = (
                    container.application.spec.partition,
                    container.options,
                    *container.resources.items(),
                )
                if equivalence_class not in fits_by_class:
                    fits_by_class[equivalence_class] = bool(
                        find_placement_ignoring_quotas(model, members, reservations)
                    )
                if not fits_by_class[equivalence_class]:
                    if not (container.node_id and reservations):
                        continue
                    required_node_ids = [container.node_id]
            other_reservations = [
                reservation for reservation in reservations if reservation not in members
            ]
            if node_ids := find_certain_placement(
                model, members, other_reservations, required_node_ids=required_node_ids
            ):
                raise ViolationError(
                    f"{container.id} waits, but fits on {node_ids[0]}", container.id, node_ids[0]
                )
