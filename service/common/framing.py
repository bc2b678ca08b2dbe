"""Length-prefixed frames, for pipes, sockets and journals.

A supervisor of an earlier release reads and writes this layout, so it must not change.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from asyncio import StreamReader

# The payload's length, big-endian.
_HEADER_SIZE = 4


def encode_frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(_HEADER_SIZE) + payload


def take_frames(buffer: bytearray) -> Iterator[bytearray]:
    """Remove each complete frame from `buffer`, and yield its payload."""
    while len(buffer) >= (end := _HEADER_SIZE + int.from_bytes(buffer[:_HEADER_SIZE])):
        payload = buffer[_HEADER_SIZE:end]
        del buffer[:end]
        yield payload


async def read_frame(reader: "StreamReader") -> bytes:
    """Return the next payload. Raises `IncompleteReadError`, an `EOFError`, if `reader` ends."""
    return await reader.readexactly(int.from_bytes(await reader.readexactly(_HEADER_SIZE)))


def read_frames(file: BinaryIO) -> Iterator[bytes]:
    """Yield the payload of each complete frame of a buffered, blocking `file`."""
    while len(header := file.read(_HEADER_SIZE)) == _HEADER_SIZE:
        length = int.from_bytes(header)
        if len(payload := file.read(length)) < length:
            return
        yield payload
