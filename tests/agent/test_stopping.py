"""Cancellation of a running agent."""

import asyncio
from contextlib import asynccontextmanager, closing

import pytest

from clew.service.agent.agent import Agent, AgentOptions
from tests.support.agent import stop_supervisor


@pytest.mark.parametrize("iteration_count", range(4))
async def test_cancellation_concurrent_with_a_connection_failure_stops_the_agent(
    tmp_path, iteration_count
):
    loop = asyncio.get_running_loop()
    connections = []

    def cancel_after(remaining_iterations):
        if remaining_iterations:
            loop.call_soon(cancel_after, remaining_iterations - 1)
        else:
            run_task.cancel()

    class FailingChannel:
        async def send_message(self, message):
            pass

        async def receive_message(self):
            cancel_after(iteration_count)
            raise ConnectionError

    @asynccontextmanager
    async def open_channel():
        connections.append(FailingChannel())
        assert len(connections) == 1, "the agent reconnected after cancellation"
        yield connections[0]

    try:
        with closing(Agent(AgentOptions(tmp_path, "n1"))) as agent:
            run_task = asyncio.create_task(agent.run(open_channel))
            with pytest.raises(asyncio.CancelledError):
                await run_task
    finally:
        stop_supervisor(tmp_path)
