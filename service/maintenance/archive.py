"""Moves old commits into compressed segments."""

import asyncio
from collections.abc import AsyncIterator

from ...events.log import read_verified_commits
from ...events.log_reader import read_commit_hash
from ...events.records import Commit, CorruptLogError
from ...events.segments import pack_segment, unpack_segment
from ...events.sql_log import SqlLog
from ..storage.location import Location
from ..storage.locks import InUseError, StoreLock
from ..wire.maintenance import ArchiveResult

# The uncompressed size of a segment. Archiving one blocks appends for a few milliseconds.
_SEGMENT_BYTES = 512 * 1024


async def iterate_batches(
    commits: AsyncIterator[Commit], until: int, split_position: int = 0
) -> AsyncIterator[list[Commit]]:
    """Yield the commits that end before position `until`, in batches of one segment's size.

    A batch also ends at `split_position`.
    """
    batch: list[Commit] = []
    size = 0
    async for commit in commits:
        if commit.last >= until:
            break
        batch.append(commit)
        size += len(commit.body)
        if size >= _SEGMENT_BYTES or commit.last == split_position:
            yield batch
            batch, size = [], 0
        if commit.last + 1 == until:
            break
    if batch:
        yield batch


def build_verified_segment(commits: list[Commit]) -> Commit:
    """Compress `commits` into a segment, and check that it decompresses to them."""
    segment = pack_segment(commits)
    if unpack_segment(segment) != commits:
        raise CorruptLogError(segment.first, "the segment does not decompress to its commits")
    return segment


async def archive_commits(
    log: SqlLog, until: int | None = None, max_segments: int | None = None
) -> ArchiveResult:
    """Archive the commits that end before `until`, or all, in at most `max_segments` segments.

    Each segment is one transaction on the log's write connection, so a crash loses nothing.
    """
    end = (await log.read_head()).position + 1
    result = ArchiveResult(await log.read_archived_position())
    commits = read_verified_commits(
        log, result.archived, await read_commit_hash(log, result.archived) or b""
    )
    async for batch in iterate_batches(commits, end if until is None else min(until, end)):
        if result.segments == max_segments:
            result.more = True
            break
        segment = await asyncio.to_thread(build_verified_segment, batch)
        await log.archive_segment(segment)
        result.events += segment.last - result.archived
        result.archived = segment.last
        result.segments += 1
        result.bytes_before += sum(len(commit.body) + len(commit.hash) for commit in batch)
        result.bytes_after += len(segment.body) + len(segment.hash)
    # SQLite's file shrinks only after a WAL checkpoint.
    await log.truncate_wal()
    return result


async def archive_offline(location: Location, until: int | None = None) -> ArchiveResult:
    """Archive without a service. Raises `InUseError` if one has locked the SQLite file."""
    log, lock = SqlLog(location.log), StoreLock(location, "serve")
    try:
        if location.directory and not await lock.try_acquire():
            raise InUseError(f"a service is using {location}")
        return await archive_commits(log, until)
    finally:
        await log.close()
        await lock.release()
