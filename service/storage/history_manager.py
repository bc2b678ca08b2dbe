"""Manages history's file or tables: locking, creation, projection and reset."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from sqlalchemy import delete, insert

from ...events.database import CorruptDatabaseError, Database, DatabaseAddress
from ...events.log import LogReader, StoreError
from ...events.records import GENESIS_HASH
from ...migrations import schema
from ...projections.history import tables
from ...projections.history.codec import CorruptHistoryError
from ...projections.history.projector import ConcurrentProjectionError, HistoryProjector
from .location import Location, create_private_file, list_sqlite_files
from .locks import InUseError, StoreLock
from .schema_version import migrate_schema

logger = logging.getLogger("clew.history")

CORRUPTION_ERRORS = (CorruptDatabaseError, CorruptHistoryError)
POLL_INTERVAL = 0.02

_DELETE_ALL_ROWS = [delete(table) for table in tables.metadata.sorted_tables]
_INSERT_PROGRESS = insert(tables.progress)


def get_file_id(address: DatabaseAddress) -> int | None:
    """Return the inode number of `address`, None if it is missing, or 0 for PostgreSQL.

    It detects a deleted or replaced file, which an open connection does not.
    """
    try:
        return address.stat().st_ino if isinstance(address, Path) else 0
    except FileNotFoundError:
        return None


def _is_schema_mismatch(error: StoreError) -> bool:
    """Return whether SQLite rejected a statement, which means a missing table or column."""
    return getattr(error.__cause__, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR


class HistoryInUseError(CorruptHistoryError, InUseError):
    """History needs a rebuild but is locked. If a query worker raises it, the service rebuilds."""


class HistoryManager(Protocol):
    """Drives the projection of history for the queries that wait for it."""

    async def advance_history(self) -> None:
        """Return once history may have advanced. The caller checks its position again."""
        ...

    async def rebuild_history(self) -> None:
        """Discard history. Later calls of `advance_history` project it from the start."""
        ...


class HistoryWriter:
    """Runs a projector, and resets history if it is corrupt. The caller must hold `lock`."""

    def __init__(self, location: Location, log: LogReader, *, is_service: bool = False) -> None:
        # Services share the lock, or a suspended leader's projector would block its successor's. If
        # both write, the compare-and-swap on the progress row lets only one commit.
        self.lock = StoreLock(location, "history", shared=is_service)
        self._log = log
        self._database = Database(location.history, "cache")
        self._projector: HistoryProjector | None = None
        self._file_id: int | None = None

    async def catch_up(self, on_progress: Callable[[int], object] = lambda _: None) -> None:
        try:
            await self._catch_up(on_progress)
        except ConcurrentProjectionError:
            # A former leader's projector may still be writing. Resume from the stored progress.
            await self.catch_up(on_progress)
        except CORRUPTION_ERRORS as error:
            logger.warning("rebuilding history from the log: %s", error)
            await self.reset_history()
            await self._catch_up(on_progress)

    async def _catch_up(self, on_progress: Callable[[int], object]) -> None:
        # It stays None after a failure, because its state may then be ahead of the stored rows.
        projector, self._projector = self._projector, None
        is_same_file = get_file_id(self._database.address) == self._file_id
        if not (projector and is_same_file and await projector.is_current()):
            projector = await self._open_projector()
        await projector.catch_up(on_progress)
        self._projector = projector

    async def _open_projector(self) -> HistoryProjector:
        database = self._database
        await database.close()
        if get_file_id(database.address) is None:
            await self.reset_history()
        elif await database.run_sync(schema.read_revision) != schema.REVISIONS[-1]:
            raise CorruptHistoryError("history is empty or has another schema revision")
        self._file_id = get_file_id(database.address)
        projector = HistoryProjector(self._log, database)
        try:
            await projector.load_progress()
        except StoreError as error:
            if _is_schema_mismatch(error):
                raise CorruptHistoryError(str(error)) from None
            raise
        return projector

    async def reset_history(self) -> None:
        """Replace history with an empty one at position 0."""
        database, self._projector = self._database, None
        if isinstance(database.address, Path):
            await database.close()
            for path in list_sqlite_files(database.address):
                path.unlink(missing_ok=True)
            create_private_file(database.address)
            await migrate_schema(database, "history")
        else:
            async with database.begin_transaction():
                for statement in _DELETE_ALL_ROWS:
                    await database.fetch_rows(statement)
                await database.execute_many(_INSERT_PROGRESS, [(0, GENESIS_HASH)])

    async def close(self) -> None:
        self._projector = None
        await self._database.close()
        await self.lock.release()


class InlineHistoryManager:
    """Projects history in this process, unless a service's projector holds the lock."""

    def __init__(self, location: Location, log: LogReader) -> None:
        self._writer = HistoryWriter(location, log)
        self._mutex = asyncio.Lock()

    async def advance_history(self) -> None:
        async with self._mutex:
            try:
                if await self._writer.lock.try_acquire():
                    await self._writer.catch_up()
                else:
                    await asyncio.sleep(POLL_INTERVAL)
            finally:
                await self._writer.close()

    async def rebuild_history(self) -> None:
        async with self._mutex:
            try:
                if not await self._writer.lock.try_acquire():
                    raise HistoryInUseError(
                        "history must be rebuilt, but a running service holds its lock:"
                        " run `clew verify --rebuild`"
                    )
                await self._writer.reset_history()
            finally:
                await self._writer.close()
