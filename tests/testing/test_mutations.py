"""Mutation tests: the checks must detect each injected bug without any `expect` step."""

import asyncio
import itertools

import pytest
from msgspec.structs import replace

from clew.events import event_types
from clew.projections import snapshot
from clew.projections.reducers import containers, dispatch
from clew.service.cli.commands import scenario as scenario_command
from clew.service.engine.commands.submit import DryRunSubmit, SubmitApplications
from clew.service.engine.engine import Engine
from clew.service.engine.heartbeat_monitor import HeartbeatMonitor
from clew.service.scheduling import partition_scheduler
from clew.service.scheduling.event_emitter import create_rule_cause
from clew.service.scheduling.pending import quota_index
from clew.service.scheduling.preemption import victims
from clew.service.scheduling.preemption.eligibility import ProjectedUsage
from clew.service.scheduling.preemption.eviction_tracker import EvictionTracker
from clew.service.scheduling.preemption.victim_selection import VictimSearch
from clew.service.scheduling.scheduler import Scheduler
from clew.service.scheduling.wait_queue import WaitQueue
from clew.service.testing.fuzz.generator import generate_scenario
from clew.service.testing.scenarios import livelock_guard
from clew.service.testing.scenarios.loader import load_scenario_files
from clew.service.testing.scenarios.runner import run_simulated_scenario
from clew.service.testing.scenarios.schema import list_actions
from tests.testing.support import CASES, get_failure_report, run_scenario_text


def wrap_function(patch, owner, name, transform):
    """Patch `owner.name` to return `transform(original_result, *arguments)`."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: transform(original(*arguments), *arguments))


def reply_before_commit(patch):
    commit = Engine.commit

    async def reply_and_commit(self):
        for write in self._writes.uncommitted:
            write.send_result(self.durable_position)
        await commit(self)

    patch.setattr(Engine, "commit", reply_and_commit)


def read_before_commit(patch):
    async def confirm_immediately(*_):
        return True

    patch.setattr(Engine, "_wait_until_durable", confirm_immediately)


def omit_master_flag_from_snapshot(patch):
    wrap_function(patch, snapshot, "_to_request_row", lambda row, *_: replace(row, master=False))


def omit_reservation_from_snapshot(patch):
    def drop_reservation(row, _):
        return (
            replace(row, state="pending", node=None, reservation=None) if row.reservation else row
        )

    wrap_function(patch, snapshot, "_to_container_row", drop_reservation)


def shift_deadline_in_snapshot(patch):
    def delay_deadline(row, _):
        notice = row.eviction_notice and replace(
            row.eviction_notice, deadline=row.eviction_notice.deadline + 1
        )
        return replace(row, eviction_notice=notice)

    wrap_function(patch, snapshot, "_to_container_row", delay_deadline)


def reverse_node_order_in_snapshot(patch):
    def negate_sequence(_, cluster, row):
        cluster.nodes[row.spec.node].sequence *= -1

    wrap_function(patch, snapshot, "_load_node", negate_sequence)


def release_twice(patch):
    def release_again(_, node, container):
        node.allocated -= min(node.allocated, container.request.requirement.vector)

    wrap_function(patch, containers, "remove_from_node", release_again)


def drop_idempotency_records(patch):
    patch.setattr(dispatch, "store_idempotency_record", lambda *_: None)


def allocate_partial_gang(patch):
    wrap_function(
        patch,
        partition_scheduler,
        "place_unit",
        lambda allocations, *_: (allocations[0][:1], allocations[1][:1]),
    )


def ignore_limits(patch):
    patch.setattr(quota_index, "_has_quota", lambda _: False)


def drop_wake_ups(patch):
    patch.setattr(WaitQueue, "wake_all", lambda *_, **__: None)


def cancel_kill_timer(patch):
    wrap_function(
        patch,
        EvictionTracker,
        "track_container",
        lambda _, self, container: self._grace_timers.cancel(container),
    )


def ignore_master_protection(patch):
    def clear_protection_tier(victim, _):
        return replace(victim, protection_tier=0, sort_key=(0, *victim.sort_key[1:]))

    wrap_function(patch, victims, "_create_victim", clear_protection_tier)


def select_extra_victim(patch):
    def add_victim(self):
        self._select_next_victim(self._get_candidates(), self._unit.requirement.mask)

    patch.setattr(VictimSearch, "_reprieve_victims", add_victim)


def ignore_pending_evictions(patch):
    patch.setattr(ProjectedUsage, "add", lambda *_: None)


def ignore_heartbeat_timeouts(patch):
    patch.setattr(HeartbeatMonitor, "expire_nodes", lambda self, _: self._check_heap.clear())


def drop_heartbeats(patch):
    patch.setattr(Engine, "record_heartbeat", lambda *_: True)


def omit_pending_reason(patch):
    patch.setattr(Scheduler, "explain_container", lambda *_: None)


def commit_dry_run(patch):
    patch.setattr(DryRunSubmit, "run", lambda self, tx: SubmitApplications(self.specs).run(tx))


def cause_livelock(patch):
    """Make the scheduler emit `NodeDrained` indefinitely while any node is drained."""

    def emit_again(cost, self):
        for node in self.emitter.cluster.nodes.values():
            if node.drained:
                self.emitter.emit(event_types.NodeDrained(node.id), create_rule_cause("livelock"))
                return 1
        return cost

    wrap_function(patch, Scheduler, "_run_step", emit_again)


def wake_every_microsecond(patch):
    patch.setattr(Scheduler, "get_next_wake_time", lambda self: self.emitter.now + 1)


def loop_within_iteration(patch):
    patch.setattr(livelock_guard, "_CPU_SECONDS_PER_ITERATION", 0.1)
    patch.setattr(Scheduler, "run", lambda *_: all(True for _ in itertools.count()))


RANDOM_RUN_MUTATIONS = {
    reply_before_commit: "a write is answered before its commit",
    read_before_commit: "a read exposes position",
    omit_master_flag_from_snapshot: "as {'is_master': False}",
    omit_reservation_from_snapshot: "but the log has {'state': 'reserved'",
    release_twice: "is not the sum of its containers",
    drop_idempotency_records: "took effect twice",
    ignore_limits: "is allocated beyond",
    drop_wake_ups: "waits, but fits on",
    omit_pending_reason: "has no pending reason",
    wake_every_microsecond: "never becomes idle",
    loop_within_iteration: "one engine iteration has used",
}
STEP_MUTATIONS = {
    ignore_heartbeat_timeouts: ("{silence: n1}, {advance: 30s}", "is past its heartbeat_timeout"),
    drop_heartbeats: ("{advance: 30s}", "is lost, though it sends heartbeats"),
    commit_dry_run: ("{submit: {}, dry_run: true}", "a dry run writes to the log"),
}
CASE_MUTATIONS = {
    allocate_partial_gang: ("gangs", "allocates part of a gang"),
    shift_deadline_in_snapshot: ("preemption", "but the log has {'deadline'"),
    reverse_node_order_in_snapshot: ("order", "the outcome differs"),
    cancel_kill_timer: ("preemption", "the preemption deadline of"),
    ignore_master_protection: ("recovered-work", "the master master is preempted, though worker"),
    ignore_pending_evictions: ("preemption", "is within its guarantee"),
    select_extra_victim: ("preemption", "would fit without the victim"),
}


async def is_detected(scenarios, expected_message, **options):
    for scenario in scenarios:
        failure = (await run_simulated_scenario(scenario, **options)).failure
        if failure and expected_message in failure.message:
            return True
    return False


@pytest.mark.parametrize("mutate", RANDOM_RUN_MUTATIONS, ids=lambda mutate: mutate.__name__)
async def test_random_runs_detect_mutation(mutate, monkeypatch):
    mutate(monkeypatch)
    assert await is_detected(map(generate_scenario, range(0, 400, 2)), RANDOM_RUN_MUTATIONS[mutate])


@pytest.mark.parametrize("mutate", STEP_MUTATIONS, ids=lambda mutate: mutate.__name__)
async def test_simulated_backend_detects_mutation(mutate, monkeypatch):
    steps, expected_message = STEP_MUTATIONS[mutate]
    text = f"nodes: [{{id: n1, capacity: {{cpu: 1}}, heartbeat_timeout: 30s}}]\nsteps: [{steps}]"
    assert await run_scenario_text(text) is None
    mutate(monkeypatch)
    assert expected_message in await run_scenario_text(text)


@pytest.mark.parametrize("mutate", CASE_MUTATIONS, ids=lambda mutate: mutate.__name__)
async def test_checker_detects_mutation_without_expectations(mutate, monkeypatch):
    file, expected_message = CASE_MUTATIONS[mutate]
    scenarios_without_expectations = [
        replace(scenario, steps=[s for s in scenario.steps if not getattr(s, "expect", None)])
        for scenario, _ in load_scenario_files([CASES / f"{file}.yaml"])
    ]
    mutate(monkeypatch)
    assert await is_detected(
        scenarios_without_expectations, expected_message, crash_everywhere=True
    )


def test_livelock_is_shrunk_to_a_file_that_fails_only_with_the_mutation(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        cause_livelock(patch)
        result = scenario_command._run_random(range(50), 1, tmp_path, crash_everywhere=False)

    [source] = load_scenario_files([tmp_path])
    assert result.outcome == "failed"
    assert (
        f"seed {result.runs - 1} fails, and is saved as {source.document.source}" in result.detail
    )
    assert "the scheduler never becomes idle" in result.detail
    assert [list_actions(step) for step in source.scenario.steps] == [["drain"]]
    assert asyncio.run(get_failure_report(source)) is None
