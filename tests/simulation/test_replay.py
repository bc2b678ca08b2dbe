import json

import pytest

from clew.service.simulation.simulate import build_default_config, simulate_workload
from clew.service.simulation.traces.reader import read_trace
from clew.service.simulation.traces.workload import TraceJob, TraceWorkload
from clew.service.simulation.what_if import run_what_if
from clew.service.testing.scenarios.command_builder import build_config_command
from clew.service.testing.scenarios.loader import parse_scenarios
from clew.service.testing.scenarios.simulated_backend import SimulatedBackend
from clew.service.testing.scenarios.step_executor import ScenarioRun
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.support.service import run_clew
from tests.testing.support import EXAMPLES, list_allocations

TRACES = EXAMPLES / "traces"
FIFO = build_config_command((EXAMPLES / "policies" / "fifo.yaml").read_text())
# The example trace's groups compete for guarantees, so jobs are preempted.
PREEMPTING_CONFIG = build_config_command("""
partitions:
  - placementrules:
      - {name: fixed, value: odd, filter: {users: ["[13579]$"]}}
      - {name: fixed, value: even}
    queues:
      - {name: odd, submitacl: "*", resources: {guaranteed: 50%}}
      - {name: even, submitacl: "*", resources: {guaranteed: 50%}}
""")
WORKLOADS = {
    "one node": (lambda: read_trace(TRACES / "batch.swf"), build_default_config()),
    "gangs that preempt": (
        lambda: read_trace(TRACES / "batch.swf", node_cpus=8),
        PREEMPTING_CONFIG,
    ),
    "gpus": (lambda: read_trace(TRACES / "gpu-pods.csv", TRACES / "gpu-nodes.csv"), FIFO),
}


def build_job(id, submit_time, runtime, cpus, user="user-1", limit=None):
    request = RequestSpec({"cpu": cpus}, max_runtime=limit)
    return TraceJob(
        submit_time, runtime, ApplicationSpec(id=id, user=user, groups=(), requests=[request])
    )


def build_four_cpu_workload(*jobs):
    return TraceWorkload([NodeSpec("n1", {"cpu": 4})], list(jobs), {})


async def test_metrics_of_a_small_known_schedule():
    workload = build_four_cpu_workload(
        build_job("cut-off", 0, 500, 4, limit=100),
        build_job("huge", 0, 10, 5),
        build_job("waits", 20, 100, 2),
        build_job("instant", 60, 0, 2),
    )

    report, _ = await simulate_workload(workload, FIFO)

    assert (report.placed, report.skipped, report.skipped_reasons) == (3, 1, {"too_large": 1})
    assert (report.mean_wait, report.max_wait) == ((0 + 80 + 40) / 3, 80)
    assert report.bounded_slowdown == pytest.approx((1 + 1.8 + 4) / 3, abs=0.001)
    assert report.utilisation == {"cpu": (4 * 100 + 2 * 100) / (4 * 200)}


async def test_a_preempted_job_runs_again_from_its_start():
    workload = build_four_cpu_workload(
        build_job("borrows", 0, 1000, 4), build_job("owed", 100, 55, 2, "user-2")
    )

    report, log = await simulate_workload(workload, PREEMPTING_CONFIG)

    assert [(id, at[14:19]) for id, at, *_ in await list_allocations(log)] == [
        ("borrows", "00:00"),
        ("owed", "02:25"),
        ("borrows", "03:20"),
    ]
    assert (report.placed, report.preemptions, report.max_wait) == (2, 1, 55)


async def test_utilization_without_departures_is_the_final_allocation():
    workload = build_four_cpu_workload(
        build_job("early", 0, None, 1),
        build_job("late", 900, None, 2),
        build_job("out", 901, None, 2),
    )

    report, _ = await simulate_workload(workload, FIFO)

    assert (report.utilisation, report.skipped_reasons) == ({"cpu": 0.75}, {"no_room": 1})


async def test_rejected_job_is_skipped_with_the_rejection_reason():
    closed = build_config_command("partitions: [{queues: [{name: only, submitacl: user-1}]}]")

    report, _ = await simulate_workload(
        build_four_cpu_workload(build_job("a", 0, 1, 1), build_job("b", 0, 1, 1, "user-2")), closed
    )

    [reason] = report.skipped_reasons
    assert report.placed == 1
    assert "no ACL on root.only or above it lets user user-2 submit" in reason


@pytest.mark.parametrize(("read", "config"), WORKLOADS.values(), ids=WORKLOADS)
async def test_neither_crashes_nor_a_what_if_with_the_same_file_change_the_schedule(read, config):
    baseline, log = await simulate_workload(read(), config)
    crashed, crashed_log = await simulate_workload(read(), config, crashes=15, seed=3)
    comparison, replayed_log = await run_what_if(log, config, None)

    assert crashed.crashes == 15
    assert (
        await list_allocations(log)
        == await list_allocations(crashed_log)
        == await list_allocations(replayed_log)
    )
    assert (crashed.placed, crashed.mean_wait) == (baseline.placed, baseline.mean_wait)
    assert comparison.total.actual == comparison.total.what_if
    assert bool(baseline.preemptions) == (config is PREEMPTING_CONFIG)


async def test_what_if_compares_other_nodes_and_queues_with_the_recorded_ones():
    _, log = await simulate_workload(
        build_four_cpu_workload(build_job("a", 0, 100, 4), build_job("b", 0, 100, 4, "user-2")),
        FIFO,
    )

    larger, _ = await run_what_if(log, None, [NodeSpec("big", {"cpu": 8})])
    split, _ = await run_what_if(log, PREEMPTING_CONFIG, None)

    assert (larger.total.actual.max_wait, larger.total.what_if.max_wait) == (100, 0)
    assert split.queues["root.default"].what_if is None
    assert [split.queues[name].what_if.placed for name in ("root.odd", "root.even")] == [1, 1]


async def test_what_if_replays_client_and_node_commands():
    [source] = parse_scenarios("""
    nodes: [{id: n1, capacity: {cpu: 4}}, {id: n2, capacity: {cpu: 2}}]
    steps:
      - drain: n2
      - foreign: {node: n1, key: other, resources: {cpu: 1}}
      - submit: {id: old, force: true, queue: gone}
      - adopt: {id: kept, application: old, node: n1, resources: {cpu: 1}}
      - submit: {id: a, requests: [{resources: {cpu: 1}, master: true}]}
      - advance: 1s
      - request: {application: a, requests: [{resources: {cpu: 1}, count: 4, retries: 1}]}
      - submit: {id: b, lease: 50s, requests: [{resources: {cpu: 2}}]}
      - advance: 10s
      - release: {ids: [a/2], exit_code: 1}
      - cancel: a/5
      - advance: 1s
      - adopt: {id: kept, application: old, node: n1, resources: {cpu: 0.5}}
      - advance: 10s
      - release: [kept, a/2#2]
      - undrain: n2
      - advance: 10s
      - remove: n2
      - advance: 10s
      - release: a/1
      - advance: 1m
    """)
    await assert_replays_exactly(source)


async def test_what_if_lets_the_scheduler_act_between_commands_of_one_instant():
    [source] = parse_scenarios("""
    nodes: [{id: n1, capacity: {cpu: 2}}]
    steps:
      - submit: {id: a, requests: [{resources: {cpu: 1}, id: grows}, {resources: {cpu: 1}}]}
      - submit: {id: b, requests: [{resources: {cpu: 1}}]}
      - advance: 1s
      - release: a/2
      - adopt: {id: grows, application: a, node: n1, resources: {cpu: 2}}
      - advance: 1s
      - release: [a, b]
    """)
    await assert_replays_exactly(source)


async def assert_replays_exactly(source):
    backend = SimulatedBackend()
    await ScenarioRun(source.scenario, backend).run()

    result, replayed = await run_what_if(backend.storage.log, build_default_config(), None)

    assert sorted(await list_allocations(replayed)) == sorted(
        await list_allocations(backend.storage.log)
    )
    assert result.total.what_if == result.total.actual


def test_simulation_log_can_be_served_and_replayed_by_what_if(tmp_path, start_service):
    data, trace = tmp_path / "service-1" / "data", TRACES / "batch.swf"
    report = json.loads(run_clew("simulate", trace, "--data", data, "--json", home=tmp_path).stdout)

    rejected = run_clew("simulate", trace, "--data", data, home=tmp_path)
    policy = EXAMPLES / "policies" / "short-first.yaml"
    table = run_clew("what-if", "--data", data, "--config", policy, home=tmp_path).stdout
    service = start_service()
    ended = list(service.create_client().events(type="application.ended"))

    assert len(ended) == report["placed"] > 100
    assert (rejected.returncode, "is not empty" in rejected.stderr) == (1, True)
    assert service.run_cli("what-if", "--config", policy).stdout == table
    assert [line.split()[1] for line in table.splitlines()] == ["RUN", "actual", "what-if"]
