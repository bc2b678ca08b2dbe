"""`clew restore`, and the destinations that a copy accepts."""

import shutil

import pytest

from clew.events.log import StoreError
from clew.events.records import CorruptLogError
from clew.projections.snapshot import compute_digest
from clew.service.maintenance.backup import copy_log
from clew.service.maintenance.restore import restore_backup
from clew.service.maintenance.salvage import salvage_log
from tests.storage.backends import StorageBackend, read_files
from tests.storage.in_process import start_in_process_service
from tests.storage.sample_workload import SampleWorkload
from tests.support.service import run_clew

WORKLOAD = SampleWorkload(steps=20)


@pytest.fixture
async def backup(tmp_path):
    original, backup = StorageBackend(tmp_path / "original"), StorageBackend(tmp_path / "backup")
    await original.write_workload(WORKLOAD)
    async with original.open_store() as store:
        await copy_log(store.log, backup.data)
    return backup


async def assert_is_restored(backend):
    async with backend.open_storage() as storage:
        cluster, _ = await storage.recover_state()
        assert compute_digest(cluster) == compute_digest(WORKLOAD.cluster)
        assert storage.select_incarnation(cluster) != WORKLOAD.cluster.incarnation


async def test_the_command_restores_and_leaves_the_backup_unchanged(backup, backend, tmp_path):
    before = read_files(backup.data)
    target = ("--data", backend.data) if backend.data else ("--database", backend.database)

    result = run_clew("restore", backup.data, *target, home=tmp_path)

    assert (result.returncode, result.stderr) == (0, "")
    assert "starts it paused" in result.stdout
    assert read_files(backup.data) == before
    await assert_is_restored(backend)
    with pytest.raises(StoreError, match=r"not an empty directory|already has a log"):
        await restore_backup(backup.location, backend.location)


async def test_commits_in_a_wal_are_restored(sqlite_backend, tmp_path):
    crashed, target = StorageBackend(tmp_path / "crashed"), StorageBackend(tmp_path / "target")
    async with sqlite_backend.open_storage() as storage:
        await WORKLOAD.write_to_log(storage.log)
        shutil.copytree(sqlite_backend.data, crashed.data)
        with pytest.raises(StoreError, match=r"a service is using .* `clew backup`"):
            await restore_backup(sqlite_backend.location, target.location)
    before = read_files(crashed.data)

    await restore_backup(crashed.location, target.location)

    assert read_files(crashed.data) == before
    await assert_is_restored(target)


@pytest.mark.parametrize(
    "corruption",
    [
        f"UPDATE commits SET body = x'5b5d' WHERE last = {WORKLOAD.commits[5].last}",
        f"DELETE FROM commits WHERE last > {WORKLOAD.commits[4].last}",
    ],
    ids=["altered", "truncated"],
)
async def test_a_corrupt_backup_is_rejected(backup, sqlite_backend, corruption):
    await backup.run_sql(corruption)

    with pytest.raises(
        CorruptLogError, match=f"position {WORKLOAD.commits[5].first}.*clew salvage"
    ):
        await restore_backup(backup.location, sqlite_backend.location)

    assert [path.name for path in sqlite_backend.data.iterdir()] == ["serve.lock"]


async def test_a_missing_backup_or_a_destination_inside_it_is_rejected(
    backup, sqlite_backend, tmp_path
):
    with pytest.raises(StoreError, match="there is no log in"):
        await restore_backup(StorageBackend(tmp_path / "typo").location, sqlite_backend.location)
    with pytest.raises(StoreError, match="must be outside the backup"):
        await restore_backup(backup.location, StorageBackend(backup.data / "inner").location)

    assert not any(path.exists() for path in (sqlite_backend.data, backup.data / "inner"))


async def test_a_mount_point_counts_as_empty(backup, sqlite_backend):
    (sqlite_backend.data / "lost+found").mkdir(parents=True)

    async with backup.open_store() as store:
        await copy_log(store.log, sqlite_backend.data)

    await assert_is_restored(sqlite_backend)


@pytest.mark.parametrize("copy", ["backup", "restore", "salvage"])
async def test_every_kind_of_copy_starts_paused(backend, tmp_path, copy):
    original, target = StorageBackend(tmp_path / "original"), backend.database or backend.data
    async with start_in_process_service(original.data) as service:
        assert await service.submit_application("waiting") == 200
    if copy == "backup":
        async with original.open_store() as store:
            await copy_log(store.log, target)
    elif copy == "restore":
        await restore_backup(original.location, backend.location)
    else:
        await salvage_log(original.location, target)

    async with start_in_process_service(
        backend.data or tmp_path / "data", backend.database
    ) as service:
        assert service.engine.cluster.paused_at is not None
        assert set(service.engine.cluster.applications) == {"waiting"}
