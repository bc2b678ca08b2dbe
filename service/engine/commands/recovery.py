"""Pauses the service if its log may be missing events, and resumes it after an admin's review."""

import hashlib
from importlib.metadata import version

from ....events import event_types
from ....projections.state.cluster import Cluster
from ....projections.state.nodes import Node
from ...scheduling.event_emitter import EventEmitter, create_rule_cause
from .transaction import Command, Transaction

RECOVERY_CAUSE = create_rule_cause("recovery")


def pause_rewound_log(emitter: EventEmitter, lost_incarnation: str) -> None:
    """Pause a running service whose log lacks an unknown range of `lost_incarnation`."""
    cluster = emitter.cluster
    # A later incarnation forked from the current one, at a position that this log may also lack.
    incomplete = dict.fromkeys((cluster.incarnation, lost_incarnation))
    # A new incarnation keeps the log from generating the lost events' ids again. It is derived
    # from the time, so that a simulation stays deterministic.
    seed = f"{cluster.incarnation}/{cluster.position}/{emitter.now}"
    incarnation = hashlib.sha256(seed.encode()).hexdigest()[:6]
    emitter.emit(event_types.ServiceStarted(incarnation, version("clew")), RECOVERY_CAUSE)
    for name in incomplete:
        emitter.emit(event_types.ServicePaused(name), RECOVERY_CAUSE)


def qualify_journal_id(journal_id: str, cluster: Cluster) -> str:
    """Return the `AgentInfo.journal` that records a reconciliation in the current incarnation."""
    return f"{journal_id}@{cluster.incarnation}"


def is_reconciled(node: Node, cluster: Cluster) -> bool:
    """Return whether the node's agent has reported since the log was last restored."""
    agent = node.spec.agent
    return agent is None or agent.journal.endswith(qualify_journal_id("", cluster))


class ReportMissingCommit(Command[dict[str, int]]):
    """Report that `node` has acted on a commit of `incarnation` that this log lacks.

    The response maps each incarnation to the position up to which this log is known to have it.
    """

    kind = "ReportMissingCommit"

    node: str
    incarnation: str

    def run(self, tx: Transaction) -> dict[str, int]:
        tx.require_node(self.node, "connect its agent")
        cluster = tx.cluster
        # A past incarnation was truncated by a restore, which has already paused the service.
        if self.incarnation not in cluster.past_incarnations:
            pause_rewound_log(tx.emitter, self.incarnation)
        return cluster.past_incarnations | {cluster.incarnation: cluster.position}


class ResumeService(Command[None]):
    """End the pause, if there is one."""

    kind = "Resume"

    def run(self, tx: Transaction) -> None:
        tx.require_admin("resume the service")
        cluster = tx.cluster
        if cluster.paused_at is None:
            return
        tx.scheduler.deadlines.restart_all(RECOVERY_CAUSE)
        tx.emit(event_types.ServiceResumed())
        tx.heartbeat_monitor.reset_deadlines(cluster, tx.now)
