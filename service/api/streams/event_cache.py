"""A cache of log blocks, so that subscribers share the reading and rendering of events."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from operator import attrgetter

import orjson
from msgspec import Struct

from ....events.event_types import ClockStepped
from ....events.log_reader import read_records, slice_record
from ....events.public_events import TYPE_NAMES, build_public_events, is_private
from ....events.records import Record
from ...storage.query_store import QueryStore

# Block n holds the positions from n * _BLOCK_SIZE + 1 to (n + 1) * _BLOCK_SIZE.
_BLOCK_SIZE = 1000
# A commit is decoded as a whole, so up to this many blocks of a large one are cached at once.
_READ_AHEAD_BLOCKS = 16
_BLOCKS_PER_SUBSCRIBER, _MAX_SUBSCRIBER_BLOCKS = 4, 96
# A larger frame is not cached, and is rendered for each subscriber.
_MAX_CACHED_FRAME_BYTES = 1024

_get_first_position, _get_last_position = attrgetter("first"), attrgetter("last")


class EventChunk(Struct, gc=False):
    """A record, or a slice of a batch event, with the attributes that filters need."""

    record: Record
    first: int
    last: int
    type: str
    application: str | None
    private: bool
    # Rendered frames, one per event: without and with the private fields.
    public_frames: list[bytes] | None = None
    private_frames: list[bytes] | None = None

    @classmethod
    def from_record(cls, record: Record) -> "EventChunk":
        event = record.event
        type_name, application = TYPE_NAMES[type(event)], getattr(event, "application", None)
        return cls(
            record,
            record.position,
            record.last_position,
            type_name,
            application,
            is_private(record),
        )

    def get_frames(
        self, start: int, remaining_bytes: int, incarnation: str, include_private: bool
    ) -> list[bytes]:
        """Return frames from position `start`: at least one, and about `remaining_bytes` in all."""
        cached_frames = self.private_frames if include_private else self.public_frames
        if cached_frames is None:
            first_frame = _render_frames(
                slice_record(self.record, start, start), incarnation, include_private
            )
            if len(first_frame[0]) > _MAX_CACHED_FRAME_BYTES:
                return first_frame
            cached_frames = (
                first_frame
                if self.first == self.last
                else _render_frames(self.record, incarnation, include_private)
            )
            if include_private:
                self.private_frames = cached_frames
            else:
                self.public_frames = cached_frames
        offset = start - self.first
        return cached_frames[offset : offset + 1 + remaining_bytes // len(cached_frames[offset])]


def _render_frames(record: Record, incarnation: str, include_private: bool) -> list[bytes]:
    name = incarnation.encode()
    return [
        b"id: %b:%d\ndata: %b\n\n" % (name, event["position"], orjson.dumps(event))
        for event in build_public_events(record, include_private)
    ]


class EventCache:
    """An LRU cache of blocks. Each block has chunks in position order, possibly with gaps."""

    def __init__(self, store: QueryStore) -> None:
        self.subscriber_count = 0
        self._store = store
        self._blocks: OrderedDict[int, list[EventChunk]] = OrderedDict()

    def get_chunks_after(self, position: int) -> list[EventChunk]:
        """Return the contiguous cached chunks after `position`, up to the end of its block."""
        block_index = position // _BLOCK_SIZE
        block = self._blocks.get(block_index, [])
        chunks: list[EventChunk] = []
        for chunk in block[bisect_right(block, position, key=_get_last_position) :]:
            if chunk.first > position + 1:
                break
            chunks.append(chunk)
            position = chunk.last
        if chunks:
            self._blocks.move_to_end(block_index)
        return chunks

    async def load_chunks_after(self, position: int, durable_position: int) -> list[EventChunk]:
        """Like `get_chunks_after`, but read from the log on a cache miss."""
        if chunks := self.get_chunks_after(position):
            return chunks
        start = position - position % _BLOCK_SIZE
        commits = await self._store.log.read_commits(position, 1)
        read_through = (
            min(commits[0].last, start + _READ_AHEAD_BLOCKS * _BLOCK_SIZE)
            if commits
            else position + 1
        )
        end = min(durable_position, read_through + -read_through % _BLOCK_SIZE)
        records = [record async for record in read_records(self._store.log, start, end + 1)]
        self._insert_records(await self._store.correct_records(records))
        return self.get_chunks_after(position)

    def on_commit(self, records: list[Record], commit_seconds: float) -> None:
        """Cache newly committed records while there are subscribers. This is a commit listener."""
        if not self.subscriber_count:
            return
        if any(type(record.event) is ClockStepped for record in records):
            # A clock step corrects the times of earlier events, so they must be read again.
            self.clear()
        elif records[-1].last_position - records[0].position < _READ_AHEAD_BLOCKS * _BLOCK_SIZE:
            self._insert_records(records)

    def clear(self) -> None:
        self._blocks.clear()

    def _insert_records(self, records: list[Record]) -> None:
        blocks = self._blocks
        for block_index, chunk in _split_at_blocks(records):
            block = blocks.setdefault(block_index, [])
            blocks.move_to_end(block_index)
            if not block or block[-1].last < chunk.first:
                block.append(chunk)
            else:
                index = bisect_left(block, chunk.first, key=_get_first_position)
                if block[index].first != chunk.first:
                    block.insert(index, chunk)
        subscriber_blocks = _BLOCKS_PER_SUBSCRIBER * max(1, self.subscriber_count)
        max_blocks = _READ_AHEAD_BLOCKS + min(_MAX_SUBSCRIBER_BLOCKS, subscriber_blocks)
        while len(blocks) > max_blocks:
            blocks.popitem(last=False)


def _split_at_blocks(records: list[Record]) -> Iterator[tuple[int, EventChunk]]:
    """Yield (block index, chunk). Splitting only at block boundaries keeps chunks disjoint."""
    for record in records:
        chunk = EventChunk.from_record(record)
        first_block, last_block = (chunk.first - 1) // _BLOCK_SIZE, (chunk.last - 1) // _BLOCK_SIZE
        if first_block == last_block:
            yield first_block, chunk
            continue
        for block_index in range(first_block, last_block + 1):
            start = block_index * _BLOCK_SIZE
            record_slice = slice_record(record, start + 1, start + _BLOCK_SIZE)
            yield block_index, EventChunk.from_record(record_slice)
