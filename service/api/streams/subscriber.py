"""One subscriber of the event stream: its cursor, its filters and its send loop."""

import asyncio
import math
import re
import time
from datetime import datetime

from aiohttp import web

from ....events.units import to_instant
from ....projections.history.filters import find_matching_types
from ...audit.event_search import build_event_filter, find_first_position, parse_time_bounds
from ...wire.errors import GoneError, InvalidError
from ...wire.queries import StreamQuery
from ..request_context import RequestContext
from ..streaming_response import is_connected, write_chunks
from .event_cache import EventChunk

_EVENT_ID = re.compile(r"(?:(.+):)?([0-9]{1,18})")
# The approximate size limit of one write, and so of the memory that a stalled subscriber holds.
_MAX_WRITE_BYTES = 64 * 1024
# Seconds between checks of the token and the connection, and between keep-alive comments.
_POLL_INTERVAL, _KEEP_ALIVE_INTERVAL = 1, 15
# Caught-up subscribers share this write rate, so the more there are, the more events each batches.
_WRITES_PER_SECOND = 2000


class StreamSubscriber:
    """Sends the events that match a `StreamQuery` to one client."""

    def __init__(self, context: RequestContext, query: StreamQuery) -> None:
        self._context, self._engine, self._store = context, context.engine, context.service.store
        self._source = context.service.event_source
        self._incarnation = context.engine.cluster.incarnation
        self._remaining_count = query.limit or math.inf
        self._since, self._until = parse_time_bounds(query, context.engine.clock.now())
        self._filter = build_event_filter(query, None)
        self._types = {
            name for pattern in query.type or "*" for name in find_matching_types(pattern)
        }
        # These filters need history, which indexes events by container, node, queue and user.
        self._needs_history = bool(query.container or query.node or query.queue or query.user)
        if last_event_id := context.request.headers.get("Last-Event-ID"):
            self._cursor = self._parse_event_id(last_event_id, "Last-Event-ID")
        else:
            self._cursor = self._parse_event_id(query.after, "after")

    def _parse_event_id(self, id: str, field: str) -> int:
        if not (match := _EVENT_ID.fullmatch(id)):
            raise InvalidError(f"{field}: expected the id of an event, or a position")
        if match[1] not in (None, self._incarnation):
            raise GoneError(f"{field}: the id is from another log incarnation: restart the stream")
        if int(match[2]) > self._engine.cluster.position:
            raise GoneError(f"{field}: the log ends at position {self._engine.durable_position}")
        return int(match[2])

    async def seek_to_start(self) -> None:
        self._cursor = max(self._cursor, await find_first_position(self._store, self._since) - 1)

    async def send_events(self, response: web.StreamResponse) -> None:
        """Send events until `limit` or `until` is reached, or the client disconnects."""
        commit_notifier, last_write_at = self._context.service.commit_notifier, time.monotonic()
        while is_connected(self._context.request):
            last_position = await self._resolve_last_position()
            is_behind = self._cursor < min(self._engine.durable_position, last_position)
            data = await self._read_next_batch(last_position) if is_behind else b""
            self._context.authenticate_caller()
            if not self._remaining_count or self._cursor >= last_position:
                return await write_chunks(response, data + b": end\n\n")
            if data or time.monotonic() > last_write_at + _KEEP_ALIVE_INTERVAL:
                await write_chunks(response, data or b":\n\n")
                last_write_at = time.monotonic()
            if self._cursor >= self._engine.durable_position and commit_notifier.stream_count > 1:
                await asyncio.sleep((commit_notifier.stream_count - 1) / _WRITES_PER_SECOND)
            if self._cursor >= self._engine.durable_position:
                await commit_notifier.wait_for_commit(_POLL_INTERVAL)
        return None

    async def _resolve_last_position(self) -> float:
        """Return the last position before `until`, or infinity while that is unknown."""
        until = self._until
        if isinstance(until, datetime) and to_instant(until) <= self._engine.clock.now():
            await self._engine.read_state(lambda _: None)
            until = self._until = await find_first_position(self._store, until)
        return until - 1 if isinstance(until, int) else math.inf

    async def _read_next_batch(self, last_position: float) -> bytes:
        if self._needs_history:
            chunks, scanned_through = await self._source.search_history(self._filter, self._cursor)
        else:
            chunks = await self._source.read_after(self._cursor)
            scanned_through = chunks[-1].last if chunks else self._cursor
        chunks = self._filter_chunks(chunks)
        visible_applications = await self._source.find_visible_applications(
            chunks, self._context.viewer
        )
        async with self._source.render_throttle.acquire_permit():
            return b"".join(
                self._take_frames(chunks, visible_applications, scanned_through, last_position)
            )

    def _filter_chunks(self, chunks: list[EventChunk]) -> list[EventChunk]:
        if not self._needs_history:
            chunks = [chunk for chunk in chunks if chunk.type in self._types]
            if application := self._filter.application:
                chunks = [chunk for chunk in chunks if chunk.application == application]
        # A future time cannot be resolved to a position yet, so compare timestamps.
        if isinstance(self._since, datetime):
            since = to_instant(self._since)
            chunks = [chunk for chunk in chunks if chunk.record.at >= since]
        if isinstance(self._until, datetime):
            until = to_instant(self._until)
            chunks = [chunk for chunk in chunks if chunk.record.at < until]
        return chunks

    def _take_frames(
        self,
        chunks: list[EventChunk],
        visible_applications: set[str],
        scanned_through: int,
        last_position: float,
    ) -> list[bytes]:
        """Advance the cursor until the batch is full, or else to `scanned_through`."""
        batch: list[bytes] = []
        remaining_bytes = _MAX_WRITE_BYTES
        for chunk in chunks:
            include_private = chunk.private and chunk.application in visible_applications
            while (start := max(self._cursor + 1, chunk.first)) <= min(chunk.last, last_position):
                frames = chunk.get_frames(
                    start, remaining_bytes, self._incarnation, include_private
                )
                count = int(min(len(frames), self._remaining_count, last_position - start + 1))
                batch += frames[:count]
                remaining_bytes -= count * len(frames[0])
                self._cursor, self._remaining_count = (
                    start + count - 1,
                    self._remaining_count - count,
                )
                if remaining_bytes <= 0 or not self._remaining_count:
                    return batch
        self._cursor = scanned_through
        return batch
