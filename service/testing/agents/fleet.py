"""The simulated agents of one run, connected to the service's real session manager."""

import asyncio
from functools import partial

from ....events.units import Instant
from ...api.agents.session_manager import AgentSessionManager
from ...engine.commands.transaction import Caller
from ...engine.engine import Engine
from ...scheduling.timers import get_earliest
from ..checker.reference_model import ViolationError
from .agent import SimulatedAgent
from .connection import SimulatedConnection
from .event_loop import VirtualEventLoop

_MAX_EXCHANGE_ROUNDS = 1000


class AgentFleet:
    """Delivers messages between the agents and the service in a deterministic order."""

    def __init__(self, loop: VirtualEventLoop) -> None:
        self.agents: dict[str, SimulatedAgent] = {}
        self._loop = loop
        # None while the service is down, and until there is an agent.
        self._session_manager: AgentSessionManager | None = None

    def attach_engine(self, engine: Engine) -> None:
        if self.agents and self._session_manager is None:
            self._session_manager = AgentSessionManager(engine)

    def detach_engine(self) -> None:
        """Discard the service's sessions and tasks, to simulate the termination of its process."""
        if self._session_manager:
            self._session_manager.close()
        self._session_manager = None
        self._loop.cancel_all()

    def get_next_deadline(self, now: Instant) -> Instant | None:
        return get_earliest(*(agent.get_next_deadline(now) for agent in self.agents.values()))

    def reset_backoffs(self, now: Instant) -> None:
        for agent in self.agents.values():
            agent.reset_backoff(now)

    def poll_agents(self, now: Instant) -> bool:
        """Poll every agent, and return whether any of them had work."""
        active_count = sum(agent.process_events(now) for agent in self.agents.values())
        return active_count > 0

    def exchange_messages(self, now: Instant) -> None:
        """Run the agents and the service's tasks until all are blocked on the engine or a timer."""
        for _ in range(_MAX_EXCHANGE_ROUNDS):
            self._loop.run_until_idle()
            if not self.poll_agents(now):
                return
        raise ViolationError("the service and its agents never stop exchanging messages")

    def connect_next_agent(self, now: Instant) -> bool:
        """Connect at most one agent, and return whether one connected.

        One at a time, so that the service makes every possible decision before the next agent
        reports.
        """
        if self._session_manager is None:
            return False
        for node, agent in self.agents.items():
            if connection := agent.open_connection(now):
                get_caller = partial(Caller, node, "node", node=node)
                task = self._loop.create_task(
                    self._session_manager.serve_connection(node, connection, get_caller)
                )
                task.add_done_callback(partial(_close_connection, connection))
                return True
        return False


def _close_connection(connection: SimulatedConnection, task: asyncio.Task[None]) -> None:
    connection.close()
    if not task.cancelled():
        task.result()
