"""A large command is validated in slices, between which reads are served, and commits whole."""

import asyncio

import pytest

from clew.service.engine.commands import slicing
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.wire.errors import InvalidError
from clew.service.wire.requests import ApplicationSpec, RequestSpec
from tests.scheduling.scheduler_harness import ADMIN, create_config_command

LARGE_COUNT = slicing.MAX_UNSLICED_ITEMS + 1
SPEC = ApplicationSpec(requests=[RequestSpec({"cpu": 1})])


@pytest.fixture(autouse=True)
def suspend_at_every_yield(monkeypatch):
    monkeypatch.setattr(slicing, "_SLICE_SECONDS", 0)


def count_applications(cluster):
    return len(cluster.applications)


async def read_until_idle(harness, render):
    """Return the result of each read that starts while the engine runs its queued commands."""
    engine_task = asyncio.create_task(harness.run_until_idle())
    results = []
    while not engine_task.done():
        await asyncio.sleep(0)
        results.append((await harness.engine.read_state(render))[0])
    await engine_task
    return results


async def test_reads_during_a_large_submission_see_none_or_all_of_it(harness):
    commit_counts = []
    harness.engine.commit_listeners.append(
        lambda *_: commit_counts.append(count_applications(harness.cluster))
    )
    reply = harness.engine.enqueue_command(SubmitApplications([SPEC] * LARGE_COUNT), ADMIN)

    counts = await read_until_idle(harness, count_applications)

    assert set(counts) == {0, LARGE_COUNT}
    assert counts.count(0) >= LARGE_COUNT
    assert set(commit_counts) == {LARGE_COUNT}
    assert len((await reply)[0]) == LARGE_COUNT


async def test_writes_around_a_large_submission_keep_their_order_and_do_not_block_reads(harness):
    for count in (1, LARGE_COUNT, 2):
        harness.engine.enqueue_command(SubmitApplications([SPEC] * count), ADMIN)

    counts = await read_until_idle(harness, count_applications)

    assert counts.count(1) >= LARGE_COUNT
    assert counts[-1] == LARGE_COUNT + 3


async def test_an_invalid_last_item_rejects_the_whole_submission(harness):
    specs = [*[SPEC] * LARGE_COUNT, ApplicationSpec(requests=[RequestSpec({})])]
    position = harness.cluster.position

    with pytest.raises(InvalidError, match=rf"^\[{LARGE_COUNT}\]\.requests\[0\]\.resources"):
        await harness.send_command(SubmitApplications(specs))

    assert harness.cluster.position == position


async def test_reads_are_served_while_a_large_queue_file_is_validated(harness):
    queues = ", ".join(f"{{name: q{index}}}" for index in range(LARGE_COUNT))
    text = f"partitions: [{{queues: [{{name: root, queues: [{queues}]}}]}}]"
    harness.engine.enqueue_command(create_config_command(text), ADMIN)

    is_applied = await read_until_idle(harness, lambda cluster: cluster.config_event.text == text)

    assert is_applied.count(False) >= 3
    assert is_applied[-1]
