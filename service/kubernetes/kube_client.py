"""The HTTP client for the Kubernetes API server."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping
from functools import partial
from typing import Self, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from ..wire.errors import ClewError
from .credentials import ClientAuth, CredentialProvider

T = TypeVar("T")

_HEADERS = {"User-Agent": "clew", "Accept": "application/json"}
_JSON_HEADERS = {"Content-Type": "application/json"}
_MERGE_PATCH_HEADERS = {"Content-Type": "application/strategic-merge-patch+json"}
_MAX_THROTTLED_ATTEMPTS = 10
CONNECT_TIMEOUT = 10
# In seconds. Watches request a shorter `timeoutSeconds`, so that an idle one does not hit this
# timeout.
READ_TIMEOUT = 120
_TRANSPORT_ERRORS = (aiohttp.ClientError, OSError)


class KubernetesError(ClewError):
    """A failed request. `http_status` is the response status, or 0 if there was no response."""

    def __init__(self, http_status: int, detail: str, causes: Collection[str] = ()) -> None:
        super().__init__(detail)
        self.causes = causes
        self.http_status = http_status

    @property
    def is_outcome_unknown(self) -> bool:
        """Whether the request may have taken effect, or still may."""
        return self.http_status in (0, 502, 504)

    @property
    def is_throttling(self) -> bool:
        return self.http_status == 429 and "DisruptionBudget" not in self.causes


class _StatusCause(Struct):
    reason: str = ""


class _StatusDetails(Struct):
    causes: list[_StatusCause] = []


class ApiStatus(Struct):
    """The Kubernetes `Status` object, which describes an error."""

    code: int = 0
    message: str = ""
    details: _StatusDetails | None = None

    @property
    def cause_reasons(self) -> list[str]:
        """Machine-readable, unlike `message`."""
        return [cause.reason for cause in self.details.causes] if self.details else []


class KubeClient:
    """Sends authenticated requests, and raises `KubernetesError` for every failure."""

    def __init__(self, credentials: CredentialProvider) -> None:
        self._credentials, cluster = credentials, credentials.cluster
        self.server = cluster.server.rstrip("/")
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=READ_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_HEADERS,
            proxy=cluster.proxy_url or None,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def send_request(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Mapping[str, str] | None = None,
    ) -> bytes:
        data = None if body is None else msgspec.json.encode(body)

        async def fetch_body(auth: ClientAuth) -> bytes:
            async with await self._open_response(method, path, data, query, auth) as response:
                return await response.read()

        return await self._call_with_retries(fetch_body)

    async def stream_lines(
        self, path: str, query: Mapping[str, str]
    ) -> AsyncGenerator[list[bytes]]:
        """Yield an empty list once the response starts, then the complete lines of each chunk."""
        async with await self._call_with_retries(
            partial(self._open_response, "GET", path, None, query)
        ) as response:
            yield []
            partial_line = b""
            try:
                async for chunk in response.content.iter_any():
                    *lines, partial_line = (partial_line + chunk).split(b"\n")
                    yield lines
            except _TRANSPORT_ERRORS as error:
                raise self._build_unreachable_error(error) from None

    async def _open_response(
        self,
        method: str,
        path: str,
        data: bytes | None,
        query: Mapping[str, str] | None,
        auth: ClientAuth,
    ) -> aiohttp.ClientResponse:
        response = await self._http.request(
            method,
            self.server + path,
            params=query,
            data=data,
            headers=auth.headers | (_MERGE_PATCH_HEADERS if method == "PATCH" else _JSON_HEADERS),
            ssl=auth.tls,
            server_hostname=self._credentials.cluster.tls_server_name,
            allow_redirects=False,
        )
        if response.status >= 300:
            async with response:
                raise _build_status_error(response.status, await response.read())
        return response

    async def _call_with_retries(self, attempt: Callable[[ClientAuth], Awaitable[T]]) -> T:
        """Call `attempt`. Retry when throttled, and once with new credentials after a 401."""
        rejected_auth: ClientAuth | None = None
        remaining_attempts = _MAX_THROTTLED_ATTEMPTS
        while True:
            try:
                auth = await self._credentials.get_auth(rejected_auth)
            except (ClewError, OSError) as error:
                raise KubernetesError(401, str(error)) from None
            try:
                return await attempt(auth)
            except _TRANSPORT_ERRORS as error:
                raise self._build_unreachable_error(error) from None
            except KubernetesError as error:
                remaining_attempts -= 1
                if error.http_status == 401 and rejected_auth is None:
                    rejected_auth = auth
                elif error.is_throttling and remaining_attempts > 0:
                    await asyncio.sleep(1)
                else:
                    raise

    def _build_unreachable_error(self, error: Exception) -> KubernetesError:
        return KubernetesError(0, f"cannot reach {self.server}: {str(error) or 'timed out'}")


def _build_status_error(code: int, body: bytes) -> KubernetesError:
    try:
        status = msgspec.json.decode(body, type=ApiStatus)
    except (msgspec.DecodeError, UnicodeDecodeError):
        status = ApiStatus()
    detail = f"Kubernetes answered {code}: {status.message or 'no reason was given'}"
    return KubernetesError(code, detail, status.cause_reasons)
