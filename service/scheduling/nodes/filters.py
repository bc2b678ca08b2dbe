"""Node filters: node name, selector, affinity, taints and agent. None depends on usage."""

from ....events.event_types import NodeRegistered
from ....events.specs import SERVICE_TAINT_KEYS, Constraints, Taint, Toleration
from ....projections.state.nodes import Node
from ...wire.label_matching import matches_labels


def is_schedulable(node: Node) -> bool:
    """Return whether `node` accepts new containers. No toleration overrides this."""
    return not node.drained and all(t.key not in SERVICE_TAINT_KEYS for t in node.spec.taints)


def find_mismatch(node: NodeRegistered, constraints: Constraints, user: str | None) -> str | None:
    """Return the first filter that rejects `node`. `user` is None for an admin's work."""
    if constraints.node not in (None, node.node):
        return "node"
    if not all(matches_labels(requirement, node.labels) for requirement in constraints.selector):
        return "node_selector"
    if constraints.affinity and not any(
        all(matches_labels(requirement, node.labels) for requirement in term)
        for term in constraints.affinity
    ):
        return "node_affinity"
    for taint in node.taints:
        # The service's taints are temporary: the node matches, but `is_schedulable` is false.
        if taint.effect == "PreferNoSchedule" or taint.key in SERVICE_TAINT_KEYS:
            continue
        if not any(_tolerates_taint(toleration, taint) for toleration in constraints.tolerations):
            return "taints"
    if constraints.agent and node.agent is None:
        return "no_agent"
    if constraints.agent and node.agent and user and node.agent.user not in (None, user):
        return "agent_of_another_user"
    return None


def _tolerates_taint(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in (None, taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
    )
