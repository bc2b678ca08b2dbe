"""A name that never existed is an error, and errors name the option that was typed."""

import pytest

from clew.service.client import Client

QUEUE_FILE = """
partitions:
  - name: default
    queues:
      - name: root
        submitacl: "*"
        queues: [{name: default}, {name: research, queues: [{name: vision}]}%s]
"""
RETIRED_PARTITION = "  - {name: retired, queues: [{name: root, queues: [{name: old}]}]}\n"


@pytest.fixture(scope="module", autouse=True)
def populate_history(shared_service):
    client = shared_service.create_client()
    client.apply_config(QUEUE_FILE % ", {name: legacy}" + RETIRED_PARTITION)
    client.apply_config(QUEUE_FILE % "")
    client.register_node({"id": "worker-1", "capacity": {"cpu": 1}})
    client.remove_node("worker-1")
    client.create_token("alice")
    client.submit({"id": "training", "name": "resnet", "queue": "default", "keep_open": True})
    client.cancel("training")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("apps --queue reserch", "queue reserch (did you mean research?)"),
        ("apps --queue vision --json", "queue vision (did you mean root.research.vision?)"),
        ("apps --user Alice", "user Alice (did you mean alice?)"),
        ("nodes --partition defualt", "partition defualt (did you mean default?)"),
        ("containers --node worker1", "node worker1 (did you mean worker-1?)"),
        ("containers --app trainng", "application trainng (did you mean training?)"),
        ("history apps --queue xyz --csv", "queue xyz"),
        ("events --container xyz", "container xyz"),
    ],
)
def test_unknown_name_is_an_error(invoke, command, expected):
    result = invoke(*command.split(), status=1)

    assert (result.stdout, result.stderr) == ("", f"clew: there is no {expected}\n")


@pytest.mark.parametrize(
    "command",
    [
        "apps --queue legacy",
        "apps --queue Root.Research",
        "apps --partition retired --queue old",
        "apps --user alice",
        "containers --node worker-1",
        "containers --app training",
    ],
)
def test_name_that_once_existed_gives_an_empty_list(invoke, command):
    assert invoke(*command.split(), "--json").json["items"] == []


def test_non_empty_result_needs_no_name_lookup(invoke, monkeypatch):
    monkeypatch.setattr(Client, "events", None)

    assert "training" in invoke("history", "apps", "--queue", "default").stdout


def test_name_is_checked_without_a_service(invoke, shared_service):
    arguments = ("history", "containers", "--data", shared_service.data, "--queue")

    assert "did you mean research?" in invoke(*arguments, "reserch", status=1).stderr
    assert invoke(*arguments, "research").stdout == "No finished containers.\n"


def test_error_names_the_option(invoke):
    result = invoke("token", "create", "bob", "--expires", "soon", status=1)

    assert result.stderr.startswith("clew: --expires: ")
