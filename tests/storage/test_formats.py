"""The stored sample of each released format opens as it did when it was written."""

import asyncio
import json
import shutil
from typing import get_args

import pytest
from alembic import command as alembic_command
from alembic.config import Config
from sqlalchemy import insert

from clew.events import event_types, tables
from clew.events.database import Database
from clew.events.log import StoreError
from clew.events.log_reader import read_records
from clew.events.records import CorruptLogError
from clew.migrations.schema import FORMAT
from clew.projections.history import tables as history_tables
from clew.projections.history.filters import HistoryFilter
from clew.service.maintenance.archive import archive_offline
from clew.service.maintenance.backup import copy_log
from clew.service.maintenance.restore import restore_backup
from clew.service.maintenance.verify import verify_store
from clew.service.storage.leader_election import LeaderElection
from clew.service.storage.locks import InUseError, StoreLock
from tests.storage.backends import StorageBackend, read_files, wait_until
from tests.storage.formats.write import (
    ENVIRONMENT,
    SAMPLE_DIRECTORY,
    generate_all_events,
    state_to_explicit_json,
    to_explicit_json,
    write_sample,
)
from tests.support.service import run_clew


@pytest.fixture(params=sorted(path.stem for path in SAMPLE_DIRECTORY.glob("*.zip")))
def expected(request, sqlite_backend):
    """Unpack a sample into `sqlite_backend`, and return the contents that its release read."""
    shutil.unpack_archive(SAMPLE_DIRECTORY / f"{request.param}.zip", sqlite_backend.data)
    return json.loads((SAMPLE_DIRECTORY / f"{request.param}.json").read_text())


@pytest.fixture
async def format_1_database(postgres, tmp_path):
    """The sample of format 1 with its history, in PostgreSQL as release 1.0.0 would store it."""
    sample, target = (
        StorageBackend(tmp_path / "sample"),
        StorageBackend(None, postgres.create_database()),
    )
    shutil.unpack_archive(SAMPLE_DIRECTORY / "1.zip", sample.data)

    def create_tables(connection):
        config = Config(attributes={"connection": connection, "parts": ("log", "history")})
        config.set_main_option("script_location", "clew.migrations:.")
        alembic_command.upgrade(config, "0001")

    database = Database(target.location.log, "cache")
    await database.run_sync(create_tables)
    await database.fetch_rows("DELETE FROM progress")
    history = history_tables.metadata.tables
    for part, copied_tables in {
        "log": (tables.commits, tables.segments, tables.environments),
        "history": [history[name] for name in ("progress", "blocks", "names", "snapshots")],
    }.items():
        for table in copied_tables:
            rows = await sample.run_sql(f"SELECT * FROM {table.name}", part)
            await database.execute_many(insert(table), rows)
    await database.close()
    return target


async def assert_contents(backend, expected):
    async with backend.open_store() as store:
        records = [record async for record in read_records(store.log)]
        assert to_explicit_json(records, expected["records"]) == expected["records"]
        assert (
            state_to_explicit_json(await store.load_state_at(), expected["state"])
            == expected["state"]
        )
        assert await store.log.read_archived_position() > 0
        assert (await store.log.read_manifest()).environments == [ENVIRONMENT]
        assert len((await store.query_events(HistoryFilter(container="b3"))).items) == 3
        verification = await verify_store(store)
        assert (verification.faults, verification.head) == ([], expected["head"])
        assert verification.history == verification.position


async def assert_upgrades(backend, expected):
    async with backend.open_storage() as storage:
        await storage.wait_for_leadership(lambda: None)
        cluster, _ = await storage.recover_state()
        assert state_to_explicit_json(cluster, expected["state"]) == expected["state"]
        assert storage.select_incarnation(cluster) == cluster.incarnation
    assert await backend.run_sql("SELECT format FROM head") == [(FORMAT,)]
    await assert_contents(backend, expected)


def test_the_next_sample_will_have_every_type_of_event():
    event_classes = {type(event) for _, *events in generate_all_events() for event in events}

    assert event_classes | {event_types.ServiceStarted} == set(get_args(event_types.Event))
    assert event_types.STORAGE_FORMAT == FORMAT


async def test_the_next_sample_can_be_written_and_verified(sqlite_backend):
    expected = await write_sample(sqlite_backend)

    await assert_contents(sqlite_backend, json.loads(json.dumps(expected)))


async def test_a_sample_is_read_without_being_changed(sqlite_backend, expected):
    before = read_files(sqlite_backend.data)

    await assert_contents(sqlite_backend, expected)

    assert {path: path.read_bytes() for path in before} == before


async def test_a_sample_opens_without_history(sqlite_backend, expected):
    (sqlite_backend.data / "history.db").unlink()

    await assert_contents(sqlite_backend, expected)


async def test_a_service_upgrades_a_sample(sqlite_backend, expected):
    await assert_upgrades(sqlite_backend, expected)


async def test_a_sample_is_restored_to_either_backend(sqlite_backend, expected, tmp_path, postgres):
    for target in (
        StorageBackend(tmp_path / "restored"),
        StorageBackend(None, postgres.create_database()),
    ):
        await restore_backup(sqlite_backend.location, target.location)

        await assert_contents(target, expected)


async def test_a_sample_opens_after_a_copy_to_postgresql(sqlite_backend, expected, postgres):
    copy = StorageBackend(None, postgres.create_database())
    async with sqlite_backend.open_store() as store:
        await copy_log(store.log, copy.database)

    await assert_contents(copy, expected)


async def test_a_sample_locked_by_an_old_service_is_not_archived(sqlite_backend, expected):
    old_service = StoreLock(sqlite_backend.location, "serve")
    assert await old_service.try_acquire()

    async with sqlite_backend.open_store() as store:
        with pytest.raises(InUseError):
            await archive_offline(store.location)

    await old_service.release()


async def test_a_corrupt_log_is_not_upgraded(sqlite_backend, expected):
    await sqlite_backend.run_sql("UPDATE segments SET body = substr(body, 2) WHERE first = 1")
    before = read_files(sqlite_backend.data)

    with pytest.raises(CorruptLogError, match="at position 1:"):
        await sqlite_backend.open_storage().__aenter__()

    assert {path: path.read_bytes() for path in before} == before


async def test_a_database_is_upgraded_only_by_its_leader(format_1_database):
    backend, expected = format_1_database, json.loads((SAMPLE_DIRECTORY / "1.json").read_text())
    stored = "SELECT format, progress.position, (SELECT count(*) FROM blocks) FROM head, progress"
    before = await backend.run_sql(stored)
    old_leader, is_standing_by = LeaderElection(backend.location), asyncio.Event()
    await wait_until(old_leader.has_lease)

    async with backend.open_storage() as storage:
        standby = asyncio.create_task(storage.wait_for_leadership(is_standing_by.set))
        await is_standing_by.wait()
        await assert_contents(backend, expected)
        assert await backend.run_sql(stored) == before

        await old_leader.close()
        await standby

    assert await backend.run_sql(stored) == [(FORMAT, 0, 0)]
    await assert_upgrades(backend, expected)


NEWER_STORE_STATEMENTS = [
    f"UPDATE head SET format = {FORMAT + 1}",
    "UPDATE alembic_version SET version_num = '0999'",
]


@pytest.mark.parametrize("command", ["serve", "events", "verify", "archive", "backup", "salvage"])
async def test_a_newer_store_is_rejected_unmodified(sqlite_backend, expected, tmp_path, command):
    await sqlite_backend.run_sql(NEWER_STORE_STATEMENTS[0])
    before = {path: path.read_bytes() for path in sqlite_backend.data.iterdir()}
    extra_arguments = {"serve": ["--listen", "127.0.0.1:0"], "verify": ["--rebuild"]}
    extra_arguments |= {name: [tmp_path / "copy"] for name in ("backup", "salvage")}

    result = run_clew(
        command, "--data", sqlite_backend.data, *extra_arguments.get(command, ()), home=tmp_path
    )

    assert (result.returncode, "written by a newer Clew" in result.stderr) == (1, True)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("change", NEWER_STORE_STATEMENTS)
async def test_a_newer_format_or_schema_is_rejected_on_either_backend(backend, change):
    async with backend.open_storage():
        await backend.run_sql(change)

    for opening in (backend.open_storage(), backend.open_store()):
        with pytest.raises(StoreError, match="written by a newer Clew"):
            await opening.__aenter__()
