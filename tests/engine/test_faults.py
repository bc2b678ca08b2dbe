"""The engine recovers from internal errors and from failed appends."""

import pytest

from clew.events import event_types
from clew.events.log import StoreError
from clew.events.units import SECOND
from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from clew.service.engine.clock import VirtualClock
from clew.service.engine.commands.applications import CancelWorkload
from clew.service.engine.commands.nodes import DrainNode, RegisterNodes
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.engine.commands.transaction import Command
from clew.service.engine.engine import Engine
from clew.service.scheduling.partition_scheduler import PartitionScheduler
from clew.service.storage.memory_storage import MemoryStorage
from clew.service.wire.errors import ClewError, InvalidError, UnavailableError
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.scheduling.scheduler_harness import ADMIN, START, create_config_command


@pytest.fixture
async def engine():
    engine = Engine(MemoryStorage(), VirtualClock(START))
    await engine.start(
        lambda _: [
            create_config_command(BUILT_IN_QUEUE_FILE),
            RegisterNodes([NodeSpec("n", {"cpu": 4})]),
        ]
    )
    return engine


async def send_command(engine, command):
    reply = engine.enqueue_command(command, ADMIN)
    if not await engine.run_iteration():
        engine.resume_writes()
    return await reply


def create_submission(id):
    return SubmitApplications([ApplicationSpec(id, requests=[RequestSpec({"cpu": 1})])])


class FailingCommand(Command):
    error: Exception

    def run(self, tx):
        tx.emit(event_types.NodeDrained("n"))
        raise self.error


@pytest.mark.parametrize("error", [ZeroDivisionError(), InvalidError("raised after an event")])
async def test_command_that_raises_after_emitting_is_rolled_back(engine, error):
    position = engine.durable_position

    with pytest.raises(ClewError, match="internal error, and changed nothing"):
        await send_command(engine, FailingCommand(error))

    assert await engine.read_state(lambda cluster: cluster.nodes["n"].state) == ("active", position)


async def test_application_that_crashes_the_scheduler_can_be_cancelled(engine, monkeypatch):
    start = PartitionScheduler._allocate_unit

    def fail_on_poison(scheduler, unit):
        assert unit.request.application.id != "poison"
        start(scheduler, unit)

    monkeypatch.setattr(PartitionScheduler, "_allocate_unit", fail_on_poison)
    with pytest.raises(UnavailableError):
        await send_command(engine, create_submission("poison"))
    await send_command(engine, create_submission("poison"))
    await send_command(engine, create_submission("valid"))

    await send_command(engine, CancelWorkload("poison"))
    engine.clock.advance_to(engine.get_next_wake_time())
    await engine.run_iteration()

    assert engine.clock.now() == START + 10 * SECOND
    assert {id: app.state for id, app in engine.cluster.applications.items()} == {
        "valid": "running"
    }


def fail_next_append(engine, monkeypatch, *, is_stored):
    """Make the next append raise `StoreError`, after storing its commit if `is_stored`."""
    log = engine.storage.log
    append = log.append

    async def failing_append(*arguments):
        monkeypatch.setattr(log, "append", append)
        if is_stored:
            await append(*arguments)
        raise StoreError("connection reset")

    monkeypatch.setattr(log, "append", failing_append)


@pytest.mark.parametrize("is_stored", [True, False])
async def test_failed_append_is_published_only_if_it_was_stored(engine, monkeypatch, is_stored):
    published, reported_positions = [], []
    engine.commit_listeners.append(
        lambda records, _: published.append(
            ([record.event for record in records], engine.cluster.nodes["n"].state)
        )
    )
    monkeypatch.setattr(engine.storage, "on_commit", lambda c: reported_positions.append(c.last))
    fail_next_append(engine, monkeypatch, is_stored=is_stored)

    with pytest.raises(UnavailableError):
        await send_command(engine, DrainNode("n"))
    assert await engine.run_iteration()

    assert published == ([([event_types.NodeDrained("n")], "draining")] if is_stored else [])
    assert reported_positions == ([engine.durable_position] if is_stored else [])


@pytest.mark.parametrize(("is_stored", "expected_ids"), [(True, []), (False, ["leased"])])
async def test_outage_lasts_only_until_a_commit_is_stored(
    engine, monkeypatch, is_stored, expected_ids
):
    spec = ApplicationSpec("leased", keep_open=True, lease=10)
    await send_command(engine, SubmitApplications([spec]))
    fail_next_append(engine, monkeypatch, is_stored=is_stored)
    with pytest.raises(UnavailableError):
        await send_command(engine, DrainNode("n"))

    engine.clock.advance_by(11 * SECOND)
    assert await engine.run_iteration()

    # A lease that expires during an outage is restarted.
    assert list(engine.cluster.applications) == expected_ids
