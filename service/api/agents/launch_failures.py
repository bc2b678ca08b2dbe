"""Distinguishes a node that fails every launch from a user whose commands cannot start."""

from ...wire.agent_protocol import ContainerExit

# With no successful start in between, a node is drained after this many faults of the node, or
# after this many failures that involve this many users.
_NODE_FAULT_THRESHOLD = 5
_USER_THRESHOLD, _FAILURE_THRESHOLD = 3, 10


class LaunchFailureTracker:
    """Counts one node's consecutive launch failures."""

    def __init__(self) -> None:
        self.reset_counts()

    def reset_counts(self) -> None:
        self._node_fault_count = self._failure_count = 0
        self._users: set[str] = set()

    def record_failure(self, container_exit: ContainerExit, user: str) -> str | None:
        """Count a failed launch. Return the drain reason if a threshold is reached, else None."""
        self._failure_count += 1
        self._node_fault_count += container_exit.blame == "node"
        self._users.add(user)
        if self._node_fault_count >= _NODE_FAULT_THRESHOLD:
            drain_reason = (
                f"{self._node_fault_count} consecutive launches failed: {container_exit.message}"
            )
        elif self._failure_count >= _FAILURE_THRESHOLD and len(self._users) >= _USER_THRESHOLD:
            drain_reason = (
                f"{self._failure_count} consecutive launches failed, for {len(self._users)} users"
            )
        else:
            return None
        self.reset_counts()
        return drain_reason
