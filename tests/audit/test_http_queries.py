"""Audit queries through a live service, the offline client and a read-only service."""

import json
import re

import pytest

from clew.service.api.app import ROUTES
from clew.service.audit.offline import OfflineClient
from clew.service.wire.errors import ForbiddenError
from tests.audit.audit_fixtures import AuditLogBuilder, build_request
from tests.support.service import run_clew, wait_until

SECRETS = ("s3cret-argument", "s3cret-folder", "s3cret-output")


@pytest.fixture(scope="module")
def service(shared_service):
    admin = shared_service.create_client()
    admin.register_node({"id": "n1", "capacity": {"cpu": 2, "gpu": 1}})
    shared_service.alice = shared_service.create_token("alice")
    alice = shared_service.create_client(shared_service.alice)
    launch = {
        "command": ["echo", SECRETS[0]],
        "cwd": f"/{SECRETS[1]}",
        "env": {"K": "s3cret-value"},
    }
    requests = [build_request(1, id="run", **launch), build_request(1, id="ended", **launch)]
    alice.submit({"id": "private", "name": "\x1b[2J", "requests": requests})
    alice.release("ended", message=SECRETS[2])
    alice.submit(
        {
            "id": "plain",
            "requests": [build_request(2, 1, id="holder"), build_request(2, id="waiter")],
        }
    )
    wait_until(lambda: alice.container("waiter").state == "reserved")
    return shared_service


def test_no_route_exposes_another_users_command_environment_or_output(service):
    routes = [
        *("state", "state?at=1h", "state/diff", "events", "events?application=private"),
        *(f"containers/{id}/explain?detail=true" for id in ("run", "ended")),
        *("applications/private/explain", "explain?user=alice", "history/containers"),
        *(f"export/{k}?format={f}" for k in ("events", "containers") for f in ("csv", "jsonl")),
    ]

    def read_all_routes(token):
        replies = [service.send_request("GET", f"/v1/{route}", token=token) for route in routes]
        assert {reply.status for reply in replies} == {200}
        return b"".join(reply.body for reply in replies).decode()

    assert "s3cret" not in read_all_routes(service.create_token("bob"))
    assert "s3cret" not in read_all_routes(service.create_token("alice", role="auditor"))
    owner_output = read_all_routes(service.alice)
    assert all(secret in owner_output for secret in SECRETS)
    assert "s3cret-value" not in owner_output


def test_query_reflects_every_acknowledged_write(service):
    client = service.create_client()
    for number in range(10):
        id = f"fresh-{number}"
        client.submit({"id": id, "requests": [build_request(64)]})
        assert client.explain(id).reason.code == "too_large"
        client.cancel(id)
        assert [item.id for item in client.finished_applications(limit=1)] == [id]


def test_running_work_is_billed_up_to_now(service):
    client = service.create_client()
    first, second = (client.usage(application="plain").total.resource_seconds for _ in range(2))
    assert 0 < first["gpu"] < second["gpu"]


def test_repeated_usage_query_counts_each_attempt_once(service):
    client = service.create_client()
    client.register_node({"id": "n2", "capacity": {"seat": 1}})
    for number in range(1, 4):
        spec = {"user": "sam", "requests": [{"resources": {"seat": 1}}]}
        (id,) = client.submit(spec).containers
        wait_until(lambda id=id: client.container(id).state == "allocated")
        assert client.usage(user="sam").total.attempts == number
        client.release(id)
    with OfflineClient(service.data) as offline_client:
        assert client.usage(user="sam").total == offline_client.usage(user="sam").total


def test_offline_client_matches_the_service(service):
    live = service.create_client()
    with OfflineClient(service.data) as offline_client:
        position = live.state().position
        for query in (
            lambda client: client.state(position),
            lambda client: client.explain("waiter", position, detail=True),
            lambda client: client.usage("user", until=position),
            lambda client: "".join(client.export("containers", "csv")),
        ):
            assert query(offline_client) == query(live)
        assert offline_client.explain("waiter").reason == live.explain("waiter").reason


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("explain waiter", "waiter has waited"),
        ("explain private", r"(\x1b[2J)"),
        ("explain --queue default", "Usage of cpu during the wait"),
        ("state --node n1", "holder"),
        ("state --diff 3 --parts nodes", "added"),
        ("usage --by user,queue --period month", "root.default"),
        ("history containers --state cancelled --csv", '"ended"'),
        ("history config", "added queue root.default"),
        ("history gpu n1 0", "holder"),
    ],
)
def test_commands(service, command, expected):
    result = service.run_cli(*command.split())
    assert (result.returncode, result.stderr) == (0, "")
    assert expected in result.stdout


def test_offline_command_output_matches_http(service, tmp_path):
    result = run_clew("state", "--at", 9, "--json", "--data", service.data, home=tmp_path)
    assert json.loads(result.stdout) == service.send_request("GET", "/v1/state?at=9").json


def test_a_restart_does_not_change_the_state(service):
    before = service.send_request("GET", "/v1/state").json
    after = service.kill_and_restart().send_request("GET", "/v1/state").json
    assert after.pop("position") > before.pop("position")
    assert after == before


def test_log_without_tokens_is_served_read_only_and_not_modified(start_service, tmp_path):
    builder = AuditLogBuilder()
    builder.register_node("n1", cpu=1)
    builder.submit_application(
        "job",
        build_request(1, id="first"),
        build_request(1, id="second"),
        build_request(1, id="third"),
    )
    builder.advance_time(60)
    builder.release_containers("first")
    data = builder.save_log(tmp_path / "simulated")
    log = (data / "log.db").read_bytes()

    replica = start_service("--read-only", data=data, CLEW_ADMIN_TOKEN=None)
    token = (data / "read-only.token").read_text().strip()
    client = replica.create_client(token)

    assert client.container("first").state == "released"
    assert client.container("third").waiting.code == client.explain("third").reason.code
    assert client.usage().total.resource_seconds == {"cpu": 60}
    for route in ROUTES:
        target = re.sub(r"{\w+}", "0", route.path)
        body = None if route.method == "GET" else {}
        if "stream" not in target:
            reply = replica.send_request(route.method, target, body, token=token)
            assert reply.status < 500, (route.method, target, reply.body)
    for write in (lambda: client.cancel("job"), lambda: client.drain_node("n1")):
        with pytest.raises(ForbiddenError, match="read only"):
            write()
    assert replica.stop() == 0
    assert (data / "log.db").read_bytes() == log


def test_a_backup_that_is_served_read_only_accepts_only_its_own_token(service, start_service):
    stored_token = service.create_token("ann")

    replica = start_service("--read-only", data=service.create_backup())

    assert replica.send_request("GET", "/v1/usage", token=stored_token).status == 401
    assert replica.send_request("GET", "/v1/usage").status == 200


def test_a_read_only_service_follows_a_live_one(service, start_service):
    replica = start_service("--read-only", data=service.data)
    service.create_client().submit({"id": "later", "requests": [build_request(1)]})
    assert replica.create_client().explain("later").state == "pending"
    wait_until(
        lambda: "later" in [item.id for item in replica.create_client(service.alice).applications()]
    )
