"""`clew resume`, `clew token reset-admin` and a pause in `clew status`."""

import os
import pty
import subprocess

from tests.support.service import CLEW, TIMEOUT, make_isolated_environment


def answer_resume_prompt(service, answer):
    """Run `clew resume` with a terminal as its standard input, and return its exit status."""
    variables = make_isolated_environment(
        service.directory, CLEW_URL=service.url, CLEW_TOKEN=service.token
    )
    controller, terminal = pty.openpty()
    try:
        os.write(controller, answer)
        command = [*CLEW, "resume"]
        return subprocess.run(command, env=variables, stdin=terminal, timeout=TIMEOUT).returncode
    finally:
        os.close(controller)
        os.close(terminal)


def test_resume_lists_what_it_releases_and_needs_confirmation(invoke, shared_service):
    client = shared_service.create_client()
    client.submit({"id": "waiting-job", "requests": [{"resources": {"cpu": 1}}]})
    token = client.create_token("alice")
    assert invoke("resume").stdout == "The service is not paused.\n"
    backup = shared_service.create_backup()
    shared_service.restart_on(backup)
    assert "nothing starts until `clew resume`" in invoke("status").stdout

    result = invoke("resume", stdin="y\n", status=1)

    assert "use --yes" in result.stderr
    for expected in ("waiting-job", "clew cancel", token.id, "clew token revoke"):
        assert expected in result.stdout
    assert invoke("resume", "--json", status=1).json["applications"][0]["id"] == "waiting-job"
    assert (answer_resume_prompt(shared_service, b"\n"), client.cluster().paused) == (1, True)
    assert (answer_resume_prompt(shared_service, b"y\n"), client.cluster().paused) == (0, False)
    assert "paused" not in invoke("status").stdout

    shared_service.restart_on(shared_service.create_backup())
    assert "Resumed. 1 waiting application" in invoke("resume", "--yes").stdout
    assert not client.cluster().paused


def test_reset_admin_needs_a_stopped_service_and_an_existing_log(invoke, shared_service, tmp_path):
    arguments = ("token", "reset-admin", "--json", "--data")
    assert "no log" in invoke(*arguments, tmp_path / "typo", status=1).stderr
    assert not (tmp_path / "typo").exists()
    assert "already using" in invoke(*arguments, shared_service.data, status=1).stderr
    shared_service.kill()

    with open(invoke(*arguments, shared_service.data).json["token_file"]) as token_file:
        token = token_file.read().strip()

    assert token != shared_service.token
    assert shared_service.start().create_client(token).whoami().role == "admin"
