"""Checks a log before it is used, and reports the location of any corruption."""

import os
import struct
from contextlib import suppress
from pathlib import Path

from ...events.database import CorruptDatabaseError
from ...events.log import LogReader, StoreError, read_verified_commits
from ...events.log_reader import UnboundedLogReader, read_commit_hash
from ...events.records import CorruptLogError
from ...events.sql_log import SqlLogReader
from .location import Location, list_sqlite_files
from .schema_version import read_log_revision

_PAGE_SIZE = 4096
_WAL_HEADER_SIZE = 32
# The page number, the database size if the frame ends a commit, the salt and a checksum.
_FRAME_HEADER = struct.Struct(">II8s8x")
_FRAME_SIZE = _FRAME_HEADER.size + _PAGE_SIZE


def _find_wal_end(wal: Path) -> tuple[int, bool]:
    """Return the offset after the last complete commit, and whether a partial write follows it."""
    with wal.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        salt = file.read(_WAL_HEADER_SIZE)[16:24]
        end = min(size, _WAL_HEADER_SIZE)
        for offset in range(_WAL_HEADER_SIZE, size, _FRAME_SIZE):
            header = os.pread(file.fileno(), _FRAME_HEADER.size, offset)
            page, committed_size, frame_salt = _FRAME_HEADER.unpack(
                header.ljust(_FRAME_HEADER.size, b"\0")
            )
            if page and frame_salt != salt:
                # SQLite reuses a WAL from its start, so stale frames with an old salt may follow.
                return end, offset > end
            if not page or offset + _FRAME_SIZE > size:
                break
            if committed_size:
                end = offset + _FRAME_SIZE
        return end, size > end


def describe_torn_tail(log: Path) -> str | None:
    """Return a warning about a torn final write, which SQLite discards silently, or None."""
    wal = list_sqlite_files(log)[0]
    if wal.exists():
        end, is_torn = _find_wal_end(wal)
        if is_torn:
            return f"{wal}: dropped a torn tail of {wal.stat().st_size - end} bytes at offset {end}"
    if log.exists() and (size := log.stat().st_size) > _PAGE_SIZE:
        with log.open("rb") as file:
            pages = int.from_bytes(file.read(32)[28:], "big")
        if 0 < (end := pages * _PAGE_SIZE) < size and not (wal.exists() and wal.stat().st_size):
            return f"{log}: dropped a torn tail of {size - end} bytes at offset {end}"
    return None


def _describe_file_corruption(log: Path) -> str:
    """Return a sentence that names the corrupt file, and the offset if it can be determined."""
    wal = list_sqlite_files(log)[0]
    if not log.exists():
        return f"{log} is missing"
    with log.open("rb") as file:
        offset, zeros = 0, bytes(_PAGE_SIZE)
        while len(page := file.read(_PAGE_SIZE)) == _PAGE_SIZE:
            # SQLite leaves the page at 1 GiB unused.
            if page == zeros and offset != 1 << 30:
                return f"{log} has a page of zeros at offset {offset}"
            offset += _PAGE_SIZE
    if page:
        return f"{log} is truncated at offset {offset + len(page)}"
    if wal.exists() and (wal_end := _find_wal_end(wal))[1]:
        return f"{wal} cannot be read from offset {wal_end[0]}"
    return f"The file is {log}"


async def open_tolerant_reader(log: SqlLogReader) -> LogReader:
    """Return a reader of `log` that ignores its head row and the size in its file header."""
    if log.reader.is_sqlite:
        # Without this, SQLite refuses to read any part of a truncated file.
        with suppress(StoreError):
            await log.reader.fetch_rows("PRAGMA writable_schema=ON")
    return UnboundedLogReader(log)


async def find_last_valid_position(log: SqlLogReader) -> int:
    """Return the position up to which the hash chain of `log` is readable and valid."""
    position = 0
    with suppress(CorruptLogError, StoreError):
        async for commit in read_verified_commits(await open_tolerant_reader(log)):
            position = commit.last
    return position


async def read_checked_revision(log: SqlLogReader, location: Location) -> str | None:
    """Return the schema revision, or None. Raise if an acknowledged commit is missing."""
    try:
        revision = await read_log_revision(log.reader)
        await _check_high_watermark(log if revision else None, location)
    except (CorruptDatabaseError, CorruptLogError) as error:
        raise await explain_corruption(error, log, location) from None
    return revision


async def _check_high_watermark(log: SqlLogReader | None, location: Location) -> None:
    watermark_file = location.get_high_watermark()
    if not (watermark_file and (watermark := watermark_file.read())):
        return
    path, (position, hash) = watermark_file.path, watermark
    with suppress(CorruptLogError):
        if (
            log
            and (await log.read_head()).position >= position
            and await read_commit_hash(log, position) == hash
        ):
            return
    valid_position = await find_last_valid_position(log) if log else 0
    if valid_position < position:
        problem = f"the log ends here, but {path} shows that it had reached position {position}"
        raise CorruptLogError(valid_position + 1, problem)
    raise CorruptLogError(position, f"the commit's hash differs from that in {path}")


async def explain_corruption(
    error: Exception, log: SqlLogReader, location: Location
) -> CorruptLogError:
    """Close `log`, and return `error` with the file offset and recovery instructions added."""
    if not isinstance(error, CorruptLogError):
        error = CorruptLogError(await find_last_valid_position(log) + 1, str(error))
    # Closing another descriptor of the file would release SQLite's POSIX locks on it.
    await log.close()
    if isinstance(location.log, Path):
        file_details, source = f" {_describe_file_corruption(location.log)}.", f"--data {location}"
    else:
        file_details, source = "", "--database URL"
    return CorruptLogError(
        error.position,
        f"{error.problem}.{file_details} The last good event is at position {error.position - 1}."
        f" Restore a backup with `clew restore`, or copy the valid prefix with"
        f" `clew salvage {source} DEST`, which does not modify the original.",
    )
