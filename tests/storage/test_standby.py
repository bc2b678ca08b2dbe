"""Several real services on one PostgreSQL database, under load."""

import json
import os
import signal
import threading
import time
from contextlib import closing, contextmanager

from clew.service.client import Client
from tests.support.agent import AgentProcess, make_shell_request
from tests.support.service import TIMEOUT, run_clew, wait_until

KILL_COUNT = 20
NODE = {"id": "n1", "capacity": {"slot": 1_000_000}}
JOB = {"requests": [{"resources": {"slot": 1}, "count": 2}]}


def create_failover_client(*services):
    """Return a client whose timeout exceeds the test's, so only failover gets past SIGSTOP."""
    urls = [service.url for service in services]
    return Client(urls, services[0].token, retry_for=TIMEOUT, timeout=9 * TIMEOUT)


def is_leader(service):
    return service.send_request("GET", "/healthz").status == 200


@contextmanager
def collect_in_thread(items):
    """Consume the iterator `items` in a thread, and yield the list that collects them."""
    collected, failures, stop = [], [], threading.Event()

    def collect_items():
        try:
            for item in items:
                collected.append(item)
                if stop.is_set():
                    return
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=collect_items, daemon=True)
    thread.start()
    try:
        yield collected
    finally:
        stop.set()
        thread.join(TIMEOUT)
    assert not failures


def generate_submissions(client):
    """Submit applications without ids, which a non-idempotent retry would duplicate."""
    for _ in range(20_000):
        yield client.submit(JOB)
        time.sleep(0.01)


def test_nothing_is_lost_or_duplicated_by_sigkill_sigstop_or_a_database_restart(
    start_service, postgres, tmp_path
):
    database, execution_log = postgres.create_database(), tmp_path / "ran"
    services = leader, standby = (
        start_service("--database", database),
        start_service("--database", database),
    )
    assert "standing by" in standby.startup_output
    assert standby.send_request("GET", "/v1/cluster").json["detail"] == "this service is a standby"
    agent = AgentProcess(leader, "n2", "--resources", "cpu=4")
    agent.variables["CLEW_URL"] = f"{standby.url},{leader.url}"
    leader.create_client().register_node(NODE)
    jobs = []

    with (
        closing(agent),
        create_failover_client(*services) as client,
        create_failover_client(*services) as submitter,
        create_failover_client(*services) as follower,
        collect_in_thread(generate_submissions(submitter)) as acknowledged,
        collect_in_thread(follower.follow(after=0)) as streamed,
    ):

        def assert_progress():
            """Assert that writes are acknowledged and streamed, and submit a job for the agent."""
            count = len(acknowledged)
            wait_until(lambda: len(acknowledged) > count + 2)
            script = f"echo $CLEW_CONTAINER >> {execution_log}"
            jobs.append(client.submit({"requests": [make_shell_request(script)]}))
            wait_until(lambda: len(streamed) >= client.position)

        def wait_for_jobs():
            assert {client.wait(submission.id, TIMEOUT).state for submission in jobs} == {
                "succeeded"
            }

        agent.start()
        for _ in range(KILL_COUNT):
            assert_progress()
            leader.kill_and_restart()
            wait_until(lambda standby=standby: is_leader(standby))
            leader, standby = standby, leader

        assert_progress()
        os.kill(leader.pid, signal.SIGSTOP)
        assert_progress()
        wait_for_jobs()
        os.kill(leader.pid, signal.SIGCONT)
        assert leader.send_request("GET", "/v1/cluster").status == 503
        assert leader.send_request("POST", "/v1/applications", JOB).status == 503
        wait_until(lambda: "standby" in leader.send_request("GET", "/healthz").json["detail"])
        assert standby.send_request("GET", "/v1/events?node=n1").status == 200

        postgres.stop()
        postgres.start()
        assert_progress()
        wait_for_jobs()

    with create_failover_client(*services) as client:
        assert sorted(c.id for c in client.containers()) == get_container_ids(acknowledged)
        logged = list(client.events())
    assert sorted(execution_log.read_text().split()) == get_container_ids(jobs)
    assert streamed == logged[: len(streamed)]
    assert sum(event["type"] == "service.started" for event in streamed) >= KILL_COUNT + 2
    verified = run_clew("verify", "--database", database, "--json", home=tmp_path)
    assert json.loads(verified.stdout)["faults"] == []


def get_container_ids(replies):
    return sorted(id for reply in replies for id in reply.containers)
