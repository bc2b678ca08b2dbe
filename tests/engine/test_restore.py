"""After a restore, the nodes report what ran since the backup, and none of it runs again."""

import pytest

from clew.events.units import SECOND
from clew.service.engine.commands.applications import CancelWorkload
from clew.service.engine.commands.recovery import ReportMissingCommit, ResumeService
from clew.service.engine.commands.tokens import CreateToken, IssueAdminToken, authenticate_token
from clew.service.engine.commands.transaction import Caller
from clew.service.wire.agent_protocol import ContainerExit
from clew.service.wire.errors import ForbiddenError, UnavailableError
from clew.service.wire.requests import TokenSpec


async def test_containers_stay_pending_until_an_admin_resumes(harness):
    await harness.connect_agent(cpu=2)
    await harness.submit_job("unsent", requeue=False)
    await harness.restore_backup(harness.create_backup())
    await harness.connect_agent(cpu=2)

    [container] = harness.cluster.containers.values()
    assert harness.engine.scheduler.explain_container(container).code == "restored"
    with pytest.raises(ForbiddenError):
        await harness.send_command(ResumeService(), Caller("alice"))
    await harness.start()
    assert harness.get_live_states() == [("pending", 1)]

    await harness.send_command(ResumeService())
    assert harness.get_live_states() == [("allocated", 1)]


async def test_container_that_ended_after_the_backup_gets_its_reported_outcome(harness):
    await harness.connect_agent()
    [first], [second] = await harness.submit_job("first"), await harness.submit_job("second")
    first_workload = await harness.start_container(first)
    backup = harness.create_backup()
    await harness.send_report(ContainerExit(first, 0))
    second_workload = await harness.start_container(second)
    await harness.advance_clock(100)

    await harness.restore_backup(backup)
    await harness.connect_agent(
        ended=[
            (first_workload, ContainerExit(first, 0, runtime=5, age=95)),
            (
                second_workload,
                ContainerExit(second, 143, None, True, stop_reason="cancelled", runtime=7, age=88),
            ),
        ]
    )
    await harness.send_command(ResumeService())

    assert (harness.get_outcome("first"), harness.get_outcome("second")) == (
        "succeeded",
        "cancelled",
    )
    assert harness.cluster.finished[second].termination.runtime == 7 * SECOND
    assert not harness.cluster.containers


@pytest.mark.parametrize("seconds", [0, 60], ids=["pending", "reserved"])
async def test_container_started_after_the_backup_keeps_its_resources(harness, seconds):
    await harness.connect_agent()
    [first], [second] = await harness.submit_job("first"), await harness.submit_job("second")
    first_workload = await harness.start_container(first)
    await harness.advance_clock(seconds)
    assert harness.cluster.containers[second].state == ("reserved" if seconds else "pending")
    backup = harness.create_backup()
    await harness.send_report(ContainerExit(first, 0))
    second_workload = await harness.start_container(second)

    await harness.restore_backup(backup)
    orphans = await harness.connect_agent(
        running=[second_workload], ended=[(first_workload, ContainerExit(first, 0))]
    )
    await harness.send_command(ResumeService())
    await harness.submit_job("third")

    assert not orphans.ids
    assert list(harness.cluster.nodes["n1"].containers) == [second]


@pytest.mark.parametrize("order", [("n1", "n2"), ("n2", "n1")])
async def test_retry_that_ran_after_the_backup_is_not_repeated(harness, order):
    await harness.connect_agent("n1")
    await harness.connect_agent("n2")
    [first] = await harness.submit_job("job", retries=3)
    first_workload = await harness.start_container(first)
    backup = harness.create_backup()
    await harness.send_report(ContainerExit(first, 1))
    [retry] = harness.get_live_ids()
    retry_workload = await harness.start_container(retry)
    ended = {
        "n1": (first_workload, ContainerExit(first, 1, runtime=1)),
        "n2": (retry_workload, ContainerExit(retry, 0)),
    }

    await harness.restore_backup(backup)
    for node in order:
        await harness.connect_agent(node, ended=[ended[node]])
    await harness.send_command(ResumeService())

    assert harness.get_outcome("job") == "succeeded"
    assert harness.cluster.finished[retry].request.attempt == 2
    assert not harness.cluster.containers


async def test_preemption_after_the_backup_does_not_count_as_a_failure(harness):
    await harness.connect_agent()
    [id] = await harness.submit_job("job")
    workload = await harness.start_container(id)

    await harness.restore_backup(harness.create_backup())
    await harness.connect_agent(
        ended=[(workload, ContainerExit(id, 143, signalled=True, stop_reason="preempted"))]
    )

    assert harness.cluster.finished[id].state == "preempted"
    assert harness.get_live_states() == [("pending", 2)]


async def test_missing_commit_report_pauses_the_service_once(harness):
    await harness.connect_agent()
    node = Caller("n1", "node", node="n1")

    known_positions = await harness.send_command(ReportMissingCommit("n1", "sim"), node)

    assert harness.cluster.paused_at and harness.cluster.incarnation != "sim"
    assert known_positions["sim"] == 0
    await harness.send_command(ResumeService())
    await harness.send_command(ReportMissingCommit("n1", "sim"), node)
    assert harness.cluster.paused_at is None


async def test_only_node_tokens_and_new_admin_tokens_authenticate_during_a_pause(harness):
    specs = {
        "old-admin": TokenSpec("root", role="admin"),
        "old-user": TokenSpec("alice"),
        "node": TokenSpec(role="node", node="n1"),
        "reissued-admin": TokenSpec("root", role="admin"),
    }
    for secret, spec in specs.items():
        await harness.send_command(CreateToken(spec, secret))
    await harness.restore_backup(harness.create_backup())
    await harness.send_command(IssueAdminToken("root", "reissued-admin"))
    await harness.send_command(CreateToken(TokenSpec("bob"), "new-user"))

    def is_accepted(secret):
        try:
            return bool(authenticate_token(harness.cluster, secret, harness.clock.now()))
        except UnavailableError as error:
            assert error.code == "paused"
            return False

    secrets = [*specs, "new-user"]
    assert list(filter(is_accepted, secrets)) == ["node", "reissued-admin"]
    await harness.send_command(ResumeService())
    assert list(filter(is_accepted, secrets)) == secrets


async def test_pause_suspends_leases_gang_timeouts_and_heartbeats(harness):
    await harness.connect_agent(timeout=60)
    await harness.submit_job("leased", application={"lease": 60})
    await harness.submit_job("gang", count=2, gang="g", gang_timeout=60)
    await harness.restore_backup(harness.create_backup())

    await harness.advance_clock(3600)
    await harness.send_command(ResumeService())
    await harness.advance_clock(59)

    assert list(harness.cluster.applications) == ["leased", "gang"]
    assert not harness.cluster.nodes["n1"].lost
    await harness.advance_clock(1)
    assert not harness.cluster.applications
    assert harness.cluster.nodes["n1"].lost


async def test_attempts_missing_from_the_backup_are_adopted_into_one_application(harness):
    await harness.connect_agent()
    backup, ended = harness.create_backup(), []
    await harness.submit_job("job", retries=2, master=True)
    for exit_code in (1, 1, 0):
        [id] = harness.get_live_ids()
        ended.append((await harness.start_container(id), ContainerExit(id, exit_code, runtime=1)))
        await harness.send_report(ended[-1][1])

    await harness.restore_backup(backup)
    await harness.connect_agent(ended=ended)

    applications = {harness.cluster.finished[end.id].request.application.id for _, end in ended}
    assert (applications, harness.get_outcome("job")) == ({"job"}, "succeeded")


async def test_run_is_billed_once_even_if_the_restored_log_has_cancelled_it(harness):
    [id] = await harness.submit_job("job")
    backup = harness.create_backup()
    await harness.connect_agent()
    ended = [(await harness.start_container(id), ContainerExit(id, 0, runtime=12))]
    await harness.restore_backup(backup)
    await harness.send_command(CancelWorkload("job"))

    await harness.connect_agent(ended=ended)
    position = harness.cluster.position
    await harness.connect_agent(ended=ended)

    assert harness.cluster.finished[f"{id}@n1"].termination.runtime == 12 * SECOND
    assert harness.cluster.position == position
