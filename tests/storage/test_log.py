"""The contract of every log implementation."""

import asyncio
import json
import stat
import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from msgspec.structs import replace

from clew.events import tables as log_tables
from clew.events.database import Database
from clew.events.log import FencedError, StoreError, read_verified_commits
from clew.events.log_reader import read_records
from clew.events.memory_log import MemoryLog
from clew.events.public_events import build_public_events
from clew.events.records import GENESIS_HASH, Environment, Head, encode_commit
from clew.migrations.schema import REVISIONS
from clew.projections.history import tables as history_tables
from clew.service.storage.location import Location
from clew.service.storage.sql_storage import open_storage
from tests.storage.backends import StorageBackend
from tests.storage.sample_workload import SampleWorkload
from tests.support.service import TIMEOUT

WORKLOAD = SampleWorkload(steps=40)
FIRST, SECOND, THIRD = WORKLOAD.commits[:3]


@pytest.fixture(params=["memory", "sqlite", "postgres"])
async def log(request, tmp_path):
    if request.param == "memory":
        yield MemoryLog()
        return
    url = (
        request.getfixturevalue("postgres").create_database() if request.param != "sqlite" else None
    )
    async with StorageBackend(tmp_path, url).open_storage() as storage:
        yield storage.log


async def test_commits_are_read_from_any_position(log):
    assert await log.read_head() == Head()
    await WORKLOAD.write_to_log(log)

    assert await log.read_head() == Head(0, WORKLOAD.cluster.position, WORKLOAD.commits[-1].hash)
    assert [commit async for commit in read_verified_commits(log)] == WORKLOAD.commits
    assert await log.read_commits(FIRST.last - 1, 2) == [FIRST, SECOND]
    assert await log.read_commits(FIRST.last, 1) == [SECOND]
    assert await log.read_commits(WORKLOAD.cluster.position, 5) == []
    events = WORKLOAD.get_public_events()
    for after, until in [(0, 1), (0, 2), (20, 22), (130, 300), (len(events) - 1, None)]:
        records = [record async for record in read_records(log, after, until)]
        actual = [
            event
            for record in records
            for event in build_public_events(record, include_private=True)
        ]
        assert actual == events[after : until and until - 1]


def test_any_part_of_a_commit_is_decoded_alone():
    records = [record for commit in WORKLOAD.commits for record in commit.decode_records()]
    commit = encode_commit(records, GENESIS_HASH)
    assert any(record.last_position > record.position for record in records)

    for after in range(commit.last):
        for until in (after + 2, after + 3, after + 40, commit.last, None):
            expected = [
                r
                for r in records
                if r.last_position > after and r.position < (until or r.last_position + 1)
            ]
            assert commit.decode_records(after, until) == expected


async def test_only_the_writer_that_knows_the_head_appends(log):
    old = await log.acquire_epoch()
    await log.append(old, FIRST)
    old = await log.read_head()
    new = await log.acquire_epoch()
    secret = [Environment("c", "a", {"K": "v"})]

    for head in (old, replace(new, position=1), replace(new, hash=bytes(32))):
        for environments in ([], secret):
            with pytest.raises(FencedError):
                await log.append(head, SECOND, environments)

    assert (await log.read_head(), await log.read_environments(["c"])) == (new, {})
    await log.append(new, SECOND)
    assert await log.read_commits(0, 9) == [FIRST, SECOND]


async def test_environments_are_retained_until_their_application_ends(log):
    stored = [Environment("c1", "a", {"K": "é"}), Environment("c2", "b", {})]
    await log.append(await log.acquire_epoch(), FIRST, stored)
    assert await log.read_environments(["c1", "c2", "c3"]) == {"c1": {"K": "é"}, "c2": {}}

    await log.append(
        await log.acquire_epoch(), SECOND, [Environment("c3", "a", {})], ["a", "unknown"]
    )

    assert await log.read_environments(["c1", "c2", "c3"]) == {"c2": {}}
    assert (await log.read_manifest()).environments == stored[1:]


async def test_an_erased_environment_is_in_no_file_while_the_service_runs(sqlite_backend):
    def is_secret_on_disk():
        return any(b"hunter2" in path.read_bytes() for path in sqlite_backend.data.glob("log.db*"))

    async with sqlite_backend.open_storage() as storage:
        log = storage.log
        await log.append(
            await log.acquire_epoch(), FIRST, [Environment("c", "a", {"K": "hunter2" * 999})]
        )
        assert is_secret_on_disk()
        await log.append(await log.read_head(), SECOND, ended_applications=["a"])
        async with asyncio.timeout(TIMEOUT):
            while is_secret_on_disk():
                await asyncio.sleep(0.1)


async def test_a_full_disk_fails_only_the_current_append(sqlite_backend):
    workload = SampleWorkload()
    workload.submit_application(count=5000)
    workload.commit()
    async with sqlite_backend.open_storage() as storage:
        log = storage.log
        await log.append(await log.acquire_epoch(), workload.commits[0])
        head = await log.read_head()
        await log.writer.fetch_rows("PRAGMA max_page_count=1")
        for environments in ([], [Environment("c", "a", {})]):
            with pytest.raises(StoreError, match=r"log\.db: database or disk is full"):
                await log.append(head, workload.commits[1], environments)
        assert await log.read_head() == head

        await log.writer.fetch_rows("PRAGMA max_page_count=100000")
        await log.append(head, workload.commits[1])
        assert await log.read_commits(0, 9) == workload.commits


async def test_sqlite_syncs_every_commit_and_keeps_its_files_private(sqlite_backend):
    async with sqlite_backend.open_storage() as storage:
        await WORKLOAD.write_to_log(storage.log)
        await storage.store.wait_for_history(WORKLOAD.cluster.position)
        run = storage.log.writer.fetch_rows

        assert [*await run("PRAGMA journal_mode"), *await run("PRAGMA synchronous")] == [
            ("wal",),
            (2,),
        ]
        modes = {stat.S_IMODE(path.stat().st_mode) for path in sqlite_backend.data.iterdir()}
        assert (stat.S_IMODE(sqlite_backend.data.stat().st_mode), modes) == (0o700, {0o600})


async def test_a_second_service_on_a_directory_is_rejected(sqlite_backend):
    async with sqlite_backend.open_storage():
        with pytest.raises(StoreError, match="another service is already using"):
            await open_storage(sqlite_backend.data)
    await sqlite_backend.write_workload(WORKLOAD)


@pytest.mark.parametrize("url", ["mysql://x/y", "nonsense", "postgresql://a:b:c@host:port/x"])
async def test_a_database_url_must_be_postgresql(url):
    with pytest.raises(StoreError, match="postgresql://USER"):
        await open_storage(None, url)


async def test_alembic_is_not_imported_when_there_is_nothing_to_migrate(sqlite_backend):
    await sqlite_backend.write_workload(WORKLOAD)
    program = """
import asyncio, sys
from clew.service.storage.sql_storage import open_storage
async def main():
    storage = await open_storage(sys.argv[1])
    await storage.recover_state()
    await storage.close()
asyncio.run(main())
sys.exit("alembic" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program, sqlite_backend.data]).returncode == 0


def test_a_password_is_never_printed():
    location = Location.from_options(
        None, "postgresql://ann:secret@127.0.0.1/clew?sslpassword=secret"
    )
    assert "secret" not in f"{location} {Database(location.log, 'read')}"


async def test_the_migrations_make_the_tables_that_the_code_uses(backend):
    await backend.write_workload(WORKLOAD)
    await backend.project_history()
    parts = {"log": log_tables.metadata, "history": history_tables.metadata}
    for part, metadata in parts.items():
        database = Database(getattr(backend.location, part), "read")
        options = {"compare_type": False}
        expected = metadata if database.is_sqlite else list(parts.values())
        differences = await database.run_sync(
            lambda c: compare_metadata(MigrationContext.configure(c, opts=options), expected)  # noqa: B023
        )
        await database.close()
        assert differences == []
    config = Config()
    config.set_main_option("script_location", "clew.migrations:.")
    revisions = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    assert revisions[::-1] == list(REVISIONS)


async def test_the_sql_view_has_one_row_per_event_and_no_secret(backend):
    await backend.write_workload(WORKLOAD)
    columns = "position, at, type, cause_kind, cause_name, application, container, node, devices"
    rows = await backend.run_sql(
        f"SELECT {columns}, CAST(details AS TEXT) FROM events ORDER BY position"
    )
    events = WORKLOAD.get_public_events()

    assert len(rows) == len(events)
    for (*values, devices, details), event in zip(rows, events, strict=True):
        cause = event["cause"]
        named = [event.get(name) for name in ("application", "container", "node")]
        assert values == [event["position"], event["at"], event["type"], *cause.values(), *named]
        assert json.loads(str(devices or "null")) == event.get("devices")
        details = json.loads(details.replace("\ufffd", "\\u0000"))
        options = details.pop("terms", {})
        assert (details | options).items() <= event.items()
        assert {"resources", "capacity", "deadline", "reason"} & event.keys() <= details.keys()
    assert "SECRET" not in str(rows)
    ended = await backend.run_sql("SELECT count(*), count(ended_at) FROM attempts")
    created_count = WORKLOAD.cluster.container_sequence
    assert ended == [(created_count, created_count - len(WORKLOAD.cluster.containers))]


def test_a_public_event_is_flat_and_has_no_secret():
    workload = SampleWorkload()
    workload.submit_application(count=2, user="ann", queue="root.b")
    workload.commit()
    records = workload.get_records()

    first, second = build_public_events(records[-1])

    assert second == first | {"position": first["position"] + 1, "container": second["container"]}
    assert (
        first.items()
        >= {
            "at": "2027-01-15T08:00:00.000000Z",
            "type": "container.requested",
            "cause": {"kind": "user", "name": "ann"},
            "resources": {"cpu": 1},
            "master": False,
            "priority": 3,
        }.items()
    )
    assert "SECRET" not in json.dumps([build_public_events(record) for record in records])
    assert build_public_events(records[-1], include_private=True)[0]["launch"]["command"] == [
        "echo",
        "SECRET-OF-ann",
    ]
