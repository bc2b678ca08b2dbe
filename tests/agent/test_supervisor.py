"""A real supervisor without an agent: time limits, stalls, crashes and backpressure."""

import asyncio
import math
import os
import signal

import pytest

from clew.service.agent.supervisor import output, processes
from clew.service.agent.supervisor.backpressure import ReaderLeases
from clew.service.agent.supervisor.clock import get_uptime
from clew.service.agent.supervisor.messages import Acknowledge, Spawn
from clew.service.agent.supervisor_client import SupervisorClient
from clew.service.wire.agent_protocol import StopCommand
from tests.support.agent import (
    get_supervisor_pid,
    is_alive,
    make_wait_script,
    make_work,
    stop_supervisor,
    suspend_process,
)
from tests.support.service import TIMEOUT, wait_until

OUTPUT_LIMIT = 2**18


class SupervisorHarness:
    def __init__(self, directory):
        self.directory = directory
        self.client = SupervisorClient(directory)

    async def reconnect_client(self):
        self.client.close()
        self.client = SupervisorClient(self.directory)
        return await self.client.open()

    def spawn_script(self, script, id="c", **fields):
        command, environment = ("sh", "-c", script), {"PATH": os.defpath}
        cwd = str(self.directory)
        self.client.send([Spawn(make_work(id), command, cwd, environment, OUTPUT_LIMIT, **fields)])

    async def wait_for_end(self):
        async with asyncio.timeout(TIMEOUT):
            while not (ends := (await self.client.receive_update()).ends):
                pass
        return ends[0]

    def read_output(self, offset=0):
        return output.read_excerpt(self.directory / output.OUTPUT_DIRECTORY / "c", offset, 2**20)

    def wait_for_pid(self):
        """Return the pid that the container has printed."""
        return int(wait_until(lambda: self.read_output().pieces)[0].data)


@pytest.fixture
async def supervisor(tmp_path):
    supervisor = SupervisorHarness(tmp_path)
    await supervisor.reconnect_client()
    yield supervisor
    supervisor.client.close()
    stop_supervisor(tmp_path)


async def test_time_limit_is_enforced_with_no_agent(supervisor):
    supervisor.spawn_script("trap '' TERM; echo $$; exec sleep 60", max_runtime=1, grace=0.3)
    pid = supervisor.wait_for_pid()
    supervisor.client.close()
    wait_until(lambda: not is_alive(pid))

    (end,) = (await supervisor.reconnect_client()).ends or [await supervisor.wait_for_end()]

    assert (end.exit_code, end.signalled, end.stop_reason) == (137, True, "expired")
    assert end.runtime >= 1.3


@pytest.mark.parametrize(("max_runtime", "expected_exit_code"), [(60, 0), (None, 143)])
async def test_services_expiry_applies_only_without_a_limit_on_the_node(
    supervisor, max_runtime, expected_exit_code
):
    supervisor.spawn_script("sleep 0.5", max_runtime=max_runtime)
    supervisor.client.send([StopCommand("c", 10, "expired")])
    assert (await supervisor.wait_for_end()).exit_code == expected_exit_code


async def test_stopped_process_runs_its_sigterm_handler(supervisor):
    supervisor.spawn_script("trap 'exit 7' TERM; echo $$; kill -STOP $$")
    pid = supervisor.wait_for_pid()
    wait_until(lambda: processes.read_process(pid).state == "T")
    supervisor.client.send([StopCommand("c", 10, "cancelled")])
    end = await supervisor.wait_for_end()
    assert (end.exit_code, end.stop_reason) == (7, "cancelled")


async def test_stall_does_not_use_up_the_grace_period(supervisor, tmp_path):
    handler = f"touch signalled; {make_wait_script('resumed')}; sleep 0.2; exit 7"
    supervisor.spawn_script(f"trap '{handler}' TERM; echo $$; sleep 60 & wait")
    supervisor.wait_for_pid()
    supervisor.client.send([StopCommand("c", 2)])
    wait_until((tmp_path / "signalled").exists)
    with suspend_process(get_supervisor_pid(tmp_path)):
        await asyncio.sleep(2.1)
    (tmp_path / "resumed").touch()
    assert (await supervisor.wait_for_end()).exit_code == 7


async def test_exit_during_a_stall_is_not_reported_as_an_expiry(supervisor, tmp_path):
    supervisor.spawn_script(f"echo $$; {make_wait_script('exit')}", max_runtime=1.5)
    pid = supervisor.wait_for_pid()
    with suspend_process(get_supervisor_pid(tmp_path)):
        (tmp_path / "exit").touch()
        await asyncio.sleep(1.5)
        wait_until(lambda: not is_alive(pid))
    end = await supervisor.wait_for_end()
    assert (end.exit_code, end.stop_reason) == (0, None)


async def test_spawn_from_a_closed_connection_never_starts(supervisor, tmp_path):
    with suspend_process(get_supervisor_pid(tmp_path)):
        supervisor.spawn_script("touch ran")
        supervisor.client.close()
    # With no agent and no jobs, the supervisor exits after reading all that was sent.
    wait_until(lambda: get_supervisor_pid(tmp_path) is None)
    inventory = await supervisor.reconnect_client()
    assert (inventory.running, inventory.ended, (tmp_path / "ran").exists()) == ([], [], False)


async def test_killed_supervisors_container_is_not_charged_for_time_after_its_exit(
    supervisor, tmp_path
):
    start_time = get_uptime()
    supervisor.spawn_script(f"sleep 1.7; echo $$; {make_wait_script('exit')}")
    pid = supervisor.wait_for_pid()
    stop_supervisor(tmp_path, signal.SIGKILL)
    (tmp_path / "exit").touch()
    wait_until(lambda: not is_alive(pid))
    max_runtime = get_uptime() - start_time
    await asyncio.sleep(0.5)

    (end,) = (await supervisor.reconnect_client()).ends or [await supervisor.wait_for_end()]

    assert (end.lost, end.never_started, end.blame) == (True, False, None)
    assert 0 < end.runtime <= max_runtime


async def test_container_blocks_for_its_slowest_reader_within_the_output_limit(supervisor):
    supervisor.spawn_script("head -c 2000000 /dev/zero")
    supervisor.client.send([Acknowledge("fast", {"c": 2**40}), Acknowledge("slow", {"c": 0})])
    wait_until(lambda: supervisor.read_output().written > OUTPUT_LIMIT / 2)
    await asyncio.sleep(0.2)
    assert supervisor.read_output().written <= OUTPUT_LIMIT

    byte_count = offset = 0
    while byte_count < 2_000_000:
        wait_until(lambda offset=offset: supervisor.read_output(offset).pieces)
        excerpt = supervisor.read_output(offset)
        assert not excerpt.dropped
        byte_count, offset = byte_count + sum(len(p.data) for p in excerpt.pieces), excerpt.next
        supervisor.client.send([Acknowledge("slow", {"c": offset})])
    assert (await supervisor.wait_for_end()).exit_code == 0


def test_reader_lease_expires_but_is_extended_while_disconnected():
    leases = ReaderLeases(now=0)
    assert [leases.get_unread_offset(now) for now in (4, 6)] == [0, math.inf]
    leases.renew_lease("reader", 7, now=10)
    assert [leases.get_unread_offset(now) for now in (39, 41)] == [7, math.inf]
    leases.renew_all(20, is_connected=False)
    assert [leases.get_unread_offset(now) for now in (619, 621)] == [7, math.inf]
    leases.renew_all(300, is_connected=True)
    assert [leases.get_unread_offset(now) for now in (329, 331)] == [7, math.inf]
    leases.renew_all(340, is_connected=False)
    assert leases.get_unread_offset(341) == math.inf
