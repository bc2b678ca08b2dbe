"""The HTTP transport protocol that `Session` uses, and its blocking implementation."""

import http.client
import io
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, Protocol, cast
from urllib.parse import urlsplit

from ..wire.errors import InvalidError

CONNECT_TIMEOUT = 3
# Seconds between failover checks while a response is pending, if there are several URLs.
PROBE_INTERVAL = 1

# Called with an unresponsive URL. Raises `TransportError` if another service has replaced it.
FailoverCheck = Callable[[str], Any]


class TransportError(Exception):
    """The connection failed. The request may or may not have been executed."""


class Response(Protocol):
    """An HTTP response whose body has not been read yet."""

    @property
    def status(self) -> int: ...

    def get_header(self, name: str) -> str | None: ...

    async def read(self) -> bytes: ...

    async def read_chunk(self) -> bytes:
        """Return the bytes received so far, waiting for at least one. Return `b""` at the end."""
        ...


class Transport(Protocol):
    """Sends single HTTP requests, without retries."""

    def open(
        self,
        method: str,
        base_url: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | None,
    ) -> AbstractAsyncContextManager[Response]: ...

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


def create_tls_context(ca: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InvalidError(f"{ca} is not a PEM file of certificates: {error.strerror}") from None


def build_certificate_error(base_url: str, error: ssl.SSLCertVerificationError) -> InvalidError:
    return InvalidError(
        f"the certificate of {base_url} is not trusted ({error.verify_message.rstrip('.')}): "
        "specify its CA certificate with --ca or CLEW_CA"
    )


class BlockingTransport:
    """Implements `Transport` with `http.client` and a thread-safe connection pool.

    Its coroutines block and never suspend, so they run without an event loop.
    """

    def __init__(
        self, ca: str | None, timeout: float, check_failover: FailoverCheck | None = None
    ) -> None:
        self._ca = ca
        self._check_failover = check_failover
        self._timeout = timeout
        # Keyed by pid and URL, so that a forked process does not share its parent's connections.
        self._idle_connections: dict[tuple[int, str], list[http.client.HTTPConnection]] = {}
        self._lock = threading.Lock()

    @asynccontextmanager
    async def open(
        self,
        method: str,
        base_url: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | None,
    ) -> AsyncGenerator[Response]:
        connection = None
        try:
            with _convert_errors(base_url):
                connection = self._take_idle_connection(base_url) or self._open_connection(base_url)
                try:
                    connection.request(method, urlsplit(base_url).path + target, body, headers)
                except (BrokenPipeError, ConnectionResetError):
                    # The service rejects an oversized body before it is fully sent, so read the
                    # response.
                    if not body:
                        raise
                response = connection.getresponse()
            yield _BlockingResponse(base_url, response)
            if response.isclosed() and not response.will_close:
                with self._lock:
                    self._idle_connections.setdefault((os.getpid(), base_url), []).append(
                        connection
                    )
                connection = None
        finally:
            if connection:
                connection.close()

    def _take_idle_connection(self, base_url: str) -> http.client.HTTPConnection | None:
        with self._lock:
            while idle := self._idle_connections.get((os.getpid(), base_url)):
                connection = idle.pop()
                # An idle connection is readable only if the peer has closed it.
                poller = select.poll()
                poller.register(connection.sock, select.POLLIN)
                if not poller.poll(0):
                    return connection
                connection.close()
        return None

    def _open_connection(self, base_url: str) -> http.client.HTTPConnection:
        url, connect_timeout = urlsplit(base_url), min(CONNECT_TIMEOUT, self._timeout)
        if url.scheme == "https":
            context = create_tls_context(self._ca)
            connection = http.client.HTTPSConnection(
                url.netloc, timeout=connect_timeout, context=context
            )
        else:
            connection = http.client.HTTPConnection(url.netloc, timeout=connect_timeout)
        connection.connect()
        connection.sock.settimeout(self._timeout)
        if check_failover := self._check_failover:
            reader: Any = partial(_ProbingSocket, partial(check_failover, base_url))
            connection.response_class = cast(
                Any, lambda sock, **options: http.client.HTTPResponse(reader(sock), **options)
            )
        return connection

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        with self._lock:
            for idle in self._idle_connections.values():
                while idle:
                    idle.pop().close()


class _ProbingSocket(io.RawIOBase):
    """A socket reader that calls `check_failover` every `PROBE_INTERVAL` while no data arrives."""

    def __init__(self, check_failover: Callable[[], object], sock: socket.socket) -> None:
        self._check_failover = check_failover
        self._socket = sock
        # This reference keeps the socket open for a response that outlives its connection object.
        self._file = sock.makefile("rb", buffering=0)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        timeout = self._socket.gettimeout()
        assert timeout
        deadline = time.monotonic() + timeout
        self._socket.settimeout(min(PROBE_INTERVAL, timeout))
        try:
            while time.monotonic() < deadline:
                with suppress(TimeoutError):
                    return self._socket.recv_into(buffer)
                self._check_failover()
            raise TimeoutError("timed out")
        finally:
            self._socket.settimeout(timeout)

    def close(self) -> None:
        self._file.close()
        super().close()


class _BlockingResponse:
    """Implements `Response` for `BlockingTransport`."""

    def __init__(self, base_url: str, response: http.client.HTTPResponse) -> None:
        self._base_url = base_url
        self._response = response
        self.status = response.status

    def get_header(self, name: str) -> str | None:
        return self._response.getheader(name)

    async def read(self) -> bytes:
        with _convert_errors(self._base_url):
            return self._response.read()

    async def read_chunk(self) -> bytes:
        with _convert_errors(self._base_url):
            return self._response.read1(2**16)


@contextmanager
def _convert_errors(base_url: str) -> Generator[None]:
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise build_certificate_error(base_url, error) from None
    except (OSError, http.client.HTTPException) as error:
        raise TransportError(getattr(error, "strerror", None) or str(error)) from None
