"""Reconciles the state with a connecting agent's full list of containers, in one commit."""

from itertools import groupby
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from ....events import event_types
from ....events.specs import PROBLEM_TAINT_KEY, AgentInfo, Taint
from ....events.units import Instant
from ....projections.state.nodes import Node
from ....projections.state.workloads import get_serial
from ...scheduling import lifecycle
from ...wire.agent_protocol import ContainerDescriptor, ContainerExit, Hello
from ...wire.errors import InvalidError
from .adoption import adopt_unknown_workloads, bill_unrecorded_runs, get_history_keys
from .attempt_matching import LiveAttempts, deallocate_containers, match_workload
from .containers import check_devices
from .corrections import correct_lost_containers
from .end_reports import MISSING_MESSAGE, record_ends
from .nodes import RegisterNodes
from .recovery import qualify_journal_id
from .request_admission import check_container_limits
from .transaction import Command, Transaction

# The key of an orphan's foreign allocation is this prefix followed by its id.
ORPHAN_PREFIX = "orphan/"

_get_attempt = attrgetter("attempt")


class Orphans(Struct):
    """The containers that a node reports and the state does not have on that node."""

    ids: set[str] = set()
    # The running orphans that have ended in the log, or whose ids belong to other workloads.
    ids_to_stop: set[str] = set()
    # The orphans that were still running, by id.
    running: dict[str, ContainerDescriptor] = {}


class ReconcileNode(Command[Orphans]):
    """Register a node and reconcile its containers, before the scheduler can allocate on it."""

    kind = "Reconcile"

    hello: Hello
    # The arrival time of `hello`, to which the `age` of each end is relative. None means now.
    received_at: Instant | None = None

    def get_referenced_ids(self) -> list[str]:
        return get_history_keys(self._get_workloads(), self.hello.node.id)

    def _get_workloads(self) -> list[ContainerDescriptor]:
        return list(
            {
                workload.id: workload for workload in (*self.hello.ended, *self.hello.running)
            }.values()
        )

    def run(self, tx: Transaction) -> Orphans:
        hello, reported = self.hello, self._get_workloads()
        self._validate_hello(tx, reported)
        existing_node = tx.cluster.nodes.get(hello.node.id)
        previous = (existing_node and existing_node.spec.agent) or AgentInfo()
        was_lost = existing_node is not None and existing_node.lost
        agent_info = replace(
            hello.runner, journal=qualify_journal_id(hello.runner.journal, tx.cluster)
        )
        spec = hello.node
        if hello.problem:
            spec = replace(spec, taints=(*spec.taints, Taint(PROBLEM_TAINT_KEY, hello.problem)))
        RegisterNodes([spec], agent_info).run(tx)

        node, orphans = tx.get_node(spec.id), Orphans()
        running = {workload.id for workload in hello.running}
        ends = {end.id: end for end in hello.ends if end.id not in running}
        unknown: list[ContainerDescriptor] = []
        # Process attempts in order: the end of one requests the next, which a later attempt in the
        # report then replaces.
        for _, group in groupby(sorted(reported, key=_get_attempt), _get_attempt):
            attempts, matched_ends = LiveAttempts(tx), list[ContainerExit]()
            for workload in group:
                if match_workload(tx, node, workload, attempts):
                    if workload.id in ends:
                        matched_ends.append(ends[workload.id])
                elif tx.is_id_in_use(workload.id):
                    orphans.ids.add(workload.id)
                    orphans.ids_to_stop.update({workload.id} - ends.keys())
                else:
                    unknown.append(workload)
            record_ends(tx, node, matched_ends, self.received_at)
        orphans.ids |= adopt_unknown_workloads(tx, node, unknown, ends, self.received_at)
        orphans.running = {
            workload.id: workload for workload in hello.running if workload.id in orphans.ids
        }
        _record_orphans(tx, node, list(orphans.running.values()))

        # The supervisor's journal lists every container that it started, except those whose end was
        # acknowledged. After a restore, it is therefore complete only if the node also retains
        # acknowledged ends.
        is_record_complete = previous.journal == agent_info.journal or bool(
            hello.log_head and previous.journal.startswith(f"{hello.runner.journal}@")
        )
        reported_ids = {workload.id for workload in reported}
        orphan_ends = [end for id, end in ends.items() if id in orphans.ids]
        orphan_workloads = [workload for workload in reported if workload.id in orphans.ids]
        bill_unrecorded_runs(tx, node, orphan_workloads, ends, self.received_at)
        if was_lost and is_record_complete:
            orphan_ends += _find_unstarted_losses(tx, node, reported_ids)
        correct_lost_containers(tx, node, orphan_ends, self.received_at)
        _handle_missing_containers(
            tx, node, reported_ids - orphans.ids, is_record_complete=is_record_complete
        )
        return orphans

    def _validate_hello(self, tx: Transaction, reported: list[ContainerDescriptor]) -> None:
        spec = self.hello.node
        tx.require_node(spec.id, "connect its agent")
        if not spec.confirms:
            raise InvalidError("confirms: it must be true for an agent's node")
        check_container_limits(tx, len(reported), already_running=True)
        for workload in reported:
            workload.resources = tx.validate_container_resources(
                dict(workload.resources), f"container {workload.id}: resources"
            )
            if any(index >= tx.limits.devices for index in workload.devices):
                raise InvalidError(
                    f"container {workload.id}: the limit is {tx.limits.devices} GPUs"
                )
            check_devices(workload.devices, workload.resources, f"container {workload.id}: devices")


def _handle_missing_containers(
    tx: Transaction, node: Node, matched: set[str], *, is_record_complete: bool
) -> None:
    """Handle the containers that the state has on `node` and the agent did not report.

    One that started, or may have, is lost. One that never started is deallocated if the service is
    paused, and otherwise stays allocated.
    """
    missing = [
        container
        for container in sorted(node.containers.values(), key=get_serial)
        if container.request.options.constraints.agent and container.id not in matched
    ]
    lost = [c for c in missing if c.started_at is not None or not is_record_complete]
    lifecycle.lose_containers(tx.emitter, lost, tx.cause, MISSING_MESSAGE, requeue=False)
    if tx.cluster.paused_at is not None:
        deallocate_containers(tx, [c for c in missing if c.state == "allocated"])


def _find_unstarted_losses(
    tx: Transaction, node: Node, reported_ids: set[str]
) -> list[ContainerExit]:
    """Return an end for each container that was lost with `node` before it was sent there."""
    return [
        ContainerExit(id, lost=True, never_started=True)
        for id, lost in tx.cluster.lost_workloads.containers.items()
        if lost.node == node.id
        and lost.launch
        and lost.started_at is None
        and id not in reported_ids
    ]


def _record_orphans(tx: Transaction, node: Node, orphans: list[ContainerDescriptor]) -> None:
    """Replace the foreign allocations of the previous orphans on `node` with those of `orphans`."""
    keys = {ORPHAN_PREFIX + workload.id: workload for workload in orphans}
    for key in [key for key in node.foreign if key.startswith(ORPHAN_PREFIX) and key not in keys]:
        tx.emit(event_types.ForeignRemoved(node.id, key))
    for key, workload in keys.items():
        if key not in node.foreign:
            tx.emit(
                event_types.ForeignAdded(
                    node.id, key, workload.resources, devices=workload.devices, ports=workload.ports
                )
            )
