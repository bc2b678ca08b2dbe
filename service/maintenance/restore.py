"""Copies a backup into an empty store without changing the backup."""

import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ...events.database import CorruptDatabaseError
from ...events.log import StoreError
from ...events.records import CorruptLogError
from ...events.sql_log import SqlLogReader
from ..storage.corruption import explain_corruption, read_checked_revision
from ..storage.location import LOG_FILE, Location, list_sqlite_files
from ..storage.locks import InUseError, StoreLock
from ..wire.maintenance import CopyResult
from .backup import create_log_copy


@asynccontextmanager
async def open_without_changes(
    source: Location, destination: Location
) -> AsyncIterator[SqlLogReader]:
    """Open the log of `source` so that no file beside it is created or written.

    SQLite writes an index to read a WAL, so a log that has one is read from a temporary copy
    inside `destination`.
    """
    async with AsyncExitStack() as stack:
        address = source.log
        if isinstance(address, Path) and (wal := list_sqlite_files(address)[0]).exists():
            temporary_directory = Path(
                stack.enter_context(TemporaryDirectory(dir=destination.directory))
            )
            for path in (address, wal):
                shutil.copyfile(path, temporary_directory / path.name)
            log = SqlLogReader(temporary_directory / LOG_FILE)
        else:
            log = SqlLogReader(address, immutable=True)
        stack.push_async_callback(log.close)
        yield log


async def restore_backup(source: Location, destination: Location) -> CopyResult:
    """Copy the valid, unused log `source` into the empty `destination`, or raise."""
    if isinstance(source.log, Path) and not source.log.is_file():
        raise StoreError(f"there is no log in {source}")
    source_directory, destination_directory = source.directory, destination.directory
    if (
        source_directory
        and destination_directory
        and destination_directory.resolve().is_relative_to(source_directory.resolve())
    ):
        raise StoreError(f"the destination {destination} must be outside the backup {source}")
    await _require_stopped(source)
    async with (
        create_log_copy(destination) as copy,
        open_without_changes(source, destination) as log,
    ):
        if await read_checked_revision(log, source) is None:
            raise StoreError(f"there is no log in {source}")
        try:
            return await copy.write_from(log)
        except (CorruptDatabaseError, CorruptLogError) as error:
            raise await explain_corruption(error, log, source) from None


async def _require_stopped(source: Location) -> None:
    lock = StoreLock(source, "serve")
    try:
        if lock.has_lock_file() and not await lock.try_acquire():
            raise InUseError(f"a service is using {source}: copy it with `clew backup`")
    finally:
        await lock.release()
