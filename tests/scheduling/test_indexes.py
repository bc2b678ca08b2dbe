"""The indexes are caches: rebuilt before every decision, they lead to the same decisions."""

import gc
import weakref
from functools import partial
from random import Random

import pytest

from clew.events import event_types
from clew.projections.invariants import find_violations
from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.scheduling import workloads
from tests.scheduling.scheduler_harness import SchedulerHarness


def get_decisions(harness):
    """Return the events but `request.waiting`, which may give either of two true reasons."""
    return [
        (r.at, r.event)
        for r in harness.records
        if not isinstance(r.event, event_types.RequestWaiting)
    ]


def compare_kept_and_rebuilt(
    seed, steps, build_config=workloads.build_queue_file, build_command=workloads.build_command
):
    random = Random(seed)
    config = build_config(random)
    kept, rebuilt = SchedulerHarness(config), SchedulerHarness(config, rebuilds_indexes=True)
    command, caller = workloads.build_initial_nodes(random), workloads.ADMIN
    for _ in range(steps):
        delay = random.choice([0, 0, 0, 0.5, 1, 3, 7])
        for harness in (kept, rebuilt):
            harness.records.clear()
            harness.run(command, caller)
            harness.advance_time(delay)
        assert get_decisions(kept) == get_decisions(rebuilt)
        assert find_violations(kept.cluster) == []
        for container in kept.cluster.containers.values():
            is_waiting = container.allocated_at is None
            assert (kept.core.scheduler.explain_container(container) is not None) == is_waiting
        command, caller = build_command(random, kept.cluster)


@pytest.mark.parametrize("seed", range(25))
def test_rebuilt_indexes_make_the_same_decisions(seed):
    compare_kept_and_rebuilt(seed, steps=50)


@pytest.mark.parametrize("only_masters", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_rebuilt_indexes_agree_on_retries_restores_and_deadlocks(seed, only_masters):
    build_command = partial(workloads.build_single_queue_command, only_masters=only_masters)
    compare_kept_and_rebuilt(seed, 50, workloads.build_single_queue_file, build_command)


def test_a_restart_repeats_no_reason_for_equivalent_requests_with_different_blockers():
    harness = SchedulerHarness("partitions: [{queues: [{name: default, maxapplications: 1}]}]")
    harness.run(RegisterNodes([NodeSpec("n", {"cpu": 1})]))
    harness.run(SubmitApplications([ApplicationSpec(requests=[RequestSpec({"cpu": 1}, 2)])] * 2))
    harness.records.clear()

    harness.rebuilds_indexes = True
    harness.run_until_idle()

    assert harness.records == []


def test_dropped_indexes_are_freed():
    harness = SchedulerHarness(BUILT_IN_QUEUE_FILE)
    harness.run(RegisterNodes([NodeSpec("n", {"cpu": 1})]))
    harness.run(SubmitApplications([ApplicationSpec(requests=[RequestSpec({"cpu": 1}, 3)])]))
    harness.advance_time(3)
    index = weakref.ref(harness.core.scheduler.get_partition_index("default"))

    del harness
    gc.collect()

    assert index() is None
