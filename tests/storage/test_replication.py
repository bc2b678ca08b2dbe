"""A service on a PostgreSQL primary with a real synchronous replica."""

import asyncio
from contextlib import closing

import pytest

from clew.events import database as database_module
from clew.service.maintenance.verify import verify_store
from tests.storage.backends import StorageBackend, wait_until
from tests.storage.in_process import start_in_process_service
from tests.support.postgres import PostgresServer

WAITING_BACKENDS = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
async def servers():
    """A primary whose role has turned synchronous commits off, and its replica."""
    with closing(PostgresServer()) as primary, closing(PostgresServer(primary)) as replica:
        primary.run_sql(
            "ALTER ROLE clew SET synchronous_commit = off",
            "ALTER SYSTEM SET synchronous_standby_names = '*'",
            "SELECT pg_reload_conf()",
        )
        query = "SELECT sync_state FROM pg_stat_replication"
        await wait_until(lambda: primary.run_sql(query) == "sync")
        yield primary, replica


def count_submissions(server, application_id):
    """Return how often a client of the database itself sees the application submitted."""
    query = f"SELECT count(*) FROM events WHERE application = '{application_id}'"
    return int(server.run_sql(f"{query} AND type = 'application.submitted'"))


async def assert_unavailable(service, application_id):
    assert await service.submit_application(application_id, idempotency_key=application_id) == 503
    for path in (f"/v1/applications/{application_id}", "/v1/events", "/v1/log/commits", "/healthz"):
        assert (await service.send_request("GET", path))[0] == 503, path


async def test_a_failover_loses_no_acknowledged_write(servers, tmp_path, monkeypatch):
    primary, replica = servers
    url = f"postgresql://clew@127.0.0.1:{primary.port},127.0.0.1:{replica.port}/postgres"
    async with start_in_process_service(tmp_path, url) as service:
        assert await service.submit_application("replicated") == 200
        replica.stop()
        with monkeypatch.context() as patch:
            patch.setattr(database_module, "_COMMIT_TIMEOUT", 0.5)
            assert (
                await service.submit_application("unreplicated", idempotency_key="unreplicated")
                == 503
            )
        await assert_unavailable(service, "unreplicated")
        assert count_submissions(primary, "unreplicated") == 0

        primary.stop()
        replica.start()
        replica.promote_replica()
        await service.wait_until_healthy()

        assert (await service.send_request("GET", "/v1/applications/replicated"))[0] == 200
        assert (await service.send_request("GET", "/v1/applications/unreplicated"))[0] == 404
        assert service.engine.cluster.past_incarnations == {}
    async with StorageBackend(None, url).open_store() as store:
        assert (await verify_store(store)).ok


async def test_a_local_commit_is_withheld_until_it_is_replicated(servers, tmp_path):
    primary, replica = servers
    url = primary.get_url("postgres")
    async with start_in_process_service(tmp_path, url) as service:
        replica.stop()
        submission = asyncio.create_task(
            service.submit_application("local", idempotency_key="local")
        )
        # The server then reports the commit as successful, and shows it to every reader.
        await wait_until(
            lambda: primary.run_sql(f"SELECT pg_cancel_backend(pid) {WAITING_BACKENDS}")
        )

        assert await submission == 503
        assert count_submissions(primary, "local") == 1
        await assert_unavailable(service, "local")
        stored_head = await service.engine.storage.log.read_head()
        assert (await service.running.service.store.read_head()).position < stored_head.position

    primary.stop()
    primary.start()
    async with start_in_process_service(tmp_path, url, wait=False) as service:
        await wait_until(lambda: primary.run_sql(f"SELECT pid {WAITING_BACKENDS}"))
        await assert_unavailable(service, "local")

        replica.start()
        await service.wait_until_healthy()

        assert await service.submit_application("local", idempotency_key="local") == 200
        assert count_submissions(primary, "local") == 1
        await wait_until(lambda: count_submissions(replica, "local") == 1)
