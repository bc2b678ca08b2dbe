"""Real jobs across stalls of the service and the agent, an outage, and a killed supervisor."""

import os
import signal
import time
from contextlib import contextmanager

import pytest

from tests.support.agent import (
    make_shell_request,
    make_wait_script,
    stop_supervisor,
    submit_requests,
    wait_for_state,
)
from tests.support.service import TIMEOUT, wait_until

HEARTBEAT_TIMEOUT = 3


@contextmanager
def stall_process(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture
def service(start_service, stores):
    return start_service(*stores.create_options(), data=None)


def get_billed_seconds(client, application):
    rows = client.usage(by="application").items
    return next(
        row.resource_seconds["cpu"] for row in rows if row.key["application"] == application
    )


def test_stalled_service_loses_no_node_and_ends_no_lease(service, start_agent, tmp_path):
    start_agent(service, "n1", "--heartbeat-timeout", HEARTBEAT_TIMEOUT)
    client, exit_file = service.create_client(), tmp_path / "exit"
    submission = submit_requests(client, make_shell_request(make_wait_script(exit_file)))
    wait_for_state(client, submission.containers[0], "running")
    submit_requests(client, id="leased", keep_open=True, lease=HEARTBEAT_TIMEOUT)

    with stall_process(service.pid):
        time.sleep(HEARTBEAT_TIMEOUT + 0.5)

    assert service.send_request("POST", "/v1/applications/leased/renew").status == 200
    exit_file.touch()
    assert client.wait(submission.id, TIMEOUT).state == "succeeded"
    assert not list(client.events(type="node.lost"))


def test_job_that_ends_under_a_stalled_agent_is_corrected(service, start_agent, tmp_path):
    agent = start_agent(
        service, "n1", "--resources", "cpu=2", "--heartbeat-timeout", HEARTBEAT_TIMEOUT
    )
    client, exit_file, runs = service.create_client(), tmp_path / "exit", tmp_path / "runs"
    script = f"echo $CLEW_APPLICATION >> {runs}; {make_wait_script(exit_file)}"
    ids = [
        submit_requests(
            client, make_shell_request(script, retries=retries), id=f"retries-{retries}"
        ).containers[0]
        for retries in (0, 1)
    ]
    for id in ids:
        wait_for_state(client, id, "running")

    with stall_process(agent.pid):
        exit_file.touch()
        wait_for_state(client, ids[0], "lost")
        assert client.application("retries-0").state == "failed"

    for id in ids:
        container = wait_for_state(client, id, "released")
        assert container.reason == "completed"
        assert client.application(container.application).state == "succeeded"
        billed_seconds = get_billed_seconds(client, container.application)
        assert billed_seconds == pytest.approx(container.runtime, abs=0.01)
    assert sorted(runs.read_text().split()) == ["retries-0", "retries-1"]
    assert service.run_cli("verify").returncode == 0


def test_job_of_a_killed_supervisor_reruns_only_if_it_has_retries(service, start_agent, tmp_path):
    agent, client = start_agent(service, "n1", "--resources", "cpu=2"), service.create_client()
    runs = tmp_path / "runs"
    script = f"echo $CLEW_APPLICATION >> {runs}; [ $CLEW_ATTEMPT = 2 ] || exec sleep 60"
    for retries in (0, 1):
        submit_requests(
            client, make_shell_request(script, retries=retries), id=f"retries-{retries}"
        )
    wait_until(lambda: runs.exists() and len(runs.read_text().split()) == 2)

    stop_supervisor(agent.data, signal.SIGKILL)

    assert client.wait("retries-0", TIMEOUT).state == "failed"
    assert client.wait("retries-1", TIMEOUT).state == "succeeded"
    assert sorted(runs.read_text().split()) == ["retries-0", "retries-1", "retries-1"]


def test_outage_is_not_billed_and_extends_no_time_limit(service, start_agent, tmp_path):
    start_agent(service, "n1", "--resources", "cpu=2")
    client, exit_file = service.create_client(), tmp_path / "exit"
    signalled_file, times_file = tmp_path / "signalled", tmp_path / "times"
    stamp = f"date +%s.%N >> {times_file}"
    [short] = submit_requests(
        client, make_shell_request(f"{stamp}; {make_wait_script(exit_file)}; {stamp}"), id="short"
    ).containers
    wait_for_state(client, short, "running")
    script = f"trap 'touch {signalled_file}; exit 0' TERM; sleep 60 & wait"
    [limited] = submit_requests(client, make_shell_request(script, max_runtime=3)).containers
    wait_for_state(client, limited, "running")

    service.kill()
    exit_file.touch()
    wait_until(signalled_file.exists)
    service.start()

    assert wait_for_state(client, limited, "released").reason == "expired"
    assert wait_for_state(client, short, "released").reason == "completed"
    started, ended = map(float, times_file.read_text().split())
    assert get_billed_seconds(client, "short") == pytest.approx(ended - started, abs=1)
