"""Node commands do nothing destructive unless asked, and show a node that cannot start work."""

import pytest

from clew.service.cli.columns import describe_node_state
from clew.service.wire.responses import NodeInfo
from tests.support.agent import AgentProcess
from tests.support.service import wait_until


@pytest.fixture(scope="module")
def agent(shared_service):
    agent = AgentProcess(shared_service, "agent-node", "--resources", "cpu=1,memory=1Gi").start()
    yield agent
    agent.close()


def test_node_with_containers_is_removed_only_with_force(invoke, shared_service):
    client = shared_service.create_client()
    invoke("node", "add", "busy", "--resources", "cpu=2")
    request = {"resources": {"cpu": 1}, "count": 2, "node": "busy", "requeue": False}
    submission = client.submit({"requests": [request]})
    wait_until(lambda: client.node("busy").containers == 2)

    assert "node busy has 2 containers" in invoke("node", "remove", "busy", status=1).stderr
    assert client.node("busy").containers == 2

    result = invoke("node", "remove", "busy", "--force")
    assert result.stdout == "Node busy is removed, and 2 containers lost.\n"
    assert client.container(submission.containers[0]).state == "lost"


def test_replacing_a_node_reports_the_settings_that_it_clears(invoke):
    invoke("node", "add", "plain", "--resources", "cpu=2,gpu=1", "--label", "rack=r1")

    result = invoke("node", "add", "plain", "--resources", "cpu=4")

    assert "no longer has resource gpu, label rack\n" in result.stderr


def test_removing_a_foreign_allocation_that_never_existed_is_an_error(invoke):
    invoke("node", "add", "shared", "--resources", "cpu=2")
    invoke("node", "foreign", "shared", "daemon", "--resources", "cpu=1")

    result = invoke("node", "foreign", "shared", "deamon", "--remove", status=1)

    assert "no foreign allocation deamon (did you mean daemon?)" in result.stderr
    for _ in range(2):
        assert "nothing" in invoke("node", "foreign", "shared", "daemon", "--remove").stdout


@pytest.mark.parametrize(
    ("command_line", "status", "expected"),
    [
        ("node add agent-node --resources cpu=8", 1, "node agent-node is managed by an agent"),
        ("node heartbeat agent-node", 1, "node agent-node has an agent"),
        ("node drain agentnode", 1, "no node agentnode (did you mean agent-node?)"),
        ("node add n[1-4] --resources cpu=1", 1, "NODE: expected 1 to 253 letters"),
        ("node add n --resources cpu=1,gpu=0.5", 1, "--resources gpu: a node has a whole number"),
        ("node add n --resources cpu=1 --partition defualt", 1, "(did you mean default?)"),
        ("nodes agent-node --state lost", 2, "--state: it filters a list"),
    ],
)
def test_invalid_node_command_is_rejected(invoke, agent, command_line, status, expected):
    assert expected in invoke(*command_line.split(), status=status).stderr
    assert invoke("nodes", agent.id, "--json").json["agent"]


def test_disconnected_node_is_shown_as_such(invoke, shared_service, agent):
    client = shared_service.create_client()
    agent.kill()
    wait_until(lambda: not client.node(agent.id).connected)

    assert "agent-node  disconnected" in invoke("nodes", "--state", "disconnected").stdout
    assert agent.id not in invoke("nodes", "--state", "active").stdout
    assert "disconnected" in invoke("nodes", agent.id).stdout
    assert "disconnected" in invoke("state", "--node", agent.id).stdout
    assert "1 disconnected" in invoke("status").stdout
    assert "is draining,disconnected" in invoke("node", "drain", agent.id).stdout


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (NodeInfo("n", "active", problem="the disk is full"), "unhealthy"),
        (NodeInfo("n", "lost", connected=False), "lost"),
    ],
)
def test_describe_node_state(node, expected):
    assert describe_node_state(node) == expected
