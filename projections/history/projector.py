"""Tails the log and writes history in batches. A history has one projector at a time."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from sqlalchemy import Table, bindparam, delete, insert, select, update

from ...events.database import Database
from ...events.log import LogReader, StoreError, read_verified_commits
from ...events.log_reader import read_commit_hash
from ...events.records import GENESIS_HASH, Commit, Record
from ..idempotency import IDEMPOTENCY_TTL, get_idempotency_time
from ..snapshot import encode_snapshot
from ..state.cluster import Cluster
from . import tables
from .codec import CorruptHistoryError, compress_bytes, encode_compressed
from .event_blocks import BLOCK_SIZE, EventBlock
from .indexer import HistoryIndexer
from .interval_columns import get_time_range
from .inverted_index import SEGMENT_SIZE, IndexSegment
from .snapshots import load_usage_recorder
from .usage_intervals import UsageRecorder

# The unit of replay cost is one container of a batch event. This much takes about 0.25 s.
_REPLAY_COST_PER_SNAPSHOT = 150_000
_REPLAY_COST_PER_RECORD = 4

_PROGRESS = select(tables.progress)
_ADVANCE = (
    update(tables.progress)
    .where(tables.progress.c.position == bindparam("old"))
    .values(position=bindparam("new"), hash=bindparam("new_hash"))
)
_BLOCK = select(tables.blocks).where(tables.blocks.c.number == bindparam("number"))
_SEGMENT = select(tables.postings.c.key, tables.postings.c.offsets).where(
    tables.postings.c.era == bindparam("segment")
)
_PRUNE = delete(tables.receipts).where(tables.receipts.c.at <= bindparam("at"))
_DELETE_AFTER_POSITION = [
    delete(table).where(table.c.position > bindparam("position"))
    for table in (tables.snapshots, tables.spans)
]
_ADD_SNAPSHOT, _ADD_INTERVALS = insert(tables.snapshots), insert(tables.spans)
_BATCHED_TABLES = (tables.blocks, tables.postings, tables.names, tables.receipts)


@cache
def _build_upsert(table: Table, is_sqlite: bool) -> Any:
    # Importing the unused dialect would slow startup.
    dialect = import_module(f"sqlalchemy.dialects.{'sqlite' if is_sqlite else 'postgresql'}")
    statement = dialect.insert(table)
    return statement.on_conflict_do_update(
        index_elements=table.primary_key,
        set_={c.name: statement.excluded[c.name] for c in table.c if not c.primary_key},
    )


class ConcurrentProjectionError(StoreError):
    """Another projector has changed the progress row since this one read it."""


class HistoryProjector:
    """Call `load_progress` once, then `catch_up` repeatedly. After an error, create a new one."""

    def __init__(
        self, log: LogReader, database: Database, cost_per_snapshot: int = _REPLAY_COST_PER_SNAPSHOT
    ) -> None:
        # The position up to which history is stored.
        self.position = 0
        self._log = log
        self._database = database
        self._cost_per_snapshot = cost_per_snapshot
        self._upserts = {
            table.name: _build_upsert(table, database.is_sqlite) for table in _BATCHED_TABLES
        }
        self._recorder = UsageRecorder(Cluster())
        self._indexer = HistoryIndexer(self._recorder)
        # The hash of the last applied commit. After `load_progress` that may precede `position`.
        self._hash = GENESIS_HASH
        self._replay_cost = 0

    async def load_progress(self) -> None:
        """Resume from the stored progress. Raises `CorruptHistoryError` if it is not in the log."""
        database = self._database
        rows = await database.fetch_rows(_PROGRESS)
        if len(rows) != 1 or await read_commit_hash(self._log, rows[0][0]) != rows[0][1]:
            raise CorruptHistoryError("history belongs to another log")
        position = self.position = rows[0][0]
        self._recorder, self._hash = await load_usage_recorder(self._log, database, position)
        async with database.begin_transaction():
            for statement in _DELETE_AFTER_POSITION:
                await database.fetch_rows(statement, position=self._recorder.cluster.position)
        open_block = await database.fetch_rows(_BLOCK, number=position // BLOCK_SIZE)
        if position and not open_block:
            raise CorruptHistoryError(f"history has no block for its position {position}")
        self._indexer = HistoryIndexer(
            self._recorder,
            EventBlock.from_row(*open_block[0]) if open_block else None,
            IndexSegment(
                position // SEGMENT_SIZE,
                await database.fetch_rows(_SEGMENT, segment=position // SEGMENT_SIZE),
            ),
        )

    async def is_current(self) -> bool:
        """Return whether the stored progress is `position`. A database crash can revert it."""
        return [position for position, _ in await self._database.fetch_rows(_PROGRESS)] == [
            self.position
        ]

    async def catch_up(self, on_progress: Callable[[int], object] = lambda _: None) -> None:
        """Project the log up to its head, and call `on_progress` with each stored position."""
        cluster = self._recorder.cluster
        async for commit in read_verified_commits(self._log, cluster.position, self._hash):
            self._apply_commit(commit)
            is_snapshot_due = (
                self._replay_cost >= self._cost_per_snapshot
                and self._replay_cost >= _estimate_load_cost(cluster)
            )
            # Ending batches at segment boundaries avoids writing most keys twice.
            if is_snapshot_due or commit.last // SEGMENT_SIZE > self.position // SEGMENT_SIZE:
                await self._write_batch()
                on_progress(self.position)
            if is_snapshot_due:
                await self._write_snapshot()
        await self._write_batch()
        on_progress(self.position)

    def _apply_commit(self, commit: Commit) -> None:
        records = commit.decode_records()
        add: Callable[[Record], None]
        add = self._indexer.add_record if commit.last > self.position else self._recorder.apply
        for record in records:
            add(record)
        self._recorder.cluster.prune_finished(commit.last)
        self._hash = commit.hash
        self._replay_cost += commit.last - commit.first + 1 + _REPLAY_COST_PER_RECORD * len(records)

    async def _write_batch(self) -> None:
        database, cluster = self._database, self._recorder.cluster
        if cluster.position <= self.position:
            return
        batch = self._indexer.take_changed_rows()
        batch.blocks = [
            (number, at, compress_bytes(entries), compress_bytes(summaries))
            for number, at, entries, summaries in batch.blocks
        ]
        async with database.begin_transaction():
            updated_rows = await database.execute(
                _ADVANCE, old=self.position, new=cluster.position, new_hash=self._hash
            )
            if not updated_rows:
                raise ConcurrentProjectionError("another process is writing history")
            for name, upsert in self._upserts.items():
                await database.execute_many(upsert, getattr(batch, name))
            await database.fetch_rows(
                _PRUNE, at=get_idempotency_time(cluster, cluster.last_event_at) - IDEMPOTENCY_TTL
            )
        self.position = cluster.position

    async def _write_snapshot(self) -> None:
        database, recorder = self._database, self._recorder
        position, intervals = recorder.cluster.position, recorder.take_intervals()
        snapshot = (
            position,
            self._hash,
            recorder.encode_split_points(),
            encode_snapshot(recorder.cluster),
        )
        usage = (position, *get_time_range(intervals), encode_compressed(intervals))
        async with database.begin_transaction():
            await database.execute_many(_ADD_SNAPSHOT, [snapshot])
            await database.execute_many(_ADD_INTERVALS, [usage])
        self._replay_cost = 0


def _estimate_load_cost(cluster: Cluster) -> int:
    """Return the cost of loading a snapshot. More frequent snapshots would save no time."""
    return len(cluster.containers) + 5 * len(cluster.applications) + 3 * len(cluster.nodes)
