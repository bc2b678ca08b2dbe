"""Verification, backup and archiving, on both backends."""

import pytest

from clew.events import event_types
from clew.events.log import StoreError, read_verified_commits
from clew.events.records import GENESIS_HASH, Environment, Record, encode_commit
from clew.events.sql_log import SqlLog
from clew.projections.history.event_blocks import BLOCK_SIZE
from clew.projections.history.filters import HistoryFilter
from clew.projections.history.inverted_index import SEGMENT_SIZE
from clew.projections.history.verifier import split_log
from clew.projections.snapshot import compute_digest
from clew.service.maintenance import archive as archive_module
from clew.service.maintenance.archive import archive_commits
from clew.service.maintenance.backup import copy_log
from clew.service.maintenance.verify import verify_store
from clew.service.storage.history_access import HistoryAccess
from tests.storage.backends import StorageBackend
from tests.storage.sample_workload import RULE, START, SampleWorkload

WORKLOAD = SampleWorkload(steps=100)
END, HEAD = WORKLOAD.cluster.position, WORKLOAD.commits[-1].hash
COMMIT, NEXT_COMMIT = WORKLOAD.commits[50:52]


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(archive_module, "_SEGMENT_BYTES", 20_000)


async def verify_backend(backend, *arguments, **options):
    async with backend.open_store(allow_corruption=True) as store:
        return await verify_store(store, *arguments, **options)


async def test_a_valid_log_verifies_against_an_earlier_head(backend):
    await backend.write_workload(WORKLOAD)
    await backend.project_history(cost_per_snapshot=1000)

    result = await verify_backend(backend, COMMIT.hash)

    assert (result.ok, result.position, result.head, result.history) == (True, END, HEAD.hex(), END)
    assert result.snapshots >= 2
    assert not (await verify_backend(backend, bytes(range(32)))).ok


SWAP = (
    "UPDATE commits SET body = (SELECT body FROM commits WHERE last = {}) WHERE last = {}"
).format
LOG_CORRUPTIONS = {
    "modified body": (
        f"UPDATE commits SET body = CAST(replace(CAST(body AS TEXT), 'app-', 'ppa-') AS BLOB)"
        f" WHERE last = {COMMIT.last}",
        COMMIT.first,
    ),
    "body stored as text": (
        f"UPDATE commits SET body = replace(body, 'app-', 'ppa-') WHERE last = {COMMIT.last}",
        COMMIT.first,
    ),
    "deleted commit": (f"DELETE FROM commits WHERE last = {COMMIT.last}", COMMIT.first),
    "reordered commits": (SWAP(NEXT_COMMIT.last, COMMIT.last), COMMIT.first),
    "wrong timestamp": (f"UPDATE commits SET at = 5 WHERE last = {COMMIT.last}", COMMIT.first),
    "truncated log": (f"DELETE FROM commits WHERE last > {COMMIT.last}", NEXT_COMMIT.first),
    "rewound head": (
        f"UPDATE head SET position = {COMMIT.last}, hash = x'{COMMIT.hash.hex()}'",
        NEXT_COMMIT.first,
    ),
}


@pytest.mark.parametrize(("statement", "position"), LOG_CORRUPTIONS.values(), ids=LOG_CORRUPTIONS)
async def test_verify_names_the_first_bad_position(sqlite_backend, statement, position):
    await sqlite_backend.write_workload(WORKLOAD)
    await sqlite_backend.run_sql(statement)

    result = await verify_backend(sqlite_backend, rebuild=True)

    assert (result.ok, result.first_bad_position, result.faults[0].part) == (False, position, "log")


async def test_only_a_known_head_detects_a_rewritten_log(sqlite_backend):
    await sqlite_backend.write_workload(SampleWorkload(steps=99))
    assert (await verify_backend(sqlite_backend)).ok
    assert (
        "rewritten or truncated" in (await verify_backend(sqlite_backend, HEAD)).faults[0].message
    )


async def test_an_invalid_event_with_a_valid_hash_chain_fails_verification(sqlite_backend):
    async with sqlite_backend.open_storage() as storage:
        invalid_record = Record(1, START, RULE, event_types.NodeDrained("never-registered"))
        await storage.log.append(
            await storage.log.read_head(), encode_commit([invalid_record], GENESIS_HASH)
        )
    assert "cannot be applied" in (await verify_backend(sqlite_backend)).faults[0].message


HISTORY_CORRUPTIONS = [
    "UPDATE blocks SET entries = (SELECT entries FROM blocks WHERE number = 3) WHERE number = 4",
    "DELETE FROM postings WHERE key = 'nn1'",
    "UPDATE names SET ended = ended + 1 WHERE id = 'app-1'",
    "INSERT INTO names VALUES ('unknown', 0, 9)",
    "DELETE FROM receipts",
    "UPDATE snapshots SET body = (SELECT body FROM snapshots ORDER BY position DESC)",
    "DELETE FROM spans",
]


@pytest.mark.parametrize("statement", HISTORY_CORRUPTIONS)
async def test_verify_detects_corrupt_history_and_rebuild_repairs_it(sqlite_backend, statement):
    await sqlite_backend.write_workload(WORKLOAD)
    await sqlite_backend.project_history(cost_per_snapshot=1000)
    await sqlite_backend.run_sql(statement, "history")

    assert [fault.part for fault in (await verify_backend(sqlite_backend)).faults] == ["history"]

    rebuilt = await verify_backend(sqlite_backend, rebuild=True)
    assert (rebuilt.ok, rebuilt.history) == (True, END)


async def test_a_long_log_is_verified_in_contiguous_ranges(sqlite_backend, monkeypatch):
    workload = SampleWorkload()
    workload.run_steps(1600)
    await sqlite_backend.write_workload(workload)
    await sqlite_backend.project_history()
    known_head, end = workload.commits[9].hash, workload.cluster.position
    sequential_result = await verify_backend(sqlite_backend, known_head)
    assert (sequential_result.ok, sequential_result.history // SEGMENT_SIZE) == (True, 1)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr("clew.service.maintenance.verify._MIN_EVENTS_PER_RANGE", 1000)

    with monkeypatch.context() as patch:
        patch.delattr(HistoryAccess, "run_in_worker")
        assert await verify_backend(sqlite_backend, known_head) == sequential_result

    async with sqlite_backend.open_store() as store:
        _, second = await split_log(store.history.database, end, 2)
    shared = second.after // BLOCK_SIZE
    await sqlite_backend.run_sql(f"UPDATE blocks SET at = 5 WHERE number = {shared}", "history")
    assert (await verify_backend(sqlite_backend)).first_bad_position == shared * BLOCK_SIZE


async def test_archived_commits_are_still_read_searched_verified_and_recovered(backend):
    await backend.write_workload(WORKLOAD)
    async with backend.open_storage() as storage:
        first_result = await archive_commits(storage.log, until=NEXT_COMMIT.last)
        second_result = await archive_commits(storage.log, max_segments=1)
        last_result = await archive_commits(storage.log)
        assert (first_result.archived, second_result.more, second_result.segments) == (
            COMMIT.last,
            True,
            1,
        )
        assert (
            last_result.archived,
            last_result.more,
            (await archive_commits(storage.log)).events,
        ) == (END, False, 0)
        assert first_result.bytes_after * 4 < first_result.bytes_before
        cluster, _ = await storage.recover_state()
        assert compute_digest(cluster) == compute_digest(WORKLOAD.cluster)
    longer = SampleWorkload(steps=110)
    await backend.write_workload(longer)

    assert await backend.run_sql("SELECT min(first) FROM commits") == [(END + 1,)]
    async with backend.open_store() as store:
        assert [commit async for commit in read_verified_commits(store.log)] == longer.commits
        assert (
            await store.query_events(after=500, limit=9000)
        ).items == longer.get_public_events()[500:]
        assert (await store.query_events(HistoryFilter(application="app-1"))).items[0][
            "position"
        ] == 12
        assert (await verify_store(store, COMMIT.hash)).ok


async def test_an_archive_run_that_fails_midway_loses_nothing(sqlite_backend, monkeypatch):
    await sqlite_backend.write_workload(WORKLOAD)
    log = SqlLog(sqlite_backend.location.log)
    await archive_commits(log, max_segments=2)

    async def raise_disk_error(*_):
        raise StoreError("disk I/O error")

    with monkeypatch.context() as patch:
        patch.setattr(log.writer, "execute_many", raise_disk_error)
        with pytest.raises(StoreError, match="disk I/O error"):
            await archive_commits(log)

    assert [commit async for commit in read_verified_commits(log)] == WORKLOAD.commits
    assert (await archive_commits(log)).archived == END
    await log.close()
    await sqlite_backend.run_sql("UPDATE segments SET body = substr(body, 2) WHERE first = 1")
    assert (await verify_backend(sqlite_backend)).first_bad_position == 1


async def test_a_backup_copies_between_sqlite_and_postgresql(sqlite_backend, tmp_path, postgres):
    secret = Environment("c", "app-1", {"K": "v"})
    async with sqlite_backend.open_storage() as storage:
        await storage.log.append(await storage.log.read_head(), WORKLOAD.commits[0], [secret])
        await WORKLOAD.write_to_log(storage.log)
        await archive_commits(storage.log, until=NEXT_COMMIT.first)
    database, restored = (
        StorageBackend(None, postgres.create_database()),
        StorageBackend(tmp_path / "restored"),
    )

    for source, target in ((sqlite_backend, database), (database, restored)):
        async with source.open_store() as store:
            copy = await copy_log(store.log, target.database or target.data)
            assert (copy.position, copy.head) == (END, HEAD.hex())
            with pytest.raises(StoreError, match=r"not an empty directory|already has a log"):
                await copy_log(store.log, target.database or target.data)

    async with restored.open_storage() as storage:
        cluster, _ = await storage.recover_state()
        assert compute_digest(cluster) == compute_digest(WORKLOAD.cluster)
        assert storage.select_incarnation(cluster) != WORKLOAD.cluster.incarnation
        manifest = await storage.log.read_manifest()
        assert (manifest.environments, manifest.archived) == ([secret], COMMIT.last)


async def test_a_corrupt_log_leaves_no_backup(sqlite_backend, tmp_path):
    await sqlite_backend.write_workload(WORKLOAD)
    await sqlite_backend.run_sql(LOG_CORRUPTIONS["modified body"][0])
    async with sqlite_backend.open_store() as store:
        with pytest.raises(Exception, match=f"damaged at position {COMMIT.first}"):
            await copy_log(store.log, tmp_path / "copy")
    assert not list((tmp_path / "copy").glob("log.db*"))
