"""The greedy gang placer, and the wait queues that gangs of one shape share."""

import pytest

from clew.service.scheduling import allocator
from clew.service.scheduling.nodes.gang_placer import GreedyGangPlacer
from clew.service.scheduling.nodes.wake_event import WakeEvent
from clew.service.wire.requests import RequestSpec


def submit_gang(harness, worker_cpu=2, worker_count=2):
    return harness.submit_requests(
        RequestSpec({"cpu": worker_cpu}, count=worker_count, gang="job"),
        RequestSpec({"cpu": 1}, gang="job"),
    )


def get_parts(harness, members):
    requests = dict.fromkeys(member.request for member in members)
    return [(item, harness.nodes.get_fit_cache(item), len(item.members)) for item in requests]


def test_cache_key_depends_on_member_sizes_and_counts(harness):
    harness.register_node("n1", cpu=2)
    first, equal, larger, more = (
        GreedyGangPlacer().get_cache_key(get_parts(harness, submit_gang(harness, *shape)))
        for shape in [(2, 2), (2, 2), (3, 2), (2, 3)]
    )

    assert first == equal
    assert len({first, larger, more}) == 3


@pytest.mark.parametrize(
    ("worker_cpu", "worker_count", "expected"),
    [(2, 3, WakeEvent.NODE_CHANGE), (2, 64, WakeEvent.NODE_GAIN), (1, 3, WakeEvent.NODE_GAIN)],
)
def test_only_a_small_heterogeneous_gang_is_woken_by_any_change(
    harness, worker_cpu, worker_count, expected
):
    parts = get_parts(harness, submit_gang(harness, worker_cpu, worker_count))

    assert GreedyGangPlacer().get_wake_event(parts) is expected


def test_release_checks_no_gang_that_exceeds_the_total(harness, monkeypatch):
    harness.register_node("n1", cpu=40)
    running = [harness.submit_container(cpu=4) for _ in range(10)]
    gangs = [submit_gang(harness, worker_count=count) for count in range(12, 2, -1)]
    checked_units, find_node_blocker = [], allocator.find_node_blocker

    def record_check(index, unit, now):
        checked_units.append(unit)
        return find_node_blocker(index, unit, now)

    monkeypatch.setattr(allocator, "find_node_blocker", record_check)

    harness.release_container(running[0])

    assert checked_units == []
    harness.release_container(running[1])
    assert [gang[0].state for gang in gangs] == ["pending"] * 9 + ["allocated"]


def test_gang_is_woken_by_a_node_that_splits_its_candidate_set(harness):
    harness.register_node("n1", cpu=4, zone="a")
    harness.submit_container(cpu=4, node_selector={"zone": "a"})
    members = harness.submit_requests(RequestSpec({"cpu": 1}, count=3, gang="job"))

    harness.register_node("n2", cpu=4, zone="b")

    assert [member.state for member in members] == ["allocated"] * 3


def test_release_checks_one_gang_of_each_shape(harness, monkeypatch):
    # The total suffices, but only n0 can hold a worker.
    harness.register_node("n0", cpu=8)
    running = [harness.submit_container() for _ in range(6)]
    for index in range(1, 6):
        harness.register_node(f"n{index}", cpu=1)
    gangs = [submit_gang(harness) for _ in range(20)]
    attempts, place_members = [], GreedyGangPlacer.place_members

    def record_attempt(*arguments):
        attempts.append(arguments)
        return place_members(*arguments)

    monkeypatch.setattr(GreedyGangPlacer, "place_members", record_attempt)

    harness.release_container(running[0])

    assert len(attempts) == 1
    harness.release_container(running[1])
    assert [gang[0].state for gang in gangs] == ["allocated"] + ["pending"] * 19
