"""An in-memory WebSocket between the service and a simulated agent."""

import asyncio
from collections import deque
from collections.abc import Callable

import msgspec

from ...wire.agent_protocol import AgentCommand, AgentMessage

_encode = msgspec.msgpack.Encoder().encode
_decode_message = msgspec.msgpack.Decoder(AgentMessage).decode
_decode_commands = msgspec.msgpack.Decoder(list[AgentCommand]).decode


class SimulatedConnection:
    """Encodes and decodes every message. `send` and `receive` are the service's endpoint.

    `on_command` is called for each command when the service sends it, whether or not the agent
    reads it.
    """

    def __init__(self, on_command: Callable[[AgentCommand], None]) -> None:
        self._on_command = on_command
        self._to_service: asyncio.Queue[bytes | None] = asyncio.Queue()
        # Commands that were sent before the service closed its endpoint remain readable.
        self.unread_commands: deque[AgentCommand] = deque()
        self.is_closed = False

    async def send_message(self, commands: list[AgentCommand], /) -> None:
        if self.is_closed:
            raise ConnectionError("the agent has closed the connection")
        for command in _decode_commands(_encode(commands)):
            self._on_command(command)
            self.unread_commands.append(command)

    async def receive_message(self) -> AgentMessage:
        if (data := await self._to_service.get()) is None:
            raise ConnectionError("the agent has closed the connection")
        return _decode_message(data)

    def send_to_service(self, message: AgentMessage) -> None:
        self._to_service.put_nowait(_encode(message))

    def close(self) -> None:
        self.is_closed = True
        self._to_service.put_nowait(None)
