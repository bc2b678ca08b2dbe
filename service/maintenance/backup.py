"""Copies a log, checking its hash chain, into a new data directory or an empty database."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Protocol

from msgspec.structs import astuple
from sqlalchemy import bindparam, insert, update

from ...events import tables
from ...events.log import LogReader, StoreError, read_verified_commits
from ...events.log_reader import Manifest
from ...events.records import Commit, Environment, Head
from ...events.sql_log import SqlLog
from ...migrations.schema import FORMAT
from ..common.paths import ADDRESS_FILE, TOKEN_FILE
from ..storage.location import Location, list_sqlite_files
from ..storage.locks import InUseError, StoreLock
from ..storage.rewind import DATABASE_WATERMARK_FILE, INCARNATIONS_FILE
from ..storage.schema_version import UNFINISHED_FORMAT, migrate_schema, read_log_revision
from ..wire.maintenance import CopyResult
from .archive import build_verified_segment, iterate_batches

# The entries that a destination may already have: a mount point's `lost+found`, and the files of a
# data directory that are not part of its log. `node` has the container outcomes that a restored log
# needs.
_ALLOWED_ENTRIES = (
    "lost+found",
    "node",
    ADDRESS_FILE,
    TOKEN_FILE,
    DATABASE_WATERMARK_FILE,
    INCARNATIONS_FILE,
)

_ADD_COMMITS, _ADD_SEGMENTS = insert(tables.commits), insert(tables.segments)
_SET_HEAD = update(tables.head).values(
    format=bindparam("new_format"),
    position=bindparam("end"),
    hash=bindparam("new_hash"),
    copied_at=bindparam("end"),
)


class BackupSource(LogReader, Protocol):
    async def read_manifest(self) -> Manifest: ...


class LogCopy:
    """A copy that no service opens until it is finished. It starts paused, as a new incarnation."""

    def __init__(self, location: Location, log: SqlLog) -> None:
        self.head = Head()
        self._location = location
        self._log = log

    async def add_commits(self, commits: AsyncIterator[Commit], last: int, archived: int) -> None:
        """Copy `commits` up to position `last`. Those up to `archived` are stored as segments."""
        writer = self._log.writer
        async for batch in iterate_batches(commits, last + 1, archived):
            if batch[-1].last <= archived:
                await writer.execute_many(_ADD_SEGMENTS, [astuple(build_verified_segment(batch))])
            else:
                async with writer.begin_transaction():
                    await writer.execute_many(_ADD_COMMITS, [astuple(commit) for commit in batch])
            self.head = Head(0, batch[-1].last, batch[-1].hash)

    async def write_from(self, source: BackupSource) -> CopyResult:
        """Copy all of `source`, checking its hash chain, and finish the copy."""
        manifest = await source.read_manifest()
        await self.add_commits(
            read_verified_commits(source), manifest.head.position, manifest.archived
        )
        if (self.head.position, self.head.hash) != (manifest.head.position, manifest.head.hash):
            raise StoreError("the log was replaced while it was being copied")
        return await self.finish_copy(manifest.environments)

    async def finish_copy(self, environments: list[Environment]) -> CopyResult:
        async with self._log.writer.begin_transaction():
            await self._log.store_environments(environments)
            await self.set_format(FORMAT)
        if watermark_file := self._location.get_high_watermark():
            watermark_file.write(self.head.position, self.head.hash)
        return CopyResult(str(self._location), self.head.position, self.head.hash.hex())

    async def set_format(self, format: int) -> None:
        end, hash = self.head.position, self.head.hash
        await self._log.writer.fetch_rows(_SET_HEAD, new_format=format, end=end, new_hash=hash)


def parse_location(target: Path | str) -> Location:
    """Return the location that a directory's path or a database's URL names."""
    return (
        Location.from_options(None, str(target))
        if "://" in str(target)
        else Location.from_options(target)
    )


@asynccontextmanager
async def create_log_copy(location: Location) -> AsyncIterator[LogCopy]:
    """Yield a new copy in the empty `location`. If the block fails, delete its SQLite files."""
    directory = location.directory
    if directory and directory.exists() and not (directory.is_dir() and _is_empty(directory)):
        raise StoreError(f"{directory} is not an empty directory")
    log, lock, needs_cleanup = SqlLog(location.log), StoreLock(location, "serve"), False
    try:
        if not await lock.try_acquire():
            raise InUseError(f"a service is using {location}")
        if await read_log_revision(log.reader) and (await log.read_head()).position:
            raise StoreError(f"{location} already has a log")
        needs_cleanup = True
        await migrate_schema(log.writer, "log")
        copy = LogCopy(location, log)
        await copy.set_format(UNFINISHED_FORMAT)
        yield copy
        needs_cleanup = False
    finally:
        await log.close()
        if needs_cleanup and isinstance(location.log, Path):
            for path in list_sqlite_files(location.log):
                path.unlink(missing_ok=True)
        await lock.release()


def _is_empty(directory: Path) -> bool:
    return all(
        path.suffix == ".lock" or path.name in _ALLOWED_ENTRIES for path in directory.iterdir()
    )


async def copy_log(source: BackupSource, target: Path | str) -> CopyResult:
    """Copy `source` up to its current head into `target`. Concurrent appends are allowed."""
    # An unreachable source fails here, before the destination is created.
    await source.read_head()
    async with create_log_copy(parse_location(target)) as copy:
        return await copy.write_from(source)
