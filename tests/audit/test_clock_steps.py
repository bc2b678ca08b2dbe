"""After a wrong clock is corrected, query results equal those of a service with a correct clock."""

import asyncio
from itertools import count

import msgspec
import pytest

from clew.events import event_types
from clew.events.log import StoreError
from clew.events.units import SECOND, format_rfc3339
from clew.service.engine.clock import VirtualClock
from clew.service.engine.commands.applications import CancelWorkload
from clew.service.engine.commands.containers import ReleaseContainers
from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.tokens import CreateToken, authenticate_token
from clew.service.wire.agent_protocol import ContainerExit
from clew.service.wire.errors import UnauthorizedError
from clew.service.wire.requests import NodeSpec, ReleaseSpec, TokenSpec
from tests.audit.engine_audit import get_cpu_seconds, open_audit_client
from tests.engine.harness import EngineHarness
from tests.scheduling.scheduler_harness import START

HOUR = 3600
DAY = 24 * HOUR
YEAR = 365 * DAY

FAIR_SHARE = """
partitions:
- name: default
  queues:
  - name: root
    submitacl: "*"
    queues:
    - name: default
      properties: {application.sort.policy: fair-share}
"""
MANUAL = {"command": None, "node_selector": {"kind": "manual"}}


class ClockHarness(EngineHarness):
    def __init__(self, start=START):
        super().__init__()
        self.clock = VirtualClock(start, "boot-0")
        self._boot_numbers = count(1)

    async def step_clock(self, mode, seconds, outage=0):
        """`mode` is `running`, `restart` (uptime is kept) or `reboot` (it is not)."""
        self.clock.step_wall_clock(round(seconds * SECOND))
        if mode == "running":
            return await self.run_until_idle()
        self.clock.advance_by(outage * SECOND)
        if mode == "reboot":
            self.clock.simulate_reboot(f"boot-{next(self._boot_numbers)}")
        return await self.start()

    async def create_token(self, expires):
        return (await self.send_command(CreateToken(TokenSpec("ann", expires=expires)))).token

    def is_token_valid(self, secret):
        try:
            return bool(authenticate_token(self.cluster, secret, self.clock.now()))
        except UnauthorizedError:
            return False

    async def get_steps(self):
        commits = await self.storage.log.read_commits(0, 10**6)
        events = (record.event for commit in commits for record in commit.decode_records())
        return [event for event in events if isinstance(event, event_types.ClockStepped)]


@pytest.fixture
async def harness():
    return await ClockHarness().start()


async def run_workload(initial_error, first_step, second_step, scale):
    """Run jobs before, between and after two clock steps. A `scale` of 0 disables the steps."""
    harness = await ClockHarness(START + initial_error * SECOND * scale).start(FAIR_SHARE)
    await harness.send_command(
        RegisterNodes([NodeSpec("manual", {"cpu": 100}, {"kind": "manual"})])
    )
    await harness.connect_agent("n1", cpu=1, gpu=1)
    on_agent = {"resources": {"cpu": 1, "gpu": 1}}
    [measured] = await harness.submit_job("measured", **on_agent)
    await harness.start_container(measured)
    await harness.submit_job("waits", **on_agent)
    await harness.submit_job("outlasts", **MANUAL)
    for phase, step in enumerate((first_step, second_step, None)):
        await harness.create_token("90d")
        # More events than fit in one block of history.
        ids = await harness.submit_job(f"within-{phase}", count=30, **MANUAL)
        await harness.submit_job(f"across-{phase}", **MANUAL)
        await harness.advance_clock(HOUR)
        await harness.send_command(ReleaseContainers(ReleaseSpec(ids, 0)))
        if phase == 1:
            await harness.send_report(ContainerExit(measured, 0, runtime=HOUR + 100, age=30))
        if phase:
            await harness.send_command(CancelWorkload(f"across-{phase - 1}"))
        if step:
            mode, seconds, outage = step
            await harness.step_clock(mode, seconds * scale, outage)
    return harness


def remove_positions(value):
    """Positions differ by the `clock.stepped` events, and token ids are random."""
    if isinstance(value, list | tuple):
        return [remove_positions(item) for item in value]
    if not isinstance(value, dict):
        return value
    is_token = value.get("type") == "token.created"
    ignored = ("position", "digest", "is_outage_measured", "id" if is_token else None)
    return {name: remove_positions(item) for name, item in value.items() if name not in ignored}


def collect_query_results(client):
    def filter_events(events):
        return [event for event in events if event["type"] != "clock.stepped"]

    times = [format_rfc3339(START + minutes * 60 * SECOND) for minutes in (30, 90, 150)]
    results = {
        "events": filter_events(client.events()),
        "filtered events": list(client.events(application="across-0")),
        "events in a period": filter_events(client.events(since=times[0], until=times[2])),
        "usage": client.usage("application"),
        "usage in periods": [client.usage("application", since=since) for since in times],
        "states": [client.state(at) for at in (*times, None)],
        "containers": list(client.finished_containers()),
        "applications": list(client.finished_applications(until=times[2])),
        "holders": list(client.gpu_holders("n1", 0)),
        "timeline": client.timeline(buckets=12),
        "explanations": [client.explain(id).attempts for id in ("waits", "across-0", "measured")],
        "starvation": client.starvation(queue="default"),
    }
    return remove_positions(msgspec.to_builtins(results))


def get_fair_share_usage(harness):
    usage = harness.cluster.partitions["default"].queues["root.default"].usage
    return [
        value for entry in usage.values() for value in (entry.updated_at - START, *entry.values)
    ]


@pytest.mark.parametrize(
    ("initial_error", "first_step", "second_step"),
    [
        (0, ("running", YEAR, 0), ("running", -YEAR, 0)),
        (0, ("running", -DAY, 0), ("restart", DAY, 60)),
        (0, ("restart", YEAR, 60), ("restart", -YEAR, 60)),
        (-DAY, ("running", DAY, 0), ("restart", 0, 60)),
        (YEAR, ("restart", -DAY, 60), ("running", DAY - YEAR, 0)),
        (YEAR, ("running", 0, 0), ("reboot", -YEAR, 0)),
        (0, ("reboot", YEAR, 60), ("running", -YEAR, 0)),
        (0, ("reboot", YEAR, 60), ("restart", -YEAR, 60)),
        (0, ("reboot", YEAR, 60), ("reboot", -YEAR, 0)),
        (0, ("reboot", -DAY, 0), ("running", DAY, 0)),
        (0, ("reboot", -DAY, 0), ("reboot", DAY, 0)),
        (0, ("reboot", 20, 600), ("running", -20, 0)),
        (0, ("reboot", -20, 600), ("running", 20, 0)),
    ],
    ids=str,
)
def test_query_results_match_those_of_a_correct_clock(
    tmp_path, initial_error, first_step, second_step
):
    reference, stepped = (
        asyncio.run(run_workload(initial_error, first_step, second_step, scale)) for scale in (0, 1)
    )

    assert asyncio.run(stepped.get_steps())
    assert get_fair_share_usage(stepped) == pytest.approx(get_fair_share_usage(reference))
    expiries = [[t.expires for t in item.cluster.tokens.values()] for item in (stepped, reference)]
    assert expiries[0] == expiries[1]
    with open_audit_client(reference, tmp_path / "reference") as client:
        expected = collect_query_results(client)
    for snapshot_effort in (1, 10**9):
        with open_audit_client(stepped, tmp_path / str(snapshot_effort), snapshot_effort) as client:
            for name, result in collect_query_results(client).items():
                assert result == expected[name], (name, snapshot_effort)


def test_a_step_is_a_public_event_and_part_of_an_explanation(tmp_path):
    harness = asyncio.run(run_workload(-DAY, ("running", DAY, 0), ("running", 0, 0), 1))

    with open_audit_client(harness, tmp_path / "data") as client:
        [event] = client.events(type="clock.*")
        assert (event["offset"], event["since"]) == (DAY, 1)
        assert "boot_id" not in next(iter(client.events(type="service.started")))
        assert get_cpu_seconds(client)["across-0"] == 2 * HOUR
        texts = [step.text for step in client.explain("across-0").story]
        assert any("clock stepped forward by 1d" in text for text in texts)
        assert "clock" not in str(client.explain("within-0").story)


@pytest.mark.parametrize("mode", ["running", "restart"])
@pytest.mark.parametrize("seconds", [YEAR, -YEAR])
async def test_deadlines_follow_elapsed_time(harness, mode, seconds):
    await harness.send_command(RegisterNodes([NodeSpec("manual", {"cpu": 2}, {"kind": "manual"})]))
    await harness.connect_agent("n1", timeout=3 * HOUR)
    await harness.submit_job("limited", max_runtime="3h", **MANUAL)
    await harness.submit_job("leased", application={"lease": "3h"}, **MANUAL)
    await harness.submit_job("gang", count=9, gang="g", gang_timeout="3h", **MANUAL)
    token = await harness.create_token("3h")
    await harness.advance_clock(HOUR)

    await harness.step_clock(mode, seconds)
    await harness.advance_clock(2 * HOUR - 1)

    assert harness.clock.now() == harness.clock.read_wall_clock()
    assert len(harness.cluster.applications) == 3
    assert harness.is_token_valid(token)
    assert not harness.cluster.nodes["n1"].lost
    await harness.advance_clock(2)
    assert not harness.cluster.applications
    assert not harness.is_token_valid(token)


async def test_an_expiry_date_does_not_move(harness):
    token = await harness.create_token(format_rfc3339(START + 2 * DAY * SECOND))

    await harness.step_clock("running", 3 * DAY)

    assert not harness.is_token_valid(token)


async def test_unconfirmed_outage_is_logged_and_a_later_step_revalidates_tokens(harness, caplog):
    token = await harness.create_token("90d")

    await harness.step_clock("reboot", YEAR)
    assert "365 days" in caplog.text and "treated as an outage" in caplog.text
    assert not harness.is_token_valid(token)

    await harness.step_clock("reboot", -YEAR, outage=60)
    assert "stepped back by 364 days" in caplog.text
    assert harness.is_token_valid(token)


async def test_suspend_or_measured_outage_is_not_a_clock_step(harness, caplog):
    token = await harness.create_token("90d")

    await harness.advance_clock(50 * DAY)
    await harness.step_clock("restart", 0, outage=50 * DAY)

    assert not await harness.get_steps()
    assert not harness.is_token_valid(token)
    assert not caplog.text


async def test_uptime_reset_with_the_same_boot_id_is_not_a_clock_step(harness):
    await harness.advance_clock(DAY)
    await harness.create_token("1h")
    harness.clock.simulate_reboot("boot-0")
    harness.clock.advance_by(60 * SECOND)

    await harness.start()

    assert not await harness.get_steps()


@pytest.mark.parametrize("seconds_per_hour", [0.2, -0.2])
async def test_drift_is_slewed_without_events(harness, seconds_per_hour):
    for _ in range(200):
        await harness.step_clock("running", seconds_per_hour)
        await harness.advance_clock(HOUR)

    assert abs(harness.clock.now() - harness.clock.read_wall_clock()) < SECOND
    await harness.step_clock("restart", 0)
    assert not await harness.get_steps()


async def test_failovers_between_skewed_clocks_do_not_accumulate(harness):
    for _ in range(3):
        await harness.step_clock("reboot", -60, outage=10)
        await harness.create_token("1h")
        await harness.step_clock("reboot", 60, outage=10)

    assert len(await harness.get_steps()) == 6
    assert harness.cluster.clock.total_offset == 0


async def test_a_step_whose_commit_fails_is_recorded_once(harness, monkeypatch):
    async def fail_append(*_):
        raise StoreError("disk full")

    harness.clock.step_wall_clock(DAY * SECOND)
    with monkeypatch.context() as patch:
        patch.setattr(harness.storage.log, "append", fail_append)
        assert not await harness.engine.run_iteration()
    harness.engine.resume_writes()
    await harness.run_until_idle()

    assert await harness.get_steps() == [event_types.ClockStepped(DAY * SECOND)]
    assert harness.clock.now() == harness.clock.read_wall_clock()
