"""Commands that start, release, adopt and resize containers."""

import math
from collections.abc import Iterable

from ....events import event_types
from ....events.specs import SchedulingOptions
from ....events.units import SECOND, Resources, to_milli
from ....projections.state.nodes import Node
from ....projections.state.workloads import WAITING_STATES, Container
from ....projections.summaries import ContainerSummary
from ...scheduling import lifecycle
from ...scheduling.nodes.devices import choose_devices_for_running
from ...wire.errors import ConflictError, ForbiddenError, InvalidError, NotFoundError
from ...wire.requests import AdoptionSpec, ReleaseSpec
from .applications import require_owner
from .request_admission import NewIdValidator, check_container_limits
from .transaction import Command, Transaction, format_item_prefix

# How long a container is exempt from preemption after its node refuses an eviction.
_EVICTION_EXEMPTION_DURATION = 60 * SECOND


def _get_authorized_containers(tx: Transaction, ids: list[str], action: str) -> list[Container]:
    """Return the live containers among `ids`, after authorizing the caller for each."""
    check_container_limits(tx, len(ids), already_running=True)
    if not tx.caller.node:
        tx.require_user_or_admin(f"{action} containers")
    live: list[Container] = []
    for id in dict.fromkeys(ids):
        container = tx.cluster.containers.get(id)
        if container is None:
            if not isinstance(tx.find_finished(id), ContainerSummary):
                raise NotFoundError(f"ids: there is no container {id}")
            continue
        if not tx.caller.node:
            require_owner(tx, container.request.application, f"{action} containers of")
        elif (
            container.state in WAITING_STATES
            or not container.node
            or container.node.id != tx.caller.node
        ):
            raise ForbiddenError(f"ids: container {id} is not on node {tx.caller.node}")
        live.append(container)
    return live


def _is_authoritative(tx: Transaction, node: Node) -> bool:
    """Return whether the caller's report of a container's end on `node` is authoritative.

    On a node with an agent, only the agent's report is.
    """
    if not node.spec.confirms or tx.caller.node:
        return True
    return tx.caller.is_admin and not node.spec.agent


class StartContainers(Command[None]):
    """Record that allocated containers have started."""

    kind = "Start"

    ids: list[str]

    def get_referenced_ids(self) -> Iterable[str]:
        return self.ids

    def run(self, tx: Transaction) -> None:
        containers = _get_authorized_containers(tx, self.ids, "start")
        for container in containers:
            if container.state in WAITING_STATES:
                raise ConflictError(f"ids: container {container.id} has not been allocated")
        for _, fields in lifecycle.split_batches(c for c in containers if c.started_at is None):
            tx.emit(event_types.ContainerStarted(*fields))


class ReleaseContainers(Command[None]):
    """Record that containers have ended, or ask their node to stop them."""

    kind = "Release"

    spec: ReleaseSpec

    def get_referenced_ids(self) -> Iterable[str]:
        return self.spec.ids

    def run(self, tx: Transaction) -> None:
        spec = self.spec
        remaining = _get_authorized_containers(tx, spec.ids, "release")
        # The end of a master may end or stop other containers, so classify again after each group.
        while remaining := [container for container in remaining if not container.termination]:
            actions = [self._classify_release(tx, container) for container in remaining]
            action = actions[0]
            containers = [
                c
                for c, container_action in zip(remaining, actions, strict=True)
                if container_action == action
            ]
            remaining = [
                c
                for c, container_action in zip(remaining, actions, strict=True)
                if container_action != action
            ]
            match action:
                case "stop":
                    lifecycle.stop_containers(
                        tx.emitter, containers, tx.cause, "cancelled", spec.message
                    )
                case "preempted":
                    lifecycle.preempt_containers(tx.emitter, containers, tx.cause, spec.exit_code)
                case "completed" | "failed" | "cancelled" | "expired":
                    code, message = spec.exit_code, spec.message
                    lifecycle.release_containers(
                        tx.emitter, containers, tx.cause, action, code, message
                    )

    def _classify_release(self, tx: Transaction, container: Container) -> str:
        """Return "stop" if it must first be stopped, else "preempted" or its release reason."""
        node, notice, spec = container.node, container.eviction_notice, self.spec
        if container.state in WAITING_STATES or node is None:
            return "stop"
        if not _is_authoritative(tx, node):
            # The owner may end a container that has no command, even on an agent's node.
            if container.request.options.constraints.agent or not node.spec.agent:
                return "stop"
        elif notice and node.spec.confirms and spec.signalled is not False:
            if notice.reason:
                return notice.reason
            if spec.signalled or spec.exit_code != 0:
                return "preempted"
        return "cancelled" if spec.cancelled else "failed" if spec.exit_code else "completed"


class ReportLost(Command[None]):
    """Record that containers are missing from their node, and so are known not to be running."""

    kind = "ReportLost"

    ids: list[str]
    message: str

    def get_referenced_ids(self) -> Iterable[str]:
        return self.ids

    def run(self, tx: Transaction) -> None:
        containers = _get_node_reported_containers(tx, self.ids, "report the loss of")
        lifecycle.lose_containers(tx.emitter, containers, tx.cause, self.message, requeue=True)


class RefusePreemption(Command[None]):
    """Record that a node refuses to evict containers, so their preemptor needs other victims."""

    kind = "RefusePreemption"

    ids: list[str]

    def get_referenced_ids(self) -> Iterable[str]:
        return self.ids

    def run(self, tx: Transaction) -> None:
        containers = _get_node_reported_containers(tx, self.ids, "refuse the preemption of")
        for _, fields in lifecycle.split_batches(c for c in containers if c.state == "preempting"):
            tx.emit(
                event_types.ContainerSpared(
                    *fields, refused_until=tx.now + _EVICTION_EXEMPTION_DURATION
                )
            )


def _get_node_reported_containers(tx: Transaction, ids: list[str], action: str) -> list[Container]:
    if not tx.caller.node:
        tx.require_admin(f"{action} containers")
    return [
        container
        for container in _get_authorized_containers(tx, ids, action)
        if container.state not in WAITING_STATES
    ]


class AdoptContainers(Command[None]):
    """Adopt containers that are already running, or resize them. Queue limits do not apply."""

    kind = "Adopt"

    specs: list[AdoptionSpec]

    def get_referenced_ids(self) -> Iterable[str]:
        return [id for spec in self.specs for id in (spec.id, spec.application)]

    def run(self, tx: Transaction) -> None:
        tx.require_admin("adopt containers")
        check_container_limits(tx, len(self.specs), already_running=True)
        ids = NewIdValidator(tx)
        resources_by_id: dict[str, Resources] = {}
        changes: dict[str, tuple[AdoptionSpec, Resources]] = {}
        for index, spec in enumerate(self.specs):
            field_prefix = format_item_prefix(index, len(self.specs))
            resources = tx.validate_container_resources(spec.resources, f"{field_prefix}resources")
            if resources_by_id.setdefault(spec.id, resources) != resources:
                raise ConflictError(
                    f"{field_prefix}id: {spec.id} is given twice, with other resources"
                )
            if _is_already_adopted(tx, spec, resources) or changes.get(spec.id) == (
                spec,
                resources,
            ):
                continue
            if existing := tx.cluster.containers.get(spec.id):
                if conflict := _find_resize_conflict(existing, spec, resources):
                    raise ConflictError(f"{field_prefix}id: {spec.id} {conflict}")
            elif isinstance(tx.find_finished(spec.id), ContainerSummary):
                raise ConflictError(
                    f"{field_prefix}id: {spec.id} has ended, and no id is used twice", "id_in_use"
                )
            else:
                _check_adoption(tx, spec, field_prefix)
                check_devices(spec.devices or (), resources, f"{field_prefix}devices")
                ids.reserve_id(spec.id, f"{field_prefix}id")
            changes[spec.id] = (spec, resources)
        for spec, resources in changes.values():
            if existing := tx.cluster.containers.get(spec.id):
                resize_container(tx, existing, resources)
            else:
                _adopt_container(tx, spec, resources)


def _is_already_adopted(tx: Transaction, spec: AdoptionSpec, resources: Resources) -> bool:
    """Return whether the container exists with the same application, node and resources."""
    if container := tx.cluster.containers.get(spec.id):
        request = container.request
        node = container.node.id if container.node and not container.reservation else None
        existing = (request.application.id, node, request.requirement.resources)
    elif isinstance(ended := tx.find_finished(spec.id), ContainerSummary):
        existing = (ended.application, ended.node, ended.resources)
    else:
        return False
    return existing == (spec.application, spec.node, resources)


def _find_resize_conflict(
    container: Container, spec: AdoptionSpec, resources: Resources
) -> str | None:
    """Return the reason why `container` cannot be resized to `resources`, or None."""
    request, node = container.request, container.node
    if request.application.id != spec.application:
        return f"already belongs to application {request.application.id}"
    if node is None or container.state in WAITING_STATES:
        return "is not allocated yet, so it can be neither adopted nor resized"
    if node.id != spec.node:
        return f"is already on node {node.id}"
    if request.size > 1:
        return f"cannot be resized: it was requested as one of {request.size}, not alone"
    if (gpu := request.requirement.resources.get("gpu", 0)) != resources.get("gpu", 0):
        return f"cannot be resized to another amount of GPU than its {gpu}"
    return None


def resize_container(tx: Transaction, container: Container, resources: Resources) -> None:
    previous = container.request.requirement.resources
    for _, fields in lifecycle.split_batches([container]):
        tx.emit(event_types.ContainerResized(*fields, resources=resources, previous=previous))


def _check_adoption(tx: Transaction, spec: AdoptionSpec, field_prefix: str) -> None:
    application, node = tx.get_active_application(spec.application), tx.get_node(spec.node)
    if node.lost:
        raise ConflictError(
            f"{field_prefix}node: {node.id} is lost, so register it again first", "node_lost"
        )
    if node.spec.partition != application.spec.partition:
        raise InvalidError(f"{field_prefix}node: {node.id} is not in the application's partition")
    if any(index >= node.device_count for index in spec.devices or ()):
        raise InvalidError(f"{field_prefix}devices: node {node.id} has {node.device_count} GPUs")


def check_devices(devices: tuple[int, ...], resources: Resources, field: str) -> None:
    """Raise `InvalidError` unless `devices` is empty or its length matches `resources["gpu"]`."""
    gpu, count = resources.get("gpu", 0), len(set(devices))
    if count and count != math.ceil(gpu):
        raise InvalidError(f"{field}: {count} given, but resources.gpu is {gpu:g}")


def _adopt_container(tx: Transaction, spec: AdoptionSpec, resources: Resources) -> None:
    node, application = tx.get_node(spec.node), tx.cluster.applications[spec.application]
    priority = application.spec.priority if spec.priority is None else spec.priority
    options = SchedulingOptions(
        priority,
        privileged=spec.privileged and bool(priority),
        gang=spec.gang,
        ports=tuple(sorted(set(spec.ports))),
        preemptible=spec.preemptible,
        requeue=spec.requeue,
    )
    devices = tuple(sorted(set(spec.devices or ()))) or choose_devices_for_running(
        node, to_milli(resources.get("gpu", 0)), node.device_usage
    )
    tx.emit(
        event_types.ContainerAdopted(
            application.id,
            [spec.id],
            [node.id],
            resources=resources,
            master=spec.master,
            terms=options,
            devices=[devices] if devices else [],
        )
    )
