"""A node that cannot start containers reports the problem, gets none, and recovers."""

import subprocess
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.agent import (
    AgentProcess,
    get_supervisor_pid,
    make_shell_request,
    make_wait_script,
    run_to_completion,
    stop_supervisor,
    submit_requests,
    suspend_process,
    wait_for_state,
)
from tests.support.service import TIMEOUT, wait_until

TMPFS_BYTES = 2**21


def test_work_moves_off_a_stalled_supervisor_and_runs_once(service, start_agent, tmp_path):
    stalled, _ = (start_agent(service, id, "--resources", "cpu=4") for id in ("stalled", "healthy"))
    client, run_log, exit_file = service.create_client(), tmp_path / "ran", tmp_path / "exit"
    (earlier,) = submit_requests(
        client, make_shell_request(make_wait_script(exit_file), node="stalled")
    ).containers
    wait_for_state(client, earlier, "running")

    with suspend_process(get_supervisor_pid(stalled.data)):
        submission = submit_requests(
            client, make_shell_request(f"echo $CLEW_NODE >> {run_log}", count=7, requeue=False)
        )
        assert client.wait(submission.id, TIMEOUT).state == "succeeded"
        assert "is not responding" in client.node("stalled").problem
        assert client.container(earlier).state == "running"
        exit_file.touch()
        time.sleep(2)
        resume_time = time.time()

    ended = wait_for_state(client, earlier, "released")
    assert ended.exit_code == 0
    assert datetime.fromisoformat(ended.ended_at).timestamp() < resume_time
    assert run_to_completion(client, make_shell_request("true", node="stalled")).exit_code == 0
    assert client.node("stalled").problem is None
    assert run_log.read_text().split() == ["healthy"] * 7


def test_agent_that_starts_during_a_stall_reports_it_and_keeps_running_work(
    service, start_agent, tmp_path
):
    agent, client = start_agent(service, "n1"), service.create_client()
    (id,) = submit_requests(
        client, make_shell_request(make_wait_script(tmp_path / "exit"))
    ).containers
    wait_for_state(client, id, "running")

    with suspend_process(get_supervisor_pid(agent.data)):
        agent.kill()
        agent.start()
        assert "is not responding" in client.node("n1").problem
        assert "takes no work" in agent.stderr

    (tmp_path / "exit").touch()
    assert wait_for_state(client, id, "released").exit_code == 0
    assert client.node("n1").problem is None


def test_stalled_agent_does_not_report_a_supervisor_stall(service, start_agent):
    agent = start_agent(service, "n1")
    with suspend_process(agent.pid):
        time.sleep(2.6)
    assert (
        run_to_completion(service.create_client(), make_shell_request("sleep 0.6")).exit_code == 0
    )
    assert "takes no work" not in agent.stderr


@pytest.fixture
def small_data_directory(service):
    """Start an agent with its data on a small tmpfs, and return a path to that directory."""
    agent = AgentProcess(service, "n1", "--resources", "cpu=2")
    agent.data.mkdir()
    script = f'mount -t tmpfs -o size={TMPFS_BYTES} tmpfs "$0" && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, agent.data]
    if subprocess.run([*wrapper, "true"], capture_output=True, check=False).returncode:
        pytest.skip("cannot mount a tmpfs in a private namespace")
    agent.command = [*wrapper, *agent.command]
    directory = Path(f"/proc/{agent.start().pid}/root{agent.data}")
    yield directory
    supervisor_pid = get_supervisor_pid(directory)
    agent.kill()
    stop_supervisor(f"/proc/{supervisor_pid}/root{agent.data}")


def test_full_disk_fails_the_job_that_lost_output_and_keeps_new_jobs_pending(
    service, small_data_directory, tmp_path
):
    client, filler = service.create_client(), small_data_directory / "filler"
    (id,) = submit_requests(
        client, make_shell_request(f"{make_wait_script(tmp_path / 'full')}; echo hello")
    ).containers
    wait_for_state(client, id, "running")
    with suppress(OSError):
        filler.write_bytes(bytes(TMPFS_BYTES))
    (tmp_path / "full").touch()

    ended = wait_for_state(client, id, "released")
    assert (ended.reason, ended.exit_code) == ("failed", 74)
    assert "could not store 6 bytes of its output: No space left on device" in ended.message
    logs = service.run_cli("logs", id)
    assert (logs.returncode, "could not be stored" in logs.stderr) == (125, True)
    pending = submit_requests(client, make_shell_request("true"))
    assert "is full" in wait_until(lambda: client.node("n1").problem)
    wait_until(lambda: list(client.containers(application=pending.id, state="pending")))

    filler.unlink()
    assert client.wait(pending.id, TIMEOUT).state == "succeeded"
