"""The source of events that all subscribers of a service share."""

from collections.abc import Generator
from contextlib import contextmanager

from msgspec.structs import replace

from ....events.log_reader import slice_record
from ....projections.history.filters import HistoryFilter
from ...engine.state_reader import StateReader
from ...storage.query_store import QueryStore
from .event_cache import EventCache, EventChunk
from .throttle import Throttle

_EVENTS_PER_SEARCH = 300
_MAX_CONCURRENT_SEARCHES = 4


class EventStreamSource:
    """Has a throttle per kind of work, so that a caught-up subscriber never waits for the disk."""

    def __init__(self, engine: StateReader, store: QueryStore) -> None:
        def is_busy() -> bool:
            return engine.is_writer and engine.has_work

        self._engine, self._store = engine, store
        self._cache = EventCache(store)
        self._read_throttle = Throttle(is_busy)
        self._search_throttle = Throttle(is_busy, _MAX_CONCURRENT_SEARCHES)
        self.render_throttle = Throttle(is_busy)
        engine.commit_listeners.append(self._cache.on_commit)

    @contextmanager
    def register_subscriber(self) -> Generator[None]:
        """Count a subscriber. Commits are cached only while there is at least one."""
        self._cache.subscriber_count += 1
        try:
            yield
        finally:
            self._cache.subscriber_count -= 1
            if not self._cache.subscriber_count:
                self._cache.clear()

    async def read_after(self, position: int) -> list[EventChunk]:
        """Return chunks after `position`, which precedes the head. The first may overlap it."""
        if chunks := self._cache.get_chunks_after(position):
            return chunks
        async with self._read_throttle.acquire_permit():
            return await self._cache.load_chunks_after(position, self._engine.durable_position)

    async def search_history(
        self, event_filter: HistoryFilter, position: int
    ) -> tuple[list[EventChunk], int]:
        """Return history's matches after `position`, and the position that was scanned through."""
        store = self._store
        async with self._search_throttle.acquire_permit():
            # Waiting for the log's head instead would add the projector's lag to every read.
            await store.wait_for_history(position + 1)
            scanned_through = min(
                await store.read_projected_position(), self._engine.durable_position
            )
            page = await store.query_records(
                replace(event_filter, until=scanned_through + 1), position, _EVENTS_PER_SEARCH
            )
        return [*map(EventChunk.from_record, page.items)], max(
            position, page.next or scanned_through
        )

    async def find_visible_applications(
        self, chunks: list[EventChunk], viewer: str | None
    ) -> set[str]:
        """Return the applications in `chunks` whose private fields `viewer` may see."""
        private_chunks = {chunk.application: chunk for chunk in chunks if chunk.private}
        samples = (
            slice_record(chunk.record, chunk.first, chunk.first)
            for chunk in private_chunks.values()
        )
        events = await self._store.to_public_events(samples, viewer)
        return {event["application"] for event in events if "launch" in event or "message" in event}
