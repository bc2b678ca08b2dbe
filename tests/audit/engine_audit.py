"""Queries the log of an in-memory engine through a data directory."""

import asyncio
from contextlib import contextmanager

from clew.service.audit.offline import OfflineClient
from clew.service.maintenance.backup import copy_log
from clew.service.maintenance.verify import verify_store
from tests.storage.backends import StorageBackend


async def _create_verified_copy(log, directory, snapshot_effort):
    await copy_log(log, directory)
    location = StorageBackend(directory)
    await location.project_history(snapshot_effort)
    async with location.open_store() as store:
        assert (await verify_store(store)).faults == []


@contextmanager
def open_audit_client(harness, directory, snapshot_effort=10**9):
    """With a `snapshot_effort` of 1, nearly every commit is followed by a snapshot."""
    asyncio.run(_create_verified_copy(harness.storage.log, directory, snapshot_effort))
    with OfflineClient(directory) as client:
        yield client


def get_cpu_seconds(client, **options):
    rows = client.usage("application", **options).items
    return {row.key["application"]: row.resource_seconds.get("cpu", 0) for row in rows}
