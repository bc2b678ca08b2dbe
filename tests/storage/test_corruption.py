"""Recovery from torn writes, zeroed blocks and a lost or corrupt history."""

import os
import shutil

import pytest

from clew.events.log import StoreError
from clew.events.records import CorruptLogError
from clew.projections.snapshot import compute_digest
from clew.service.maintenance.salvage import salvage_log
from clew.service.maintenance.verify import verify_store
from clew.service.storage import sql_storage
from clew.service.storage.protocol import HistoryUnavailableError
from tests.storage.backends import StorageBackend, read_files, wait_until
from tests.storage.sample_workload import SampleWorkload
from tests.support.service import run_clew

WORKLOAD = SampleWorkload(steps=120)
COMMIT_ENDS = [commit.last for commit in WORKLOAD.commits]


async def create_crashed_store(sqlite_backend, acknowledged=True):
    """Create the files that SIGKILL leaves, with the log in the WAL. Return the WAL's path."""
    live = StorageBackend(sqlite_backend.data.with_name("live"))
    async with live.open_storage() as storage:
        log = storage.log
        for commit in WORKLOAD.commits:
            watermark = (live.data / "head.mark").read_bytes() if commit.first > 1 else b""
            await log.append(await log.read_head(), commit)
        shutil.copytree(live.data, sqlite_backend.data)
    if not acknowledged:
        (sqlite_backend.data / "head.mark").write_bytes(watermark)
    return sqlite_backend.data / "log.db-wal"


async def create_stopped_store(sqlite_backend):
    await sqlite_backend.write_workload(WORKLOAD)
    return sqlite_backend.data / "log.db"


def zero_middle_bytes(path):
    data = bytearray(path.read_bytes())
    middle = len(data) // 2
    data[middle : middle + 8192] = bytes(8192)
    path.write_bytes(data)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-2000])


async def recover_backend(backend):
    async with backend.open_storage() as storage:
        cluster, _ = await storage.recover_state()
        return cluster, storage


async def test_a_torn_last_write_is_dropped_and_reported(sqlite_backend):
    truncate_file(await create_crashed_store(sqlite_backend, acknowledged=False))

    cluster, storage = await recover_backend(sqlite_backend)

    assert cluster.position == COMMIT_ENDS[-2]
    assert "log.db-wal: dropped a torn tail" in storage.startup_warnings[0]


@pytest.mark.parametrize("create_store", [create_crashed_store, create_stopped_store])
async def test_zeros_after_the_end_are_reported_and_lose_nothing(sqlite_backend, create_store):
    path = await create_store(sqlite_backend)
    size = path.stat().st_size
    path.write_bytes(path.read_bytes() + bytes(8192))

    cluster, storage = await recover_backend(sqlite_backend)

    assert compute_digest(cluster) == compute_digest(WORKLOAD.cluster)
    assert storage.startup_warnings == [
        f"{path}: dropped a torn tail of 8192 bytes at offset {size}"
    ]


@pytest.mark.parametrize("create_store", [create_crashed_store, create_stopped_store])
async def test_valid_files_produce_no_warning(sqlite_backend, create_store):
    await create_store(sqlite_backend)
    cluster, storage = await recover_backend(sqlite_backend)
    assert (cluster.position, storage.startup_warnings) == (COMMIT_ENDS[-1], [])
    assert storage.select_incarnation(cluster) == WORKLOAD.cluster.incarnation


@pytest.mark.parametrize("create_store", [create_crashed_store, create_stopped_store])
@pytest.mark.parametrize("corrupt", [zero_middle_bytes, truncate_file])
async def test_loss_of_acknowledged_commits_fails_startup_and_salvage_copies_the_valid_prefix(
    sqlite_backend, tmp_path, create_store, corrupt
):
    path = await create_store(sqlite_backend)
    corrupt(path)
    corrupt_bytes = path.read_bytes()

    with pytest.raises(CorruptLogError) as caught:
        await recover_backend(sqlite_backend)

    valid_position = caught.value.position - 1
    assert valid_position in COMMIT_ENDS[5:-1]
    for part in (
        str(path),
        "offset",
        f"last good event is at position {valid_position}",
        "clew salvage",
    ):
        assert part in str(caught.value)
    assert path.read_bytes() == corrupt_bytes
    async with sqlite_backend.open_store(allow_corruption=True) as store:
        assert (await verify_store(store)).first_bad_position == valid_position + 1

    before = {path: path.read_bytes() for path in sqlite_backend.data.iterdir()}
    copy = await salvage_log(sqlite_backend.location, tmp_path / "saved")
    assert {path: path.read_bytes() for path in sqlite_backend.data.iterdir()} == before
    assert (
        copy.position,
        f"{COMMIT_ENDS[-1] - valid_position} events are lost" in copy.damage,
    ) == (valid_position, True)
    cluster, storage = await recover_backend(StorageBackend(tmp_path / "saved"))
    assert cluster.position == valid_position
    assert storage.select_incarnation(cluster) != WORKLOAD.cluster.incarnation


@pytest.mark.parametrize(
    "remove_watermark", [os.unlink, lambda path: os.rename(path, f"{path}.old")]
)
async def test_a_watermark_file_removed_while_serving_is_recreated(
    sqlite_backend, tmp_path, remove_watermark
):
    live = StorageBackend(tmp_path / "live")
    async with live.open_storage() as storage:
        await storage.log.append(await storage.log.read_head(), WORKLOAD.commits[0])
        await storage.log.truncate_wal()
        remove_watermark(live.data / "head.mark")
        await WORKLOAD.write_to_log(storage.log)
        shutil.copytree(live.data, sqlite_backend.data, ignore=shutil.ignore_patterns("log.db-*"))

    with pytest.raises(CorruptLogError, match=f"had reached position {COMMIT_ENDS[-1]}"):
        await recover_backend(sqlite_backend)


async def test_startup_without_a_watermark_file_warns(sqlite_backend):
    await create_stopped_store(sqlite_backend)
    (sqlite_backend.data / "head.mark").unlink()

    _, storage = await recover_backend(sqlite_backend)

    assert "head.mark is missing or unreadable" in storage.startup_warnings[0]


async def test_failed_startup_changes_nothing(backend, tmp_path):
    await backend.write_workload(WORKLOAD)
    await backend.run_sql(f"DELETE FROM commits WHERE last = {COMMIT_ENDS[-3]}")
    head = await backend.run_sql("SELECT * FROM head")
    before = read_files(backend.data) if backend.data else {}
    source = ("--data", backend.data) if backend.data else ("--database", backend.database)

    result = run_clew("serve", *source, "--listen", "127.0.0.1:0", home=tmp_path)

    assert (result.returncode, "The last good event" in result.stderr) == (1, True)
    assert {path: path.read_bytes() for path in before} == before
    assert await backend.run_sql("SELECT * FROM head") == head


@pytest.mark.parametrize("content", [None, b"", b"not a database" * 999])
async def test_a_missing_or_unreadable_log_is_not_reinitialized(sqlite_backend, tmp_path, content):
    path = await create_stopped_store(sqlite_backend)
    path.unlink() if content is None else path.write_bytes(content)

    with pytest.raises(CorruptLogError, match="at position 1:"):
        await recover_backend(sqlite_backend)
    with pytest.raises(StoreError, match=r"no log|nothing can be salvaged"):
        await salvage_log(sqlite_backend.location, tmp_path / "saved")


async def delete_history(backend):
    (backend.data / "history.db").unlink()


async def overwrite_history(backend):
    (backend.data / "history.db").write_bytes(b"x" * 9000)


async def zero_history(backend):
    path = backend.data / "history.db"
    path.write_bytes(path.read_bytes()[:8192].ljust(path.stat().st_size, b"\0"))


async def corrupt_blocks(backend):
    await backend.run_sql("UPDATE blocks SET ended = x'00'", "history")


async def corrupt_snapshots(backend):
    await backend.run_sql("UPDATE snapshots SET body = x'00' WHERE position > 1500", "history")


async def drop_table(backend):
    await backend.run_sql("DROP TABLE progress", "history")


async def replace_history(backend):
    other = StorageBackend(backend.data.with_name("other"))
    await other.write_workload(SampleWorkload(seed=2, steps=30))
    await other.project_history()
    shutil.copy(other.data / "history.db", backend.data)


@pytest.mark.parametrize(
    "corrupt",
    [
        delete_history,
        overwrite_history,
        zero_history,
        corrupt_blocks,
        corrupt_snapshots,
        drop_table,
        replace_history,
    ],
)
async def test_missing_or_corrupt_history_is_rebuilt(sqlite_backend, corrupt):
    await sqlite_backend.write_workload(WORKLOAD)
    await sqlite_backend.project_history(cost_per_snapshot=1000)
    ids = [f"app-{number}" for number in range(1, 40)]
    async with sqlite_backend.open_store() as store:
        expected = await store.find_finished(ids)
    assert expected
    await corrupt(sqlite_backend)

    async with sqlite_backend.open_store() as store:
        assert await store.find_finished(ids) == expected
        assert compute_digest(await store.load_state_at()) == compute_digest(WORKLOAD.cluster)
        assert (await verify_store(store)).ok or corrupt is corrupt_snapshots


async def test_recovery_waits_for_history_when_its_lag_exceeds_the_limit(
    sqlite_backend, monkeypatch
):
    monkeypatch.setattr(sql_storage, "_MAX_HISTORY_LAG", 100)
    await sqlite_backend.write_workload(WORKLOAD)

    async with sqlite_backend.open_storage() as storage:
        cluster, _ = await storage.recover_state()
        assert (compute_digest(cluster), cluster.finished) == (compute_digest(WORKLOAD.cluster), {})
        results = await storage.find_finished(["app-1"])

        # The engine has evicted it from memory, so an empty result would be wrong.
        await corrupt_blocks(sqlite_backend)
        with pytest.raises(HistoryUnavailableError):
            await storage.find_finished(["app-1"])
        await wait_until(lambda: storage.is_history_available)
        assert await storage.find_finished(["app-1"]) == results != {}


async def test_a_snapshot_ahead_of_history_is_not_used(sqlite_backend):
    await sqlite_backend.write_workload(WORKLOAD)
    await sqlite_backend.project_history(cost_per_snapshot=1000)
    early = WORKLOAD.commits[3]
    await sqlite_backend.run_sql(
        f"UPDATE progress SET position = {early.last}, hash = x'{early.hash.hex()}'", "history"
    )

    cluster, storage = await recover_backend(sqlite_backend)

    assert storage.projected_position == early.last
    assert cluster.finished.keys() >= {
        event["application"]
        for event in WORKLOAD.get_public_events()[early.last :]
        if event["type"] == "application.ended"
    }


async def test_a_read_only_directory_can_be_queried(tmp_path, monkeypatch):
    sqlite_backend = StorageBackend(tmp_path / "a b?#%20é")
    await sqlite_backend.write_workload(WORKLOAD)
    before = sorted(sqlite_backend.data.iterdir())
    # Permissions would not stop root.
    monkeypatch.setattr(os, "access", lambda path, _: path != sqlite_backend.data)

    async with sqlite_backend.open_store() as store:
        assert list(await store.find_finished(["app-1"])) == ["app-1"]

    assert sorted(sqlite_backend.data.iterdir()) == before
