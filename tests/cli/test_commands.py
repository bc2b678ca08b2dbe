"""The client commands, run as subprocesses against a real service."""

import json
import os
import pty
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.service import CLEW, TIMEOUT, make_isolated_environment, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
CONTROL_SEQUENCES = "\x1b]0;title\x07\x9b2J\u202e[bold red]x[/nothing] :smile:"


@pytest.fixture(scope="module")
def clew(shared_service):
    def run_command(*arguments, status=0, **options):
        result = shared_service.run_cli(*arguments, **options)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        if status:
            return result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run_command


def start_clew(service, *arguments, **streams):
    environment = make_isolated_environment(
        service.directory, CLEW_URL=service.url, CLEW_TOKEN=service.token
    )
    return subprocess.Popen([*CLEW, *arguments], env=environment, **streams)


def test_example_application_lifecycle(clew, shared_service):
    example = EXAMPLES / "application.yaml"
    assert "would wait" in clew("submit", example, "--dry-run")
    clew("node", "add", "node-1", "node-2", "--resources", "cpu=16,memory=64Gi,gpu=2")

    submitted = clew("submit", example, "--json")
    wait_until(lambda: not shared_service.create_client().cluster().pending)

    assert "cpu=17/32 memory=66Gi/128Gi gpu=4/4" in clew("status")
    assert "gpu=2/2" in clew("nodes")
    assert "train-resnet" in clew("apps")
    listing = clew("containers", "--app", submitted["id"], "--json")["items"]
    assert [container["id"] for container in listing] == submitted["containers"]
    clew("node", "device", "node-1", "0", "--unhealthy")
    assert "holds unhealthy GPU 0" in clew("containers", "--node", "node-1")
    assert "released (cancelled)" in clew("cancel", submitted["containers"][-1])
    clew("container", "release", submitted["containers"][0])
    assert clew("apps", submitted["id"], "--json")["ended_at"]


def test_node_add_foreign_drain_and_remove(clew):
    clew("node", "add", "spare", "--resources", "cpu=2", "--label", "rack=a,b")
    assert "cpu=1" in clew("node", "foreign", "spare", "daemon", "--resources", "cpu=1")
    drained = clew("node", "drain", "spare", "--json")
    assert (drained["state"], drained["labels"]) == ("draining", {"rack": "a,b"})
    assert "active" in clew("node", "undrain", "spare")
    clew("node", "remove", "spare")
    assert "is empty" in clew("nodes", "", status=2)
    assert clew("nodes", "spare", status=1) == "clew: there is no node spare\n"


def test_config_check_dry_run_apply_and_show(clew):
    old = clew("config", "show")
    new = old + "          - name: extra\n"
    assert clew("config", "check", "-", "--json", input=new)["queues"] == 3
    assert "line 11" in clew("config", "apply", "-", input=old + "   - oops: [\n", status=1)
    assert "added       root.extra" in clew("config", "apply", "-", "--dry-run", input=new)
    assert "root.extra" not in clew("queues")

    assert clew("config", "apply", "-", "--json", input=new)["applied"]
    clew("submit", "-", input='[{"id": "mover", "keep_open": true}]')
    assert clew("move", "mover", "extra") == "Application mover is in root.extra.\n"


def test_config_import_prints_yaml_and_lists_unmapped_keys(shared_service, clew):
    settings = {"root.queues": "a", "root.a.capacity": "100", "node-locality-delay": "40"}
    properties = "".join(
        f"<property><name>yarn.scheduler.capacity.{key}</name><value>{value}</value></property>"
        for key, value in settings.items()
    )
    xml = f"<configuration>{properties}</configuration>"

    result = shared_service.run_cli("config", "import", "-", input=xml)

    assert "node-locality-delay" in result.stderr
    assert "is valid" in clew("config", "check", "-", input=result.stdout)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "requests:\n  - resources: {cpu: 1}\n    cuont: 2\n",
            "line 3: requests[0].cuont: unknown",
        ),
        (
            '{"requests": [{"resources": {"cpu": -1}}]}',
            "requests[0].resources.cpu: '-1' is negative",
        ),
        ("# nothing\n", "is empty"),
    ],
)
def test_invalid_application_file_error_names_the_line_or_field(clew, tmp_path, content, expected):
    (path := tmp_path / "job.yaml").write_text(content)

    error = clew("submit", path, status=1)

    assert error.startswith(f"clew: {path}")
    assert expected in error


def test_token_create_login_and_revoke(clew, shared_service):
    unset = {"CLEW_URL": shared_service.url, "CLEW_TOKEN": None}
    secret = clew("token", "create", "alice", "--group", "lab,ops", "--expires", "90d")
    assert "needs a token" in clew("whoami", status=1, **unset)

    clew("login", shared_service.url, input=secret, **unset)
    assert clew("whoami", "--json", CLEW_URL=None, CLEW_TOKEN=None)["groups"] == ["lab", "ops"]
    assert clew("--token", shared_service.token, "whoami", "--json", **unset)["role"] == "admin"

    [id] = [t["id"] for t in clew("token", "list", "--json")["items"] if t["user"] == "alice"]
    clew("token", "revoke", id)
    assert "revoked" in clew("whoami", status=1, **unset)


def test_usage_error_exits_with_status_2(clew):
    assert "'status'" in clew("statsu", status=2)
    assert "--csv and --json" in clew("usage", "--csv", "--json", status=2)
    assert "NAME=VALUE" in clew("node", "add", "n", "--resources", "cpu", status=2)
    assert "streams" in clew("serve", "--listen", "127.0.0.1:0", "--limit", "stream=5", status=2)


def test_paginated_list_is_printed_completely_or_until_broken_pipe(clew, shared_service):
    client = shared_service.create_client()
    submission = client.submit({"requests": [{"resources": {"cpu": 99}, "count": 3000}]})
    command = ("containers", "--app", submission.id)

    listing = clew(*command, "--json")
    assert [container["id"] for container in listing["items"]] == submission.containers
    assert listing["position"] >= client.position
    assert [line.split()[0] for line in clew(*command).splitlines()[1:]] == submission.containers
    with start_clew(
        shared_service, *command, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(TIMEOUT)) == (b"", 141)
    client.cancel(submission.id)


def test_sigint_exits_with_status_130_and_no_message(shared_service):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_clew(shared_service, "events", "-f", "--limit", "9" * 30, **streams) as tail:
        assert tail.stdout.readline()
        tail.send_signal(signal.SIGINT)

        assert (tail.communicate(timeout=TIMEOUT)[1], tail.returncode) == (b"", 130)


def test_document_is_printed_after_the_preceding_table(clew):
    text = clew("state", "--parts", "queues,config")

    assert text.index("At position") < text.index("QUEUE") < text.index("partitions:")


def test_control_sequences_in_user_text_are_escaped(shared_service):
    shared_service.create_client().submit(
        {"id": "odd", "name": CONTROL_SEQUENCES, "keep_open": True}
    )
    for arguments in ("apps", "apps odd", "apps --json", "events --app odd"):
        controller, terminal = pty.openpty()
        with start_clew(shared_service, *arguments.split(), stdin=terminal, stdout=terminal):
            os.close(terminal)
            output = b""
            with suppress(OSError):
                while chunk := os.read(controller, 2**16):
                    output += chunk
        os.close(controller)
        text = output.decode()

        assert "[bold" in text
        assert not any(sequence in text for sequence in ("\x1b]", "\x07", "\x9b", "\u202e", "😄"))


def test_events_are_followed_across_a_restart_and_read_offline(service):
    def parse_event_types(lines):
        return [json.loads(line)["type"] for line in lines]

    filters = ("--json", "--type", "node.*,service.started")
    expected = ["service.started", "service.started", "node.registered"]
    with start_clew(service, "events", "-f", "--limit=3", *filters, stdout=subprocess.PIPE) as tail:
        try:
            first = tail.stdout.readline()
            service.kill_and_restart().create_client().register_node(
                {"id": "n", "capacity": {"cpu": 1}}
            )
            assert tail.wait(TIMEOUT) == 0
        finally:
            tail.kill()
        assert parse_event_types([first, *tail.stdout]) == expected

    online = service.run_cli("events", *filters).stdout
    service.kill()
    offline = service.run_cli(
        "events", "--data", service.data, *filters, CLEW_URL="invalid and unused"
    )
    assert offline.stdout == online
    assert parse_event_types(online.splitlines()) == expected


@pytest.mark.parametrize("arguments", ["status", "containers --limit=5", "--help"])
def test_client_commands_do_not_import_slow_libraries(shared_service, arguments):
    result = shared_service.run_cli(*arguments.split(), PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    assert (result.returncode, "click" in imported) == (0, True)
    assert not imported & {"sqlalchemy", "alembic", "aiohttp", "rich", "pydantic"}
