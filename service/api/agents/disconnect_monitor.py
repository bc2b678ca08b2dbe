"""Marks a node as disconnected in the log if its agent does not reconnect within a grace period."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from ....events.units import Instant
from ...engine.commands.agents import MarkAgentDisconnected
from ...engine.engine import OPERATOR
from ...engine.state_reader import StateReader
from ...wire.errors import ClewError

# Longer than an agent's restart, and than the reconnection of all agents to a restarted service.
_RECONNECT_GRACE_SECONDS = 10.0


class DisconnectMonitor:
    """Keeps a grace timer for each node whose agent has no session."""

    def __init__(self, engine: StateReader, is_connecting: Callable[[str], bool]) -> None:
        self._engine, self._is_connecting = engine, is_connecting
        # By node id: a time after which no command has been sent to the node.
        self._disconnected_at: dict[str, Instant] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._closed = False

    def record_disconnect(self, node_id: str, disconnected_at: Instant) -> None:
        """Start the grace period. Rejected reconnection attempts do not restart a running timer."""
        self._disconnected_at[node_id] = disconnected_at
        self._start_timer(node_id)

    def stop_tracking(self, node_id: str) -> None:
        self._disconnected_at.pop(node_id, None)
        if timer := self._timers.pop(node_id, None):
            timer.cancel()

    def shift_times(self, offset: int) -> None:
        """Apply a clock step of `offset`, which has shifted the allocation times too."""
        self._disconnected_at = {
            node_id: since + offset for node_id, since in self._disconnected_at.items()
        }

    def close(self) -> None:
        self._closed = True
        for node_id in list(self._disconnected_at):
            self.stop_tracking(node_id)

    def _start_timer(self, node_id: str) -> None:
        node = self._engine.cluster.nodes.get(node_id)
        if self._closed or not (node and node.spec.agent) or node.lost:
            self.stop_tracking(node_id)
        elif node_id in self._disconnected_at and node_id not in self._timers:
            # Fire before the heartbeat timeout: once the node is lost, it is unknown whether its
            # containers started.
            grace = min(
                _RECONNECT_GRACE_SECONDS,
                (node.spec.heartbeat_timeout or 2 * _RECONNECT_GRACE_SECONDS) / 2,
            )
            self._timers[node_id] = asyncio.get_running_loop().call_later(
                grace, self._report_disconnect, node_id
            )

    def _report_disconnect(self, node_id: str) -> None:
        del self._timers[node_id]
        if self._is_connecting(node_id):
            return self._start_timer(node_id)
        try:
            future = self._engine.enqueue_command(
                MarkAgentDisconnected(node_id, self._disconnected_at[node_id]), OPERATOR
            )
        except ClewError:
            return self._start_timer(node_id)
        return future.add_done_callback(partial(self._on_report_done, node_id))

    def _on_report_done(self, node_id: str, future: asyncio.Future[Any]) -> None:
        if future.exception():
            self._start_timer(node_id)
        elif node_id not in self._timers:
            self.stop_tracking(node_id)
