"""A lost node that reconnects corrects the containers that were recorded as lost."""

import pytest

from clew.events.units import SECOND
from clew.service.wire.agent_protocol import ContainerExit


async def lose_job(harness, **fields):
    await harness.connect_agent(cpu=2, timeout=10)
    ids = await harness.submit_job("job", **fields)
    workloads = [await harness.start_container(id) for id in ids]
    await harness.advance_clock(60)
    assert {harness.cluster.finished[id].state for id in ids} == {"lost"}
    return workloads


@pytest.mark.parametrize("master", [False, True])
@pytest.mark.parametrize("retries", [0, 1])
async def test_job_that_exited_0_succeeds_and_its_retry_is_withdrawn(harness, retries, master):
    [workload] = await lose_job(harness, retries=retries, master=master)
    ended = [(workload, ContainerExit(workload.id, 0, runtime=3, age=57))]

    await harness.connect_agent(cpu=2, ended=ended)

    summary = harness.cluster.finished[workload.id]
    assert (summary.state, summary.reason, summary.runtime) == ("released", "completed", 3 * SECOND)
    assert harness.get_outcome("job") == "succeeded"
    position = harness.cluster.position
    await harness.connect_agent(cpu=2, ended=ended)
    assert harness.cluster.position == position


async def test_job_that_failed_keeps_its_retry(harness):
    [workload] = await lose_job(harness, retries=1)

    await harness.connect_agent(cpu=2, ended=[(workload, ContainerExit(workload.id, 3, runtime=3))])

    assert harness.cluster.finished[workload.id].exit_code == 3
    assert harness.get_live_states() == [("allocated", 2)]


async def test_application_succeeds_only_if_every_lost_container_completed(harness):
    first, second = await lose_job(harness, count=2)

    await harness.connect_agent(
        cpu=2, running=[second], ended=[(first, ContainerExit(first.id, 0, runtime=3))]
    )
    assert harness.get_outcome("job") == "failed"

    await harness.send_report(orphan_ends=[ContainerExit(second.id, 0, runtime=61)])
    assert harness.get_outcome("job") == "succeeded"


async def test_stopped_orphan_stays_lost_with_its_measured_runtime(harness):
    [workload] = await lose_job(harness)
    await harness.connect_agent(cpu=2, running=[workload])

    await harness.send_report(
        orphan_ends=[ContainerExit(workload.id, 0, signalled=True, runtime=61)]
    )

    summary = harness.cluster.finished[workload.id]
    assert (summary.state, summary.runtime) == ("lost", 61 * SECOND)
    assert harness.get_outcome("job") == "failed"


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        pytest.param({}, [], id="may have had effects"),
        pytest.param({"never_started": True}, [("allocated", 2)], id="never started"),
    ],
)
async def test_lost_command_runs_again_only_if_it_never_started(harness, end, expected):
    await harness.connect_agent()
    [id] = await harness.submit_job("job")

    await harness.send_report(ContainerExit(id, lost=True, **end))

    assert harness.get_live_states() == expected


async def test_command_that_never_reached_its_lost_node_is_not_billed(harness):
    await harness.connect_agent(timeout=10)
    [id] = await harness.submit_job("job")
    await harness.advance_clock(60)

    await harness.connect_agent()

    assert harness.cluster.finished[id].runtime == 0
