"""Registers, over the agent protocol, nodes whose agents are disconnected or report a problem."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import msgspec

from clew.events.specs import AgentInfo
from clew.service.wire.agent_protocol import Hello
from clew.service.wire.requests import NodeSpec
from tests.support.service import wait_until


async def send_hello(service, node_id, heartbeat_timeout, problem=None):
    """Connect as an agent, and disconnect after the service's response."""
    node = NodeSpec(node_id, {"cpu": 1}, confirms=True, heartbeat_timeout=heartbeat_timeout)
    hello = Hello(node, AgentInfo(seat=node_id), problem=problem)
    async with (
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {service.token}"}) as session,
        session.ws_connect(f"{service.url}/v1/nodes/{node_id}/connection") as connection,
    ):
        await connection.send_bytes(msgspec.msgpack.encode(hello))
        await connection.receive()


def add_unavailable_nodes(service):
    """Add the nodes "away" and "full", and return a position at which neither is lost yet."""
    client = service.create_client()
    # Playwright runs an event loop in the test's thread.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, send_hello(service, "away", 3)).result()
        wait_until(lambda: client.heartbeat("away") or not client.node("away").connected)
        pool.submit(asyncio.run, send_hello(service, "full", 300, "disk full")).result()
    client.heartbeat("away")
    return client.position
