"""what-if on logs with node-measured run times, corrections, pauses, gang stops and clock steps."""

import pytest
from msgspec.structs import replace

from clew.events import event_types
from clew.events.specs import AGENT_DISCONNECTED_TAINT
from clew.events.units import SECOND
from clew.service.engine.commands.containers import ReleaseContainers
from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.engine.commands.transaction import Command
from clew.service.engine.engine import OPERATOR
from clew.service.simulation.engine_driver import VIRTUAL_START_TIME, EngineDriver
from clew.service.simulation.simulate import build_default_config
from clew.service.simulation.what_if import run_what_if
from clew.service.storage.memory_storage import MemoryStorage
from clew.service.wire.requests import ApplicationSpec, NodeSpec, ReleaseSpec, RequestSpec
from tests.testing.support import list_allocations


class EmitEvents(Command[None]):
    events: tuple

    def run(self, tx):
        for event in self.events:
            tx.emit(event)


class LogBuilder(EngineDriver):
    async def execute(self, command):
        reply = self.engine.enqueue_command(command, OPERATOR)
        await self.run_until_idle()
        return reply.result()

    async def emit(self, *events):
        await self.execute(EmitEvents(events))

    async def submit_application(self, id, cpu=2, **options):
        request = RequestSpec({"cpu": cpu}, **options)
        await self.execute(SubmitApplications([ApplicationSpec(id=id, requests=[request])]))
        return self.get_container_ids(id)

    async def release_containers(self, ids, exit_code=None):
        await self.execute(ReleaseContainers(ReleaseSpec(ids, exit_code)))

    async def advance_seconds(self, seconds):
        end = self.clock.now() + seconds * SECOND
        await self.run_until(end)
        self.clock.advance_to(end)

    def get_container_ids(self, application):
        containers = self.engine.cluster.containers.values()
        return [c.id for c in containers if c.request.application.id == application]


@pytest.fixture
async def builder():
    """A log with one confirming node of two CPUs."""
    builder = LogBuilder(MemoryStorage("test"), VIRTUAL_START_TIME)
    await builder.start_engine(
        [build_default_config(), RegisterNodes([NodeSpec("n1", {"cpu": 2}, confirms=True)])]
    )
    return builder


def build_measurement(runtime, delay):
    return {"runtimes": [runtime * SECOND], "delays": [delay * SECOND]}


async def test_end_reported_after_an_outage_uses_the_measured_runtime(builder):
    first = await builder.submit_application("first")
    second = await builder.submit_application("second")
    await builder.advance_seconds(100)
    measurement = build_measurement(runtime=20, delay=80)
    await builder.emit(
        event_types.ContainerReleased("first", first, ["n1"], reason="completed", **measurement)
    )
    await builder.advance_seconds(100)
    await builder.release_containers(second)

    result, _ = await run_what_if(builder.storage.log, build_default_config(), None)

    assert result.total.actual.utilisation == {"cpu": (20 + 100) / 200}
    assert (result.total.actual.max_wait, result.total.what_if.max_wait) == (100, 20)


async def test_correction_replaces_the_runtime_of_a_lost_container(builder):
    first = await builder.submit_application("first")
    second = await builder.submit_application("second")
    await builder.advance_seconds(100)
    await builder.emit(event_types.ContainerLost("first", first, ["n1"]))
    await builder.advance_seconds(100)
    measurement = build_measurement(runtime=20, delay=180)
    await builder.emit(
        event_types.ContainerCorrected("first", first, ["n1"], reason="completed", **measurement)
    )
    await builder.release_containers(second)

    result, _ = await run_what_if(builder.storage.log, build_default_config(), None)

    assert result.total.actual.utilisation == {"cpu": (20 + 100) / 200}
    assert result.total.what_if.max_wait == 20


async def test_pause_is_replayed(builder):
    first = await builder.submit_application("first")
    await builder.advance_seconds(10)
    await builder.emit(event_types.ServicePaused())
    second = await builder.submit_application("second")
    await builder.release_containers(first)
    await builder.advance_seconds(50)
    await builder.emit(event_types.ServiceResumed())
    await builder.advance_seconds(10)
    await builder.release_containers(second)

    result, replayed = await run_what_if(builder.storage.log, build_default_config(), None)

    assert result.total.actual.max_wait == 50
    assert await list_allocations(replayed) == await list_allocations(builder.storage.log)


async def test_deallocated_container_waits_until_its_second_allocation(builder):
    ids = await builder.submit_application("job")
    await builder.advance_seconds(10)
    await builder.emit(
        event_types.ServicePaused(), event_types.ContainerDeallocated("job", ids, ["n1"])
    )
    await builder.advance_seconds(50)
    await builder.emit(event_types.ServiceResumed())
    await builder.advance_seconds(40)
    await builder.release_containers(ids)

    result, _ = await run_what_if(builder.storage.log, build_default_config(), None)

    assert (result.total.actual.max_wait, result.total.actual.utilisation) == (60, {"cpu": 0.4})


async def test_node_gets_no_work_while_its_agent_was_disconnected(builder):
    spec = builder.engine.cluster.nodes["n1"].spec
    await builder.emit(replace(spec, taints=(AGENT_DISCONNECTED_TAINT,)))
    await builder.submit_application("job")
    await builder.advance_seconds(40)
    await builder.emit(spec)

    result, _ = await run_what_if(builder.storage.log, build_default_config(), None)

    assert (result.total.actual.max_wait, result.total.what_if.max_wait) == (40, 40)


async def test_retry_that_a_correction_withdrew_is_not_cancelled_in_the_replay(builder):
    blocker = await builder.submit_application("blocker", cpu=1)
    ids = await builder.submit_application("job", cpu=1, retries=1)
    options = builder.engine.cluster.containers[ids[0]].request.options
    await builder.advance_seconds(50)
    await builder.emit(
        event_types.NodeDrained("n1"),
        event_types.ContainerLost("job", ids, ["n1"]),
        event_types.ContainerRequested(
            "job", ["retry"], {"cpu": 1}, terms=options, attempt=2, retried=1, replaces=ids[0]
        ),
    )
    await builder.advance_seconds(10)
    await builder.emit(
        event_types.ContainerCorrected(
            "job", ids, ["n1"], reason="completed", **build_measurement(20, 40)
        ),
        event_types.ContainerReleased("job", ["retry"], [""], reason="cancelled"),
        event_types.NodeUndrained("n1"),
    )
    await builder.advance_seconds(40)
    await builder.release_containers(blocker)

    result, _ = await run_what_if(
        builder.storage.log, build_default_config(), [NodeSpec("small", {"cpu": 1})]
    )

    # On one CPU the job waits for the blocker, past the time at which its retry was withdrawn.
    assert (result.total.what_if.placed, result.total.what_if.max_wait) == (2, 100)


async def test_gang_is_stopped_and_retried_as_recorded(builder):
    await builder.execute(RegisterNodes([NodeSpec("n1", {"cpu": 2}, confirms=False)]))
    options = {"count": 2, "gang": "g", "retries": 1, "on_member_failure": "stop_gang"}
    members = await builder.submit_application("gang", cpu=1, **options)
    await builder.advance_seconds(30)
    await builder.release_containers(members[:1], exit_code=1)
    await builder.advance_seconds(20)
    await builder.release_containers(builder.get_container_ids("gang"))

    result, replayed = await run_what_if(builder.storage.log, build_default_config(), None)

    assert len(await list_allocations(replayed)) == 4
    assert await list_allocations(replayed) == await list_allocations(builder.storage.log)
    assert result.total.what_if == result.total.actual


@pytest.mark.parametrize("offset", [-86400 * SECOND, 365 * 86400 * SECOND])
async def test_clock_step_changes_no_wait_or_runtime(builder, offset):
    first = await builder.submit_application("first")
    second = await builder.submit_application("second")
    await builder.advance_seconds(10)
    builder.clock.step_wall_clock(offset)
    await builder.submit_application("third")
    await builder.advance_seconds(10)
    await builder.release_containers(first)
    await builder.advance_seconds(10)
    await builder.release_containers(second)

    result, _ = await run_what_if(builder.storage.log, build_default_config(), None)

    assert builder.clock.now() == VIRTUAL_START_TIME + 30 * SECOND + offset
    assert result.total.actual.max_wait == 20
    assert result.total.what_if == result.total.actual
