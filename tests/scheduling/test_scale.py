"""Behaviour that shows only on a cluster large enough for large batches and deep indexes."""

import json
from collections import Counter
from random import Random

import pytest

from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from clew.service.engine.commands.containers import ReleaseContainers
from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.scheduling.partition_scheduler import PartitionScheduler
from clew.service.scheduling.pending import scheduling_unit
from clew.service.scheduling.wait_queue import WaitBucket
from clew.service.wire.requests import ApplicationSpec, NodeSpec, ReleaseSpec, RequestSpec
from tests.scheduling.scheduler_harness import SchedulerHarness


def create_harness(queues, **partition):
    root = {"name": "root", "properties": {"reservation.delay": "1h"}, "queues": queues}
    return SchedulerHarness(json.dumps({"partitions": [{"queues": [root], **partition}]}))


def submit_requests(harness, queue, *requests):
    return harness.run(SubmitApplications([ApplicationSpec(queue=queue, requests=list(requests))]))[
        0
    ].containers


def test_large_batches_still_divide_a_cluster_by_weight():
    harness = create_harness([{"name": "a", "weight": 1}, {"name": "b", "weight": 3}])
    for queue in "ab":
        submit_requests(harness, queue, RequestSpec({"cpu": 1}, 8000))

    harness.run(RegisterNodes([NodeSpec(f"n{number}", {"cpu": 16}) for number in range(500)]))

    counts = Counter(
        c.request.application.queue.path for c in harness.cluster.containers.values() if c.node
    )
    assert counts == {"root.a": 2000, "root.b": 6000}


@pytest.mark.parametrize(("order", "best"), [("fair", min), ("binpacking", max)])
def test_the_index_chooses_the_node_that_a_scan_would(order, best):
    random = Random(order)
    harness = create_harness([{"name": "a"}], nodesortpolicy={"type": order})
    harness.run(RegisterNodes([NodeSpec(f"n{n}", {"cpu": 16, "memory": 16}) for n in range(300)]))
    used = {node: [0, 0] for node in harness.cluster.nodes}
    running = {}
    for _ in range(1500):
        need = [random.randint(1, 9), random.randint(1, 9)]
        fitting = [n for n, (c, m) in used.items() if c + need[0] <= 16 and m + need[1] <= 16]
        expected = best(fitting, key=lambda node: sum(used[node]), default=None)

        [id] = submit_requests(harness, "a", RequestSpec({"cpu": need[0], "memory": need[1]}))

        node = harness.cluster.containers[id].node
        assert (node and node.id) == expected
        if expected:
            running[id] = (expected, need)
            used[expected] = [was + more for was, more in zip(used[expected], need, strict=True)]
        else:
            released_id = random.choice(list(running))
            harness.run(ReleaseContainers(ReleaseSpec([id, released_id])))
            node, freed = running.pop(released_id)
            used[node] = [was - less for was, less in zip(used[node], freed, strict=True)]


def test_freed_capacity_goes_to_the_first_pending_request_that_fits():
    harness = create_harness([{"name": "a"}])
    harness.run(RegisterNodes([NodeSpec("n", {"memory": 5000})]))
    _, small = submit_requests(
        harness, "a", RequestSpec({"memory": 4400}), RequestSpec({"memory": 600})
    )
    waiting = submit_requests(
        harness, "a", *(RequestSpec({"memory": size}) for size in range(1500, 500, -1))
    )

    harness.run(ReleaseContainers(ReleaseSpec([small])))

    assert [id for id in waiting if harness.cluster.containers[id].node] == [waiting[900]]


def test_binpacking_keeps_cpus_available_for_free_gpus():
    harness = create_harness([{"name": "a"}], nodesortpolicy={"type": "binpacking"})
    nodes = [NodeSpec("lean", {"cpu": 8, "gpu": 2}), NodeSpec("rich", {"cpu": 32, "gpu": 2})]
    harness.run(RegisterNodes(nodes))

    ids = [
        submit_requests(harness, "a", RequestSpec(needs))[0]
        for needs in ({"cpu": 4, "gpu": 1}, {"cpu": 4}, {"cpu": 4, "gpu": 1})
    ]

    assert [harness.cluster.containers[id].node.id for id in ids] == ["lean", "rich", "lean"]


def test_the_few_large_nodes_of_a_cluster_are_reserved_as_they_come_free():
    harness = create_harness([{"name": "a", "properties": {"reservation.delay": "0s"}}])
    small = [NodeSpec(f"n{number}", {"cpu": 1}) for number in range(100)]
    harness.run(RegisterNodes([*small, NodeSpec("large", {"cpu": 8})]))
    ids = submit_requests(harness, "a", *(RequestSpec({"cpu": cores}) for cores in (8, 7, 6, 5)))

    def get_placements():
        containers = harness.cluster.containers.values()
        return [(item.state, item.node and item.node.id) for item in containers]

    assert get_placements() == [
        ("allocated", "large"),
        ("reserved", "large"),
        *[("pending", None)] * 2,
    ]
    harness.run(ReleaseContainers(ReleaseSpec([ids[0]])))
    assert get_placements() == [("allocated", "large"), ("reserved", "large"), ("pending", None)]


def test_a_large_unit_keeps_its_order_when_requests_are_removed(monkeypatch):
    monkeypatch.setattr(scheduling_unit, "_MAX_PLAIN_LIST_LENGTH", 10)
    harness = create_harness([{"name": "a"}])
    ids = [submit_requests(harness, "a", RequestSpec({"cpu": 1}))[0] for _ in range(40)]

    harness.run(ReleaseContainers(ReleaseSpec(ids[::2])))
    harness.run(RegisterNodes([NodeSpec("n", {"cpu": 15})]))

    assert [id for id, item in harness.cluster.containers.items() if item.node] == ids[1:30:2]


def test_preemption_finds_the_only_node_with_enough_victims():
    owner = {"name": "owner", "resources": {"guaranteed": {"cpu": 4}}}
    safe = {"name": "safe", "properties": {"preemption.policy": "disabled"}}
    harness = create_harness([owner, safe, {"name": "borrower"}])
    harness.run(RegisterNodes([NodeSpec("clear", {"cpu": 4})]))
    oldest = submit_requests(harness, "borrower", RequestSpec({"cpu": 2}, 2))
    harness.run(RegisterNodes([NodeSpec(f"n{number}", {"cpu": 4}) for number in range(50)]))
    for queue in ("safe", "borrower"):
        submit_requests(harness, queue, RequestSpec({"cpu": 2}, 50))

    submit_requests(harness, "owner", RequestSpec({"cpu": 4}), RequestSpec({"cpu": 4}))
    harness.advance_time(31)

    assert [id for id, item in harness.cluster.containers.items() if item.eviction_notice] == oldest


def build_spec_per_user(number):
    return ApplicationSpec(user=f"u{number}", requests=[RequestSpec({"cpu": 1, "memory": 1})])


def build_spec_with_two_priorities(number):
    requests = [
        RequestSpec({"cpu": 0.5}, priority=priority, privileged=False) for priority in (0, 1)
    ]
    return ApplicationSpec(user=f"u{number % 100}", requests=requests)


def build_spec_per_node(number):
    return ApplicationSpec(requests=[RequestSpec({"cpu": 1}, node=f"n{number % 100}")])


def record_calls(patch, owner, name):
    calls, real = [], getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


@pytest.mark.parametrize(
    "spec", [build_spec_per_user, build_spec_with_two_priorities, build_spec_per_node]
)
def test_a_release_does_not_check_every_pending_request(spec, monkeypatch):
    harness = SchedulerHarness(BUILT_IN_QUEUE_FILE)
    nodes = [NodeSpec(f"n{number}", {"cpu": 1, "memory": 4}) for number in range(100)]
    for node in nodes:
        # At different times, so that no two users have the same usage.
        harness.run(RegisterNodes([node]))
        harness.run(SubmitApplications([spec(len(harness.cluster.nodes) - 1)]))
        harness.advance_time(0.01)
    harness.run(SubmitApplications([spec(number) for number in range(100, 300)]))
    harness.advance_time(3)
    checks = record_calls(monkeypatch, PartitionScheduler, "find_blocking_queue")
    searched = record_calls(monkeypatch, WaitBucket, "find_candidate")
    reserved = [c for c in harness.cluster.containers.values() if c.state == "reserved"][:10]

    harness.run(
        ReleaseContainers(ReleaseSpec([id for item in reserved for id in item.node.containers]))
    )

    assert {item.state for item in reserved} == {"allocated"}
    assert harness.cluster.container_counts["reserved"] == 25
    assert len(checks) < 100
    assert len(searched) < 700
