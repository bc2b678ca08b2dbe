"""Readers get a container's complete output, or an error that reports the missing part."""

import json
import shutil

import pytest

from clew.service.client import GoneError
from tests.support.agent import (
    AgentProcess,
    make_shell_request,
    read_output,
    run_to_completion,
    submit_requests,
)
from tests.support.service import ServiceProcess


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A service, and an agent with a small output limit."""
    with ServiceProcess(tmp_path_factory.mktemp("logs")) as service:
        agent = AgentProcess(service, "n1", "--resources", "cpu=2", "--output-limit", "256Ki")
        try:
            yield service, agent.start()
        finally:
            agent.close()


def test_attached_run_gets_every_byte_beyond_the_output_limit(node):
    service, _ = node
    result = service.run_cli("run", "--memory", "64Mi", "--", "seq", "1000000")
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == list(map(str, range(1, 1_000_001)))

    (event,) = service.create_client().events(type="container.started")
    truncated = service.run_cli("logs", event["container"])
    assert (truncated.returncode, truncated.stdout[-8:]) == (125, "1000000\n")
    assert "bytes of output are no longer kept" in truncated.stderr


def test_removed_output_is_not_shown_as_empty(node):
    service, agent = node
    client = service.create_client()
    silent, removed = (
        run_to_completion(client, make_shell_request("true")),
        run_to_completion(client, make_shell_request("echo hello")),
    )
    shutil.rmtree(agent.data / "output" / removed.id)
    agent.kill()
    agent.start()

    assert read_output(client, silent.id) == ""
    with pytest.raises(GoneError):
        read_output(client, removed.id)
    assert service.send_request("GET", f"/v1/containers/{removed.id}/logs").status == 410
    for arguments in ([removed.id], ["-f", removed.id], ["-f", removed.application]):
        result = service.run_cli("logs", *arguments)
        assert (result.returncode, "was removed" in result.stderr) == (125, True), arguments


def test_logs_reports_why_a_container_has_no_output(node):
    service, _ = node
    client = service.create_client()
    pending = submit_requests(client, make_shell_request("true", node_selector={"rack": "none"}))
    assert "has not started" in service.run_cli("logs", pending.id).stderr
    failed = run_to_completion(client, make_shell_request("", command=["no-such-program"]))
    assert "program was not found" in service.run_cli("logs", failed.id).stderr


def test_json_keeps_a_character_that_is_split_between_writes(node):
    service, _ = node
    ended = run_to_completion(
        service.create_client(), make_shell_request(r"printf '\303'; sleep 0.2; printf '\251'")
    )
    lines = service.run_cli("logs", "--json", ended.id).stdout.splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["é"]


def test_dead_node_does_not_hide_the_output_of_other_nodes(node, start_agent):
    service, _ = node
    dead = start_agent(service, "dead")
    requests = (make_shell_request("echo $CLEW_NODE", node=id) for id in ("dead", "n1"))
    ended = run_to_completion(service.create_client(), *requests)
    dead.kill()

    result = service.run_cli("logs", ended.application, CLEW_RETRY_FOR="0")

    assert (result.returncode, result.stdout.split()[1:]) == (125, ["n1"])
    assert "node dead" in result.stderr
