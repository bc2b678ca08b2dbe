"""A job's process environment, resource limits and termination."""

import os
import pwd
import resource
import shutil
import socket
import sqlite3
import sys
import tempfile
from contextlib import closing

import pytest

from clew.service.client import ForbiddenError
from tests.support.agent import (
    is_alive,
    make_shell_request,
    make_wait_script,
    read_output,
    run_to_completion,
    submit_requests,
    wait_for_state,
)
from tests.support.service import wait_until

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")


@pytest.fixture(scope="module")
def client(cluster):
    return cluster.create_client()


def test_arguments_are_passed_without_shell_expansion(client):
    arguments = ["$HOME", "a b", "; echo x", "*", "é"]
    ended = run_to_completion(client, make_shell_request("", command=["printf", "%s|", *arguments]))
    assert (ended.reason, ended.exit_code) == ("completed", 0)
    assert read_output(client, ended.id) == "|".join(arguments) + "|"


def test_job_gets_its_directory_variables_and_devices_but_no_token(client, cluster, tmp_path):
    variables = {"MINE": "a=b", "CLEW_TOKEN": cluster.token, "CLEW_INDEX": "9"}
    script = "env; pwd -P >&2; tr '\\0' '\\n' < /proc/$PPID/environ; ls /proc/$$/fd"
    ended = run_to_completion(
        client, make_shell_request(script, resources={"gpu": 2}, env=variables, cwd=str(tmp_path))
    )
    lines = read_output(client, ended.id).splitlines()

    expected = {"MINE=a=b", "CLEW_INDEX=0", f"CLEW_CONTAINER={ended.id}", str(tmp_path.resolve())}
    assert expected | {"CUDA_VISIBLE_DEVICES=0,1"} <= set(lines)
    assert not [line for line in lines if cluster.token in line]
    assert [line for line in lines if line.isdigit()] == ["0", "1", "2"]
    no_gpu = run_to_completion(client, make_shell_request('echo "<${CUDA_VISIBLE_DEVICES-unset}>"'))
    assert read_output(client, no_gpu.id) == "<>\n"


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"command": ["no-such-program"]}, 127, "cannot run no-such-program: the program was not"),
        ({"command": ["/no/such"]}, 127, "cannot run /no/such: No such file"),
        ({"command": ["/etc/passwd"]}, 126, "cannot run /etc/passwd: Permission denied"),
        ({"command": [""]}, 127, "cannot run : the program was not found"),
        ({"cwd": "/no/such"}, 126, "cannot enter the directory /no/such: No such file"),
        ({"command": ["sh", "-c", "kill -SEGV $$"]}, 139, "killed by signal 11"),
    ],
)
@pytest.mark.parametrize("user", [None, pytest.param("nobody", marks=requires_root)])
def test_failure_sets_exit_code_and_message(client, user, fields, code, message):
    ended = run_to_completion(client, make_shell_request("true", **fields), user=user)
    assert (ended.reason, ended.exit_code) == ("failed", code)
    assert ended.message.startswith(message)


def test_launch_failures_caused_by_the_request_do_not_drain_the_node(client):
    run_to_completion(client, make_shell_request("", command=["no-such-program"], count=40))
    assert [node.state for node in client.nodes()] == ["active"]


def test_missing_environment_fails_the_container(client, cluster):
    (node,) = client.nodes()
    client.drain_node(node.id)
    submission = submit_requests(client, make_shell_request("true", env={"A": "1"}))
    (file,) = cluster.data.glob("log.*db")
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("DELETE FROM environments")
    client.undrain_node(node.id)
    ended = wait_for_state(client, submission.containers[0], "released")
    assert (ended.reason, ended.message) == ("failed", "its environment is missing from the store")


@requires_root
def test_root_agent_runs_a_job_with_its_users_ids_and_permissions(client, cluster):
    nobody, account = cluster.create_client(cluster.create_token("nobody")), pwd.getpwnam("nobody")
    script = f"id -u > /dev/stdout; id -G; cat {cluster.data}/node/journal 2> /dev/null"
    ended = run_to_completion(nobody, make_shell_request(script))
    assert read_output(nobody, ended.id).split() == [str(account.pw_uid), str(account.pw_gid)]

    private = tempfile.mkdtemp()
    try:
        os.mkdir(f"{private}/open", 0o755)
        assert (
            "Permission denied"
            in run_to_completion(nobody, make_shell_request("true", cwd=f"{private}/open")).message
        )
    finally:
        shutil.rmtree(private)
    unknown_user_job = run_to_completion(client, make_shell_request("true"), user="no-such-user")
    assert "has no account for user no-such-user" in unknown_user_job.message


def test_only_owner_and_admins_can_read_output(client, cluster):
    ended = run_to_completion(client, make_shell_request("echo out; echo err >&2"))
    target = f"/v1/containers/{ended.id}/logs"
    assert cluster.send_request("GET", target).body == b"out\nerr\n"
    assert cluster.send_request("GET", f"{target}?stream=stderr").body == b"err\n"
    for token in (cluster.create_token("eve"), cluster.create_token(ended.user, role="auditor")):
        assert cluster.send_request("GET", target, token=token).status == 403
        with pytest.raises(ForbiddenError):
            read_output(cluster.create_client(token), ended.id)


def test_following_waits_for_the_start_and_ends_with_the_container(client, cluster):
    submit_requests(client, make_shell_request("sleep 0.3", resources={"cpu": 4}))
    (id,) = submit_requests(client, make_shell_request("echo one; sleep 0.1; echo two")).containers
    assert (
        cluster.send_request("GET", f"/v1/containers/{id}/logs?follow=true").body == b"one\ntwo\n"
    )


def test_orphaned_processes_are_killed_when_the_job_exits(client):
    commands = ["sleep 300", "setsid sleep 300", "env -i setsid sleep 300"]
    ended = run_to_completion(
        client, make_shell_request("".join(f"{command} & echo $!; " for command in commands))
    )
    pids = read_output(client, ended.id).split()
    assert (ended.reason, len(pids)) == ("completed", 3)
    assert not any(map(is_alive, pids))


def test_child_keeps_its_grace_period_when_its_parent_exits_first(client, tmp_path):
    child = (
        f"trap 'sleep 1.3; echo saved; exit' TERM; echo ready; {make_wait_script(tmp_path / 'x')}"
    )
    submission = submit_requests(
        client,
        make_shell_request('setsid sh -c "$CHILD" 2> /dev/null & wait', env={"CHILD": child}),
    )
    (id,) = submission.containers
    wait_until(lambda: read_output(client, id))
    client.cancel(submission.id)
    ended = wait_for_state(client, id, "released")
    assert (ended.reason, ended.exit_code) == ("cancelled", 143)
    assert read_output(client, id) == "ready\nsaved\n"


def test_memory_limit_counts_shared_pages_once(client):
    def build_allocating_job(mebibytes, forks):
        script = (
            f"import os, time; held = b'x' * ({mebibytes} << 20)\n"
            f"for _ in range({forks}): os.fork()\ntime.sleep({1.2 if forks else 60})"
        )
        command = [sys.executable, "-S", "-c", script]
        return make_shell_request("", command=command, resources={"cpu": 1, "memory": "64Mi"})

    submission = submit_requests(
        client, build_allocating_job(80, forks=0), build_allocating_job(30, forks=2)
    )
    over_limit, sharing = (wait_for_state(client, id, "released") for id in submission.containers)
    assert (over_limit.exit_code, sharing.exit_code) == (137, 0)
    assert over_limit.message == "killed for using more than its 64Mi of memory"


@pytest.mark.parametrize(
    "statement",
    ["with multiprocessing.Pool(4) as pool: pool.map(abs, range(4))", "subprocess.run('true')"],
    ids=["fork", "vfork"],
)
def test_short_lived_children_are_not_charged_their_parents_memory(client, statement):
    script = (
        "import multiprocessing, subprocess, time\n"
        "held, deadline = b'x' * (150 << 20), time.monotonic() + 3\n"
        f"while time.monotonic() < deadline:\n {statement}"
    )
    command = [sys.executable, "-S", "-c", script]
    ended = run_to_completion(
        client, make_shell_request("", command=command, resources={"cpu": 1, "memory": "256Mi"})
    )
    assert (ended.exit_code, ended.message) == (0, None)


@pytest.mark.parametrize("user", [None, pytest.param("nobody", marks=requires_root)])
@pytest.mark.parametrize("cpu_limit", [-1, 100], ids=["inherited", "set in the child"])
def test_umask_and_rlimits_apply_to_that_job_alone(client, user, cpu_limit):
    script = "umask; ulimit -s; ulimit -n"
    defaults = read_output(
        client, run_to_completion(client, make_shell_request(script), user=user).id
    )
    rlimits = {"stack": 2**24, "nofile": -1, "cpu": cpu_limit}

    ended = run_to_completion(
        client, make_shell_request(script, umask=0o077, rlimits=rlimits), user=user
    )

    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert read_output(client, ended.id).split() == ["0077", "16384", str(max_open_files)]
    assert (
        read_output(client, run_to_completion(client, make_shell_request(script), user=user).id)
        == defaults
    )


@pytest.mark.parametrize("exists", [True, False])
def test_tmpdir_and_hostname_are_valid_on_the_node(client, tmp_path, exists):
    env = {"TMPDIR": str(tmp_path if exists else tmp_path / "missing"), "HOSTNAME": "submitter"}
    ended = run_to_completion(
        client, make_shell_request("echo $HOSTNAME $TMPDIR; rm $(mktemp)", env=env)
    )
    expected = f"{socket.gethostname()} {tmp_path if exists else '/tmp'}\n"
    assert (ended.exit_code, read_output(client, ended.id)) == (0, expected)


def test_error_message_escapes_bytes_that_are_not_utf8(client):
    ended = run_to_completion(
        client, make_shell_request("", command=["/caf\uefe9"], byte_escapes=True)
    )
    assert ended.message.startswith("cannot run /caf\\xe9: No such file")


def test_container_without_a_command_is_released_by_its_owner(client):
    submission = submit_requests(client, {"resources": {"cpu": 1}, "count": 2})
    released, cancelled = submission.containers
    wait_for_state(client, cancelled, "allocated")
    client.release(released)
    client.cancel(submission.id)
    assert wait_for_state(client, cancelled, "released").reason == "cancelled"
    assert client.container(released).reason == "completed"
