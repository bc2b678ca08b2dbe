"""A data directory or a PostgreSQL database, with helpers to write and query it."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from clew.events.database import Database
from clew.events.sql_log import SqlLogReader
from clew.projections.history.projector import HistoryProjector
from clew.service.storage.location import Location
from clew.service.storage.query_store import open_store
from clew.service.storage.schema_version import migrate_schema
from clew.service.storage.sql_storage import open_storage
from tests.support.service import TIMEOUT


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


async def wait_until(predicate):
    async with asyncio.timeout(TIMEOUT):
        while not predicate():
            await asyncio.sleep(0.01)


@dataclass
class StorageBackend:
    data: Path | None
    database: str | None = None

    @property
    def location(self):
        return Location.from_options(self.data, self.database)

    def open_store(self, **options):
        return open_store(self.data, self.database, **options)

    @asynccontextmanager
    async def open_storage(self):
        storage = await open_storage(self.data, self.database)
        try:
            yield storage
        finally:
            await storage.close()

    async def write_workload(self, workload):
        async with self.open_storage() as storage:
            await workload.write_to_log(storage.log)

    async def project_history(self, cost_per_snapshot=5000):
        """Project the whole log, with more frequent snapshots than a service takes."""
        log, database = SqlLogReader(self.location.log), Database(self.location.history, "cache")
        await migrate_schema(database, "history")
        projector = HistoryProjector(log, database, cost_per_snapshot)
        await projector.load_progress()
        await projector.catch_up()
        await database.close()
        await log.close()

    async def run_sql(self, statement, part="log"):
        database = Database(getattr(self.location, part), "cache")
        try:
            return [tuple(row) for row in await database.fetch_rows(statement)]
        finally:
            await database.close()
