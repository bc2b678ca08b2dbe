"""Commands for an agent's status reports, and for its disconnection."""

from msgspec.structs import replace

from ....events import event_types
from ....events.specs import AGENT_DISCONNECTED_TAINT, PROBLEM_TAINT_KEY, Taint
from ....events.units import Instant
from ....projections.state.nodes import Node
from ....projections.state.workloads import get_serial
from ...scheduling import lifecycle
from ...scheduling.event_emitter import create_rule_cause
from ...wire.agent_protocol import ContainerDescriptor, ContainerExit
from .adoption import bill_unrecorded_runs, get_history_keys
from .corrections import correct_lost_containers
from .end_reports import get_node_containers, record_ends
from .reconciliation import ORPHAN_PREFIX
from .transaction import Command, Transaction

_DISCONNECT_CAUSE = create_rule_cause("agent-away")
_FAILING_NODE_CAUSE = create_rule_cause("failing-node")


class RecordNodeReport(Command[None]):
    """Record container starts and ends on `node`. Containers that are not on it are ignored."""

    kind = "TakeReport"

    node: str
    started: list[str]
    ends: list[ContainerExit]
    # The ends of orphans: containers that the state does not have on this node.
    orphan_ends: list[ContainerExit] = []
    # If set, the node is drained with this message.
    drain_reason: str | None = None
    # The reason why the agent cannot start containers. "" clears it, and None leaves it unchanged.
    problem: str | None = None
    # The arrival time of the report, to which the `age` of each end is relative. None means now.
    received_at: Instant | None = None
    # The orphans in `orphan_ends`, as the node described them when it connected.
    orphan_workloads: list[ContainerDescriptor] = []

    def get_referenced_ids(self) -> list[str]:
        return get_history_keys(self.orphan_workloads, self.node)

    def run(self, tx: Transaction) -> None:
        tx.require_node(self.node, "report on its containers")
        node = tx.get_node(self.node)
        if self.drain_reason and not node.drained:
            tx.emitter.emit(
                event_types.NodeDrained(node.id, self.drain_reason), _FAILING_NODE_CAUSE
            )
        if self.problem is not None and self.problem != (node.problem or ""):
            _set_problem(tx, node, self.problem)
        for end in self.orphan_ends:
            if ORPHAN_PREFIX + end.id in node.foreign:
                tx.emit(event_types.ForeignRemoved(node.id, ORPHAN_PREFIX + end.id))
        correct_lost_containers(tx, node, self.orphan_ends, self.received_at)
        ends = {end.id: end for end in self.orphan_ends}
        bill_unrecorded_runs(tx, node, self.orphan_workloads, ends, self.received_at)
        started = (c for c in get_node_containers(node, self.started) if c.started_at is None)
        for _, fields in lifecycle.split_batches(started):
            tx.emit(event_types.ContainerStarted(*fields))
        record_ends(tx, node, self.ends, self.received_at)


def _set_problem(tx: Transaction, node: Node, problem: str) -> None:
    taints = [taint for taint in node.spec.taints if taint.key != PROBLEM_TAINT_KEY]
    if problem:
        taints.append(Taint(PROBLEM_TAINT_KEY, problem))
    if not node.lost:
        tx.emit(replace(node.spec, taints=tuple(taints)))


class MarkAgentDisconnected(Command[None]):
    """Taint a node whose agent disconnected, and requeue the containers never sent to it."""

    kind = "MarkAway"

    node: str
    # No start command was sent for a container that was allocated after this time.
    since: Instant

    def run(self, tx: Transaction) -> None:
        tx.require_admin("mark an agent as disconnected")
        node, emitter = tx.cluster.nodes.get(self.node), tx.emitter
        if node is None or node.lost or not node.spec.agent:
            return
        # A reconnection removes the taint, because the agent then replaces all of the node's
        # taints.
        if node.connected:
            emitter.emit(
                replace(node.spec, taints=(*node.spec.taints, AGENT_DISCONNECTED_TAINT)),
                _DISCONNECT_CAUSE,
            )
        unsent = [
            container
            for container in sorted(node.containers.values(), key=get_serial)
            if container.request.launch
            and container.started_at is None
            and (container.allocated_at or 0) > self.since
        ]
        unstarted = {container.id: lifecycle.Measurement(0, 0) for container in unsent}
        for container in unsent:
            if (
                (notice := container.eviction_notice)
                and notice.reason
                and not container.termination
            ):
                lifecycle.release_containers(
                    emitter, [container], _DISCONNECT_CAUSE, notice.reason, measurements=unstarted
                )
        requeued = [c for c in unsent if not c.termination]
        message = "its node's agent disconnected before it could be started"
        lifecycle.lose_containers(
            emitter, requeued, _DISCONNECT_CAUSE, message, requeue=True, measurements=unstarted
        )
