"""Scenario steps for agents, restores, stalls and clocks, and the check for misspelled names."""

import re

import pytest

from clew.service.testing.agents.commands import SimulatedCommand, parse_command
from clew.service.testing.scenarios.loader import load_scenario_files, parse_scenarios
from clew.service.testing.scenarios.process_backend import run_live_scenario
from clew.service.testing.scenarios.runner import run_simulated_scenario
from tests.testing.support import EXAMPLES, run_scenario_text

SCENARIO_PREFIX = """\
nodes: [{id: plain, capacity: {cpu: 1}}]
agents: [{id: n1, capacity: {cpu: 1}}]
steps:
  - submit: {id: job, requests: [{id: worker, resources: {cpu: 1}, command: [sleep, "9"]}]}
"""

FAILING_STEPS = {
    "- expect: {containers: {wroker: absent}}": "has the container wroker (did you mean worker?)",
    "- expect: {containers: {job/2: absent}}": "has the container job/2",
    "- expect: {containers: {'jbo/1#2': absent}}": "has the container jbo/1#2",
    "- expect: {applications: {jbo: absent}}": "has the application jbo",
    "- expect: {nodes: {n2: absent}}": "has the node n2",
    "- expect: {queues: {root.defualt: absent}}": "did you mean root.default?",
    "- expect: {events: [{container: wroker, count: 0}]}": "has the container wroker",
    "- return: {node: plain, running: [wroker]}": "has the container wroker",
    "- start: wroker": "wroker",
    "- release: wroker": "wroker",
    "- refuse_preemption: wroker": "wroker",
    "- stall: {agent: plain}": "there is no node plain with an agent",
    "- recover: n2": "there is no node n2 with an agent",
    "- restore: nightly": "no earlier step has made the backup nightly",
    "- silence: n1": "use stall or kill",
    "- return: {node: n1}": "use recover",
    "- agent: {id: n1, capacity: {}}": "already has an agent",
}


@pytest.mark.parametrize(("step", "message"), FAILING_STEPS.items())
async def test_unknown_name_fails_the_scenario(step, message):
    failure = await run_scenario_text(f"{SCENARIO_PREFIX}  {step}")

    assert re.match(rf"scenario\.yaml, line 5: .*{re.escape(message)}", failure or "")


async def test_name_that_a_step_could_create_may_be_absent():
    steps = """
  - expect:
      containers: {"worker#2": absent, later/2: absent}
      applications: {later: absent}
      queues: {root.alice: absent}
  - {submit: {id: later, requests: [{resources: {cpu: 1}, count: 2}]}, as: alice}
"""
    assert await run_scenario_text(SCENARIO_PREFIX + steps) is None


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["false"], SimulatedCommand(0, 1, False)),
        (["sleep", "1.5"], SimulatedCommand(1_500_000, 0, False)),
        (["sh", "-c", "false; sleep 1; sleep 2"], SimulatedCommand(3_000_000, 0, False)),
        (["sh", "-c", "trap '' TERM; exit 3; sleep 9"], SimulatedCommand(0, 3, True)),
    ],
)
def test_simulated_command_has_shell_semantics(command, expected):
    assert parse_command(command) == expected


async def test_command_that_cannot_be_simulated_skips_the_scenario():
    [source] = parse_scenarios(SCENARIO_PREFIX.replace('[sleep, "9"]', "[python, train.py]"))

    result = await run_simulated_scenario(source.scenario)

    assert "cannot run 'python train.py'" in result.skip_reason


async def test_crash_everywhere_covers_the_commits_of_agents():
    [source] = load_scenario_files([EXAMPLES / "scenarios" / "restore-runs-nothing-twice.yaml"])

    result = await run_simulated_scenario(source.scenario, crash_everywhere=True)

    assert result.failure is None
    assert result.crash_count > 2 * result.run_count - 4 > 30


async def test_recovery_steps_run_against_real_processes():
    [source] = parse_scenarios("""
    agents: [{id: n1, capacity: {cpu: 2}}]
    steps:
      - submit: {id: job, requests: [{resources: {cpu: 1}, command: [sleep, "60"]}]}
      - expect: {containers: {job/1: running}}
      - backup: b
      - kill: {supervisor: n1}
      - expect: {applications: {job: failed}}
      - kill: {agent: n1}
      - restore: {backup: b, after: 0s}
      - {submit: {}, as: alice, refused: 503}
      - recover: n1
      - expect: {applications: {job: failed}, events: [{type: service.paused}]}
      - resume
      - {submit: {}, as: alice}
    """)

    result = await run_live_scenario(source.scenario)

    assert (result.failure, result.skip_reason) == (None, None)
