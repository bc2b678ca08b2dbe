"""A stall or an outage of the service does not expire a node, a lease or a gang."""

import pytest

from clew.events.specs import AgentInfo
from clew.events.units import SECOND, to_microseconds
from clew.service.api.agents.session import AgentSession
from clew.service.engine.commands.applications import CancelWorkload
from clew.service.engine.commands.reconciliation import Orphans
from clew.service.wire.agent_protocol import ContainerExit, Hello, StopCommand
from clew.service.wire.requests import NodeSpec


async def simulate_stall(harness, seconds):
    harness.clock.advance_by(to_microseconds(seconds))
    harness.engine.report_stall(to_microseconds(seconds))
    await harness.run_until_idle()


async def restart_after(harness, seconds):
    harness.clock.advance_by(to_microseconds(seconds))
    await harness.start()


@pytest.mark.parametrize("interrupt", [simulate_stall, restart_after])
@pytest.mark.parametrize("seconds", [5.9, 12])
async def test_heartbeat_and_lease_timeouts_exclude_service_downtime(harness, interrupt, seconds):
    await harness.connect_agent(timeout=6)
    await harness.submit_job("leased", application={"lease": 6})

    await interrupt(harness, seconds)
    await harness.advance_clock(5)

    assert harness.get_live_states() == [("allocated", 1)]
    await harness.advance_clock(1)
    assert harness.cluster.nodes["n1"].lost


@pytest.mark.parametrize("interrupt", [simulate_stall, restart_after])
async def test_gang_timeout_that_expired_during_downtime_restarts(harness, interrupt):
    await harness.submit_job("gang", count=2, gang="g", gang_timeout=10)

    await interrupt(harness, 30)
    await harness.connect_agent(cpu=2)

    assert harness.get_live_states() == [("allocated", 1)] * 2


async def test_frequent_stalls_do_not_prevent_a_heartbeat_timeout(harness):
    await harness.connect_agent(timeout=60)
    for _ in range(20):
        await simulate_stall(harness, 1)
        await harness.advance_clock(5)
    assert harness.cluster.nodes["n1"].lost


async def test_stop_delayed_by_an_outage_gets_its_full_grace_period(harness):
    await harness.connect_agent()
    [id] = await harness.submit_job("job")
    workload = await harness.start_container(id)
    await harness.send_command(CancelWorkload("job"))
    await restart_after(harness, 60)

    session = AgentSession(Hello(NodeSpec("n1", {}), AgentInfo(), [workload]))
    session.orphans = Orphans()
    session.enqueue_due_commands(harness.cluster.nodes["n1"], harness.clock.now(), {}, None)

    assert session.outbox == [StopCommand(id, 15, "cancelled")]


async def test_job_that_ended_within_its_limit_during_an_outage_succeeds(harness):
    await harness.connect_agent()
    [id] = await harness.submit_job("job", max_runtime=4)
    workload = await harness.start_container(id)
    started_at = harness.clock.now()

    await restart_after(harness, 25)
    await harness.connect_agent(ended=[(workload, ContainerExit(id, 0, runtime=2, age=23))])

    termination = harness.cluster.finished[id].termination
    assert (termination.reason, termination.at) == ("completed", started_at + 2 * SECOND)


async def test_job_that_failed_within_its_limit_during_an_outage_is_retried(harness):
    await harness.connect_agent()
    [id] = await harness.submit_job("job", max_runtime=4, retries=1)
    workload = await harness.start_container(id)

    await restart_after(harness, 25)
    await harness.connect_agent(ended=[(workload, ContainerExit(id, 1, runtime=2, age=23))])

    assert harness.get_live_states() == [("allocated", 2)]


async def test_time_limit_fallback_does_not_reclassify_a_preemption_as_expired(harness):
    await harness.connect_agent()
    [id] = await harness.submit_job("job", max_runtime=4)
    workload = await harness.start_container(id)

    await restart_after(harness, 25)
    end = ContainerExit(id, 143, signalled=True, stop_reason="preempted", runtime=2, age=23)
    await harness.connect_agent(ended=[(workload, end)])

    assert harness.get_live_states() == [("allocated", 2)]
