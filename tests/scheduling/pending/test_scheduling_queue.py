"""The order that is kept between passes: it stays exact, and a release does not rebuild it."""

import json
from random import Random

import pytest

from clew.service.engine.commands.containers import ReleaseContainers
from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.scheduling.pending import queue_node, scheduling_queue
from clew.service.scheduling.pending.queue_node import QueueNode
from clew.service.scheduling.pending.share_entity import ShareEntity
from clew.service.wire.requests import ApplicationSpec, NodeSpec, ReleaseSpec, RequestSpec
from tests.scheduling.scheduler_harness import SchedulerHarness
from tests.scheduling.test_indexes import compare_kept_and_rebuilt, get_decisions
from tests.scheduling.test_scale import record_calls


def create_harness(queues, properties, **options):
    root = {"name": "root", "submitacl": "*", "properties": properties, "queues": queues}
    partition = {"queues": [root], "preemption": {"enabled": False}}
    return SchedulerHarness(json.dumps({"partitions": [partition]}), **options)


def create_submission(queue, user, count=1, **resources):
    request = RequestSpec(resources or {"cpu": 1}, count)
    return SubmitApplications([ApplicationSpec(queue=queue, user=user, requests=[request])])


def list_allocated(harness):
    return [item for item in harness.cluster.containers.values() if item.state == "allocated"]


def release_container(harness, container):
    harness.run(ReleaseContainers(ReleaseSpec([container.id])))


@pytest.fixture
def no_thresholds(monkeypatch):
    """Make a small workload take the paths of a large one."""
    monkeypatch.setattr(scheduling_queue, "_MAX_DRAINED_BUCKETS", -1)
    monkeypatch.setattr(scheduling_queue, "_MAX_UNORDERED_BUCKETS", 2)
    monkeypatch.setattr(queue_node, "_MAX_EXACT_KEYS", 1)


@pytest.mark.parametrize("reservation_delay", ["1s", "1h"])
@pytest.mark.parametrize("policy", ["queues", "fifo", "fair", "fair-share", "short-first"])
def test_a_release_or_submission_visits_few_waiting_entities(
    policy, reservation_delay, monkeypatch
):
    names = [f"q{number}" for number in range(200 if policy == "queues" else 1)]
    properties = {"reservation.delay": reservation_delay}
    if policy != "queues":
        properties["application.sort.policy"] = policy
    harness = create_harness([{"name": name} for name in names], properties)
    harness.run(RegisterNodes([NodeSpec(f"n{number}", {"cpu": 4}) for number in range(10)]))
    harness.run(create_submission("q0", "first", 40))
    for number in range(200):
        harness.run(create_submission(names[number % len(names)], f"u{number}", 3))
    harness.advance_time(2)
    running = list_allocated(harness)
    # The first wake of each bucket is paid for by its submission.
    for container in running[:8]:
        release_container(harness, container)
    keyed = record_calls(monkeypatch, QueueNode, "_push_child")
    searched = record_calls(monkeypatch, ShareEntity, "find_feasible_entry")

    for number, container in enumerate(running[8:18]):
        harness.advance_time(0.5)
        release_container(harness, container)
        harness.run(create_submission(names[-1], f"late{number}"))

    assert len(list_allocated(harness)) == 40
    assert len(keyed) < 200
    assert len(searched) < 300


@pytest.mark.usefixtures("no_thresholds")
@pytest.mark.parametrize("seed", range(100, 108))
def test_suspended_buckets_change_no_decision(seed):
    compare_kept_and_rebuilt(seed, steps=50)


@pytest.mark.usefixtures("no_thresholds")
@pytest.mark.parametrize("starvation_timeout", ["none", "100s"])
@pytest.mark.parametrize("seed", range(4))
def test_kept_fair_share_keys_follow_decay_and_promotion(seed, starvation_timeout):
    random = Random(seed)
    properties = {
        "application.sort.policy": "fair-share",
        "usage.halflife": "30s",
        "starvation.timeout": starvation_timeout,
        "reservation.delay": "1h",
    }
    kept, rebuilt = (
        create_harness([{"name": "a"}], properties, rebuilds_indexes=rebuilds_indexes)
        for rebuilds_indexes in (False, True)
    )
    commands = [RegisterNodes([NodeSpec("n", {"cpu": 8})])]
    commands += [create_submission("a", f"u{number}", 4) for number in range(5)]
    for _ in range(40):
        delay = random.choice([0, 1, 5, 20, 70])
        for harness in (kept, rebuilt):
            for command in commands:
                harness.run(command)
            harness.advance_time(delay)
        assert get_decisions(kept) == get_decisions(rebuilt)
        commands = [
            ReleaseContainers(ReleaseSpec([random.choice(list_allocated(kept)).id])),
            create_submission("a", f"u{random.randrange(6)}"),
        ]


@pytest.mark.usefixtures("no_thresholds")
def test_a_capacity_change_reorders_the_waiting_queues():
    harness = create_harness([{"name": name} for name in "abc"], {"reservation.delay": "1h"})
    harness.run(RegisterNodes([NodeSpec("n", {"cpu": 10, "memory": 10})]))
    harness.run(create_submission("a", "user", cpu=2, memory=6))
    harness.run(create_submission("b", "user", cpu=4))
    harness.run(create_submission("c", "user", cpu=4))
    for queue in "abc":
        harness.run(create_submission(queue, "user", cpu=4))
    release_container(harness, list_allocated(harness)[-1])

    # The dominant share of `a` falls from 0.6 to 2/14, below the 4/14 of `b`.
    harness.run(RegisterNodes([NodeSpec("m", {"cpu": 4, "memory": 90})]))

    queues = [item.request.application.queue.path for item in list_allocated(harness)]
    assert sorted(queues) == ["root.a", "root.a", "root.b", "root.c"]


@pytest.mark.usefixtures("no_thresholds")
def test_a_request_is_promoted_when_it_times_out_after_its_user_was_keyed():
    properties = {
        "application.sort.policy": "fair-share",
        "starvation.timeout": "30s",
        "reservation.delay": "1h",
    }
    harness = create_harness([{"name": "a"}], properties)
    harness.run(RegisterNodes([NodeSpec("n", {"cpu": 3})]))
    harness.run(create_submission("a", "heavy", 4))
    harness.advance_time(20)
    for number in range(20):
        harness.run(create_submission("a", f"light{number}"))

    users = []
    for _ in range(3):
        release_container(harness, list_allocated(harness)[-1])
        users.append(list_allocated(harness)[-1].request.application.spec.user)
        harness.advance_time(6)

    assert users == ["light0", "light1", "heavy"]


def test_a_release_does_not_wake_the_users_whose_requests_are_too_large(monkeypatch):
    harness = create_harness([{"name": "a"}], {"reservation.delay": "1h"})
    harness.run(RegisterNodes([NodeSpec("n", {"cpu": 8})]))
    harness.run(create_submission("a", "first", 8))
    for number in range(50):
        harness.run(create_submission("a", f"large{number}", cpu=4))
    harness.run(create_submission("a", "small"))
    woken = record_calls(monkeypatch, ShareEntity, "wake_bucket")

    release_container(harness, list_allocated(harness)[0])

    assert [entity.name for entity, _ in woken] == ["small"]
    assert len(list_allocated(harness)) == 8
