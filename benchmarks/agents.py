"""The cost of 5,000 agents to an idle service, and their reconnection time after kill -9."""

import asyncio
import random
import resource
import time
from contextlib import AsyncExitStack, suppress

from clew.events.specs import AgentInfo
from clew.service.agent.connection import SocketChannel, connect
from clew.service.client import AsyncClient, NodeSpec
from clew.service.wire import agent_protocol

from .harness import TIMEOUT, print_metric, start_service
from .options import SMALL

_AGENT_COUNT = 200 if SMALL else 5000
_HEARTBEAT_INTERVAL = agent_protocol.compute_heartbeat_interval(
    agent_protocol.DEFAULT_HEARTBEAT_TIMEOUT
)
_MEASUREMENT_SECONDS = _HEARTBEAT_INTERVAL * (1 if SMALL else 3)
_LOSS_EVENT_TYPES = ("node.lost", "container.lost")


class _SimulatedAgents:
    """Agents that use the real protocol, and report containers as started without running them."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        # One process cannot open thousands of connections at once without exceeding their timeouts.
        self._connect_semaphore = asyncio.Semaphore(250)
        self.welcome_count = self.heartbeat_count = 0

    async def run_agent(self, id: str) -> None:
        timeout = agent_protocol.DEFAULT_HEARTBEAT_TIMEOUT
        node = NodeSpec(id, {"cpu": 1}, confirms=True, heartbeat_timeout=timeout)
        running: list[agent_protocol.ContainerDescriptor] = []
        while True:
            with suppress(OSError):
                async with AsyncExitStack() as stack:
                    async with self._connect_semaphore:
                        connection = connect(self._client.session, id, timeout)
                        channel = await stack.enter_async_context(connection)
                    await channel.send_message(
                        agent_protocol.Hello(node, AgentInfo(seat=id, journal=id), running)
                    )
                    heartbeat_task = asyncio.create_task(self._send_heartbeats(channel))
                    try:
                        await self._handle_commands(channel, running)
                    finally:
                        heartbeat_task.cancel()

    async def _send_heartbeats(self, channel: SocketChannel) -> None:
        await asyncio.sleep(random.uniform(0, _HEARTBEAT_INTERVAL))
        with suppress(OSError):
            while True:
                await channel.send_message(agent_protocol.HeartbeatMessage())
                await asyncio.sleep(_HEARTBEAT_INTERVAL)

    async def _handle_commands(
        self, channel: SocketChannel, running: list[agent_protocol.ContainerDescriptor]
    ) -> None:
        while True:
            for command in await channel.receive_message():
                self.welcome_count += isinstance(command, agent_protocol.Welcome)
                self.heartbeat_count += isinstance(command, agent_protocol.HeartbeatMessage)
                if isinstance(command, agent_protocol.StartCommand):
                    running.append(command.work)
                    await channel.send_message(agent_protocol.StatusReport([command.work.id]))

    async def wait_for_welcomes(self, count: int) -> None:
        async with asyncio.timeout(TIMEOUT):
            while self.welcome_count < count:
                await asyncio.sleep(0.01)


async def main() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    async with (
        start_service() as running,
        AsyncClient(running.process.url, running.process.token, retry_for=TIMEOUT) as client,
    ):
        agents = _SimulatedAgents(client)
        tasks = [
            asyncio.create_task(agents.run_agent(f"n{index}")) for index in range(_AGENT_COUNT)
        ]
        try:
            await agents.wait_for_welcomes(_AGENT_COUNT)
            request = {"resources": {"cpu": 1}, "count": _AGENT_COUNT, "command": ["sleep", "inf"]}
            await client.submit({"requests": [request]})
            await running.wait_for_count("running", _AGENT_COUNT)
            await running.wait_for_history()

            cpu, heartbeat_count = running.get_cpu_seconds(), agents.heartbeat_count
            await asyncio.sleep(_MEASUREMENT_SECONDS)
            core_fraction = (running.get_cpu_seconds() - cpu) / _MEASUREMENT_SECONDS
            rate = (agents.heartbeat_count - heartbeat_count) / _MEASUREMENT_SECONDS
            note = f"{rate:,.0f} heartbeats per second"
            print_metric(
                f"{_AGENT_COUNT:,} busy agents: CPU, of one core",
                100 * core_fraction,
                "%",
                "under 15",
                note,
            )
            print_metric("memory of the service", running.get_rss_megabytes(), "MB")

            position, started = (await running.send("GET", "/v1/cluster"))["position"], time.time()
            await running.time_restart()
            await agents.wait_for_welcomes(2 * _AGENT_COUNT)
            print_metric("kill -9 until all are reconciled", time.time() - started, "s")
            lost = [event async for event in client.events(after=position, type=_LOSS_EVENT_TYPES)]
            print_metric("nodes and containers lost", len(lost), "", "none")
            await running.wait_for_count("running", _AGENT_COUNT)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
