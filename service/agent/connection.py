"""The agent's only outbound connection: a WebSocket to the first reachable service URL."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import aiohttp
import msgspec

from ..client import AsyncClient
from ..client.async_transport import AsyncTransport
from ..client.credentials import Login
from ..client.failover_probe import FailoverProbe
from ..client.session import RetryPolicy, Session, build_path
from ..client.transport import TransportError
from ..wire.agent_protocol import (
    HEARTBEAT_MISS_THRESHOLD,
    MAX_MESSAGE_BYTES,
    AgentCommand,
    AgentMessage,
    Welcome,
    compute_heartbeat_interval,
)
from ..wire.errors import BusyError, UnavailableError
from .agent import Agent, AgentOptions
from .data_directory import find_default_directory
from .supervisor import processes

logger = logging.getLogger("clew.agent")

# Seconds for which the client retries an unreachable service before the agent logs a warning.
_RETRY_SECONDS = 10
# Lower bound on the receive timeout in seconds, so that a short heartbeat interval does not
# disconnect a busy service.
_MIN_RECEIVE_TIMEOUT = 10.0
# In seconds, for the health checks of the other addresses while the service is paused.
_PROBE_INTERVAL, _PROBE_TIMEOUT = 1.0, 3.0

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[AgentCommand]).decode


class SocketChannel:
    """A `Channel` over a WebSocket. `paused` is set when the service reports a pause."""

    def __init__(
        self, transport: AsyncTransport, url: str, socket: aiohttp.ClientWebSocketResponse
    ) -> None:
        self._transport, self._url, self._socket = transport, url, socket
        self.paused = asyncio.Event()

    async def send_message(self, message: AgentMessage) -> None:
        await self._socket.send_bytes(_encode(message))

    async def receive_message(self) -> list[AgentCommand]:
        try:
            message = await self._transport.await_with_probe(self._url, self._socket.receive())
            if message.type != aiohttp.WSMsgType.BINARY:
                raise TransportError("it was closed")
            commands = _decode(message.data)
        except (TransportError, msgspec.DecodeError) as error:
            raise ConnectionError(f"the connection to {self._url} was lost: {error}") from None
        if any(isinstance(command, Welcome) and command.paused for command in commands):
            self.paused.set()
        return commands


async def serve_node(
    login: Login,
    options: AgentOptions,
    on_ready: Callable[[Agent], None],
    *,
    is_data_root: bool = False,
) -> None:
    """Run an agent until cancelled, and call `on_ready` when the service first admits its node.

    With `is_data_root`, the agent uses the node's subdirectory of `options.data_directory`.
    """
    # Prevents a job of the same user from reading the token in this process's memory.
    processes.call_prctl(processes.SET_DUMPABLE, 0)
    async with AsyncClient(
        login.urls, login.token, ca=login.ca, retry_for=_RETRY_SECONDS
    ) as client:
        if options.node_id is None:
            options = replace(options, node_id=await _fetch_token_node_id(client))
        if is_data_root:
            directory = find_default_directory(options.data_directory, options.node_id)
            options = replace(options, data_directory=directory)
        with closing(Agent(options)) as agent:
            ready_task = asyncio.create_task(agent.ready.wait())
            ready_task.add_done_callback(lambda _: ready_task.cancelled() or on_ready(agent))
            try:
                await agent.run(
                    lambda: connect(client.session, agent.id, options.heartbeat_timeout)
                )
            finally:
                ready_task.cancel()
                if agent.running_count:
                    message = "containers keep running on node %s without the agent: %d"
                    logger.warning(message, agent.id, agent.running_count)


async def _fetch_token_node_id(client: AsyncClient) -> str | None:
    """Return the node id that the token is restricted to, if any. Retries until it succeeds."""
    while True:
        try:
            return (await client.whoami()).node
        except UnavailableError as error:
            logger.warning("%s", error)


@asynccontextmanager
async def connect(
    session: Session, node_id: str, heartbeat_timeout: float
) -> AsyncGenerator[SocketChannel]:
    """Open a channel for `node_id`, retrying under the retry policy of `session`.

    If the service is paused, the channel closes as soon as another URL is healthy and not paused.
    """
    transport, retry_policy = session.transport, RetryPolicy(session)
    assert isinstance(transport, AsyncTransport)
    receive_timeout = max(
        _MIN_RECEIVE_TIMEOUT,
        HEARTBEAT_MISS_THRESHOLD * compute_heartbeat_interval(heartbeat_timeout),
    )
    target = build_path("nodes", node_id, "connection")

    async def open_websocket(url: str) -> aiohttp.ClientWebSocketResponse:
        try:
            async with asyncio.timeout(receive_timeout):
                return await transport.http.ws_connect(
                    url + target,
                    headers=session.headers,
                    max_msg_size=MAX_MESSAGE_BYTES,
                    timeout=aiohttp.ClientWSTimeout(receive_timeout, 1),  # pyright: ignore[reportCallIssue]
                )
        except aiohttp.WSServerHandshakeError as error:
            # The handshake error has no body, so repeat it as a plain GET to read the error detail.
            async with transport.open("GET", url, target, session.headers, None) as reply:
                if reply.status == error.status:
                    await session.check_response(reply)
            raise

    while True:
        url = session.url
        try:
            socket = await transport.await_with_probe(url, open_websocket(url))
            break
        except (TransportError, BusyError, UnavailableError) as error:
            await retry_policy.wait_before_retry(url, error)
    channel = SocketChannel(transport, url, socket)

    async def fail_over_when_paused() -> None:
        await channel.paused.wait()
        failover_probe = FailoverProbe(
            session.login.urls, AsyncTransport(session.login.ca, _PROBE_TIMEOUT)
        )
        try:
            while not (unpaused_url := await failover_probe.find_unpaused_url(url)):
                await asyncio.sleep(_PROBE_INTERVAL)
        finally:
            await failover_probe.transport.close()
        session.url = unpaused_url
        logger.info("%s is paused and %s is not: reconnecting to the latter", url, session.url)
        await socket.close()

    async with socket:
        failover_task = asyncio.create_task(fail_over_when_paused())
        try:
            yield channel
        finally:
            failover_task.cancel()
