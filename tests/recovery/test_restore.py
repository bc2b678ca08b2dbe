"""Real jobs across a backup and a restore."""

import json
import shutil

from tests.support.agent import (
    make_shell_request,
    make_wait_script,
    run_to_completion,
    submit_requests,
    wait_for_state,
)
from tests.support.service import TIMEOUT, run_clew, wait_until


def create_counted_job(directory, name, script="true", **fields):
    """Return a job that appends `name` to `directory/runs` each time that it starts."""
    return make_shell_request(f"echo {name} >> {directory}/runs; {script}", **fields)


def read_runs(directory):
    return (directory / "runs").read_text().split()


def restore_backup(service, backup, store_options):
    """Stop the service, and start it again on a restored copy, with no `CLEW_ADMIN_TOKEN`."""
    service.kill()
    restored = run_clew("restore", backup, *store_options[-2:], home=service.directory)
    assert restored.returncode == 0, restored.stderr
    service.arguments, service.variables["CLEW_ADMIN_TOKEN"] = store_options, None
    service.start()
    service.token = (store_options[1] / "admin.token").read_text().strip()


def test_restore_reruns_no_job_and_suspends_tokens_until_resume(
    start_service, start_agent, stores, tmp_path
):
    service = start_service(*stores.create_options(), data=None)
    client = service.create_client()
    start_agent(
        service, "n1", "--resources", "cpu=1", token=service.create_token(role="node", node="n1")
    )
    revoked = client.create_token("mallory")
    exit_files = {name: tmp_path / f"{name}.exit" for name in ("first", "third")}
    containers = {}
    for name in ("first", "second", "cancelled", "third", "waiting"):
        script = make_wait_script(exit_files[name]) if name in exit_files else "exit 3"
        [containers[name]] = submit_requests(
            client, create_counted_job(tmp_path, name, script), id=name
        ).containers
    wait_for_state(client, containers["first"], "running")
    assert service.run_cli("backup", tmp_path / "backup").returncode == 0
    client.cancel("cancelled")
    client.revoke_token(revoked.id)
    exit_files["first"].touch()
    wait_for_state(client, containers["third"], "running")
    old_admin_token = service.token

    restore_backup(service, tmp_path / "backup", stores.create_options())

    assert "Paused" in service.startup_output
    for token in (revoked.token, old_admin_token):
        response = service.send_request("GET", "/v1/applications", token=token)
        assert (response.status, response.json["code"]) == (503, "paused")
    client = service.create_client()
    wait_for_state(client, containers["third"], "running")
    assert client.application("first").state == "succeeded"
    assert client.container(containers["second"]).exit_code == 3
    assert client.container(containers["cancelled"]).waiting.code == "restored"
    review = service.send_request("GET", "/v1/resume").json
    assert [application["id"] for application in review["applications"]] == ["cancelled", "waiting"]
    assert revoked.id in [token["id"] for token in review["tokens"]]
    assert review["unreported_nodes"] == []

    client.cancel("cancelled")
    client.revoke_token(revoked.id)
    assert service.run_cli("resume", "--yes").returncode == 0
    assert client.node("n1").allocated == {"cpu": 1}
    exit_files["third"].touch()
    assert client.wait("waiting", TIMEOUT).ended_at
    assert read_runs(tmp_path) == ["first", "second", "third", "waiting"]
    assert service.send_request("GET", "/v1/applications", token=revoked.token).status == 401
    assert service.send_request("GET", "/v1/applications", token=old_admin_token).status == 200
    assert service.run_cli("verify").returncode == 0


def test_agent_returns_from_a_paused_copy_to_the_original(
    start_service, start_agent, stores, tmp_path
):
    original = start_service(*stores.create_options(), data=None)
    copy = start_service(data=None)
    agent = start_agent(
        original, "n1", "--resources", "cpu=1", token=original.create_token(role="node", node="n1")
    )
    agent.kill()
    agent.variables["CLEW_URL"] = f"{original.url},{copy.url}"
    client, exit_file = original.create_client(), tmp_path / "exit"
    submit_requests(
        client, create_counted_job(tmp_path, "first", make_wait_script(exit_file)), id="first"
    )
    second = submit_requests(client, create_counted_job(tmp_path, "second"))
    assert original.run_cli("backup", tmp_path / "backup").returncode == 0
    restore_backup(copy, tmp_path / "backup", stores.create_options())
    agent.start()
    wait_until(lambda: (tmp_path / "runs").exists())

    original.kill()
    wait_until(lambda: not copy.send_request("GET", "/v1/resume").json["unreported_nodes"])
    exit_file.touch()
    assert copy.create_client().wait("first", TIMEOUT).state == "succeeded"
    original.start()

    assert client.wait(second.id, TIMEOUT).state == "succeeded"
    assert client.application("first").state == "succeeded"
    assert read_runs(tmp_path) == ["first", "second"]


def test_agent_ahead_of_a_rewound_log_pauses_the_service(start_service, start_agent, tmp_path):
    """The whole data directory is replaced, so only the agent can detect the missing commits."""
    service = start_service(CLEW_ADMIN_TOKEN=None)
    service.token = (service.data / "admin.token").read_text().strip()
    client = service.create_client()
    node_token = service.create_token(role="node", node="n1")
    submission = submit_requests(client, create_counted_job(tmp_path, "job"))
    service.stop()
    shutil.copytree(service.data, tmp_path / "earlier")
    service.start()
    start_agent(service, "n1", "--resources", "cpu=1", token=node_token)
    assert client.wait(submission.id, TIMEOUT).state == "succeeded"
    service.stop()
    shutil.rmtree(service.data)
    shutil.copytree(tmp_path / "earlier", service.data)

    service.start()

    wait_until(lambda: service.send_request("GET", "/healthz").json["paused"])
    token_file = service.data / "admin.token"
    wait_until(lambda: token_file.read_text().strip() != service.token)
    service.token = token_file.read_text().strip()
    wait_until(lambda: service.send_request("GET", "/v1/whoami").status == 200)
    assert service.create_client().wait(submission.id, TIMEOUT).state == "succeeded"
    assert service.send_request("POST", "/v1/resume").status == 200
    assert (
        run_to_completion(service.create_client(), create_counted_job(tmp_path, "later")).exit_code
        == 0
    )
    assert read_runs(tmp_path) == ["job", "later"]


def test_backup_served_in_place_is_paused_unless_resume_is_set(start_service, tmp_path):
    original = start_service()
    assert original.run_cli("backup", tmp_path / "backup").returncode == 0

    copy = start_service(
        "--data", tmp_path / "backup", data=None, CLEW_ADMIN_TOKEN="chosen-by-operator"
    )
    assert copy.send_request("GET", "/v1/cluster").status == 503
    assert copy.send_request("GET", "/v1/cluster", token="chosen-by-operator").json["paused"]

    copy.arguments += ["--resume", "--json"]
    assert json.loads(copy.kill_and_restart().startup_output)["paused"] is False
    assert copy.send_request("GET", "/v1/cluster").status == 200


def test_reset_admin_issues_a_token_only_for_a_stopped_service(start_service, stores):
    options = stores.create_options()
    service = start_service(*options, data=None)
    arguments = ("token", "reset-admin", *options)
    assert "already using" in run_clew(*arguments, home=service.directory).stderr
    service.kill()

    reset = run_clew(*arguments, home=service.directory)

    assert reset.returncode == 0, reset.stderr
    client = service.start().create_client((options[1] / "admin.token").read_text().strip())
    assert client.whoami().role == "admin"
    assert len(list(client.events(type="token.created"))) == 2
