import json
import re
from xml.etree import ElementTree

import pytest

from clew.service.testing.fuzz.campaign import run_campaign
from clew.service.testing.scenarios.loader import build_json_schema, parse_scenarios
from clew.service.testing.scenarios.process_backend import run_live_scenario
from clew.service.wire.errors import InvalidError
from tests.support.service import run_clew
from tests.testing.support import EXAMPLES, ROOT, run_scenario_text

SCENARIO_PREFIX = """\
nodes: [{id: n1, capacity: {cpu: 2}}]
steps:
  - submit: {id: app, requests: [{resources: {cpu: 2}, count: 2}]}
"""

INVALID_STEPS = {
    "- submitt: {}": "steps[1].submitt: unknown field (did you mean submit?)",
    "- {drain: n1, undrain: n1}": "drain and undrain are two steps",
    "- {as: sue}": "a step needs one of submit",
    "- advance: soon": "steps[1].advance: 'soon' is not a duration",
    "- {snapshot: true, crash: before-commit}": "snapshot commits nothing",
    "- {drain: n1, commit: 2}": "this step has neither",
    "- {drain: n1, crash: after-commit, refused: 403}": "only with retry",
    "- {drain: n1, dry_run: true}": "only submit and config",
    "- config: {partitions: [{queues: [{name: a, wieght: 2}]}]}": "did you mean weight?",
    "- expect: {}": "expect must have at least one field",
    "- expect: {containers: {a: {stat: running}}}": "did you mean state?",
    "- expect: {nodes: {n1: {allocated: {cpu: lots}}}}": "'lots' is not a quantity",
    "- expect: {events: [{type: container.alocated, count: 0}]}": "container.allocated?",
    "- expect: {events: [{containr: a, count: 0}]}": "did you mean container?",
    "- stall: {}": "stall takes exactly one of agent, supervisor, service",
    "- stall: {agent: n1, service: 5s}": "stall takes exactly one of",
    "- kill: {service: 5s}": "unknown field",
    "- clock: {forward: 1d, back: 1d}": "clock takes exactly one of forward, back",
    "- clock: {back: yesterday}": "'yesterday' is not a duration",
    "- restore: {backup: b, after: soon}": "'soon' is not a duration",
    "- agent: {id: n2, capacity: {gpus: 1}}": "gpu",
    "- agent: {id: n2, capacity: {}, heartbeat_timeout: 0}": "at least 1s",
    "- {backup: b, crash: after-commit}": "takes no crash",
}

FAILING_STEPS = {
    "- expect: {containers: {app/2: running}}": "expected running, found pending (there is no room",
    "- expect: {containers: {app/3: {node: n1}}}": "found absent",
    "- expect: {applications: {app: absent}}": "expected absent, found running",
    "- expect: {applications: {app: {containers: {allocated: 2}}}}": "{allocated: 1, pending: 1}",
    "- expect: {nodes: {n1: {allocated: {}}}}": "expected {}, found {cpu: 2}",
    "- expect: {queues: {root: {pending: {cpu: 1500m}}}}": "expected {cpu: 1.5}, found {cpu: 2}",
    "- expect: {events: [{type: container.allocated, at: 1s}]}": "found no such event",
    "- expect: {events: [{type: container.requested, count: 1}]}": "found 2 such events",
    "- expect: {events: [{container: app/2}, {type: node.registered}]}": "only before the one",
    "- drain: n9": "expected success, found 404: there is no node n9",
    "- {drain: n1, refused: 403}": "expected a refusal (403), found success",
    "- {drain: n9, refused: 403}": "expected a refusal (403), found 404",
    "- {submit: {}, reply: {queue: root.other}}": "expected {queue: root.other}",
    "- {repeat: {times: 1, steps: [crash, {drain: n1}]}}": "found the service down",
}


@pytest.mark.parametrize(("step", "expected_message"), INVALID_STEPS.items())
def test_invalid_step_is_rejected_with_its_line_number(step, expected_message):
    with pytest.raises(
        InvalidError, match=rf"scenario\.yaml, line 4: .*{re.escape(expected_message)}"
    ):
        parse_scenarios(f"{SCENARIO_PREFIX}  {step}", "scenario.yaml")


def test_repeats_are_bounded():
    steps = "[{repeat: {times: 9999, steps: [{repeat: {times: 9999, steps: [restart]}}]}}]"
    with pytest.raises(InvalidError, match="the limit is 1,000,000 steps"):
        parse_scenarios(f"steps: {steps}")


@pytest.mark.parametrize(("step", "expected_message"), FAILING_STEPS.items())
async def test_failure_reports_line_number_expected_and_actual(step, expected_message):
    failure = await run_scenario_text(f"{SCENARIO_PREFIX}  {step}")

    assert re.match(rf"scenario\.yaml, line 4: .*{re.escape(expected_message)}", failure)


async def test_failure_lists_only_related_events():
    failure = await run_scenario_text(
        f"{SCENARIO_PREFIX}  - advance: 5s\n  - expect: {{containers: {{app/2: lost}}}}"
    )

    assert re.search(r"2s +container\.reserved +container=app/2 node=n1 \(rule res", failure)
    assert "app/1" not in failure


async def test_crash_can_occur_between_two_decisions_of_a_scheduling_pass():
    text = """
    small_commits: true
    steps:
      - submit: [{requests: [{resources: {cpu: 1}}]}, {requests: [{resources: {cpu: 1}}]}]
      - {register: {id: n1, capacity: {cpu: 2}}, crash: before-commit, commit: 2}
      - restart: {after: 1m}
      - expect: {events: [{type: container.allocated, at: 0s}, {type: container.allocated, at: 1m}]}
    """
    assert await run_scenario_text(text) is None


async def test_a_scenario_runs_against_a_real_service():
    [source] = parse_scenarios("""
    nodes: [{id: n1, capacity: {cpu: 4}}, {id: n2, capacity: {gpu: 1}, heartbeat_timeout: 3s}]
    steps:
      - {submit: {id: unsent}, crash: before-commit}
      - restart: {config: {partitions: [{queues: [{name: default, submitacl: sue}]}]}}
      - submit: {requests: [{id: worker, resources: {cpu: 1}}]}
        as: sue
        crash: after-commit
        retry: true
        reply: {containers: [worker]}
      - silence: n2
      - {cancel: worker, as: bob, refused: 403}
      - disk: full
      - {start: worker, refused: 503}
      - disk: free
      - start: worker
      - advance: 3s
      - expect:
          applications: {unsent: absent}
          containers: {worker: {state: running, node: n1}}
          nodes: {n2: {state: lost}}
          events: [{type: application.submitted, count: 1}, {type: service.started, count: 3}]
    """)

    result = await run_live_scenario(source.scenario)

    assert (result.failure, result.skip_reason, result.crash_count) == (None, None, 2)


def test_command_writes_text_and_junit_reports(tmp_path):
    failing_file, report = tmp_path / "bad.yaml", tmp_path / "out" / "junit.xml"
    failing_file.write_text(f'name: "<odd> \\e[2J"\n{SCENARIO_PREFIX}  - drain: n9')
    passing_file = EXAMPLES / "scenarios" / "foreign-work.yaml"

    process = run_clew("scenario", passing_file, failing_file, "--junit", report, home=tmp_path)

    assert process.returncode == 1
    assert f"{failing_file}, line 5" in process.stdout
    assert process.stdout.endswith("1 passed, 1 failed\n")
    assert "\x1b" not in process.stdout
    suites = ElementTree.parse(report).getroot()
    assert (suites.get("tests"), suites.get("failures")) == ("2", "1")
    assert "no node n9" in suites.find(".//failure").get("message")


def test_random_runs_give_the_same_result_in_several_processes(tmp_path):
    arguments = ("--random", "--seed", 7, "--runs", 3, "--jobs", 2, "--json")
    process = run_clew("scenario", *arguments, home=tmp_path)

    report = json.loads(process.stdout)
    assert (process.returncode, report["items"][0]["name"]) == (0, "seeds 7 to 9")
    assert (report["runs"], report["crashes"]) == (3, run_campaign(range(7, 10)).crash_count)


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs" / "scenario.schema.json").read_text())

    current = json.loads(json.dumps(build_json_schema()))
    assert published == current, "run: clew scenario --schema > docs/scenario.schema.json"
