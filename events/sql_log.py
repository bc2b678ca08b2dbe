"""The event log in SQLite or PostgreSQL: one row for each commit, and a head row for fencing."""

import asyncio
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import orjson
from msgspec.structs import astuple
from sqlalchemy import Select, Table, Update, bindparam, delete, func, insert, select, true, update

from .database import CorruptDatabaseError, Database, DatabaseAddress
from .high_watermark import HighWatermark
from .log import FencedError, StoreError
from .log_reader import Manifest
from .records import Commit, CorruptLogError, Environment, Head
from .segments import unpack_segment
from .tables import commits, environments, head, segments

# A read stops at the commit that reaches this many events, which bounds its memory.
_EVENTS_PER_READ = 20_000
# Seconds from deleting an environment until the WAL, which has old copies of its pages, is
# truncated.
_WAL_TRUNCATION_DELAY = 1.0


def _build_range_query(table: Table) -> Select[Any]:
    """Select the rows after position `after`, up to the first that reaches `max_position`."""
    after, other = bindparam("after"), table.alias()
    upper_bound = (
        select(func.min(other.c.last))
        .where(other.c.last >= bindparam("max_position"))
        .scalar_subquery()
    )
    return (
        select(table)
        .where(
            table.c.last > after,
            table.c.last <= func.coalesce(upper_bound, bindparam("max_position")),
        )
        .order_by(table.c.last)
        .limit(bindparam("limit"))
    )


_SELECT_HEAD = select(head.c.epoch, head.c.position, head.c.hash)
_SELECT_COMMITS = _build_range_query(commits)
_SELECT_SEGMENTS = _build_range_query(segments)
_SELECT_ARCHIVED_POSITION = select(func.max(segments.c.last))
_SELECT_COPIED_AT = select(head.c.copied_at)
_SELECT_MANIFEST = _SELECT_HEAD.add_columns(*environments.c).outerjoin(environments, true())
_SELECT_ENVIRONMENT_OWNERS = select(environments.c.application).distinct()
_INCREMENT_EPOCH = update(head).values(epoch=head.c.epoch + 1)
_TOUCH_HEAD = update(head).values(epoch=head.c.epoch)
# A compare-and-swap: it inserts no row unless the head has the expected epoch, position and hash. A
# trigger then advances the head.
_APPEND_COMMIT = insert(commits).from_select(
    commits.c.keys(),
    select(*(bindparam(f"new_{column.name}", type_=column.type) for column in commits.c))
    .where(*(column == bindparam(column.name) for column in _SELECT_HEAD.selected_columns))
    .with_for_update(),
)
_INSERT_ENVIRONMENT = insert(environments)
_DELETE_ENVIRONMENTS = delete(environments).where(
    environments.c.application == bindparam("application")
)
_INSERT_SEGMENT = insert(segments)
_DELETE_COMMITS = delete(commits).where(commits.c.last.between(bindparam("low"), bindparam("high")))
_LOCK_FIRST_COMMIT = (
    select(commits.c.first)
    .where(commits.c.last >= bindparam("low"))
    .order_by(commits.c.last)
    .limit(bindparam("one", 1))
    .with_for_update()
)


class SqlLogReader:
    """Reads commits, live or archived, through a read-only connection."""

    def __init__(self, address: DatabaseAddress, *, immutable: bool = False) -> None:
        self.reader = Database(address, "read", immutable=immutable)
        # An upper bound for `read_head`, unless it returns None. See `SqlLog.confirmed_head`.
        self.get_head_limit: Callable[[], Head | None] = lambda: None
        # The last segment read and its commits. The next read is likely to continue in it.
        self._segment_cache: tuple[Commit | None, list[Commit]] = (None, [])
        self._select_environments = select(environments.c.key, environments.c.body).where(
            self.reader.build_in_clause(environments.c.key, "keys")
        )

    async def read_head(self) -> Head:
        rows = await self.reader.fetch_rows(_SELECT_HEAD)
        if len(rows) != 1:
            raise CorruptLogError(1, f"it has {len(rows)} head rows, not one")
        stored, limit = Head(*rows[0]), self.get_head_limit()
        return limit if limit and limit.position < stored.position else stored

    async def read_commits(self, after: int, limit: int) -> list[Commit]:
        try:
            result = await self._read_rows(_SELECT_COMMITS, after, limit)
            # Reading `commits` before `segments` finds a commit that is being archived
            # concurrently.
            if not result or result[0].first > after + 1:
                for segment in await self._read_rows(_SELECT_SEGMENTS, after, 1):
                    if segment != self._segment_cache[0]:
                        self._segment_cache = (segment, unpack_segment(segment))
                    start = bisect_right(self._segment_cache[1], after, key=attrgetter("last"))
                    return self._segment_cache[1][start : start + limit]
            return result
        except CorruptDatabaseError as error:
            if limit > 1:
                return await self.read_commits(after, limit // 2)
            raise CorruptLogError(after + 1, str(error)) from None

    async def _read_rows(self, query: Select[Any], after: int, limit: int) -> list[Commit]:
        # A single-row read touches no later page, so it locates corruption exactly.
        max_position = after + (_EVENTS_PER_READ if limit > 1 else 1)
        rows = await self.reader.fetch_rows(
            query, after=after, max_position=max_position, limit=limit
        )
        result: list[Commit] = []
        for row in rows:
            # SQLite does not enforce column types, so an external tool may have stored another
            # type.
            if tuple(map(type, row)) != (int, int, int, bytes, bytes):
                if result:
                    break
                raise CorruptLogError(after + 1, "the commit's row has a value of the wrong type")
            result.append(Commit(*row))
        return result

    async def read_archived_position(self) -> int:
        """Return the position up to which commits are archived in segments."""
        return (await self.reader.fetch_rows(_SELECT_ARCHIVED_POSITION))[0][0] or 0

    async def read_copied_position(self) -> int | None:
        """Return the head position at which this log was copied from another, if it was."""
        return (await self.reader.fetch_rows(_SELECT_COPIED_AT))[0][0]

    async def read_environments(self, keys: Sequence[str]) -> dict[str, dict[str, str]]:
        rows = await self.reader.fetch_rows(
            self._select_environments, keys=self.reader.encode_list(keys)
        )
        return {key: orjson.loads(body) for key, body in rows}

    async def read_manifest(self) -> Manifest:
        rows = await self.reader.fetch_rows(_SELECT_MANIFEST)
        if not rows:
            raise CorruptLogError(1, "it has no head row")
        stored = [
            Environment(key, owner, orjson.loads(body)) for *_, key, owner, body in rows if key
        ]
        return Manifest(Head(*rows[0][:3]), stored, await self.read_archived_position())

    async def close(self) -> None:
        await self.reader.close()


class SqlLog(SqlLogReader):
    """The writable log.

    All writes use one connection, because two can corrupt a WAL database in older SQLite versions.
    """

    def __init__(
        self, address: DatabaseAddress, high_watermark: HighWatermark | None = None
    ) -> None:
        super().__init__(address)
        self.writer = Database(address, "durable")
        # The latest head known to be durable. PostgreSQL can show readers a later commit that
        # its synchronous replica lacks: after a restart, or once the wait for it is cancelled.
        self.confirmed_head: Head | None = None
        # True from a failed append until `confirm_head` succeeds.
        self.is_in_doubt = False
        self._high_watermark = high_watermark
        # The ids of the applications with stored environments. Others need no DELETE when they end.
        self._environment_owners: set[str] = set()
        self._wal_truncation_task: asyncio.Task[None] | None = None

    async def acquire_epoch(self) -> Head:
        new_head = await self._update_head(_INCREMENT_EPOCH)
        self._environment_owners = {
            owner for (owner,) in await self.writer.fetch_rows(_SELECT_ENVIRONMENT_OWNERS)
        }
        # The previous writer may have crashed between deleting an environment and truncating the
        # WAL.
        self._schedule_wal_truncation()
        return new_head

    async def confirm_head(self) -> Head:
        """Return the head once every commit up to it is durable, on synchronous replicas too.

        The update waits for any append in flight, and replicas receive the WAL in order.
        """
        return await self._update_head(_TOUCH_HEAD)

    async def _update_head(self, statement: Update) -> Head:
        async with self.writer.begin_transaction():
            await self.writer.execute(statement)
            updated = Head(*(await self.writer.fetch_rows(_SELECT_HEAD))[0])
        self.confirmed_head, self.is_in_doubt = updated, False
        return updated

    async def append(
        self,
        head: Head,
        commit: Commit,
        environments: Sequence[Environment] = (),
        ended_applications: Sequence[str] = (),
    ) -> None:
        """Append `commit` in one database transaction. See `Log.append`.

        The writer connection is in the `durable` mode, so the database has synced the transaction
        to disk (fsync), and to any synchronous replica, when this returns.
        """
        self._environment_owners.update(environment.application for environment in environments)
        owners = self._environment_owners.intersection(ended_applications)
        try:
            if environments or owners:
                async with self.writer.begin_transaction():
                    await self._insert_commit(head, commit)
                    await self.store_environments(environments)
                    await self.writer.execute_many(
                        _DELETE_ENVIRONMENTS, [(owner,) for owner in owners]
                    )
            else:
                await self._insert_commit(head, commit)
        except StoreError:
            self.is_in_doubt = not self.writer.is_sqlite
            raise
        self.confirmed_head = Head(head.epoch, commit.last, commit.hash)
        if owners:
            self._environment_owners -= owners
            self._schedule_wal_truncation()
        if self._high_watermark:
            self._high_watermark.write(commit.last, commit.hash)

    async def _insert_commit(self, head: Head, commit: Commit) -> None:
        row_count = await self.writer.execute(
            _APPEND_COMMIT,
            new_first=commit.first,
            new_last=commit.last,
            new_at=commit.at,
            new_hash=commit.hash,
            new_body=commit.body,
            epoch=head.epoch,
            position=head.position,
            hash=head.hash,
        )
        if not row_count:
            raise FencedError("another service has taken over the log")

    async def store_environments(self, stored: Sequence[Environment]) -> None:
        rows = [
            (environment.key, environment.application, orjson.dumps(environment.values))
            for environment in stored
        ]
        await self.writer.execute_many(_INSERT_ENVIRONMENT, rows)

    async def archive_segment(self, segment: Commit) -> None:
        """Replace the commits that `segment` contains with `segment`, in one transaction."""
        async with self.writer.begin_transaction():
            rows = await self.writer.fetch_rows(_LOCK_FIRST_COMMIT, low=segment.first)
            if not rows or rows[0][0] != segment.first:
                raise StoreError("another archive run has moved these commits")
            await self.writer.execute(_DELETE_COMMITS, low=segment.first, high=segment.last)
            await self.writer.execute_many(_INSERT_SEGMENT, [astuple(segment)])

    def _schedule_wal_truncation(self) -> None:
        """Schedule a truncation of SQLite's WAL, which removes deleted environments from disk."""
        if self.writer.is_sqlite and not self._wal_truncation_task:
            self._wal_truncation_task = asyncio.create_task(self._truncate_wal_after_delay())

    async def _truncate_wal_after_delay(self) -> None:
        await asyncio.sleep(_WAL_TRUNCATION_DELAY)
        self._wal_truncation_task = None
        if not await self.truncate_wal():
            self._schedule_wal_truncation()

    async def truncate_wal(self) -> bool:
        """Checkpoint and truncate SQLite's WAL. Return False if it is busy or the attempt fails."""
        if not self.writer.is_sqlite:
            return True
        with suppress(StoreError):
            # Waiting for a reader would block appends.
            await self.writer.fetch_rows("PRAGMA busy_timeout=0")
            try:
                return not (await self.writer.fetch_rows("PRAGMA wal_checkpoint(TRUNCATE)"))[0][0]
            finally:
                await self.writer.fetch_rows("PRAGMA busy_timeout=5000")
        return False

    async def close(self) -> None:
        await super().close()
        if self._wal_truncation_task:
            self._wal_truncation_task.cancel()
            await self.truncate_wal()
        await self.writer.close()
