"""Recomputes history's rows in memory, and compares them with the stored rows."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

from msgspec import Struct
from sqlalchemy import Table, bindparam, func, select

from ...events.database import Database
from ...events.log import LogReader, StoreError
from ...events.records import GENESIS_HASH, Commit, CorruptLogError
from ...events.units import Instant
from ...migrations import schema
from ..idempotency import IDEMPOTENCY_TTL, get_idempotency_time
from ..snapshot import InvalidSnapshotError, decode_snapshot, encode_snapshot
from ..state.cluster import Cluster
from . import tables
from .codec import CorruptHistoryError, decompress_bytes, encode_compressed
from .event_blocks import BLOCK_SIZE
from .indexer import HistoryIndexer, RowBatch, has_serial_suffix
from .interval_columns import get_time_range
from .inverted_index import SEGMENT_SIZE
from .reader import HistoryReader
from .snapshots import load_usage_recorder
from .usage_intervals import UsageRecorder

_PROGRESS = select(tables.progress)
_SNAPSHOT_POSITIONS = select(tables.snapshots.c.position)
_POSITIONS = _SNAPSHOT_POSITIONS.union(select(tables.spans.c.position))
_BLOCKS = (
    select(tables.blocks)
    .where(tables.blocks.c.number.between(bindparam("low"), bindparam("high")))
    .order_by(tables.blocks.c.number)
)
_SEGMENT = select(tables.postings).where(tables.postings.c.era == bindparam("segment"))
_SNAPSHOT, _INTERVALS = (
    select(table).where(table.c.position == bindparam("position"))
    for table in (tables.snapshots, tables.spans)
)
_COUNT = {
    column.table: select(func.count()).where(column > bindparam("low"), column <= bindparam("high"))
    for column in (tables.names.c.ended, tables.receipts.c.at)
}
_LIVE_NAMES = select(func.count()).where(tables.names.c.ended.is_(None))
_OLDEST_IDEMPOTENCY_TIME = select(func.min(tables.receipts.c.at))

_MIN_INT64, _MAX_INT64 = -(2**63), 2**63 - 1


class LogRange(Struct, frozen=True):
    """The positions in (`after`, `until`]. Each bound is a snapshot or an end of the log."""

    after: int = 0
    until: int = _MAX_INT64

    def is_passed(self, position: int) -> bool:
        """Return whether `position` is beyond the range's last index segment.

        A range is replayed to the end of that segment, which the next range cannot recompute.
        """
        return position // SEGMENT_SIZE > self.until // SEGMENT_SIZE


class HistoryMismatchError(Exception):
    """History differs from the replay at `position`."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


@contextmanager
def _report_read_errors(position: int) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise HistoryMismatchError(position, f"it cannot be read: {error}") from None


def _are_rows_equal(expected: Sequence[Any], stored: Sequence[Any]) -> bool:
    """Compare rows by decompressed value, since compressor versions may differ in output."""
    try:
        return all(
            expected_value == stored_value
            or (
                isinstance(expected_value, bytes)
                and decompress_bytes(expected_value) == decompress_bytes(stored_value)
            )
            for expected_value, stored_value in zip(expected, stored, strict=True)
        )
    except CorruptHistoryError:
        return False


def _decompress_block(block: Any) -> object:
    with suppress(CorruptHistoryError):
        return block and (
            block[0],
            block[1],
            decompress_bytes(block[2]),
            decompress_bytes(block[3]),
        )


def _is_same_state(snapshot: bytes, state: bytes) -> bool:
    try:
        return snapshot == state or encode_snapshot(decode_snapshot(snapshot)) == state
    except InvalidSnapshotError:
        return False


async def split_log(database: Database, length: int, count: int) -> list[LogRange]:
    """Split `length` positions at snapshots into at most `count` ranges of similar size."""
    snapshots = [position for (position,) in await database.fetch_rows(_SNAPSHOT_POSITIONS)]
    boundaries = {
        min(snapshots, key=lambda position: abs(position - length * part // count), default=0)
        for part in range(1, count)
    }
    return [LogRange(*ends) for ends in pairwise(sorted({0, *boundaries, _MAX_INT64}))]


class HistoryVerifier:
    """Compares one range of history with a replay of the log.

    Up to `position`, pass each record to `apply_record`, and each commit for which `is_due` is true
    to `check_commit`.
    """

    def __init__(
        self, database: Database, log_range: LogRange, recorder: UsageRecorder, hash: bytes
    ) -> None:
        # The state and the commit hash at which the replay starts.
        self.cluster, self.start_hash = recorder.cluster, hash
        # `position` is the stored progress. History matches the log up to `verified_position`.
        self.position, self.verified_position, self.snapshot_count = 0, log_range.after, 0
        self._database = database
        self._range = log_range
        self._recorder = recorder
        self._indexer = HistoryIndexer(recorder)
        self.apply_record = self._indexer.add_record
        # This range checks the idempotency records with times in (`_since`, `_until`].
        self._since: Instant = (
            get_idempotency_time(recorder.cluster, recorder.cluster.last_event_at)
            if log_range.after
            else _MIN_INT64
        )
        self._until: Instant = _MAX_INT64
        # The hash and the time of the last projected commit.
        self._hash, self._at = b"", 0
        self._snapshot_positions: set[int] = set()
        self._ended_count = 0
        self._oldest_idempotency_time: Instant | None = None
        self._idempotency_count = 0
        self._last_pruned_time: Instant | None = None
        self._queries_by_key = {
            table: select(table).where(database.build_in_clause(table.c[0], "keys"))
            for table in _COUNT
        }

    @classmethod
    @asynccontextmanager
    async def open(
        cls, log: LogReader, database: Database, log_range: LogRange
    ) -> AsyncIterator["HistoryVerifier"]:
        """Yield a verifier that reads in one transaction, isolated from concurrent projection."""
        verifier = cls(database, log_range, UsageRecorder(Cluster()), GENESIS_HASH)
        async with AsyncExitStack() as stack:
            with _report_read_errors(1):
                if await database.run_sync(schema.read_revision) == schema.REVISIONS[-1]:
                    await stack.enter_async_context(database.begin_transaction())
                    start = await load_usage_recorder(log, database, log_range.after)
                    verifier = cls(database, log_range, *start)
                    await verifier._load_progress(log)
            yield verifier

    async def _load_progress(self, log: LogReader) -> None:
        run = self._database.fetch_rows
        for stored_position, stored_hash in await run(_PROGRESS):
            self.position, self._hash = stored_position, stored_hash
            self._snapshot_positions = {
                position for (position,) in await run(_POSITIONS) if position <= self._range.until
            }
            with suppress(CorruptLogError):
                for commit in await log.read_commits(self.position - 1, 1):
                    self._at = commit.at
            # A corrupt index is reported later, with its position, when it is compared.
            with suppress(CorruptHistoryError):
                steps = await HistoryReader(self._database).find_clock_steps(0, self.position)
                self._at -= sum(step.offset for step in steps)
            self._oldest_idempotency_time = (await run(_OLDEST_IDEMPOTENCY_TIME))[0][0]

    def is_due(self, commit: Commit) -> bool:
        """Return whether `commit` reaches a new segment, a snapshot or the stored progress."""
        end = commit.last
        return (
            end >= self.position
            or end in self._snapshot_positions
            or end // SEGMENT_SIZE > self.verified_position // SEGMENT_SIZE
        )

    async def check_commit(self, commit: Commit) -> None:
        """Compare the rows up to `commit`, or raise `HistoryMismatchError` if any differs."""
        is_last = commit.last >= self.position
        if commit.last == self._range.until:
            self._until = get_idempotency_time(self.cluster, commit.at)
        with _report_read_errors(self.verified_position + 1):
            if is_last and (commit.last, commit.hash) != (self.position, self._hash):
                raise HistoryMismatchError(self.position, "it was projected from another log")
            await self._check_batch(
                self._indexer.take_changed_rows()
                if is_last
                else self._indexer.take_completed_rows()
            )
            if commit.last in self._snapshot_positions:
                await self._check_snapshot(commit)
            if is_last or self._range.is_passed(commit.last):
                await self._check_counts(is_last)
        self.verified_position = commit.last

    async def _check_batch(self, batch: RowBatch) -> None:
        run, after = self._database.fetch_rows, self._range.after
        if after:
            batch.blocks = [row for row in batch.blocks if row[0] > after // BLOCK_SIZE]
            batch.postings = [row for row in batch.postings if row[0] > after // SEGMENT_SIZE]
        if batch.blocks:
            rows = await run(_BLOCKS, low=batch.blocks[0][0], high=batch.blocks[-1][0])
            stored = {row[0]: row for row in rows}
            for expected in batch.blocks:
                if expected != _decompress_block(stored.get(expected[0])):
                    raise HistoryMismatchError(
                        expected[0] * BLOCK_SIZE or 1, "its copy of the events differs"
                    )
        for segment, rows in groupby(batch.postings, itemgetter(0)):
            expected, stored = list(rows), sorted(map(tuple, await run(_SEGMENT, segment=segment)))
            if expected != stored and not (
                len(expected) == len(stored) and all(map(_are_rows_equal, expected, stored))
            ):
                raise HistoryMismatchError(
                    segment * SEGMENT_SIZE or 1, "its index of the events differs"
                )
        await self._check_names(batch.names)
        await self._check_idempotency_records(batch.receipts)

    async def _read_stored_rows(
        self, table: Table, expected: Sequence[Sequence[Any]]
    ) -> dict[str, Any]:
        keys = self._database.encode_list([row[0] for row in expected])
        return {
            row[0]: row
            for row in await self._database.fetch_rows(self._queries_by_key[table], keys=keys)
        }

    async def _check_names(self, names: list[tuple[str, int, int | None]]) -> None:
        stored = await self._read_stored_rows(tables.names, names)
        for id, serial, ended in names:
            row = stored.get(id)
            if not row or row[1] != serial or (ended and (row[2] or 0) < ended):
                raise HistoryMismatchError(
                    ended or self.verified_position + 1, f"its entry for {id} is wrong"
                )
            # A later position is that of a correction. If it is not, the counts differ.
            self._ended_count += ended is not None and row[2] == ended <= self._range.until

    async def _check_idempotency_records(
        self, idempotency_rows: list[tuple[str, Instant, bytes]]
    ) -> None:
        oldest = self._oldest_idempotency_time
        unpruned_rows = [row for row in idempotency_rows if oldest is not None and row[1] >= oldest]
        if len(unpruned_rows) < len(idempotency_rows):
            self._last_pruned_time = idempotency_rows[
                len(idempotency_rows) - len(unpruned_rows) - 1
            ][1]
        stored = await self._read_stored_rows(tables.receipts, unpruned_rows)
        if not all(
            row[0] in stored and _are_rows_equal(row, stored[row[0]]) for row in unpruned_rows
        ):
            raise HistoryMismatchError(self.verified_position + 1, "an idempotency record differs")
        self._idempotency_count += sum(self._since < row[1] <= self._until for row in unpruned_rows)

    async def _check_counts(self, is_last: bool) -> None:
        run, log_range = self._database.fetch_rows, self._range
        for table, low, high, count in (
            (tables.names, log_range.after or _MIN_INT64, log_range.until, self._ended_count),
            (tables.receipts, self._since, self._until, self._idempotency_count),
        ):
            if (await run(_COUNT[table], low=low, high=high))[0][0] != count:
                raise HistoryMismatchError(
                    self.position, f"the row count of {table.name} differs from the replay"
                )
        live = self.cluster.containers.values()
        named_count = sum(not has_serial_suffix(c.id, c.serial) for c in live)
        if is_last and (await run(_LIVE_NAMES))[0][0] != named_count:
            raise HistoryMismatchError(
                self.position, "the count of live ids differs from the replay"
            )
        if self._last_pruned_time and self._last_pruned_time > self._at - IDEMPOTENCY_TTL:
            raise HistoryMismatchError(self.position, "an idempotency record is missing")

    async def _check_snapshot(self, commit: Commit) -> None:
        position, run = commit.last, self._database.fetch_rows
        state, expected_split_points = (
            encode_snapshot(self.cluster),
            self._recorder.encode_split_points(),
        )
        for _, hash, split_points, body in await run(_SNAPSHOT, position=position):
            if not (
                hash == commit.hash
                and _is_same_state(body, state)
                and _are_rows_equal([expected_split_points], [split_points])
            ):
                raise HistoryMismatchError(position, "its snapshot differs from the replay")
            self.snapshot_count += 1
        intervals, stored = (
            self._recorder.take_intervals(),
            await run(_INTERVALS, position=position),
        )
        if not (
            stored
            and _are_rows_equal(
                (position, *get_time_range(intervals), encode_compressed(intervals)), stored[0]
            )
        ):
            raise HistoryMismatchError(position, "its usage intervals differ from the replay")
