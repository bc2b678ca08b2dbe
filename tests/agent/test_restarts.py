"""Real jobs across SIGKILL of the service, the agent and the supervisor."""

import shutil
import signal

import pytest

from tests.support.agent import (
    get_supervisor_pid,
    is_alive,
    make_shell_request,
    make_wait_script,
    read_output,
    run_to_completion,
    stop_supervisor,
    submit_requests,
    wait_for_state,
)
from tests.support.service import TIMEOUT, run_clew, wait_until

RESOURCE_FLAGS = ("--resources", "cpu=8")


def read_lines(path):
    return path.read_text().split() if path.exists() else []


@pytest.mark.parametrize("local", [False, True], ids=["agent", "local node"])
def test_200_jobs_run_exactly_once_and_report_exit_codes_across_crashes(
    start_service, start_agent, tmp_path, local
):
    service = start_service("--local-node", *RESOURCE_FLAGS) if local else start_service()
    agent = None if local else start_agent(service, "n1", *RESOURCE_FLAGS)
    crash_sets = [[service]] * 2 if local else [[service], [agent], [service, agent]]
    client, start_log, end_log = service.create_client(), tmp_path / "began", tmp_path / "ended"
    # Each batch of 50 after the first waits for a barrier file, which is created while the target
    # processes are down.
    wait_script = make_wait_script(f"{tmp_path}/barrier$((CLEW_INDEX / 50))")
    script = (
        f"echo $CLEW_INDEX >> {start_log}; {wait_script}; "
        f"echo job $CLEW_INDEX; echo >> {end_log} .; exit $((CLEW_INDEX % 7))"
    )
    (tmp_path / "barrier0").touch()
    try:
        submission = submit_requests(client, make_shell_request(script, count=200))
        for barrier, targets in enumerate(crash_sets, 1):
            wait_until(lambda barrier=barrier: len(read_lines(start_log)) > 50 * barrier)
            for target in targets:
                target.kill()
            (tmp_path / f"barrier{barrier}").touch()
            wait_until(lambda barrier=barrier: len(read_lines(end_log)) > 50 * barrier)
            for target in targets:
                target.start()
        (tmp_path / "barrier3").touch()
        assert client.wait(submission.id, TIMEOUT).state == "failed"

        assert sorted(map(int, read_lines(start_log))) == list(range(200))
        released = client.events(application=submission.id, type="container.released")
        codes = {event["container"]: event["exit_code"] for event in released}
        assert codes == {id: index % 7 for index, id in enumerate(submission.containers)}
        excerpts = client.read_output(dict.fromkeys(submission.containers, 0))
        assert [e.pieces[0].data for e in excerpts] == [b"job %d\n" % n for n in range(200)]
    finally:
        stop_supervisor(service.data / "node")


def test_node_that_reconnects_after_a_heartbeat_timeout_stops_its_orphan_first(
    service, start_agent, tmp_path
):
    agent = start_agent(service, "n1", "--resources", "gpu=1", "--heartbeat-timeout", "2s")
    client, exit_file = service.create_client(), tmp_path / "go"
    script = (
        "[ $CLEW_ATTEMPT = 2 ] && exit; trap 'echo signalled' TERM; echo up; "
        + make_wait_script(exit_file)
    )
    submission = submit_requests(
        client, make_shell_request(script, resources={"gpu": 1}, retries=1)
    )
    (first,) = submission.containers
    wait_until(lambda: read_output(client, first))
    agent.kill()
    wait_for_state(client, first, "lost")
    assert service.send_request("GET", f"/v1/containers/{first}/logs").status == 503

    agent.arguments[-1] = "5m"
    agent.start()
    wait_until(lambda: "signalled" in read_output(client, first))
    assert client.node("n1").occupied == {"gpu": 1}
    assert [(c.state in ("pending", "reserved"), c.attempt) for c in client.containers()] == [
        (True, 2)
    ]
    exit_file.touch()
    assert client.wait(submission.id, TIMEOUT).state == "succeeded"
    assert not client.node("n1").foreign


def test_jobs_are_not_placed_on_disconnected_nodes(service, start_agent, tmp_path):
    """One agent is killed while the service is down, and one while it is running."""
    early, late, _ = (
        start_agent(service, id, *RESOURCE_FLAGS) for id in ("early", "late", "connected")
    )
    client, run_log = service.create_client(), tmp_path / "ran"
    service.kill()
    early.kill()
    service.start()
    last = run_to_completion(client, make_shell_request("true", node="late"))
    late.kill()
    wait_until(lambda: service.send_request("GET", f"/v1/containers/{last.id}/logs").status == 503)

    submission = submit_requests(
        client, make_shell_request(f"echo $CLEW_NODE >> {run_log}", count=24)
    )

    assert client.wait(submission.id, TIMEOUT).state == "succeeded"
    assert read_lines(run_log) == ["connected"] * 24
    assert [len(client.node(id).taints) for id in ("early", "late", "connected")] == [1, 1, 0]
    late.start()
    assert run_to_completion(client, make_shell_request("true", node="late")).exit_code == 0


def test_new_log_adopts_running_containers_and_records_their_exit_codes(
    service, start_agent, tmp_path
):
    start_agent(service, "n1", *RESOURCE_FLAGS)
    client, exit_file = service.create_client(), tmp_path / "go"
    submission = submit_requests(
        client, make_shell_request(f"{make_wait_script(exit_file)}; echo done; exit 3", master=True)
    )
    (id,) = submission.containers
    before = wait_for_state(client, id, "running")
    service.kill()
    shutil.rmtree(service.data)
    service.start()

    (adopted,) = wait_until(lambda: list(client.containers()))
    assert (adopted.id, adopted.state, adopted.master) == (id, "running", True)
    assert (adopted.application, adopted.user) == (submission.id, before.user)
    assert client.application(submission.id).force
    exit_file.touch()
    assert wait_for_state(client, id, "released").exit_code == 3
    assert read_output(client, id) == "done\n"


def test_supervisor_exit_loses_its_jobs_and_consumes_retries(service, start_agent, tmp_path):
    agent, client = start_agent(service, "n1", *RESOURCE_FLAGS), service.create_client()
    submission = submit_requests(
        client,
        make_shell_request("[ $CLEW_ATTEMPT = 3 ] || { echo $$; exec sleep 300; }", retries=2),
    )
    for signal_number in (signal.SIGKILL, signal.SIGTERM):
        (running,) = wait_until(lambda: list(client.containers(state="running")))
        pid = wait_until(lambda id=running.id: read_output(client, id))
        stop_supervisor(agent.data, signal_number)
        wait_for_state(client, running.id, "lost")
        assert not is_alive(pid)
    assert client.wait(submission.id, TIMEOUT).state == "succeeded"

    # With no agent and no jobs, the supervisor exits.
    agent.kill()
    wait_until(lambda: get_supervisor_pid(agent.data) is None)


def test_agent_is_rejected_for_another_node_id_and_disconnected_on_token_revocation(
    service, start_agent
):
    client = service.create_client()
    issued = client.create_token(role="node", node="n1")
    agent = start_agent(service, "n1", *RESOURCE_FLAGS, token=issued.token)
    assert run_to_completion(client, make_shell_request("true")).node == "n1"

    def get_startup_error(*arguments, token=issued.token):
        connection_flags = ("--url", service.url, "--token", token)
        result = run_clew("agent", *connection_flags, *arguments, home=agent.directory)
        assert result.returncode == 1
        return result.stderr

    assert "this token serves node n1 alone" in get_startup_error("--id", "n2")
    assert "node n1 has another agent" in get_startup_error()
    assert "another agent is already using" in get_startup_error("--data", agent.data)
    client.revoke_token(issued.id)
    wait_until(lambda: "revoked" in agent.stderr)
