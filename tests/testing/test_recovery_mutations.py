"""With any one of these recovery fixes reverted, the random runs must find a violation."""

import pytest
from msgspec.structs import replace

from clew.events import event_types
from clew.service.api.agents.session_manager import AgentSessionManager
from clew.service.engine.clock import Clock
from clew.service.engine.command_processor import CommandProcessor
from clew.service.engine.commands import agents, end_reports, reconciliation
from clew.service.engine.engine import Engine
from clew.service.scheduling import index_updater
from clew.service.scheduling.event_emitter import create_rule_cause
from clew.service.testing.fuzz.generator import generate_scenario
from clew.service.testing.scenarios.runner import run_simulated_scenario

# The seeds that have agents.
SEEDS = range(1, 400, 2)


def skip_pause_on_restore(patch):
    def emit_without_pausing(processor, event, **_):
        processor.emitter.emit(event, create_rule_cause("recovery"))

    patch.setattr(CommandProcessor, "record_service_start", emit_without_pausing)


def skip_outcome_recall(patch):
    recall_outcomes = AgentSessionManager._recall_outcomes

    async def discard_recalled(session_manager, hello, connection, caller):
        await recall_outcomes(session_manager, hello, connection, caller)
        return hello, []

    patch.setattr(AgentSessionManager, "_recall_outcomes", discard_recalled)


def ignore_stalls(patch):
    patch.setattr(Engine, "report_stall", lambda *_: None)


def ignore_measured_runtimes(patch):
    patch.setattr(end_reports, "measure_end", lambda *_: None)


def skip_corrections(patch):
    for module in (agents, reconciliation):
        patch.setattr(module, "correct_lost_containers", lambda *_: None)


def requeue_after_killed_supervisor(patch):
    classify_end = end_reports._classify_end

    def classify_as_requeued(end, *arguments):
        return "requeued" if end.lost else classify_end(end, *arguments)

    patch.setattr(end_reports, "_classify_end", classify_as_requeued)


def follow_wall_clock(patch):
    patch.setattr(Clock, "_measure_step", lambda _: 0)
    patch.setattr(Clock, "now", lambda clock: max(clock._min_now, clock.read_wall_clock()))


def skip_index_update_on_reconciliation(patch):
    update_indexes = index_updater.IndexUpdater._handle_allocation

    def treat_as_staged(self, event):
        if isinstance(event, event_types.ContainerAllocated):
            self._get_containers(event)[0].staged_allocation = event
        update_indexes(self, event)

    patch.setattr(index_updater.IndexUpdater, "_handle_allocation", treat_as_staged)


def hide_log_head(patch):
    recall_outcomes = AgentSessionManager._recall_outcomes

    async def recall_without_log_head(session_manager, hello, connection, caller):
        return await recall_outcomes(
            session_manager, replace(hello, log_head=None), connection, caller
        )

    patch.setattr(AgentSessionManager, "_recall_outcomes", recall_without_log_head)


EXPECTED_VIOLATIONS = {
    skip_pause_on_restore: "by a restored log before an admin resumes it",
    skip_outcome_recall: "times, with retries=",
    hide_log_head: "starts",
    ignore_stalls: "is lost because of a service outage",
    ignore_measured_runtimes: "but its nodes ran it for",
    skip_corrections: "exited with 0, but is recorded as lost",
    requeue_after_killed_supervisor: "times, with retries=",
    follow_wall_clock: "expires early, by true time",
    skip_index_update_on_reconciliation: "the index of free resources differs from the state",
}


@pytest.mark.parametrize("mutate", EXPECTED_VIOLATIONS, ids=lambda mutate: mutate.__name__)
async def test_random_runs_find_the_reverted_fix(mutate, monkeypatch):
    with monkeypatch.context() as patch:
        mutate(patch)
        for seed in SEEDS:
            failure = (await run_simulated_scenario(generate_scenario(seed))).failure
            if failure and EXPECTED_VIOLATIONS[mutate] in failure.message:
                break
        else:
            pytest.fail(f"no seed in {SEEDS} finds the fault")

    assert (await run_simulated_scenario(generate_scenario(seed))).failure is None
