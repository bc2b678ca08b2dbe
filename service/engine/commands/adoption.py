"""Adopts the workloads that a connecting node reports and the log has no record of."""

from msgspec.structs import replace

from ....events import event_types
from ....events.specs import Constraints, SchedulingOptions
from ....events.units import Instant
from ....projections.state.nodes import Node
from ....projections.summaries import ContainerSummary
from ...scheduling.event_emitter import create_rule_cause
from ...scheduling.ids import get_next_application_id, is_reserved_id
from ...scheduling.queue_placement import PlacementInput, QueuePlacer
from ...wire.agent_protocol import ContainerDescriptor, ContainerExit
from .attempt_matching import LiveAttempts, get_workload_key
from .end_reports import get_node_containers, record_ends
from .recovery import pause_rewound_log
from .transaction import Transaction

_RECONCILIATION_CAUSE = create_rule_cause("reconciliation")
# The tag on an adopted application that holds the owner as reported by the node, which is
# unverified.
_CLAIMED_USER_TAG = "clew/claimed-user"


def get_history_keys(workloads: list[ContainerDescriptor], node: str) -> list[str]:
    """Return the ids that the adoption of `workloads` may look up in history."""
    ids = [id for workload in workloads for id in (workload.id, workload.application)]
    return ids + [_get_alias(id, node) for id in ids]


def _get_alias(id: str, node: str) -> str:
    return f"{id[:120]}@{node[:120]}"


def adopt_unknown_workloads(
    tx: Transaction,
    node: Node,
    workloads: list[ContainerDescriptor],
    ends: dict[str, ContainerExit],
    received_at: Instant | None,
) -> set[str]:
    """Adopt `workloads` and record their `ends`. Return the ids that cannot be adopted."""
    attempts = LiveAttempts(tx)
    latest_attempts: dict[object, int] = {}
    for workload in workloads:
        live = attempts.find_attempt(workload)
        known = latest_attempts.get(get_workload_key(workload), live.request.attempt if live else 0)
        latest_attempts[get_workload_key(workload)] = max(known, workload.attempt)
    replaced = [
        w for w in workloads if w.id in ends and w.attempt < latest_attempts[get_workload_key(w)]
    ]
    replaced_ids = {workload.id for workload in replaced}
    others = [workload for workload in workloads if workload.id not in replaced_ids]
    # These come first, so that the ends of `replaced` do not empty their application.
    rejected = {workload.id for workload in others if not _adopt_workload(tx, node, workload)}
    _adopt_for_billing(
        tx, node, [(workload, ends[workload.id]) for workload in replaced], received_at
    )
    record_ends(
        tx, node, [ends[workload.id] for workload in others if workload.id in ends], received_at
    )
    return rejected


def bill_unrecorded_runs(
    tx: Transaction,
    node: Node,
    workloads: list[ContainerDescriptor],
    ends: dict[str, ContainerExit],
    received_at: Instant | None,
) -> None:
    """Adopt, under an alias, each of `workloads` that ran although a restored log cancelled it."""
    runs: list[tuple[ContainerDescriptor, ContainerExit]] = []
    for workload in workloads:
        recorded, end, alias = (
            tx.find_finished(workload.id),
            ends.get(workload.id),
            _get_alias(workload.id, node.id),
        )
        is_unrecorded = isinstance(recorded, ContainerSummary) and recorded.allocated_at is None
        if is_unrecorded and end and end.runtime and not tx.is_id_in_use(alias):
            runs.append((replace(workload, id=alias), replace(end, id=alias)))
    _adopt_for_billing(tx, node, runs, received_at)


def _adopt_for_billing(
    tx: Transaction,
    node: Node,
    runs: list[tuple[ContainerDescriptor, ContainerExit]],
    received_at: Instant | None,
) -> None:
    """Record the usage of finished `runs`, without affecting a live application's outcome."""
    ends = [
        end for workload, end in runs if _adopt_workload(tx, node, replace(workload, master=False))
    ]
    containers = get_node_containers(node, (end.id for end in ends))
    applications = dict.fromkeys(container.request.application for container in containers)
    counts = {
        a: event_types.ApplicationCorrected(a.id, a.completed, a.unsuccessful) for a in applications
    }
    record_ends(tx, node, ends, received_at)
    for application, event in counts.items():
        if application.ended_at is None:
            tx.emit(event)


def _adopt_workload(tx: Transaction, node: Node, workload: ContainerDescriptor) -> bool:
    """Emit `container.adopted`. Return False if the caller is not authorized to adopt it."""
    if is_reserved_id(tx.cluster, workload.id):
        # The log was rewound to an earlier copy of its files, and would generate this id again.
        if not tx.caller.is_admin:
            return False
        pause_rewound_log(tx.emitter, tx.cluster.incarnation)
    priority = workload.priority if tx.caller.is_admin else 0
    # `requeue` is False, because the log has no command to run again.
    options = SchedulingOptions(
        priority,
        constraints=Constraints(agent=True),
        ports=tuple(sorted(set(workload.ports))),
        preemptible=workload.preemptible,
        requeue=False,
    )
    event = event_types.ContainerAdopted(
        _find_or_create_application(tx, node, workload),
        [workload.id],
        [node.id],
        resources=workload.resources,
        master=workload.master,
        terms=options,
        devices=[workload.devices] if workload.devices else [],
    )
    tx.emit(event)
    return True


def _find_or_create_application(tx: Transaction, node: Node, workload: ContainerDescriptor) -> str:
    """Return the id of the application that adopts `workload`, and create it if necessary.

    Only an admin may act for a user, so with a node token the application's owner is the node.
    """
    if tx.caller.is_admin:
        placement_input = PlacementInput(
            workload.user, workload.groups, workload.queue, {}, force=True, admin=False
        )
    else:
        tags = {_CLAIMED_USER_TAG: workload.user}
        placement_input = PlacementInput(f"node:{node.id}", (), None, tags, force=True, admin=False)
    id, partition = workload.application, node.spec.partition
    for name in (id, alias := _get_alias(id, node.id)):
        application = tx.cluster.applications.get(name)
        owner = (
            application
            and not application.outcome
            and (application.spec.user, application.spec.partition)
        )
        if owner == (placement_input.user, partition):
            return name
    unused_ids = (
        name
        for name in (id, alias)
        if not (name == workload.id or tx.is_id_in_use(name) or is_reserved_id(tx.cluster, name))
    )
    id = next(unused_ids, None) or get_next_application_id(tx.cluster)
    queue_placer = QueuePlacer(tx.cluster.partitions[partition], tx.limits)
    queue = queue_placer.place_application(placement_input)
    for path, config in queue_placer.new_queues.items():
        tx.emitter.emit(event_types.QueueCreated(partition, path, config), _RECONCILIATION_CAUSE)
    event = event_types.ApplicationSubmitted(
        id,
        queue,
        placement_input.user,
        partition=partition,
        groups=placement_input.groups,
        tags=dict(placement_input.tags),
        force=True,
        ends_with_master=workload.ends_with_master,
    )
    tx.emit(event)
    return id
