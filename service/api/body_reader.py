"""Reads request bodies, with a limit on the bytes that one user has in memory."""

import asyncio
from collections import Counter

from aiohttp import web

from ..engine.commands.transaction import Caller
from ..wire.errors import BusyError, InvalidError, TooLargeError

# The body limit of a route that needs no token or no body. Bodies up to this size do not count
# toward the per-user limit.
SMALL_BODY_BYTES = 2**16
_READ_TIMEOUT = 30


class BoundedBodyReader:
    """Limits one user's in-flight request bodies to twice `body_bytes`. Admins are exempt."""

    def __init__(self, body_bytes: int) -> None:
        self._max_bytes_per_user = 2 * body_bytes
        self._bytes_by_user: Counter[str] = Counter()

    async def read_body(self, request: web.Request, caller: Caller, limit: int) -> bytes:
        """Return the decompressed body. It counts against `caller` until `release_body`."""
        chunks: list[bytes] = []
        size = 0
        try:
            _check_size(request.content_length or 0, limit)
            while chunk := await _read_chunk(request):
                chunks.append(chunk)
                self._update_usage(caller, size, size + len(chunk))
                size += len(chunk)
                _check_size(size, limit)
                if (
                    size > SMALL_BODY_BYTES
                    and self._bytes_by_user[caller.user] > self._max_bytes_per_user
                    and not caller.is_admin
                ):
                    raise BusyError(
                        f"the limit is {self._max_bytes_per_user} in-flight body bytes per user"
                    )
            return b"".join(chunks)
        except BaseException:
            self._update_usage(caller, size, 0)
            raise

    def release_body(self, caller: Caller, body: bytes) -> None:
        self._update_usage(caller, len(body), 0)

    def _update_usage(self, caller: Caller, old_size: int, new_size: int) -> None:
        if change := max(new_size, SMALL_BODY_BYTES) - max(old_size, SMALL_BODY_BYTES):
            self._bytes_by_user[caller.user] += change


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"the limit for a body is {limit / 2**20:g} MiB ({limit} bytes)")


async def _read_chunk(request: web.Request) -> bytes:
    content = request.content
    try:
        # Most bodies arrive with their headers, and a timer costs more than reading them.
        if content.is_eof():
            return content.read_nowait()
        async with asyncio.timeout(_READ_TIMEOUT):
            return await content.readany()
    except (web.RequestPayloadError, ConnectionError, TimeoutError):
        raise InvalidError(
            "the body is truncated, or does not match its Content-Encoding"
        ) from None
