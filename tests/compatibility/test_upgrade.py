"""The current code carries on from the data and the processes that release 1.0.0 left."""

import subprocess
from contextlib import closing

import asyncpg
import pytest

from clew.service.client import NotFoundError
from tests.compatibility.observations import WRITES, send_write, send_writes
from tests.compatibility.test_golden import assert_contains
from tests.support.agent import (
    AgentProcess,
    get_supervisor_pid,
    make_shell_request,
    make_wait_script,
    read_output,
    run_to_completion,
    wait_for_state,
)
from tests.support.service import CLEW, TIMEOUT, ServiceProcess, make_isolated_environment

QUEUE = "root.b"


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    return (
        request.getfixturevalue("postgres").create_database()
        if request.param == "postgres"
        else None
    )


@pytest.fixture
def service(tmp_path, database_url):
    """A service that has not been started."""
    arguments = ["--database", database_url] if database_url else []
    with closing(ServiceProcess(tmp_path, *arguments)) as service:
        yield service


def run_command(command, *arguments, home, **variables):
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=make_isolated_environment(home, **variables),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )


def read_events(service):
    return service.send_request("GET", "/v1/events?limit=1000").json["items"]


def count_events(service, event_type, container):
    return sum(
        (event["type"], event.get("container")) == (event_type, container)
        for event in read_events(service)
    )


def assert_retries_change_nothing(service, replies):
    """Retry each write by its Idempotency-Key, and each submission by its id too."""
    event_count = len(read_events(service))
    for name, (method, target, body) in WRITES.items():
        reply = send_write(service, name)
        # Other replies describe the object as it is now.
        if target.endswith(("/applications", "/requests")):
            assert {**reply, "position": 0} == {**replies[name], "position": 0}
        if target == "/v1/applications":
            assert (
                service.send_request(method, target, body).json["containers"] == reply["containers"]
            )
    assert [event for event in read_events(service)[event_count:] if is_write(event)] == []


def is_write(event):
    return event["cause"]["kind"] == "user"


@pytest.mark.parametrize("order", [("service", "agent"), ("agent", "service")], ids="-then-".join)
def test_upgrade_keeps_data_receipts_and_running_jobs(service, release_command, order, tmp_path):
    service.command = release_command
    client = service.start().create_client()
    replies = send_writes(service)
    user_token = service.create_token("ann")
    with closing(AgentProcess(service, "worker", "--resources", "cpu=4")) as agent:
        agent.command = release_command
        agent.start()
        client.cancel("gang")
        client.cancel("open")
        run_to_completion(client, make_shell_request("echo finished", id="finished"), queue=QUEUE)
        script = f"echo before; {make_wait_script(tmp_path / 'exit')}; echo after; exit 3"
        client.submit({"queue": QUEUE, "requests": [make_shell_request(script, id="running")]})
        client.submit(
            {"queue": QUEUE, "requests": [make_shell_request("sleep 600", id="cancelled")]}
        )
        wait_for_state(client, "running", "running")
        wait_for_state(client, "cancelled", "running")
        supervisor_pid = get_supervisor_pid(agent.data)
        old_events = read_events(service)
        old_container = service.send_request("GET", "/v1/containers/finished").json
        del old_container["position"]

        for name in order:
            process = {"service": service, "agent": agent}[name]
            process.kill()
            process.command = CLEW
            process.start()
            container = run_to_completion(
                client, make_shell_request(f"echo {name} upgraded"), queue=QUEUE
            )
            assert (container.exit_code, read_output(client, container.id)) == (
                0,
                f"{name} upgraded\n",
            )
            assert client.container("running").state == "running"

        assert get_supervisor_pid(agent.data) == supervisor_pid
        assert_contains(read_events(service)[: len(old_events)], old_events)
        assert_contains(service.send_request("GET", "/v1/containers/finished").json, old_container)
        assert_retries_change_nothing(service, replies)
        client.cancel_container("cancelled")
        assert wait_for_state(client, "cancelled", "released").reason == "cancelled"
        (tmp_path / "exit").touch()
        assert wait_for_state(client, "running", "released").exit_code == 3
        assert read_output(client, "running") == "before\nafter\n"
        assert read_output(client, "finished") == "finished\n"
        assert count_events(service, "container.started", "running") == 1

    assert service.create_client(user_token).usage().items
    variables = {"CLEW_URL": service.url, "CLEW_TOKEN": user_token}
    listing = run_command(release_command, "nodes", "--json", home=tmp_path, **variables)
    assert '"worker"' in listing.stdout, listing.stderr
    verification = service.run_cli("verify", "--data", service.data, *service.arguments)
    assert verification.returncode == 0, verification.stdout + verification.stderr


def test_current_client_works_with_the_released_service(tmp_path, release_command):
    service = ServiceProcess(tmp_path)
    service.command = release_command
    with service:
        client = service.create_client()
        client.register_node({"id": "n", "capacity": {"cpu": 1}})
        submission = client.submit({"requests": [{"resources": {"cpu": 1}}]})
        assert wait_for_state(client, submission.containers[0], "allocated").node == "n"
        assert client.explain(submission.id).id == submission.id
        assert [node.id for node in client.nodes()] == ["n"]
        assert not client.cluster().paused
        with pytest.raises(NotFoundError) as raised:
            client.explain("absent")
        assert raised.value.code == "not_found"


async def read_store(service, database_url):
    """Return the contents of each table in PostgreSQL, or of each file for SQLite."""
    if not database_url:
        files = [*service.data.glob("*.db"), service.data / "head.mark"]
        return {path.name: path.read_bytes() for path in files}
    connection = await asyncpg.connect(database_url)
    try:
        tables = await connection.fetch("SELECT relid::regclass::text FROM pg_stat_user_tables")
        return {
            table: await connection.fetch(f"SELECT t::text FROM {table} t ORDER BY 1")
            for (table,) in tables
        }
    finally:
        await connection.close()


@pytest.mark.parametrize("is_upgraded", [False, True], ids=["created", "upgraded"])
async def test_release_refuses_a_newer_store_and_leaves_it_untouched(
    service, database_url, release_command, is_upgraded, tmp_path
):
    for command in [release_command, CLEW] if is_upgraded else [CLEW]:
        service.command = command
        service.start().stop()
    contents = await read_store(service, database_url)

    arguments = ["--data", service.data, "--listen", "127.0.0.1:0", *service.arguments]
    result = run_command(release_command, "serve", *arguments, home=tmp_path)

    assert result.returncode != 0
    assert "written by a newer Clew" in result.stderr
    assert await read_store(service, database_url) == contents
    assert service.start().send_request("GET", "/v1/cluster").json["paused"] is False
