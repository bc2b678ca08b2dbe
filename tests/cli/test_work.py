"""Commands on applications, containers and tokens report what they actually did."""

import json

import pytest

from tests.support.service import wait_until

QUEUE_FILE = """
partitions:
  - name: default
    placementrules: [{name: provided}, {name: fixed, value: root.default}]
    queues:
      - name: root
        submitacl: "*"
        queues:
          - {name: default}
          - {name: research, resources: {max: {memory: 200Mi}}, properties: {runtime.max: 1h}}
"""


@pytest.fixture(scope="module")
def client(shared_service):
    client = shared_service.create_client()
    client.apply_config(QUEUE_FILE)
    client.register_node({"id": "n1", "capacity": {"cpu": 100, "cores": 4}})
    return client


@pytest.fixture
def submit(invoke, client):
    """Return a function that submits one request through `clew submit -`."""

    def submit_request(request, *options, status=0, **fields):
        document = json.dumps({"requests": [request], **fields})
        return invoke("submit", "-", *options, stdin=document, status=status)

    return submit_request


def test_queue_option_is_not_overridden_by_a_placement_rule(invoke, submit):
    request = {"resources": {"cpu": 1}}

    for result in (
        submit(request, "--queue", "reserch", status=1),
        invoke("run", "--queue", "reserch", "--wait", "-d", "--", "true", status=1),
    ):
        assert "--queue: " in result.stderr
        assert "(did you mean research?)" in result.stderr
    assert "root.default" in submit(request, queue="reserch").stdout


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ("--queue research --time 2h", 1, "clew: --time: the queue's runtime.max"),
        ("--queue research --memory 0", 1, "clew: --memory: "),
        ("--partition research", 1, "(did you mean --queue research?)"),
        ("--memory 4000", 1, "You probably mean 4000Mi"),
        ("--memory 4000m", 1, "You probably mean 4000Mi"),
        ("--time 1:30", 1, "--time: '1:30' is ambiguous"),
        ("--resources gpus=1", 1, "write 'gpu'"),
        ("--resources cpu=2 --cpu 4", 2, "--resources also gives cpu"),
        ("--port 70000", 1, "clew: --port: "),
        ("--id a/b", 1, "clew: --id: "),
        ("--env A=1 --env A=2", 2, "'A' is given twice"),
        ("--gang-timeout 1m", 2, "no effect without --gang"),
        ("--on-member-failure continue", 2, "no effect without --gang"),
        ("--preempt", 2, "no effect without --node"),
    ],
)
def test_run_error_names_the_option(invoke, client, options, status, expected):
    result = invoke("run", "--wait", "-d", *options.split(), "--", "true", status=status)

    assert expected in result.stderr


@pytest.mark.parametrize(
    ("options", "expected_memory", "expected_seconds", "expected_notice"),
    [
        ("--memory 4GB --time 1-12:00:00", 4 * 10**9, 36 * 3600, False),
        ("--memory 4g --time 60", 4 * 2**30, 60, True),
    ],
)
def test_run_reads_other_schedulers_units(
    invoke, client, options, expected_memory, expected_seconds, expected_notice
):
    result = invoke("run", "--wait", "-d", "--json", *options.split(), "--", "true")

    container = client.container(result.json["containers"][0])
    assert container.resources["memory"] == expected_memory
    assert container.max_runtime == expected_seconds
    assert ("--time 60 is in seconds (1m)" in result.stderr) == expected_notice
    assert "cannot start on the current cluster" in result.stderr


def test_run_warns_of_ignored_settings(invoke, client, tmp_path):
    (script := tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH --gres=gpu:2\ntrue\n")

    result = invoke("run", "--wait", "-d", "--env", "CUDA_VISIBLE_DEVICES=0", "--", "sh", script)

    assert "#SBATCH lines" in result.stderr
    assert "--env CUDA_VISIBLE_DEVICES is ignored" in result.stderr
    assert "is a script" in invoke("submit", script, status=1).stderr


def test_submit_checks_resource_names_and_units(submit):
    assert "write 'gpu'" in submit({"resources": {"gpus": 1}}, status=1).stderr
    assert submit({"resources": {"cores": 1}}).stderr == ""
    assert "4000Mi" in submit({"resources": {"memory": 4000}, "command": ["true"]}).stderr
    assert "cannot start on the current cluster" in submit({"resources": {"cpu": 999}}).stderr


def test_repeated_submit_reports_that_it_is_a_duplicate(submit):
    submit({"resources": {"cpu": 1}}, id="repeated")

    assert "is not run again" in submit({"resources": {"cpu": 1}}, id="repeated").stdout


def test_cancel_distinguishes_a_name_a_typo_and_ended_work(invoke, submit):
    submit({"id": "part-1", "resources": {"cpu": 1}}, id="nightly-1", name="etl")

    assert "it is the name of nightly-1" in invoke("cancel", "etl", status=1).stderr
    assert "did you mean nightly-1?" in invoke("cancel", "nightly1", status=1).stderr
    assert invoke("cancel", "nightly-1").stdout == "Application nightly-1 is cancelled.\n"
    assert "had already ended (cancelled)" in invoke("cancel", "nightly-1").stdout
    assert "had already ended (cancelled)" in invoke("cancel", "part-1").stdout


def test_reports_on_ended_containers_and_commands(invoke, submit, client):
    submit({"id": "manual", "resources": {"cpu": 1}})
    submit({"id": "command", "resources": {"cpu": 1}, "command": ["true"]})
    wait_until(lambda: client.container("manual").state == "allocated")

    assert invoke("container", "release", "manual").stdout == "Released 1 container.\n"
    assert invoke("container", "release", "manual").stdout == "Released 0 containers.\n"
    assert "had already ended" in invoke("container", "start", "manual", status=1).stderr
    assert "clew cancel command" in invoke("container", "release", "command", status=1).stderr
    assert client.container("command").state == "pending"


def test_token_commands_validate_their_arguments(invoke, client):
    token = client.create_token("carol")

    assert token.id in invoke("token", "revoke", "carol", status=1).stderr
    assert "spaces around it" in invoke("token", "create", "carol ", status=2).stderr
    assert token.token not in invoke("token", "revoke", token.token, status=2).stderr
    assert "ambiguous" in invoke("token", "create", "dan", "--expires", "2030", status=1).stderr
    assert "is in seconds" in invoke("token", "create", "dan", "--expires", "90").stderr


def test_state_and_queues_check_their_filters(invoke, client):
    assert "did you mean research?" in invoke("state", "--queue", "reserch", status=1).stderr
    assert "--state: 'runing'" in invoke("state", "--state", "runing", status=1).stderr
    assert "clew history apps" in invoke("apps", "--state", "failed", status=1).stderr
    assert "--diff: " in invoke("state", "--diff", "soon", status=1).stderr
    assert invoke("queues", "research", "--json").json["path"] == "root.research"
