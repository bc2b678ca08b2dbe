"""Connection URLs as libpq takes them, and PgBouncer."""

import socket
from contextlib import closing

import pytest

from clew.events.database import Database
from clew.events.log import StoreError
from clew.events.postgres_connection import connect_postgres
from clew.events.postgres_url import parse_postgres_url
from tests.storage.backends import wait_until
from tests.storage.in_process import start_in_process_service
from tests.support.postgres import PostgresServer, find_free_port, run_pgbouncer


async def query_row(url, statement, mode="read"):
    database = Database(parse_postgres_url(url), mode)
    try:
        return tuple((await database.fetch_rows(statement))[0])
    finally:
        await database.close()


@pytest.mark.parametrize(
    ("text", "endpoints", "parameters"),
    [
        ("postgres://", [("", "")], {}),
        ("postgresql://a:1,[::1]:2,c/d", [("a", "1"), ("::1", "2"), ("c", "")], {"dbname": "d"}),
        ("postgresql://%2Frun%2Fpostgresql", [("/run/postgresql", "")], {}),
        ("postgresql:///?host=a,b&port=7", [("a", "7"), ("b", "7")], {}),
        ("postgresql://a:1?hostaddr=127.0.0.1", [("127.0.0.1", "1")], {}),
        ("postgresql://u:p%40+/?@a", [("a", "")], {"user": "u", "password": "p@+/?"}),
        ("postgresql://a:1/d?user=u@example", [("a", "1")], {"dbname": "d", "user": "u@example"}),
    ],
)
def test_a_url_is_parsed(text, endpoints, parameters):
    url = parse_postgres_url(text)

    assert (list(url.endpoints), url.parameters) == (endpoints, parameters)


@pytest.mark.parametrize(
    ("query", "expected_error"),
    [
        ("connect_timeout=soon", "connect_timeout='soon': expected an integer"),
        ("port=70000", "port='70000'"),
        ("host=a,b,c&port=1,2", "2 ports for 3 hosts"),
        ("gssencmode=require", "gssencmode='require': the driver supports disable, prefer"),
        ("require_auth=scram-sha-256", "require_auth, which the driver does not support"),
        ("sslmode", "no '='"),
        ("sslmode=sometimes", "sslmode"),
        ("keepalive=1", 'unrecognized configuration parameter "keepalive"'),
        ("channel_binding=require", "channel_binding=require is enforced as sslmode=verify-full"),
    ],
)
async def test_a_bad_parameter_is_named(postgres, query, expected_error):
    with pytest.raises(StoreError, match=expected_error):
        await query_row(f"{postgres.get_url('postgres')}?{query}", "SELECT 1")


@pytest.mark.parametrize(
    "query",
    [
        "connect_timeout=10&keepalives=0&sslcompression=0&sslsni=1&client_encoding=UTF8",
        "channel_binding=prefer&gssencmode=prefer&sslmode=prefer&load_balance_hosts=random",
        "channel_binding=disable&gssencmode=disable&target_session_attrs=prefer-standby",
        "target_session_attrs=read-write",
    ],
)
@pytest.mark.parametrize("mode", ["read", "durable"])
async def test_libpq_parameters_are_accepted(postgres, query, mode):
    assert await query_row(f"{postgres.get_url('postgres')}?{query}", "SELECT 1", mode) == (1,)


async def test_server_options_and_keepalives_take_effect(postgres):
    query = "options=-c%20work_mem%3D7MB&fallback_application_name=x&keepalives_count=4"
    url = parse_postgres_url(f"{postgres.get_url('postgres')}?{query}")

    connection = await connect_postgres(url, cancel_on_timeout=True)
    try:
        settings = [
            await connection.fetchval(f"SHOW {n}") for n in ("work_mem", "application_name")
        ]
        get_option = connection._transport.get_extra_info("socket").getsockopt

        assert settings == ["7MB", "x"]
        assert get_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert get_option(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 4
    finally:
        await connection.close()


async def test_closed_silent_and_replica_hosts_are_skipped(postgres):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        closing(PostgresServer(postgres)) as replica,
    ):
        ports = (find_free_port(), silent.getsockname()[1], replica.port, postgres.port)
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports)

        url = f"postgresql://clew@{hosts}/postgres?connect_timeout=2"
        assert await query_row(url, "SELECT inet_server_port()") == (postgres.port,)


async def test_pgbouncer_serves_with_timeouts_and_failover(postgres, tmp_path):
    settings = ("lock_timeout", "idle_in_transaction_session_timeout", "synchronous_commit")
    show_settings = "SELECT " + ", ".join(f"current_setting('{name}')" for name in settings)
    with run_pgbouncer(postgres) as port:
        url = postgres.create_database().replace(f":{postgres.port}/", f":{port}/")
        async with start_in_process_service(tmp_path / "leader", url) as leader:
            assert await leader.submit_application("pooled") == 200
            writer = leader.engine.storage.log.writer
            assert tuple((await writer.fetch_rows(show_settings))[0]) == ("10s", "5s", "on")
            assert await query_row(url, show_settings, "cache") == ("10s", "5s", "off")
            assert await query_row(url, "SHOW transaction_read_only") == ("on",)
            async with start_in_process_service(tmp_path / "standby", url, wait=False) as standby:
                await wait_until(lambda: standby.is_standby)

        async with start_in_process_service(tmp_path / "standby", url) as successor:
            _, page = await successor.send_request("GET", "/v1/events?application=pooled")
            assert page["items"][0]["type"] == "application.submitted"
