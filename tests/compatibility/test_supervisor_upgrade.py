"""A current agent with the supervisor that an agent of release 1.0.0 left running."""

from contextlib import closing

from tests.support.agent import (
    AgentProcess,
    get_supervisor_pid,
    make_shell_request,
    make_wait_script,
    read_output,
    run_to_completion,
    submit_requests,
    suspend_process,
    wait_for_state,
)
from tests.support.service import CLEW, TIMEOUT, ServiceProcess, wait_until


def test_old_supervisor_is_monitored_and_then_replaced_when_idle(release_command, tmp_path):
    with (
        ServiceProcess(tmp_path) as service,
        closing(AgentProcess(service, "n1", "--resources", "cpu=2")) as agent,
    ):
        client, ran = service.create_client(), tmp_path / "ran"
        agent.command = release_command
        agent.start()
        (id,) = submit_requests(
            client, make_shell_request(f"{make_wait_script(tmp_path / 'exit')}; exit 3")
        ).containers
        wait_for_state(client, id, "running")
        old_pid = get_supervisor_pid(agent.data)
        agent.kill()
        agent.command = CLEW
        agent.start()

        with suspend_process(old_pid):
            submission = submit_requests(client, make_shell_request(f"echo once >> {ran}"))
            assert "is not responding" in wait_until(lambda: client.node("n1").problem)
        assert client.wait(submission.id, TIMEOUT).state == "succeeded"
        assert (ran.read_text(), get_supervisor_pid(agent.data)) == ("once\n", old_pid)

        (tmp_path / "exit").touch()
        assert wait_for_state(client, id, "released").exit_code == 3
        assert (
            read_output(
                client, run_to_completion(client, make_shell_request("umask", umask=0o077)).id
            )
            == "0077\n"
        )
        assert read_output(client, id) == ""
