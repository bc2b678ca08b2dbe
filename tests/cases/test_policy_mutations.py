"""Mutation tests: the checker detects policy violations without the cases' expectations."""

import pytest
from msgspec.structs import replace

from clew.service.scheduling.gang_recovery import GangRecovery
from clew.service.scheduling.nodes import scoring
from clew.service.scheduling.nodes.scheduler_node import SchedulerNode
from clew.service.scheduling.pending import failed_node_avoidance
from clew.service.scheduling.preemption import deadlock
from clew.service.testing.scenarios.loader import load_scenario_files
from clew.service.testing.scenarios.runner import run_simulated_scenario
from tests.testing.support import CASES

# The case file, the attribute to replace with its owner and value, and the expected violation.
MUTATIONS = [
    ("retries", failed_node_avoidance, "_fits_other_nodes", lambda *_: False, "where it failed"),
    (
        "retries",
        failed_node_avoidance,
        "get_avoidance_deadline",
        lambda _: 2**62,
        "timeout has passed",
    ),
    ("retries", GangRecovery, "list_units", lambda _: [], "its gang runs without it"),
    ("order", scoring, "_GPU_NODE_PENALTY", 0, "is allocated on the GPU node"),
    (
        "reservations",
        SchedulerNode,
        "_fits_backfill_window",
        lambda *_: False,
        "it may backfill",
    ),
    ("deadlocks", deadlock.DeadlockDetector, "find_plan", lambda _: None, "is deadlocked"),
    ("deadlocks", deadlock.DeadlockDetector, "_is_deadlocked", lambda *_: True, "is not a master"),
    (
        "deadlocks",
        deadlock.MasterDeadlockPolicy,
        "_is_eligible",
        lambda *_: True,
        "not the preemptible",
    ),
]


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation[2])
async def test_checker_detects_policy_mutation(mutation, monkeypatch):
    file_name, owner, attribute, value, expected_text = mutation
    monkeypatch.setattr(owner, attribute, value)

    messages = []
    for scenario, _ in load_scenario_files([CASES / f"{file_name}.yaml"]):
        steps = [step for step in scenario.steps if not getattr(step, "expect", None)]
        if failure := (await run_simulated_scenario(replace(scenario, steps=steps))).failure:
            messages.append(failure.message)

    assert any(expected_text in message for message in messages), messages
