"""Responses that are written incrementally, to clients that may be slow or disconnected."""

import asyncio
import logging
import socket
from collections.abc import Generator
from contextlib import contextmanager, suppress

from aiohttp import web

from ...events.log import StoreError
from ...events.records import CorruptLogError
from ..wire.errors import ClewError

logger = logging.getLogger("clew.api")

# Disables response buffering in proxies, nginx in particular.
NO_BUFFERING_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}

_WRITE_TIMEOUT = 30
_MAX_UNSENT_BYTES = 64 * 1024
_WRITE_CHUNK_BYTES = 128 * 1024
_MAX_SINGLE_WRITE_BYTES = 2**20


def is_connected(request: web.Request) -> bool:
    return request.transport is not None and not request.transport.is_closing()


async def start_response(response: web.StreamResponse, request: web.Request) -> None:
    """Send the status and the headers."""
    client_socket = request.transport and request.transport.get_extra_info("socket")
    if client_socket and (option := getattr(socket, "TCP_NOTSENT_LOWAT", None)):
        # Otherwise the kernel buffers megabytes for each client that has stopped reading.
        with suppress(OSError):
            client_socket.setsockopt(socket.IPPROTO_TCP, option, _MAX_UNSENT_BYTES)
    await response.prepare(request)


async def write_chunks(response: web.StreamResponse, data: bytes) -> None:
    """Write `data` in chunks. Raise `TimeoutError` if one blocks for `_WRITE_TIMEOUT` seconds."""
    buffer = memoryview(data)
    for start in range(0, len(buffer), _WRITE_CHUNK_BYTES):
        if start:
            # `response.write` does not yield to the event loop while the client keeps up.
            await asyncio.sleep(0)
        async with asyncio.timeout(_WRITE_TIMEOUT):
            await response.write(buffer[start : start + _WRITE_CHUNK_BYTES])


@contextmanager
def abort_on_failure(request: web.Request) -> Generator[None]:
    """Abort the connection on an error: after the status, nothing else can signal truncation."""
    try:
        yield
    except Exception as error:
        if isinstance(error, StoreError | CorruptLogError):
            logger.error("%s %s: %s", request.method, request.rel_url.raw_path, error)
        elif not isinstance(error, TimeoutError | ConnectionError | ClewError):
            logger.exception("%s %s failed", request.method, request.rel_url.raw_path)
        # `close` would wait for a client that does not read.
        if request.transport:
            request.transport.abort()


async def send_body(
    request: web.Request, body: bytes, headers: dict[str, str]
) -> web.StreamResponse:
    """Send `body`, in chunks if it is large, because one large copy would block the event loop."""
    if len(body) <= _MAX_SINGLE_WRITE_BYTES:
        return web.Response(body=body, headers=headers)
    response = web.StreamResponse(headers=headers)
    response.content_length = len(body)
    with abort_on_failure(request):
        await start_response(response, request)
        await write_chunks(response, body)
    return response
