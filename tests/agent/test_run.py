"""End-to-end tests of `clew run` and `clew logs`."""

import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from clew.service.cli.log_printer import LogPrinter
from clew.service.wire.output import OutputChunk, OutputExcerpt
from tests.support.agent import (
    make_shell_request,
    make_wait_script,
    submit_requests,
    wait_for_state,
)
from tests.support.service import CLEW, TIMEOUT, make_isolated_environment, wait_until


@contextmanager
def start_clew(cluster, *arguments):
    variables = make_isolated_environment(
        cluster.directory, CLEW_URL=cluster.url, CLEW_TOKEN=cluster.token
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*CLEW, *arguments], env=variables, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_startup_banner_shows_a_run_command(cluster):
    assert " run -- echo hello\n" in cluster.startup_output


def test_run_inherits_directory_and_environment_and_returns_the_exit_code(cluster):
    script = 'pwd -P; echo "$MINE|$CLEW_TOKEN|$COPY"; echo oops >&2; exit 42'
    result = cluster.run_cli("run", "sh", "-c", script, MINE="yes", COPY=f"Bearer {cluster.token}")
    assert (result.returncode, result.stdout) == (42, f"{os.getcwd()}\nyes||\n")
    assert result.stderr == "clew: using --cpu 1 --memory 256Mi, as none was given\noops\n"


def test_each_container_gets_its_index_and_the_count(cluster):
    script = "echo $CLEW_INDEX of $CLEW_COUNT; exit $((CLEW_INDEX == 7 ? 5 : 0))"
    result = cluster.run_cli("run", "--count", "9", "--prefix", "-q", "--", "sh", "-c", script)
    assert sorted(result.stdout.splitlines()) == [f"[{n}] {n} of 9" for n in range(9)]
    assert (result.returncode, result.stderr) == (
        5,
        "clew: 1 of 9 did not succeed: index 7 failed with status 5\n",
    )


def test_large_output_is_complete(cluster):
    result = cluster.run_cli("run", "seq", "600000")
    assert result.stdout.split() == [str(n) for n in range(1, 600001)]


def test_last_attempt_determines_the_exit_code(cluster):
    script = "echo $CLEW_ATTEMPT; [ $CLEW_ATTEMPT = 2 ]"
    result = cluster.run_cli("run", "--retries", "3", "sh", "-c", script)
    assert (result.returncode, result.stdout) == (0, "1\n2\n")


@pytest.mark.parametrize(
    ("arguments", "status", "expected_message"),
    [
        (["no-such-program"], 127, "failed: cannot run no-such-program"),
        (["--cpu", "64", "true"], 1, "no node can hold cpu 64: the largest, "),
        (["--time", "100ms", "sleep", "60"], 124, "ran out of time"),
        (["--queue", "nowhere", "true"], 1, "there is no queue root.nowhere"),
        (["--memory", "lots", "true"], 1, "'lots' is not a quantity"),
        (["--affinity", "zone near a", "true"], 2, "expected KEY In|NotIn"),
        (["--affinity", "zone NotIn (a)", "true"], 2, "expected KEY In|NotIn"),
        (["--node", "no-such-node", "true"], 1, "there is no node no-such-node"),
    ],
)
def test_run_reports_errors_with_exit_code_and_message(
    cluster, arguments, status, expected_message
):
    result = cluster.run_cli("run", *arguments)
    assert (result.returncode, expected_message in result.stderr) == (status, True), result.stderr


def test_run_prints_the_pending_reason_and_cancels_on_sigint(cluster):
    with start_clew(cluster, "run", "--cpu=64", "--memory=1Mi", "--wait", "--id=w", "true") as run:
        assert run.stderr.readline().startswith("clew: waiting: no node can hold")
        run.send_signal(signal.SIGINT)
        assert run.wait(TIMEOUT) == 130
    assert cluster.create_client().application("w").state == "cancelled"


def test_run_survives_a_service_restart(cluster, tmp_path):
    script = f"echo before; {make_wait_script(tmp_path / 'go')}; echo after; exit 9"
    with start_clew(cluster, "run", "sh", "-c", script) as run:
        assert run.stdout.readline() == "before\n"
        cluster.kill()
        (tmp_path / "go").touch()
        cluster.start()
        assert (run.stdout.read(), run.wait(TIMEOUT)) == ("after\n", 9)


def test_logs_prints_the_output_of_a_detached_job(cluster):
    id = cluster.run_cli("run", "--detach", "sh", "-c", "sleep 0.2; echo hi").stdout.strip()
    assert cluster.run_cli("logs", "-f", id).stdout == "hi\n"
    line = json.loads(cluster.run_cli("logs", "--json", id).stdout)
    assert (line["stream"], line["text"]) == ("stdout", "hi\n")

    (container,) = submit_requests(
        cluster.create_client(), make_shell_request("sleep 0.2; echo there >&2")
    ).containers
    assert cluster.run_cli("logs", "-f", container).stderr == "there\n"
    assert "no application or container nothing" in cluster.run_cli("logs", "nothing").stderr


def test_untrusted_output_keeps_colors_and_escapes_other_control_sequences(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO())
    monkeypatch.setattr(terminal, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stdout", terminal)
    chunks = [b"\x1b[3", b"1mr\xc3", b"\xa9d\x1b]0;title\x07\n"]
    LogPrinter(trusted=False).print_excerpt(
        OutputExcerpt("c", 0, [OutputChunk("stdout", data) for data in chunks])
    )
    assert terminal.buffer.getvalue().decode() == "\x1b[31mréd\\x1b]0;title\\x07\n"


def run_in_shell(cluster, script, cwd=None):
    """Run `script` in sh, in which `clew` is the command under test, and return bytes."""
    variables = make_isolated_environment(
        cluster.directory, CLEW_URL=cluster.url, CLEW_TOKEN=cluster.token
    )
    prelude = f'clew() {{ {shlex.join(CLEW)} "$@"; }}\n'.encode()
    return subprocess.run(
        ["sh", "-c", prelude + script],
        env=variables,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=TIMEOUT,
    )


def test_command_inherits_umask_and_limits_but_not_host_variables(cluster):
    result = run_in_shell(
        cluster,
        b"""umask 077; ulimit -S -s 4096; ulimit -S -n 200
        export HOSTNAME=login-1 SSH_AUTH_SOCK=/agent CLEW_GANG_RANK=3 DISPLAY=:0
        clew run -q --env DISPLAY=:1 -- sh -c 'umask; ulimit -s; ulimit -n; env'""",
    )

    lines = result.stdout.decode().splitlines()
    assert lines[:3] == ["0077", "4096", "200"]
    assert not {"HOSTNAME=login-1", "SSH_AUTH_SOCK=/agent", "CLEW_GANG_RANK=3"} & set(lines)
    assert "DISPLAY=:1" in lines


def test_bytes_that_are_not_utf8_reach_the_command(cluster, tmp_path):
    # The second argument is valid UTF-8 from the range that escapes raw bytes.
    result = run_in_shell(
        cluster,
        b"""mkdir d\xe9; cd d\xe9; export VALUE=\xff\xc3\xa9
        clew run -q -- sh -c 'echo "$0 $1 $VALUE ${PWD##*/}"' caf\xe9 \xee\xbe\x80""",
        tmp_path,
    )

    assert (result.stdout, result.stderr) == (b"caf\xe9 \xee\xbe\x80 \xff\xc3\xa9 d\xe9\n", b"")


def test_redirected_input_gets_a_warning(cluster):
    assert "standard input is not passed" in cluster.run_cli("run", "cat", input="data").stderr


def test_reused_application_id_is_rejected(cluster):
    arguments = ("--id", "exp1", "--", "echo", "first")
    assert cluster.run_cli("run", *arguments).stdout == "first\n"

    result = cluster.run_cli("run", "--wait", *arguments)

    assert (result.returncode, result.stdout) == (1, "")
    assert "--id: application exp1 has already run (succeeded)" in result.stderr


def test_pinned_command_preempts_only_with_preempt(cluster):
    client = cluster.create_client()
    (node,) = client.nodes()
    blocker = submit_requests(
        client,
        make_shell_request("sleep 60", resources={"cpu": 4}, preemptible=False, requeue=False),
    )
    wait_for_state(client, blocker.containers[0], "running")

    with start_clew(
        cluster, "run", "--node", node.id, "--cpu=1", "--memory=64Mi", "true"
    ) as waiter:
        assert waiter.stderr.readline().startswith("clew: waiting: ")
        assert client.container(blocker.containers[0]).state == "running"

        assert cluster.run_cli("run", "--node", node.id, "--preempt", "true").returncode == 0
        assert client.container(blocker.containers[0]).state == "preempted"
        assert waiter.wait(TIMEOUT) == 0


def test_failed_member_stops_the_gang_and_decides_the_status(cluster):
    script = "[ $CLEW_GANG_RANK = 1 ] && exit 7; sleep 60"

    result = cluster.run_cli("run", "--count", "2", "--gang", "--", "sh", "-c", script)

    assert result.returncode == 7
    assert re.search(r"gang ended because rank 1 \(.*\) failed with status 7\n$", result.stderr)


def test_gang_members_continue_with_on_member_failure_continue(cluster):
    script = "[ $CLEW_GANG_RANK != 0 ] && exit 3; sleep 0.5; echo finished"
    options = ("-q", "--count", "3", "--gang", "--on-member-failure", "continue")

    result = cluster.run_cli("run", *options, "--", "sh", "-c", script)

    assert (result.returncode, result.stdout) == (3, "finished\n")
    assert result.stderr == "clew: 2 of 3 did not succeed: indexes 1-2 failed with status 3\n"


def test_output_beyond_the_retained_size_is_complete(cluster):
    result = run_in_shell(cluster, b"clew run -q -- head -c 200000000 /dev/zero | wc -c")

    assert (result.stdout.strip(), result.stderr) == (b"200000000", b"")


def test_corrected_outcome_of_a_lost_attempt_decides_status_and_output(
    service, start_agent, tmp_path
):
    agent = start_agent(
        service, "n1", "--resources", "cpu=1,memory=1Gi", "--heartbeat-timeout", "3s"
    )
    script = f"echo before; {make_wait_script(tmp_path / 'go')}; echo after; touch {tmp_path}/done"
    with start_clew(service, "run", "--retries", "1", "--", "sh", "-c", script) as run:
        assert run.stdout.readline() == "before\n"
        agent.kill()
        (tmp_path / "go").touch()
        assert any("may be missing" in line for line in run.stderr)
        wait_until((tmp_path / "done").exists)

        agent.start()

        assert (run.stdout.read(), run.wait(TIMEOUT)) == ("after\n", 0)
