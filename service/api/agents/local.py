"""The agent of `serve --local-node`. It runs in the service's process, with no socket or token."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, closing
from typing import Generic, TypeVar

from ...agent.agent import Agent, AgentOptions
from ...engine.commands.transaction import Caller
from ...wire.agent_protocol import AgentCommand, AgentMessage
from .session_manager import AgentSessionManager

logger = logging.getLogger("clew.agent")

Sent = TypeVar("Sent")
Received = TypeVar("Received")

# Seconds for which the service delays its startup message until the node is ready.
_READY_TIMEOUT = 10


class _QueueEndpoint(Generic[Sent, Received]):
    """One end of an in-process connection. None in `incoming` means that it was closed."""

    def __init__(
        self, outgoing: asyncio.Queue[Sent | None], incoming: asyncio.Queue[Received | None]
    ) -> None:
        self._outgoing, self._incoming = outgoing, incoming

    async def send_message(self, message: Sent, /) -> None:
        self._outgoing.put_nowait(message)

    async def receive_message(self) -> Received:
        if (message := await self._incoming.get()) is None:
            raise ConnectionError("the local node's connection was closed")
        return message


@asynccontextmanager
async def run_local_node(
    session_manager: AgentSessionManager, options: AgentOptions
) -> AsyncGenerator[Agent]:
    """Run an agent, connected to `session_manager`, for the duration of the context."""
    with closing(Agent(options)) as agent:
        # The agent is part of the service, so it has the admin role.
        caller = Caller(agent.id, "admin")

        @asynccontextmanager
        async def open_connection() -> AsyncGenerator[
            _QueueEndpoint[AgentMessage, list[AgentCommand]]
        ]:
            to_service: asyncio.Queue[AgentMessage | None] = asyncio.Queue()
            to_agent: asyncio.Queue[list[AgentCommand] | None] = asyncio.Queue()
            session_task = asyncio.create_task(
                session_manager.serve_connection(
                    agent.id, _QueueEndpoint(to_agent, to_service), lambda: caller
                )
            )
            session_task.add_done_callback(lambda _: to_agent.put_nowait(None))
            try:
                yield _QueueEndpoint(to_service, to_agent)
            finally:
                session_task.cancel()

        agent_task = asyncio.create_task(agent.run(open_connection))
        ready_task = asyncio.create_task(agent.ready.wait())
        try:
            await asyncio.wait(
                [agent_task, ready_task], timeout=_READY_TIMEOUT, return_when="FIRST_COMPLETED"
            )
            if agent_task.done():
                agent_task.result()
            agent_task.add_done_callback(_log_agent_failure)
            yield agent
        finally:
            ready_task.cancel()
            agent_task.cancel()
            await asyncio.wait([agent_task])


def _log_agent_failure(agent_task: asyncio.Task[None]) -> None:
    if not agent_task.cancelled():
        logger.error("the local node has stopped", exc_info=agent_task.exception())
