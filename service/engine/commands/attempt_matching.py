"""Matches a node's workloads to live containers, even if a restored log lacks their starts."""

from msgspec.structs import replace

from ....events import event_types
from ....events.units import Instant
from ....projections.state.nodes import Node
from ....projections.state.workloads import WAITING_STATES, Container
from ...scheduling import lifecycle
from ...scheduling.nodes.filters import find_mismatch
from ...wire.agent_protocol import ContainerDescriptor
from .transaction import Transaction

# Identifies a container across attempts: (application id, its `logged_at`, request serial, index).
_AttemptKey = tuple[str, Instant, int, int]


def _get_container_key(container: Container) -> _AttemptKey:
    request = container.request
    return (
        request.application.id,
        request.application.logged_at,
        request.ordering_serial,
        container.index,
    )


def get_workload_key(workload: ContainerDescriptor) -> _AttemptKey:
    return workload.application, workload.submitted_at, workload.request_serial, workload.index


def _is_same_container(container: Container, workload: ContainerDescriptor) -> bool:
    """Return whether `workload` is `container`, rather than one with its id from another log."""
    request = container.request
    if not request.options.constraints.agent:
        return False
    # An adopted container, which has no `launch`, does not have its original request time.
    if request.launch is None or request.logged_at == workload.requested_at:
        return True
    return request.attempt == workload.attempt and _get_container_key(
        container
    ) == get_workload_key(workload)


class LiveAttempts:
    """Finds the live attempt of a container, indexing each application when it is first needed."""

    def __init__(self, tx: Transaction) -> None:
        self._applications = tx.cluster.applications
        self._indexes: dict[str, dict[_AttemptKey, Container]] = {}

    def find_attempt(self, workload: ContainerDescriptor) -> Container | None:
        application = self._applications.get(workload.application)
        if application is None or application.outcome:
            return None
        if application.id not in self._indexes:
            containers = application.containers.values()
            self._indexes[application.id] = {_get_container_key(c): c for c in containers}
        container = self._indexes[application.id].get(get_workload_key(workload))
        return container if container and not container.termination else None


def match_workload(
    tx: Transaction, node: Node, workload: ContainerDescriptor, attempts: LiveAttempts
) -> bool:
    """Return whether `workload` is a live container on `node`, after binding it if possible."""
    container = node.containers.get(workload.id)
    if container and _is_same_container(container, workload):
        return True
    return _bind_workload(tx, node, workload, attempts)


def _bind_workload(
    tx: Transaction, node: Node, workload: ContainerDescriptor, attempts: LiveAttempts
) -> bool:
    """Allocate to `node` a container that it started after the backup of a restored log.

    If `workload` is a later attempt than the live one, it replaces that. Return False if no
    container can be bound.
    """
    container = tx.cluster.containers.get(workload.id)
    if container:
        is_bindable = _is_same_container(container, workload) and container.started_at is None
    else:
        container = None if tx.is_id_in_use(workload.id) else attempts.find_attempt(workload)
        is_bindable = container and container.request.attempt <= workload.attempt
    if not (container and is_bindable and _accepts_container(node, container)):
        return False
    # Once the log has resumed, an allocation elsewhere may be running.
    if container.state not in WAITING_STATES and tx.cluster.paused_at is None:
        return False
    application = container.request.application
    if reservation := container.reservation:
        reserved_containers = [
            c for c in application.containers.values() if c.reservation == reservation
        ]
        lifecycle.unreserve_containers(tx.emitter, reserved_containers, tx.cause)
    if container.id != workload.id:
        _replace_attempt(tx, container, workload)
    elif container.state == "allocated":
        deallocate_containers(tx, [container])
    elif container.state != "pending":
        return False
    devices = [workload.devices] if workload.devices else []
    tx.emit(event_types.ContainerAllocated(application.id, [workload.id], [node.id], devices))
    return True


def _accepts_container(node: Node, container: Container) -> bool:
    """Return whether `container` could have been placed on `node`, ignoring current taints."""
    request = container.request
    spec = request.application.spec
    user = None if spec.by_admin else spec.user
    return bool(
        request.launch
        and spec.partition == node.spec.partition
        and not find_mismatch(replace(node.spec, taints=()), request.options.constraints, user)
    )


def _replace_attempt(tx: Transaction, container: Container, workload: ContainerDescriptor) -> None:
    """End `container`, and request `workload` as its next attempt."""
    message = f"replaced by {workload.id}, which ran after the log was backed up"
    [(_, fields)] = lifecycle.split_batches([container])
    if container.state in WAITING_STATES:
        tx.emit(event_types.ContainerReleased(*fields, reason="cancelled", message=message))
    else:
        tx.emit(event_types.ContainerLost(*fields, message=message))
    lifecycle.request_attempt(
        tx.emitter,
        container.request.application,
        container.to_previous_attempt(),
        tx.cause,
        retried=workload.retried,
        id=workload.id,
        attempt=workload.attempt,
    )


def deallocate_containers(tx: Transaction, containers: list[Container]) -> None:
    for _, fields in lifecycle.split_batches(containers):
        tx.emit(event_types.ContainerDeallocated(*fields))
