import subprocess
import sys

import pytest

from clew.service.client import Client
from clew.service.wire.errors import UnavailableError

JOB = {"requests": [{"resources": {"cpu": 1}, "retries": 1}]}


def test_fixture_injects_a_crash_a_lost_reply_and_a_lost_node(clew_cluster):
    clew_cluster.add_node("n1", cpu=4)
    sue = clew_cluster.client_for("sue")
    no_retry_client = Client(clew_cluster.url, clew_cluster.token, retry_for=0)

    clew_cluster.lose_reply()
    [container] = sue.submit(JOB).containers
    assert clew_cluster.replies_lost == 1
    assert len(list(sue.applications())) == 1

    clew_cluster.lose_reply()
    with pytest.raises(UnavailableError):
        no_retry_client.submit({"id": "unacknowledged"})
    assert sue.application("unacknowledged").state == "pending"

    clew_cluster.kill()
    with pytest.raises(UnavailableError):
        no_retry_client.cluster()
    clew_cluster.restart("partitions: [{queues: [{name: default}, {name: added}]}]")
    assert sue.container(container).node == "n1"
    assert sue.queue("root.added").state == "active"

    clew_cluster.lose_node("n1")
    assert sue.container(container).state == "lost"
    clew_cluster.add_node("n1", cpu=4)
    assert [(c.attempt, c.node) for c in sue.containers()] == [(2, "n1")]
    no_retry_client.close()


def test_agent_runs_a_command_across_a_restart(clew_cluster, tmp_path):
    agent = clew_cluster.add_agent("n1", cpu=2)
    client, output_file = clew_cluster.client_for("sue"), tmp_path / "output"
    command = ["sh", "-c", f"echo ran >> {output_file}"]

    job = client.submit({"requests": [{"resources": {"cpu": 1}, "command": command}]})
    agent.kill()
    clew_cluster.restart()
    agent.start()

    assert client.wait(job.id, 60).state == "succeeded"
    assert output_file.read_text() == "ran\n"


def test_importing_the_plugin_loads_no_other_clew_module():
    program = (
        "import sys, clew.service.testing.pytest_plugin; "
        "print(*(m for m in sys.modules if 'clew.' in m))"
    )

    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()

    assert sorted(loaded) == [
        "clew.service",
        "clew.service.testing",
        "clew.service.testing.pytest_plugin",
    ]
