"""Preemption, time limits and gangs, on two real agents."""

import pytest

from tests.support.agent import (
    AgentProcess,
    make_shell_request,
    read_output,
    run_to_completion,
    submit_requests,
    wait_for_state,
)
from tests.support.service import TIMEOUT, ServiceProcess, wait_until

QUEUES = """
partitions:
  - name: default
    queues:
      - name: root
        submitacl: "*"
        properties: {preemption.delay: 0s, preemption.interval: 100ms}
        queues:
          - name: default
          - name: short-grace
            properties: {preemption.grace: 300ms}
          - name: urgent
            resources: {guaranteed: {cpu: 4}}
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-agents")
    (directory / "queues.yaml").write_text(QUEUES)
    with ServiceProcess(directory, "--config", directory / "queues.yaml") as service:
        flags = ("--resources", "cpu=2", "--output-limit", "256Ki")
        agents = [AgentProcess(service, id, *flags, "--host", f"{id}.test") for id in ("n1", "n2")]
        try:
            for agent in agents:
                agent.start()
            yield service.create_client()
        finally:
            for agent in agents:
                agent.close()


def test_preempted_job_gets_sigterm_is_requeued_and_succeeds(client):
    script = (
        "[ $CLEW_ATTEMPT = 2 ] && exit; trap 'echo signalled; exit 0' TERM; "
        "echo up; sleep 60 & wait"
    )
    victim = submit_requests(client, make_shell_request(script, resources={"cpu": 2}, count=2))
    for id in victim.containers:
        wait_until(lambda id=id: read_output(client, id))

    preemptor = run_to_completion(
        client, make_shell_request("true", resources={"cpu": 2}, count=2, gang="g"), queue="urgent"
    )

    assert preemptor.reason == "completed"
    assert client.wait(victim.id, TIMEOUT).state == "succeeded"
    for id in victim.containers:
        assert (client.container(id).state, read_output(client, id)) == (
            "preempted",
            "up\nsignalled\n",
        )


def test_job_that_ignores_sigterm_is_killed_after_the_grace_period(client):
    script = "trap '' TERM; setsid sleep 60 & echo up; sleep 60"
    submission = submit_requests(client, make_shell_request(script), queue="short-grace")
    (id,) = submission.containers
    wait_until(lambda: read_output(client, id))
    client.cancel(submission.id)
    ended = wait_for_state(client, id, "released")
    assert (ended.reason, ended.exit_code) == ("cancelled", 137)


def test_job_is_stopped_after_max_runtime(client):
    assert (
        run_to_completion(client, make_shell_request("sleep 60", max_runtime="200ms")).reason
        == "expired"
    )


def test_two_agents_run_a_gang(client):
    script = "echo $CLEW_GANG_RANK $CLEW_GANG_SIZE $CLEW_INDEX $CLEW_GANG_HOSTS"
    submission = submit_requests(
        client, make_shell_request(script, gang="g"), make_shell_request(script, gang="g", count=3)
    )
    assert client.wait(submission.id, TIMEOUT).state == "succeeded"

    members = [client.container(id) for id in submission.containers]
    hosts = ",".join(f"{member.node}.test" for member in members)
    assert {member.node for member in members} == {"n1", "n2"}
    assert [read_output(client, member.id) for member in members] == [
        f"{rank} 4 {index} {hosts}\n" for rank, index in enumerate([0, 0, 1, 2])
    ]


def test_only_the_tail_of_output_beyond_the_limit_is_retained(client):
    ended = run_to_completion(client, make_shell_request("seq 300000"))
    excerpts = list(client.output(ended.id))
    retained = b"".join(chunk.data for excerpt in excerpts for chunk in excerpt.pieces)
    assert excerpts[0].dropped > 2**20
    assert 2**16 < len(retained) <= 2**18
    assert b"".join(b"%d\n" % n for n in range(1, 300001)).endswith(retained)
