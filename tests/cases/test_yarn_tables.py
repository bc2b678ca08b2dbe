"""Runs the test tables of YARN's proportional preemption policy as single-node scenarios."""

import json
from collections import Counter

import msgspec

from clew.service.testing.scenarios.schema import Scenario
from clew.service.testing.scenarios.simulated_backend import SimulatedBackend
from clew.service.testing.scenarios.step_executor import ScenarioRun

# The time of the first preemption cycle. All requests are submitted before it.
PREEMPTION_DELAY_SECONDS = 1
# Here YARN preempts in a third subtree, whereas Clew preempts between siblings.
EXPECTED_OVERRIDES = {"PerQueueDisablePreemptionBroadHierarchical/1": {"appA": 0, "appC": 50}}


def build_queue_config(case, row):
    queue = {"name": row["path"].rpartition(".")[2], "resources": {}, "properties": {}}
    queue["queues"] = [
        build_queue_config(case, q) for q in case["queues"] if q["parent"] == row["path"]
    ]
    if row["parent"] and row["guaranteed"]:
        queue["resources"]["guaranteed"] = {"cpu": row["guaranteed"]}
    if row["max"] < case["queues"][0]["max"]:
        queue["resources"]["max"] = {"cpu": row["max"]}
    if row["path"] in case["disable_preemption_set_on"]:
        queue["properties"]["preemption.policy"] = "disabled"
    return queue


def generate_workload_steps(case):
    """Adopt the usage, which includes reservations and in some tables exceeds the capacity."""
    leaves = {row["path"]: row for row in case["queues"] if "pending" in row}
    for application in case["apps"]:
        yield {"submit": {"id": application["id"], "queue": application["queue"]}}
        resources = {"cpu": leaves[application["queue"]]["container_size"]}
        common = {"application": application["id"], "node": "n", "resources": resources}
        masters = int(case["policy"]["first_container_is_master"])
        numbers = range(application["live_containers"])
        yield {
            "adopt": [
                {"id": f"{application['id']}-{n}", "master": n < masters} | common for n in numbers
            ]
        }
    demand = [
        {"queue": path, "requests": [{"resources": {"cpu": size}, "count": count}]}
        for path, row in leaves.items()
        if (count := max(0, row["pending"] - row["reserved"]) // (size := row["container_size"]))
    ]
    yield {"submit": demand}


async def run_case(case, seconds):
    policy, root = case["policy"], build_queue_config(case, case["queues"][0])
    root["properties"] |= {
        "preemption.delay": PREEMPTION_DELAY_SECONDS,
        "preemption.deadzone": policy["max_ignored_over_capacity"],
        "preemption.damping": policy["natural_termination_factor"],
        "preemption.round.limit": policy["total_preemption_per_round"],
        "preemption.observe": policy["observe_only"],
        "preemption.grace": f"{policy['max_wait_before_kill_ms']}ms",
    }
    scenario = {
        "config": {"partitions": [{"queues": [root]}]},
        "nodes": [{"id": "n", "capacity": {"cpu": case["queues"][0]["guaranteed"]}}],
        "steps": [*generate_workload_steps(case), {"advance": PREEMPTION_DELAY_SECONDS + seconds}],
    }
    run = ScenarioRun(msgspec.convert(scenario, Scenario), SimulatedBackend())
    await run.run()
    return run.trace.get_events()


def load_cases(samples):
    return json.loads((samples / "cases" / "yarn-preemption.json").read_text())["cases"]


async def test_victim_counts_are_within_one_container_of_yarn(samples):
    mismatches = []
    for case in load_cases(samples):
        events = await run_case(case, 0)
        victim_counts = Counter(
            e["application"] for e in events if e["type"] == "container.preempting"
        )
        victim_counts["*"] = victim_counts.total()
        expected_counts = {row["app"]: row["containers"] for row in case["expect"]}
        for application, count in EXPECTED_OVERRIDES.get(case["name"], expected_counts).items():
            if abs(victim_counts[application] - count) > 1:
                mismatches.append((case["name"], application, victim_counts[application], count))
    assert not mismatches


async def test_eviction_notices_and_kills_occur_in_the_same_cycles_as_yarn(samples):
    [case] = [case for case in load_cases(samples) if "rounds" in case]
    expected = Counter()
    for row in case["rounds"]:
        expected.update(warnings=row["warnings"], kills=row["kills"])
        types = Counter(event["type"] for event in await run_case(case, row["at_ms"] / 1000))
        assert types["container.preempting"] == expected["warnings"]
        assert types["container.preempted"] == expected["kills"]
