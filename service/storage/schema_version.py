"""Checks a store's schema revision and storage format, and migrates it."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, column, select, table

from ...events.database import CorruptDatabaseError, Database, is_read_only
from ...events.log import StoreError
from ...migrations import schema
from .location import HISTORY_FILE, Location, create_private_file
from .locks import ADVISORY_LOCK_IDS

# The format number in the head row while a copy is being written.
UNFINISHED_FORMAT = 0

_FORMAT = select(table("head", column("format")))


class NewerFormatError(StoreError):
    """A later release has written the store."""


async def read_log_revision(database: Database) -> str | None:
    """Return the log's schema revision, or None if there is no log.

    Raises `NewerFormatError` for the log of a later release, and `StoreError` for an unfinished
    copy.
    """
    if isinstance(database.address, Path) and not database.address.exists():
        return None
    revision = await database.run_sync(schema.read_revision)
    if revision is None:
        return None
    if revision not in schema.REVISIONS:
        details = f"schema {revision}; this release knows up to {schema.REVISIONS[-1]}"
    elif (UNFINISHED_FORMAT,) in (
        formats := [tuple(row) for row in await database.fetch_rows(_FORMAT)]
    ):
        raise StoreError(f"{database} is a copy that was never finished: remove it and copy again")
    elif newer := [number for (number,) in formats if number > schema.FORMAT]:
        details = f"format {newer[0]}; this release reads up to {schema.FORMAT}"
    else:
        return revision
    raise NewerFormatError(
        f"{database} was written by a newer Clew ({details}), and is left untouched"
    )


async def migrate_schema(database: Database, part: schema.SchemaPart) -> None:
    """Create or upgrade the tables of `part`. PostgreSQL migrates both parts together."""
    if isinstance(database.address, Path):
        create_private_file(database.address)
    parts: tuple[schema.SchemaPart, ...] = (part,) if database.is_sqlite else ("log", "history")

    def upgrade(connection: Connection) -> None:
        if not database.is_sqlite:
            # Importing Alembic may exceed the usual timeout for an idle transaction.
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '60s'")
            connection.exec_driver_sql(
                f"SELECT pg_advisory_xact_lock({ADVISORY_LOCK_IDS['schema']})"
            )
        schema.upgrade(connection, parts)

    await database.run_sync(upgrade)


@asynccontextmanager
async def select_history(location: Location) -> AsyncIterator[Location]:
    """Yield `location`, with a temporary history if a reader must not write to the stored one.

    That applies to a read-only directory, and to a store that an earlier release may still open.
    """
    history = location.history
    is_old_format = await _has_old_format(location)
    if not (is_old_format or (isinstance(history, Path) and is_read_only(history.parent))):
        yield location
        return
    with TemporaryDirectory(prefix="clew-") as temporary_directory:
        if isinstance(history, Path) and not is_old_format:
            with suppress(FileNotFoundError):
                shutil.copyfile(history, Path(temporary_directory, HISTORY_FILE))
        yield Location(location.log, Path(temporary_directory, HISTORY_FILE))


async def _has_old_format(location: Location) -> bool:
    database = Database(location.log, "read")
    try:
        return await read_log_revision(database) in schema.REVISIONS[:-1]
    except CorruptDatabaseError:
        # The caller's check reports the corruption with its position.
        return False
    finally:
        await database.close()
