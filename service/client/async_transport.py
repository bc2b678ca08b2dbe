"""The aiohttp transport. Only `AsyncClient` imports this module."""

import asyncio
import ssl
from collections.abc import AsyncGenerator, Awaitable, Generator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import TypeVar

import aiohttp
from yarl import URL

from .transport import (
    CONNECT_TIMEOUT,
    PROBE_INTERVAL,
    FailoverCheck,
    Response,
    TransportError,
    build_certificate_error,
    create_tls_context,
)

T = TypeVar("T")


class AsyncTransport:
    """Implements `Transport` with aiohttp."""

    def __init__(
        self, ca: str | None, timeout: float, check_failover: FailoverCheck | None = None
    ) -> None:
        self._check_failover = check_failover
        self._tls = create_tls_context(ca) if ca else True
        connect_timeout = min(CONNECT_TIMEOUT, timeout)
        self._timeout = aiohttp.ClientTimeout(sock_connect=connect_timeout, sock_read=timeout)
        self._http: aiohttp.ClientSession | None = None

    @property
    def http(self) -> aiohttp.ClientSession:
        """The aiohttp session, created on first use because it needs a running event loop."""
        if self._http is None:
            # With a connection limit, open streams would block every other call.
            connector = aiohttp.TCPConnector(ssl=self._tls, limit=0)
            self._http = aiohttp.ClientSession(
                connector=connector, timeout=self._timeout, cookie_jar=aiohttp.DummyCookieJar()
            )
        return self._http

    @asynccontextmanager
    async def open(
        self,
        method: str,
        base_url: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | None,
    ) -> AsyncGenerator[Response]:
        url = URL(base_url + target, encoded=True)
        request = self.http.request(method, url, headers=headers, data=body, allow_redirects=False)
        async with await self.await_with_probe(base_url, request) as response:
            yield _AsyncResponse(self, base_url, response)

    async def await_with_probe(self, base_url: str, awaitable: Awaitable[T]) -> T:
        """Await `awaitable`, but raise `TransportError` if another service replaces `base_url`."""
        with _convert_errors(base_url):
            if not self._check_failover:
                return await awaitable
            task = asyncio.ensure_future(awaitable)
            try:
                while not (await asyncio.wait([task], timeout=PROBE_INTERVAL))[0]:
                    await self._check_failover(base_url)
                return task.result()
            finally:
                task.cancel()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        http, self._http = self._http, None
        if http:
            await http.close()


class _AsyncResponse:
    """Implements `Response` for `AsyncTransport`."""

    def __init__(
        self, transport: AsyncTransport, base_url: str, response: aiohttp.ClientResponse
    ) -> None:
        self._await_with_probe = partial(transport.await_with_probe, base_url)
        self._response = response
        self.status = response.status

    def get_header(self, name: str) -> str | None:
        return self._response.headers.get(name)

    async def read(self) -> bytes:
        return await self._await_with_probe(self._response.read())

    async def read_chunk(self) -> bytes:
        return await self._await_with_probe(self._response.content.readany())


@contextmanager
def _convert_errors(base_url: str) -> Generator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError) as error:
        if isinstance(error.__cause__, ssl.SSLCertVerificationError):
            raise build_certificate_error(base_url, error.__cause__) from None
        raise TransportError(str(error) or "timed out") from None
