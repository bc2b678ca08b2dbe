"""The WebSocket that an agent opens."""

from contextlib import suppress

import msgspec
from aiohttp import WSMsgType, web

from ...wire.agent_protocol import MAX_MESSAGE_BYTES, AgentCommand, AgentMessage
from ...wire.errors import InvalidError
from ...wire.requests import Id
from ..request_context import RequestContext
from ..routing import NODES, RouteTable

routes = RouteTable()

_encode_commands = msgspec.msgpack.Encoder().encode
_decode_message = msgspec.msgpack.Decoder(AgentMessage).decode


class _WebSocketConnection:
    """An `AgentConnection` that sends MessagePack over a WebSocket."""

    def __init__(self, socket: web.WebSocketResponse) -> None:
        self._socket = socket

    async def send_message(self, commands: list[AgentCommand]) -> None:
        await self._socket.send_bytes(_encode_commands(commands))

    async def receive_message(self) -> AgentMessage:
        message = await self._socket.receive()
        if message.type != WSMsgType.BINARY:
            raise ConnectionError("the agent disconnected")
        try:
            return _decode_message(message.data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InvalidError(f"cannot decode the agent's message: {error}") from None


@routes.add(
    "GET",
    "/v1/nodes/{id}/connection",
    NODES,
    produces="application/vnd.msgpack",
    operation_id="connect_agent",
)
async def connect_agent(context: RequestContext, id: Id) -> web.StreamResponse:
    """Open the WebSocket on which `clew agent` receives commands. Its protocol is internal."""
    context.require_node(id)
    socket = web.WebSocketResponse(timeout=1, compress=False, max_msg_size=MAX_MESSAGE_BYTES)
    if not socket.can_prepare(context.request):
        raise InvalidError(
            "this route requires a WebSocket: a proxy must forward the Upgrade header"
        )
    with suppress(ConnectionError):
        await socket.prepare(context.request)
        await context.service.session_manager.serve_connection(
            id, _WebSocketConnection(socket), context.authenticate_caller
        )
    return socket
