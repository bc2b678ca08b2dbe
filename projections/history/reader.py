"""Queries history's tables. The caller ensures that the queried positions are projected."""

import math
from bisect import bisect_right
from collections.abc import AsyncIterator, Sequence
from functools import reduce
from itertools import groupby
from typing import Any

from msgspec.msgpack import Decoder
from sqlalchemy import Column, LargeBinary, Text, bindparam, cast, func, null, select, union_all
from zstandard import frame_content_size

from ...events import event_types
from ...events.clock_steps import ClockStep, extract_steps, get_later_steps, get_offset
from ...events.database import Database
from ...events.public_events import TYPE_NAMES
from ...events.records import IdempotencyRecord
from ...events.units import Instant
from ..state.cluster import IdempotencyEntry
from ..summaries import shift_summary
from . import inverted_index as index
from .codec import CorruptHistoryError, decode_compressed
from .event_blocks import (
    BLOCK_SIZE,
    BlockEntry,
    Summary,
    decode_all_entries,
    decode_entries_at,
    decode_summaries_at,
)
from .indexer import parse_serial
from .interval_columns import UsageIntervals, correct_intervals, decode_intervals
from .inverted_index import SEGMENT_SIZE, Postings
from .tables import blocks, names, postings, progress, receipts, spans

# These bound one read to a few milliseconds, so that the event loop runs between reads.
_BLOCKS_PER_READ = 100
_SEGMENTS_PER_READ = 128

_SERIAL = select(names.c.serial).where(names.c.id == bindparam("id"))
_BLOCK_AT = (
    select(blocks.c.entries)
    .where(blocks.c.at <= bindparam("at"))
    .order_by(blocks.c.at.desc(), blocks.c.number.desc())
    .limit(bindparam("one", 1))
)
_BLOCK_TIME = select(blocks.c.at).where(blocks.c.number == bindparam("number"))
_BLOCK_ENTRIES = select(blocks.c.entries).where(blocks.c.number == bindparam("number"))
_INTERVAL_TIME_RANGES = (
    select(spans.c.position, spans.c.earliest, spans.c.latest)
    .where(spans.c.position <= bindparam("position"))
    .order_by(spans.c.position)
)
_LAST_INTERVALS_POSITION = select(func.max(spans.c.position)).where(
    spans.c.position <= bindparam("position")
)
_INTERVALS = select(spans.c.body).where(spans.c.position == bindparam("position"))

_idempotency_record_decoder = Decoder(IdempotencyRecord)


class HistoryReader:
    """Looks up events, summaries and usage intervals through one database connection."""

    def __init__(self, database: Database) -> None:
        self.database = database
        is_in, null_body = database.build_in_clause, cast(null(), LargeBinary)
        # Reading the progress in the same statement gives the position at which a miss is valid.
        self._finished_query = union_all(
            select(cast(null(), Text), progress.c.position, progress.c.position, null_body),
            select(names, null_body).where(is_in(names.c.id, "ids"), names.c.ended.is_not(None)),
            select(receipts.c.key, receipts.c.at, receipts.c.at, receipts.c.body).where(
                is_in(receipts.c.key, "keys")
            ),
        )
        self._postings_query = select(postings).where(
            is_in(postings.c.era, "segments"), is_in(postings.c.key, "keys")
        )
        self._end_positions_query = select(names.c.id, names.c.ended).where(
            is_in(names.c.id, "ids")
        )
        self._block_queries = {
            part.name: select(blocks.c.number, part).where(is_in(blocks.c.number, "numbers"))
            for part in (blocks.c.entries, blocks.c.ended)
        }

    async def find_finished(
        self, keys: Sequence[str], steps: Sequence[ClockStep] = ()
    ) -> tuple[dict[str, Summary | IdempotencyEntry], int]:
        """Return summaries by id and idempotency records by key, and the projected position.

        Their times are corrected by `steps`, which must be all clock steps of the log.
        """
        encode_list = self.database.encode_list
        rows = await self.database.fetch_rows(
            self._finished_query,
            ids=encode_list([key for key in keys if "/" not in key and "\0" not in key]),
            keys=encode_list([key for key in keys if "/" in key and "\0" not in key]),
        )
        projected_position = 0
        results: dict[str, Summary | IdempotencyEntry] = {}
        end_positions: dict[bool, list[int]] = {True: [], False: []}
        for key, number, position, body in rows:
            if key is None:
                projected_position = number
            elif body is not None:
                results[key] = (
                    number + sum(step.offset for step in steps),
                    decode_compressed(body, _idempotency_record_decoder),
                )
            else:
                end_positions[number == 0].append(position)
        for is_applications, positions in end_positions.items():
            if positions:
                summaries = await self.read_summaries(sorted(positions), is_applications, steps)
                results.update((summary.id, summary) for summary in summaries)
        return results, projected_position

    async def find_serial(self, container: str) -> int | None:
        """Return the serial of `container`. For an unknown id, return None or another's serial."""
        rows = await self.database.fetch_rows(_SERIAL, id=container.replace("\0", " "))
        return rows[0][0] if rows else parse_serial(container)

    async def find_end_positions(self, ids: Sequence[str]) -> dict[str, int]:
        """Return the position of the latest event that ended, or corrected, each of `ids`."""
        rows = await self.database.fetch_rows(
            self._end_positions_query, ids=self.database.encode_list(ids)
        )
        return {id: position for id, position in rows if position}

    async def find_clock_steps(self, after: int, last: int) -> list[ClockStep]:
        keys = [index.make_key(index.TYPE, TYPE_NAMES[event_types.ClockStepped])]
        entries = await self.read_entries(
            await self.find_positions([keys], range(after + 1, last + 1))
        )
        return extract_steps(entry.record for entry in entries)

    async def find_position_at(self, at: Instant, head: int, steps: Sequence[ClockStep]) -> int:
        """Return the last position up to `head` whose corrected time is at most `at`, or 0."""
        if steps:
            number = await self._bisect_blocks(at, head, steps)
            rows = await self.database.fetch_rows(_BLOCK_ENTRIES, number=number)
        else:
            rows = await self.database.fetch_rows(_BLOCK_AT, at=at)
        records = [entry.record for (stored,) in rows for entry in decode_all_entries(stored)]
        count = bisect_right(records, at, key=lambda r: r.at + get_offset(steps, r.position))
        return min(head, records[count - 1].last_position) if count else 0

    async def _bisect_blocks(self, at: Instant, head: int, steps: Sequence[ClockStep]) -> int:
        """Return the number of the block that contains the corrected time `at`.

        Stored times are not monotonic across a clock step, so the index on `at` cannot be used.
        """
        low, high = 0, head // BLOCK_SIZE
        while low < high:
            middle = (low + high + 1) // 2
            rows = await self.database.fetch_rows(_BLOCK_TIME, number=middle)
            if not rows:
                raise CorruptHistoryError(
                    f"history has no block for position {middle * BLOCK_SIZE}"
                )
            if rows[0][0] + get_offset(steps, middle * BLOCK_SIZE) <= at:
                low = middle
            else:
                high = middle - 1
        return low

    async def find_positions(
        self, groups: list[list[str]], position_range: range, limit: int | None = None
    ) -> list[int]:
        """Return the first `limit` positions that have a key of each of `groups`.

        They are in the order of `position_range`, which may be ascending or descending.
        """
        positions: list[int] = []
        if not position_range:
            return positions
        segments, width = (
            range(
                position_range[0] // SEGMENT_SIZE,
                position_range[-1] // SEGMENT_SIZE + position_range.step,
                position_range.step,
            ),
            2,
        )
        while segments:
            matches = await self._intersect_groups(groups, list(segments[:width]))
            for segment in sorted(matches)[:: position_range.step]:
                offsets = index.get_sorted_offsets(matches[segment])[:: position_range.step]
                positions += filter(
                    position_range.__contains__, map((segment * SEGMENT_SIZE).__add__, offsets)
                )
                if limit is not None and len(positions) >= limit:
                    return positions[:limit]
            segments, width = segments[width:], min(width * 4, _SEGMENTS_PER_READ)
        return positions

    async def _intersect_groups(
        self, groups: list[list[str]], segments: list[int]
    ) -> dict[int, Postings]:
        """Return the non-empty intersections of the groups' postings, by segment number."""
        encode_list = self.database.encode_list
        common: dict[int, Postings] = {}
        for group in groups:
            group_postings: dict[int, Postings] = {}
            rows = await self.database.fetch_rows(
                self._postings_query, segments=encode_list(segments), keys=encode_list(group)
            )
            for segment, key, stored in rows:
                key_postings = index.decode_postings(key, stored)
                group_postings[segment] = (
                    index.union_postings(group_postings[segment], key_postings)
                    if segment in group_postings
                    else key_postings
                )
            common = {
                segment: intersection
                for segment, key_postings in group_postings.items()
                if (
                    intersection := index.intersect_postings(common[segment], key_postings)
                    if common
                    else key_postings
                )
            }
            segments = list(common)
            if not segments:
                break
        return common

    async def read_entries(self, positions: Sequence[int]) -> list[BlockEntry]:
        """Return the entry that contains each of `positions`."""
        entries: list[BlockEntry] = []
        async for stored, block_positions in self._read_blocks(blocks.c.entries, positions):
            entries += decode_entries_at(stored, block_positions)
        return entries

    async def read_summaries(
        self,
        positions: Sequence[int],
        is_applications: bool,
        steps: Sequence[ClockStep],
        remaining_bytes: float = math.inf,
    ) -> list[Summary]:
        """Return the summary at each of `positions`, stopping early after `remaining_bytes`."""
        summaries: list[Summary] = []
        async for stored, block_positions in self._read_blocks(blocks.c.ended, positions):
            summaries += decode_summaries_at(stored, block_positions, is_applications)
            if (
                remaining_bytes := remaining_bytes
                - frame_content_size(stored) * len(block_positions) // BLOCK_SIZE
            ) < 0:
                break
        if not steps:
            return summaries
        return [
            reduce(shift_summary, get_later_steps(steps, position), summary)
            for position, summary in zip(positions, summaries, strict=False)
        ]

    async def _read_blocks(
        self, column: Column[Any], positions: Sequence[int]
    ) -> AsyncIterator[tuple[bytes, list[int]]]:
        """Yield `column` of each block, with those of `positions` that are in the block."""
        database = self.database
        requested_blocks = [
            (number, [*group]) for number, group in groupby(positions, BLOCK_SIZE.__rfloordiv__)
        ]
        for start in range(0, len(requested_blocks), _BLOCKS_PER_READ):
            chunk = requested_blocks[start : start + _BLOCKS_PER_READ]
            numbers = database.encode_list([number for number, _ in chunk])
            stored = dict(
                await database.fetch_rows(self._block_queries[column.name], numbers=numbers)
            )
            for number, block_positions in chunk:
                if number not in stored:
                    raise CorruptHistoryError(
                        f"history has no block for position {block_positions[0]}"
                    )
                yield stored[number], block_positions

    async def find_last_intervals_position(self, position: int) -> int:
        """Return the last position up to `position` at which intervals were stored, or 0."""
        return (await self.database.fetch_rows(_LAST_INTERVALS_POSITION, position=position))[0][
            0
        ] or 0

    async def read_intervals(
        self, position: int, since: Instant, until: Instant, steps: Sequence[ClockStep]
    ) -> AsyncIterator[UsageIntervals]:
        """Yield the corrected intervals stored up to `position` that may overlap the period."""
        run = self.database.fetch_rows
        for row_position, earliest, latest in await run(_INTERVAL_TIME_RANGES, position=position):
            later_steps = [
                step for step in get_later_steps(steps, row_position) if step.since <= row_position
            ]
            for step in later_steps:
                # A step that corrects the length of an outage shifts only some intervals.
                earliest += min(step.offset, 0) if step.since else step.offset
                latest += max(step.offset, 0) if step.since else step.offset
            if latest >= since and earliest < until:
                for (body,) in await run(_INTERVALS, position=row_position):
                    yield correct_intervals(decode_intervals(body), later_steps)
