"""Reducers for the events of the container lifecycle."""

from bisect import insort

from msgspec.structs import replace

from ...events import event_types
from ...events.units import SECOND
from ..state.accounting import (
    add_to_node,
    get_request_accounts,
    remove_from_node,
    update_allocated,
    update_pending,
    update_reserved,
)
from ..state.cluster import Cluster
from ..state.workloads import (
    Application,
    Container,
    ContainerState,
    EvictionNotice,
    PreviousAttempt,
    Request,
    Reservation,
    TerminationStatus,
    get_serial,
)
from .corrections import track_lost_containers


def apply_container_requested(cluster: Cluster, event: event_types.ContainerRequested) -> None:
    request = _create_request(cluster, event, event.failed_nodes)
    request.launch = event.launch
    if event.replaces:
        previous = _remove_replaced_attempt(cluster, request.application, event.replaces)
        request.ordering_serial, request.ordering_time = (
            previous.ordering_serial,
            previous.ordering_time,
        )
        request.first_index, request.size = previous.index, previous.size
        request.attempt, request.retried = event.attempt, event.retried
        request.replaces = event.replaces


def _remove_replaced_attempt(
    cluster: Cluster, application: Application, id: str
) -> PreviousAttempt:
    """Remove a replaced container from the counts that decide its application's outcome."""
    if application.completed_members and id in application.completed_members:
        application.completed -= 1
        return application.completed_members.pop(id)
    replaced = cluster.finished[id]
    assert isinstance(replaced, Container) and replaced.termination
    _count_outcome(application, replaced.termination, -1)
    return replaced.to_previous_attempt()


def _count_outcome(application: Application, termination: TerminationStatus, count: int) -> None:
    """Add `count` to the completed or unsuccessful total that `termination` belongs to, if any."""
    if termination.reason == "completed":
        application.completed += count
    elif termination.reason != "cancelled" or termination.by:
        application.unsuccessful += count


def apply_container_adopted(cluster: Cluster, event: event_types.ContainerAdopted) -> None:
    _create_request(cluster, event)
    apply_container_allocated(cluster, event)
    apply_container_started(cluster, event)


def _create_request(
    cluster: Cluster,
    event: event_types.ContainerRequested | event_types.ContainerAdopted,
    failed_nodes: tuple[str, ...] = (),
) -> Request:
    """Create the request and the containers of `event`, all pending."""
    application = cluster.applications[event.application]
    ids, now = event.containers, cluster.last_event_at
    serial, count = cluster.container_sequence + 1, len(ids)
    requirement = cluster.resource_registry.get_requirement(event.resources)
    request = Request(
        application, requirement, event.terms, event.master, None, serial, 0, now, serial, now
    )
    request.logged_at, request.failed_nodes, request.size = now, failed_nodes, count
    request.accounts = get_request_accounts(application, event.master)
    members: list[Container] = []
    application_containers, live_containers = application.containers, cluster.containers
    for id in ids:
        container = Container(id, request, serial)
        application_containers[id] = live_containers[id] = container
        members.append(container)
        serial += 1
    request.members = members
    cluster.container_sequence += count
    cluster.container_counts["pending"] += count
    update_pending(cluster, request, count)
    return request


def apply_request_waiting(cluster: Cluster, event: event_types.RequestWaiting) -> None:
    equivalence_class = cluster.containers[event.container].request.equivalence_class
    assert equivalence_class
    equivalence_class.pending_reason = event.reason


def apply_container_reserved(cluster: Cluster, event: event_types.ContainerReserved) -> None:
    containers = _get_containers(cluster, event)
    previous = containers[0].reservation
    cluster.reservation_sequence += 1
    # A reservation that moves to another node keeps its sequence number.
    reservation = Reservation(
        previous.sequence if previous else cluster.reservation_sequence,
        cluster.last_event_at,
        event.taker,
    )
    for index, container in enumerate(containers):
        if container.reservation:
            update_reserved(container, -1)
        container.node = cluster.nodes[event.nodes[index]] if event.nodes else None
        container.reservation = reservation
        container.reservation_count += 1
        update_reserved(container, 1)
        _set_state(cluster, container, "reserved")
    partition = containers[0].request.application.queue.partition
    second, count = partition.reservation_rate_window
    if not event.taker:
        now = cluster.last_event_at // SECOND
        partition.reservation_rate_window = (now, count + 1 if second == now else 1)


def apply_container_unreserved(cluster: Cluster, event: event_types.ContainerUnreserved) -> None:
    for container in _get_containers(cluster, event):
        _remove_reservation(cluster, container)
        container.request.rewind_cursor(container)


def _remove_reservation(cluster: Cluster, container: Container) -> None:
    update_reserved(container, -1)
    container.reservation = container.node = None
    _set_state(cluster, container, "pending")


def apply_container_allocated(
    cluster: Cluster, event: event_types.ContainerAllocated | event_types.ContainerAdopted
) -> None:
    containers, nodes, now = cluster.containers, cluster.nodes, cluster.last_event_at
    if event.devices:
        for id, devices in zip(event.containers, event.devices, strict=False):
            containers[id].devices = devices
    # The accounts are updated once for each run of containers of one request.
    request, run_start = containers[event.containers[0]].request, 0
    for index, id in enumerate(event.containers):
        container = containers[id]
        if container.request is not request:
            _charge_allocations(cluster, request, index - run_start)
            request, run_start = container.request, index
        if container.reservation:
            _remove_reservation(cluster, container)
        container.state = "allocated"
        container.allocated_at = now
        container.node = node = nodes[event.nodes[index]]
        add_to_node(node, container)
    _charge_allocations(cluster, request, len(event.containers) - run_start)


def apply_container_deallocated(cluster: Cluster, event: event_types.ContainerDeallocated) -> None:
    for container in _get_containers(cluster, event):
        request = container.request
        assert container.node
        remove_from_node(container.node, container)
        update_allocated(request, -request.requirement.vector, cluster.last_event_at)
        container.node, container.devices, container.allocated_at = None, (), None
        _set_state(cluster, container, "pending")
        if container not in request.members:
            request.members = members = list(request.members)
            insort(members, container, key=get_serial)
        request.rewind_cursor(container)
        update_pending(cluster, request, 1)


def _charge_allocations(cluster: Cluster, request: Request, count: int) -> None:
    """Move `count` containers of `request` from the pending to the allocated totals.

    It also updates the queues' `last_allocation_sequence`, and marks the application as started.
    """
    _remove_pending(cluster, request, count)
    update_allocated(request, request.requirement.vector * count, cluster.last_event_at)
    cluster.container_counts["allocated"] += count
    application = request.application
    partition = application.queue.partition
    partition.allocation_count += count
    for queue in application.queue.path_to_root:
        queue.last_allocation_sequence = partition.allocation_count
    if application.started_at is None:
        application.started_at = cluster.last_event_at
        for account in application.accounts:
            account.running_application_count += 1


def _remove_pending(cluster: Cluster, request: Request, count: int) -> None:
    """Remove `count` containers of `request` from the pending totals."""
    update_pending(cluster, request, -count)
    cluster.container_counts["pending"] -= count
    if request.equivalence_class is None:
        request.members = ()


def apply_container_started(
    cluster: Cluster, event: event_types.ContainerStarted | event_types.ContainerAdopted
) -> None:
    for container in _get_containers(cluster, event):
        container.started_at = cluster.last_event_at
        if container.state == "allocated":
            _set_state(cluster, container, "running")


def apply_container_resized(cluster: Cluster, event: event_types.ContainerResized) -> None:
    requirement = cluster.resource_registry.get_requirement(event.resources)
    for container in _get_containers(cluster, event):
        request, node = container.request, container.node
        assert node
        delta = requirement.vector - request.requirement.vector
        request.requirement = requirement
        node.allocated += delta
        update_allocated(request, delta, cluster.last_event_at)


def apply_container_preempting(cluster: Cluster, event: event_types.ContainerPreempting) -> None:
    notice = EvictionNotice(
        event.deadline, event.by, grace_period=event.deadline - cluster.last_event_at
    )
    _set_eviction_notice(cluster, event, "preempting", notice)
    cluster.applications[event.application].queue.partition.preempted_at = cluster.last_event_at


def apply_container_stopping(cluster: Cluster, event: event_types.ContainerStopping) -> None:
    grace = event.deadline - cluster.last_event_at
    notice = EvictionNotice(event.deadline, event.by, event.reason, grace, event.retry)
    _set_eviction_notice(cluster, event, "stopping", notice)


def _set_eviction_notice(
    cluster: Cluster, event: event_types.BatchEvent, state: ContainerState, notice: EvictionNotice
) -> None:
    for container in _get_containers(cluster, event):
        container.eviction_notice = notice
        _set_state(cluster, container, state)


def apply_preemption_observed(cluster: Cluster, event: event_types.PreemptionObserved) -> None:
    for container in _get_containers(cluster, event):
        container.is_preemption_observed = True
    if event.by:
        cluster.containers[event.by].is_preemption_observed = True


def apply_container_spared(cluster: Cluster, event: event_types.ContainerSpared) -> None:
    for container in _get_containers(cluster, event):
        container.eviction_notice = None
        container.exempt_until = event.refused_until or 0
        _set_state(cluster, container, "allocated" if container.started_at is None else "running")


def apply_container_preempted(cluster: Cluster, event: event_types.ContainerPreempted) -> None:
    _terminate_containers(
        cluster,
        event,
        "preempted",
        TerminationStatus(cluster.last_event_at, exit_code=event.exit_code, by=event.by),
    )


def apply_container_released(cluster: Cluster, event: event_types.ContainerReleased) -> None:
    termination = TerminationStatus(
        cluster.last_event_at, event.reason, event.exit_code, event.message, event.by
    )
    containers = _get_containers(cluster, event) if event.reason == "completed" else ()
    _terminate_containers(cluster, event, "released", termination)
    for container in containers:
        if container.request.options.on_member_failure == "stop_gang":
            _track_completed_member(container)


def _track_completed_member(container: Container) -> None:
    """Retain what a gang retry needs from `container`, until its gang has no live member."""
    request = container.request
    application, gang = request.application, request.options.gang
    members = application.completed_members or {}
    if any(c.request.options.gang == gang for c in application.containers.values()):
        members[container.id] = container.to_previous_attempt()
    else:
        members = {id: member for id, member in members.items() if member.options.gang != gang}
    application.completed_members = members or None


def apply_container_lost(cluster: Cluster, event: event_types.ContainerLost) -> None:
    _terminate_containers(
        cluster, event, "lost", TerminationStatus(cluster.last_event_at, message=event.message)
    )
    track_lost_containers(cluster, event)


def _terminate_containers(
    cluster: Cluster,
    event: event_types.ContainerEnded,
    state: ContainerState,
    termination: TerminationStatus,
) -> None:
    """Move the containers of `event` to `cluster.finished`, and free their resources."""
    application = cluster.applications[event.application]
    freed: dict[Request, int] = {}
    for id in event.containers:
        container = cluster.finished[id] = cluster.containers.pop(id)
        del application.containers[id]
        request = container.request
        if container.reservation:
            _remove_reservation(cluster, container)
        if container.node is None:
            _remove_pending(cluster, request, 1)
        else:
            cluster.container_counts[container.state] -= 1
            remove_from_node(container.node, container)
            freed[request] = freed.get(request, 0) + 1
        container.state = state
        container.termination = termination
    for request, count in freed.items():
        update_allocated(request, request.requirement.vector * -count, cluster.last_event_at)
    for id, runtime, delay in zip(event.containers, event.runtimes, event.delays, strict=False):
        container = cluster.finished[id]
        assert isinstance(container, Container)
        _set_measured_times(
            container, replace(termination, at=termination.at - delay, runtime=runtime)
        )
    _count_outcome(application, termination, len(event.containers))
    cluster.track_finished(event.containers)


def _set_measured_times(container: Container, termination: TerminationStatus) -> None:
    """Replace the event timestamps of the start and end with the times that the node measured."""
    container.termination = termination
    start = termination.at - (termination.runtime or 0)
    if termination.runtime:
        container.started_at = start
    if container.allocated_at is not None:
        container.allocated_at = min(container.allocated_at, start)


def _get_containers(cluster: Cluster, event: event_types.BatchEvent) -> list[Container]:
    return [*map(cluster.containers.__getitem__, event.containers)]


def _set_state(cluster: Cluster, container: Container, state: ContainerState) -> None:
    cluster.container_counts[container.state] -= 1
    cluster.container_counts[state] += 1
    container.state = state
