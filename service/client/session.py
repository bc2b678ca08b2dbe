"""Sends requests over either transport, with idempotent retries and failover between URLs."""

import codecs
import logging
import os
import re
import time
from collections.abc import AsyncGenerator, Mapping
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from ..common.backoff import Backoff
from ..wire.errors import BusyError, ClewError, InvalidError, UnavailableError, build_error
from ..wire.responses import Page, Problem, PublicEvent
from .credentials import Login
from .failover_probe import FailoverProbe
from .transport import Response, Transport, TransportError

logger = logging.getLogger("clew.client")

T = TypeVar("T")
Parameters = Mapping[str, Any]

# A field of a server-sent event. A field with an empty name is a comment.
_SSE_FIELD = re.compile(rb"^(\w*): ?(.*)", re.MULTILINE)


def build_path(*segments: str | int) -> str:
    """Return the path under /v1 for `segments`, each percent-encoded as one path segment."""
    if any(segment in ("", ".", "..") for segment in segments):
        raise InvalidError("an id cannot be empty, '.' or '..'")
    return "/v1/" + "/".join(quote(str(s), safe=":@", errors="replace") for s in segments)


class Session:
    """A client's connection state: credentials, the current URL and the latest log position."""

    def __init__(
        self,
        login: Login,
        transport: Transport,
        retry_for: float,
        failover_probe: FailoverProbe | None = None,
    ) -> None:
        self.login = login
        self.transport = transport
        self.retry_for = retry_for
        # The URL to try first, which is the last one that responded.
        self.url = login.urls[0]
        # The log position of the latest response.
        self.position = 0
        self.headers = {"Authorization": f"Bearer {login.token}"} if login.token else {}
        # Whether a pause has been logged since the last successful reply.
        self.has_logged_pause = False
        self._failover_probe = failover_probe
        # The URL that was last found to be an unpaused leader.
        self.verified_url: str | None = None

    async def select_url(self) -> str:
        """Return the address to try next: a paused service only if no unpaused one answers."""
        url, failover_probe = self.url, self._failover_probe
        if (
            failover_probe
            and url != self.verified_url
            and (health := await failover_probe.get_health(url))
        ):
            self.verified_url = (
                await failover_probe.find_unpaused_url(url) if health.paused else url
            )
            url = self.url = self.verified_url or url
        return url

    async def get(self, route: str, reply_type: type[T], query: Parameters | None = None) -> T:
        return _decode_reply(await self.fetch_body("GET", route, query), reply_type)

    async def send(
        self,
        method: str,
        route: str,
        reply_type: type[T],
        body: object = None,
        query: Parameters | None = None,
        *,
        key: str | bool = True,
    ) -> T:
        """Send a write request, and decode the response as `reply_type`.

        `key` is the Idempotency-Key: a string, True to generate one, or False to send none.
        """
        headers: dict[str, str] = {}
        if isinstance(key, str) and not (key.isascii() and key.isprintable()):
            raise InvalidError(f"key: {key[:80]!r} is not printable ASCII")
        if key:
            headers["Idempotency-Key"] = os.urandom(16).hex() if key is True else key
        if isinstance(body, bytes):
            headers["Content-Type"] = "application/yaml"
        elif body is not None:
            body, headers["Content-Type"] = _encode_body(body), "application/json"
        return _decode_reply(await self.fetch_body(method, route, query, body, headers), reply_type)

    async def iterate_pages(
        self, route: str, item_type: type[T], query: Parameters, page_size: int = 1000
    ) -> AsyncGenerator[T]:
        """Yield every item of a paginated list, or the first `query["limit"]` items."""
        remaining, cursor = query.get("limit"), None
        while remaining is None or remaining > 0:
            size = min(remaining or page_size, page_size)
            page = await self.get(
                route, Page[item_type], {**query, "limit": size, "cursor": cursor}
            )
            for item in page.items:
                yield item
            if not (cursor := page.next):
                return
            remaining = remaining and remaining - len(page.items)

    async def fetch_body(
        self,
        method: str,
        route: str,
        query: Parameters | None = None,
        body: bytes | None = None,
        headers: Mapping[str, str] = {},
    ) -> bytes:
        """Return the response body, with retries. The caller must make the request idempotent."""
        target, headers = _build_target(route, query), {**self.headers, **headers}
        retry_policy = RetryPolicy(self)
        while True:
            url, retry_after = await self.select_url(), 0.0
            try:
                async with self.transport.open(method, url, target, headers, body) as response:
                    retry_after = _parse_retry_after(response)
                    await self.check_response(response)
                    return await response.read()
            except (TransportError, BusyError, UnavailableError) as error:
                await retry_policy.wait_before_retry(url, error, retry_after)

    async def stream_text(self, route: str, query: Parameters) -> AsyncGenerator[str]:
        """Yield a text response in chunks. The request is retried only before the first chunk."""
        decode = codecs.getincrementaldecoder("utf-8")().decode
        target, retry_policy, has_received_data = (
            _build_target(route, query),
            RetryPolicy(self),
            False,
        )
        while True:
            url = await self.select_url()
            try:
                async with self.transport.open("GET", url, target, self.headers, None) as response:
                    await self.check_response(response)
                    while chunk := await response.read_chunk():
                        has_received_data = True
                        yield decode(chunk)
                    return
            except (TransportError, BusyError, UnavailableError) as error:
                if has_received_data:
                    raise UnavailableError(f"the reply from {url} was truncated: {error}") from None
                await retry_policy.wait_before_retry(url, error)

    async def stream_events(self, route: str, query: Parameters) -> AsyncGenerator[PublicEvent]:
        """Yield server-sent events, resuming from the last event id after each disconnection."""
        target, headers = _build_target(route, query), dict(self.headers)
        retry_policy = RetryPolicy(self)
        while True:
            url, retry_after = await self.select_url(), 0.0
            try:
                async with self.transport.open("GET", url, target, headers, None) as response:
                    retry_after = _parse_retry_after(response)
                    await self.check_response(response)
                    retry_policy = RetryPolicy(self)
                    partial_frame = b""
                    while chunk := await response.read_chunk():
                        frames, _, partial_frame = (partial_frame + chunk).rpartition(b"\n\n")
                        for name, value in _SSE_FIELD.findall(frames):
                            if name == b"id":
                                headers["Last-Event-ID"] = value.decode()
                            elif name == b"data":
                                yield _decode_reply(value, PublicEvent)
                            elif (name, value) == (b"", b"end"):
                                return
                raise TransportError("the stream was closed")
            except (TransportError, BusyError, UnavailableError) as error:
                await retry_policy.wait_before_retry(url, error, retry_after)

    async def check_response(self, response: Response) -> None:
        """Record the log position of `response`, and raise its error unless the status is 200."""
        if (position := response.get_header("Clew-Position") or "").isdecimal():
            self.position = int(position)
        if response.status == 200:
            self.has_logged_pause = False
            return
        try:
            problem = _decode_reply(await response.read(), Problem)
            detail, code = problem.detail, problem.code
        except ClewError:
            detail, code = (
                f"{self.url} returned status {response.status} without a Clew problem document",
                None,
            )
        if response.status == 401 and not self.login.token:
            detail = f"{self.url} needs a token: give --token, set CLEW_TOKEN or run `clew login`"
        raise build_error(response.status, detail, code)


class RetryPolicy:
    """Tries each URL in order, with exponential backoff between rounds, for `retry_for` seconds."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._deadline: float | None = None
        self._failure_count = 0
        self._backoff = Backoff(0.02, 1, factor=1.5, jitter=True)
        # The `paused` error of the current round, which is more informative than a connection
        # error.
        self._paused_error: ClewError | None = None

    async def wait_before_retry(self, url: str, error: Exception, retry_after: float = 0.0) -> None:
        """Select the next URL and sleep until the next attempt, or raise after the deadline.

        `retry_after` is the minimum delay in seconds that the service requested.
        """
        session, now = self._session, time.monotonic()
        urls = session.login.urls
        if self._deadline is None:
            self._deadline = now + session.retry_for
        if isinstance(error, ClewError) and error.code == "paused":
            self._paused_error = UnavailableError(f"{url}: {error.detail}", "paused")
        if not isinstance(error, BusyError):
            session.verified_url = None
            session.url = urls[(urls.index(url) + 1) % len(urls)]
            self._failure_count += 1
            if self._failure_count % len(urls):
                return
        paused_error, self._paused_error = self._paused_error, None
        if now >= self._deadline:
            error = paused_error or error
            if isinstance(error, ClewError):
                raise error from None
            detail = f"cannot reach {', '.join(urls)}: {error}"
            raise UnavailableError(detail, "unreachable") from None
        if paused_error and not session.has_logged_pause:
            session.has_logged_pause = True
            logger.warning("waiting for %s", paused_error.detail)
        await session.transport.sleep(max(retry_after, self._backoff.next_delay()))


def _parse_retry_after(response: Response) -> float:
    seconds = response.get_header("Retry-After") or ""
    return min(float(seconds), 60) if seconds.isdecimal() else 0.0


def _build_target(route: str, query: Parameters | None) -> str:
    parameters = {
        name: str(value).lower() if isinstance(value, bool) else value
        for name, value in (query or {}).items()
        if value is not None
    }
    text = urlencode(parameters, doseq=True, errors="replace")
    return f"{route}?{text}" if text else route


def _encode_body(body: object) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError as error:
        raise InvalidError(f"{error.object[:80]!r} is not valid Unicode text") from None


@cache
def _get_decoder(reply_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(reply_type)


def _decode_reply(data: bytes, reply_type: type[T]) -> T:
    try:
        return _get_decoder(reply_type).decode(data)
    except msgspec.DecodeError as error:
        raise ClewError(f"cannot decode the response: {error}") from None
