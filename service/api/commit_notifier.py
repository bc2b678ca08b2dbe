"""Limits the number of open streams and long polls, and wakes them on commits."""

import asyncio
from collections.abc import Generator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from aiohttp import web

from ...events.event_types import ApplicationEnded
from ...events.records import Record
from ..engine.commands.transaction import Caller
from ..engine.state_reader import StateReader
from ..wire.errors import BusyError
from .streaming_response import is_connected


class CommitNotifier:
    """Tracks open streams, and lets each wait for the next commit."""

    def __init__(self, engine: StateReader) -> None:
        self._engine = engine
        self._streams: dict[int, tuple[web.Request, Caller]] = {}
        # Keyed by the application whose end is awaited, or by None for any commit.
        self._wait_events = WeakValueDictionary[str | None, asyncio.Event]()
        engine.commit_listeners.append(self._on_commit)

    @property
    def stream_count(self) -> int:
        return len(self._streams)

    @contextmanager
    def register_stream(self, request: web.Request, caller: Caller) -> Generator[None]:
        """Count `request` as an open stream, or raise `BusyError` if a stream limit is reached."""
        limit = self._engine.limits.streams
        if self.stream_count >= (per_user_limit := (limit + 1) // 2):
            users = [
                owner.user
                for open_request, owner in self._streams.values()
                if is_connected(open_request)
            ]
            if len(users) >= limit:
                raise BusyError(f"the limit is {limit} open streams")
            if not caller.is_admin and users.count(caller.user) >= per_user_limit:
                raise BusyError(f"the limit is {per_user_limit} open streams for one user")
        self._streams[id(request)] = (request, caller)
        try:
            yield
        finally:
            del self._streams[id(request)]

    async def wait_for_commit(self, timeout: float, ending_application: str | None = None) -> None:
        """Wait up to `timeout` seconds for any commit, or for `ending_application` to end."""
        event = self._wait_events.setdefault(ending_application, asyncio.Event())
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await event.wait()

    def wake_all(self) -> None:
        for application_id in list(self._wait_events):
            self._wake_waiters(application_id)

    def _wake_waiters(self, application_id: str | None) -> None:
        if event := self._wait_events.pop(application_id, None):
            event.set()

    def _on_commit(self, records: list[Record], commit_seconds: float) -> None:
        if not self._streams:
            return
        self._wake_waiters(None)
        if not self._wait_events:
            return
        for record in records:
            if type(record.event) is ApplicationEnded:
                self._wake_waiters(record.event.application)
