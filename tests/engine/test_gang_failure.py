"""A gang of commands fails, and is retried, as a unit."""

import pytest

from clew.service.engine.commands.applications import CancelWorkload
from clew.service.wire.agent_protocol import ContainerExit
from clew.service.wire.errors import InvalidError


async def start_gang(harness, count=2, **fields):
    await harness.connect_agent(cpu=count)
    ids = await harness.submit_job("job", count=count, gang="g", **fields)
    await harness.send_report(started=ids)
    return ids


def stopped_end(id):
    return ContainerExit(id, 143, signalled=True, stop_reason="failed")


async def test_failure_of_a_member_stops_the_others(harness):
    rank0, rank1 = await start_gang(harness)

    await harness.send_report(ContainerExit(rank1, 1))
    assert harness.get_live_states() == [("stopping", 1)]
    await harness.send_report(stopped_end(rank0))

    termination = harness.cluster.finished[rank0].termination
    assert (termination.reason, termination.by) == ("cancelled", rank1)
    assert harness.get_outcome("job") == "failed"


async def test_retry_starts_every_member_together(harness):
    rank0, rank1, rank2 = await start_gang(harness, count=3, retries=1)

    await harness.send_report(ContainerExit(rank0, 0))
    await harness.send_report(ContainerExit(rank1, 1))
    assert {state for state, _ in harness.get_live_states()} == {"stopping", "pending"}
    await harness.send_report(stopped_end(rank2))

    assert harness.get_live_states() == [("allocated", 2)] * 3
    assert sorted(c.index for c in harness.cluster.containers.values()) == [0, 1, 2]
    await harness.send_report(*(ContainerExit(id, 0) for id in harness.get_live_ids()))
    assert harness.get_outcome("job") == "succeeded"


async def test_gang_fails_when_its_retries_are_exhausted(harness):
    await start_gang(harness, retries=1)
    for _ in range(2):
        first, second = harness.get_live_ids()
        await harness.send_report(ContainerExit(first, 1))
        await harness.send_report(ContainerExit(second, 1))
    assert harness.get_outcome("job") == "failed"


async def test_cancelled_gang_is_not_retried(harness):
    rank0, rank1 = await start_gang(harness, retries=1)
    await harness.send_report(ContainerExit(rank1, 1))

    await harness.send_command(CancelWorkload("job"))
    await harness.send_report(stopped_end(rank0))

    assert harness.get_outcome("job") == "cancelled"


async def test_continue_policy_keeps_the_other_members_running(harness):
    _, rank1 = await start_gang(harness, retries=1, on_member_failure="continue")

    await harness.send_report(ContainerExit(rank1, 1))

    assert harness.get_live_states() == [("running", 1), ("allocated", 2)]


async def test_on_member_failure_requires_a_gang(harness):
    with pytest.raises(InvalidError, match="on_member_failure"):
        await harness.submit_job("job", on_member_failure="stop_gang")
