"""A PostgreSQL database that is restored to an earlier time without notifying the service."""

import pytest

from clew.events.high_watermark import HighWatermark
from clew.service.storage.rewind import DATABASE_WATERMARK_FILE
from tests.storage.backends import StorageBackend, wait_until
from tests.storage.in_process import start_in_process_service


class RewindableDatabase:
    def __init__(self, server):
        self.url = server.create_database()
        self._server = server
        self._name = self.url.rpartition("/")[2]

    def save_copy(self):
        self._server.run_sql(f"CREATE DATABASE {self._name}_saved TEMPLATE {self._name}")

    def restore_copy(self):
        self._server.run_sql(
            f"DROP DATABASE {self._name} WITH (FORCE)",
            f"CREATE DATABASE {self._name} TEMPLATE {self._name}_saved",
        )


@pytest.fixture
async def database(postgres, tmp_path):
    """A database that was saved with one application in its log."""
    database = RewindableDatabase(postgres)
    async with start_in_process_service(tmp_path / "first", database.url) as service:
        assert await service.submit_application("saved") == 200
    database.save_copy()
    return database


async def check_for_rewind(data_directory, url):
    """Return `is_rewound`, and whether a start now would begin a new incarnation."""
    async with StorageBackend(data_directory, url).open_storage() as storage:
        cluster, _ = await storage.recover_state()
        return storage.is_rewound, storage.select_incarnation(cluster) != cluster.incarnation


async def test_a_rewind_is_detected_at_start_once(database, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    async with start_in_process_service(first, database.url) as service:
        assert await service.submit_application("lost") == 200
        assert await check_for_rewind(second, database.url) == (False, False)
    assert await check_for_rewind(first, database.url) == (False, False)

    database.restore_copy()

    assert await check_for_rewind(first, database.url) == (True, True)
    assert await check_for_rewind(second, database.url) == (True, True)
    async with start_in_process_service(first, database.url) as service:
        assert len(service.engine.cluster.past_incarnations) == 1
        assert service.engine.cluster.paused_at is not None
    # The log still lacks the second watermark, but its new incarnation explains that.
    assert await check_for_rewind(second, database.url) == (False, False)
    assert await check_for_rewind(first, database.url) == (False, False)

    database.restore_copy()

    assert await check_for_rewind(second, database.url) == (True, True)


async def test_a_rewind_is_detected_after_a_service_without_the_watermark_has_written(
    database, tmp_path
):
    async with start_in_process_service(tmp_path / "first", database.url) as service:
        assert await service.submit_application("lost") == 200
    database.restore_copy()

    async with start_in_process_service(tmp_path / "new", database.url) as service:
        assert [await service.submit_application(id) for id in ("a", "b", "c")] == [200] * 3

    assert await check_for_rewind(tmp_path / "first", database.url) == (True, True)


async def test_an_idle_leader_detects_a_rewind(database, tmp_path):
    async with start_in_process_service(tmp_path / "first", database.url) as service:
        assert await service.submit_application("lost") == 200
        incarnation = service.engine.cluster.incarnation

        database.restore_copy()
        await wait_until(
            lambda: service.running and service.engine.cluster.incarnation != incarnation
        )

        assert service.engine.cluster.paused_at is not None
        assert set(service.engine.cluster.applications) == {"saved"}


async def test_a_standby_detects_a_rewind_when_it_takes_over(database, tmp_path):
    standby_watermark = HighWatermark(tmp_path / "standby" / DATABASE_WATERMARK_FILE)
    leader_context = start_in_process_service(tmp_path / "first", database.url)
    leader = await leader_context.__aenter__()
    async with start_in_process_service(tmp_path / "standby", database.url, wait=False) as standby:
        try:
            assert await leader.submit_application("lost") == 200
            await wait_until(
                lambda: (standby_watermark.read() or (0,))[0] == leader.engine.durable_position
            )
            database.restore_copy()
        finally:
            await leader_context.__aexit__(None, None, None)
        await wait_until(lambda: standby.running)

        assert standby.engine.cluster.paused_at is not None
        assert set(standby.engine.cluster.applications) == {"saved"}
