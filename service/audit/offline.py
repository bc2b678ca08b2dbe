"""A client that runs audit queries directly on a data directory or database, with no service."""

import asyncio
import re
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from ..client import Client
from ..client.credentials import Login
from ..client.session import Session
from ..common.paths import get_operator_name
from ..common.request_validation import BodyDecoder, read_parameter, read_query
from ..engine.clock import SystemClock
from ..engine.commands.transaction import Caller
from ..storage.query_store import open_store
from ..wire.admission_limits import Limits
from ..wire.audit_queries import ExportKind, ExportQuery
from ..wire.errors import InvalidError
from .export import stream_export
from .query_context import QueryContext
from .query_registry import EVENTS_QUERY, QUERY_DEFINITIONS, render_query

_EXPORT_PATH_PREFIX = "/v1/export/"
# The replay limit protects a shared service. An offline query delays only its caller.
_LIMITS = Limits(replayed_events=sys.maxsize)


class OfflineClient(Client):
    """A `Client` that supports only the audit queries.

    Read access to `data` or `database` is treated as the admin role.
    """

    def __init__(self, data: Path | str | None = None, database: str | None = None) -> None:
        transport = _StoreTransport(None if data is None else Path(data), database)
        self.session = Session(Login((str(data or "the database"),)), transport, retry_for=0)


class _StoreResponse:
    """An HTTP-like response whose body is read from an async iterator of chunks."""

    status = 200

    def __init__(self, runner: asyncio.Runner, chunks: AsyncIterator[bytes], position: int) -> None:
        self._runner, self._chunks, self._position = runner, chunks, position

    def get_header(self, name: str) -> str | None:
        return str(self._position) if name == "Clew-Position" else None

    async def read(self) -> bytes:
        return await self.read_chunk()

    async def read_chunk(self) -> bytes:
        return self._runner.run(self._read_next_chunk())

    async def _read_next_chunk(self) -> bytes:
        async for chunk in self._chunks:
            if chunk:
                return chunk
        return b""


async def _yield_body(body: bytes) -> AsyncIterator[bytes]:
    yield body


class _StoreTransport:
    """A client transport that dispatches requests to the query handlers in this process.

    As in the blocking transport, its coroutines never suspend: store calls run to completion on a
    private event loop.
    """

    def __init__(self, data: Path | None, database: str | None) -> None:
        self._runner, self._stack = asyncio.Runner(), AsyncExitStack()
        self._clock = SystemClock()
        try:
            self._store = self._runner.run(
                self._stack.enter_async_context(open_store(data, database))
            )
        except BaseException:
            self._runner.close()
            raise

    @asynccontextmanager
    async def open(
        self,
        method: str,
        base_url: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | None,
    ) -> AsyncGenerator[_StoreResponse]:
        route, _, parameters = target.partition("?")
        pairs = parse_qsl(parameters, keep_blank_values=True)
        context = QueryContext(
            Caller(get_operator_name(), "admin"), self._clock.now(), limits=_LIMITS
        )
        if route.startswith(_EXPORT_PATH_PREFIX):
            kind = read_parameter("kind", route.removeprefix(_EXPORT_PATH_PREFIX), ExportKind)
            chunks = stream_export(self._store, context, kind, read_query(pairs, ExportQuery))
            yield _StoreResponse(self._runner, chunks, 0)
            return
        handler, arguments = _resolve_query(method, route, pairs, body)
        reply = self._runner.run(
            self._store.query_in_worker(render_query, handler, context, arguments)
        )
        yield _StoreResponse(self._runner, _yield_body(reply.body), reply.position)

    async def sleep(self, seconds: float) -> None:
        """Do nothing: offline requests are never retried."""

    async def close(self) -> None:
        with self._runner:
            self._runner.run(self._stack.aclose())


def _resolve_query(
    method: str, route: str, pairs: list[tuple[str, str]], body: bytes | None
) -> tuple[str, dict[str, Any]]:
    """Return the handler for `method` and `route`, and its parsed arguments.

    The API matches the same definitions with aiohttp's router, which needs a server request.
    """
    for definition in (*QUERY_DEFINITIONS, EVENTS_QUERY):
        match = re.fullmatch(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", definition.path), route)
        if match and method == ("POST" if definition.body else "GET"):
            arguments = {
                name: read_parameter(name, unquote(match[name]), annotation)
                for name, annotation in definition.parameters.items()
            }
            if definition.body:
                arguments["body"] = BodyDecoder(definition.body)(body or b"")
            return definition.handler, arguments | {"query": read_query(pairs, definition.query)}
    raise InvalidError(f"{method} {route} needs a running service")
