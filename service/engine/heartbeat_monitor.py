"""Detects lost nodes. Heartbeats are not in the log, so a restart resets every deadline."""

from heapq import heappop, heappush

from ...events import event_types
from ...events.units import SECOND, Instant, to_microseconds
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ..scheduling.event_emitter import create_rule_cause
from ..scheduling.scheduler import Scheduler

_TIMEOUT_CAUSE = create_rule_cause("heartbeat-timeout")
# After a stall, a node gets up to this long to connect again, beyond the stall itself.
_MAX_RECONNECT_TIME = 15 * SECOND


class HeartbeatMonitor:
    """Tracks the heartbeat deadline of each node that has a `heartbeat_timeout`."""

    def __init__(self) -> None:
        self._deadlines: dict[str, Instant] = {}
        # A heap of (check time, node id). A heartbeat moves only the deadline, and `expire_nodes`
        # requeues an early check.
        self._check_heap: list[tuple[Instant, str]] = []

    def record_heartbeat(self, node: Node, now: Instant) -> None:
        timeout = node.spec.heartbeat_timeout
        if timeout is None or node.lost:
            self._deadlines.pop(node.id, None)
            return
        deadline = now + to_microseconds(timeout)
        if deadline < self._deadlines.get(node.id, deadline + 1):
            heappush(self._check_heap, (deadline, node.id))
        self._deadlines[node.id] = deadline

    def reset_deadlines(self, cluster: Cluster, now: Instant) -> None:
        for node in cluster.nodes.values():
            self.record_heartbeat(node, now)

    def extend_deadlines_after_stall(self, cluster: Cluster, now: Instant, duration: int) -> None:
        """Extend each deadline, as no heartbeat could be received for `duration` microseconds."""
        extension = duration + min(duration, _MAX_RECONNECT_TIME)
        for id, deadline in self._deadlines.items():
            if (node := cluster.nodes.get(id)) and (timeout := node.spec.heartbeat_timeout):
                self._deadlines[id] = min(deadline + extension, now + to_microseconds(timeout))

    def shift_deadlines(self, offset: int) -> None:
        """Shift each deadline by the `offset` of a clock step."""
        self._deadlines = {id: deadline + offset for id, deadline in self._deadlines.items()}
        self._check_heap = [(at + offset, id) for at, id in self._check_heap]

    def get_next_wake_time(self) -> Instant | None:
        return self._check_heap[0][0] if self._check_heap else None

    def expire_nodes(self, scheduler: Scheduler) -> None:
        """Emit `node.lost` for each node whose deadline has passed, after ending its containers."""
        emitter = scheduler.emitter
        while self._check_heap and self._check_heap[0][0] <= emitter.now:
            _, id = heappop(self._check_heap)
            deadline = self._deadlines.get(id)
            if deadline is not None and deadline > emitter.now:
                heappush(self._check_heap, (deadline, id))
            elif self._deadlines.pop(id, None) and (node := emitter.cluster.nodes.get(id)):
                message = f"its node sent no heartbeat for {node.spec.heartbeat_timeout:g} s"
                scheduler.evacuate_node(node, _TIMEOUT_CAUSE, message, requeue=False)
                emitter.emit(event_types.NodeLost(id), _TIMEOUT_CAUSE)
