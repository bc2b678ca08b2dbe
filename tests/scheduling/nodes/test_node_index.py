"""Constraints that match the same nodes share a candidate set, until a node tells them apart."""

import pytest

from clew.service.scheduling.nodes import candidate_set


def get_candidate_set(harness, container):
    return harness.nodes.get_fit_cache(container.request).candidate_set


def test_only_constraints_with_equal_nodes_share_a_candidate_set(harness):
    harness.register_node("n1", cpu=4, zone="a")
    harness.register_node("n2", cpu=4, zone="b")

    first, equal, other = (
        get_candidate_set(harness, harness.submit_container(node_selector={"zone": zones}))
        for zones in (["a"], ["a", "x"], ["a", "b"])
    )

    assert first is equal
    assert first is not other


@pytest.mark.parametrize("max_fit_caches", [0, 1000])
@pytest.mark.parametrize("delay", [0, 10])
def test_new_node_serves_only_the_constraints_that_match_it(
    harness, monkeypatch, max_fit_caches, delay
):
    monkeypatch.setattr(candidate_set, "_MAX_FIT_CACHES", max_fit_caches)
    harness.register_node("n1", cpu=2, zone="a")
    running = harness.submit_container(cpu=2)
    unmatched = harness.submit_container(cpu=2, node_selector={"zone": ["a", "x"]})
    no_room, too_large, last = (
        harness.submit_container(cpu, node_selector={"zone": ["a", "b"]}) for cpu in (1, 3, 2)
    )
    harness.advance_time(delay)

    harness.register_node("n2", cpu=6, zone="b")

    assert [(item.state, item.node.id) for item in (no_room, too_large, last)] == [
        ("allocated", "n2")
    ] * 3
    assert unmatched.allocated_at is None
    harness.release_container(running)
    assert (unmatched.state, unmatched.node.id) == ("allocated", "n1")


def test_evicted_matcher_leaves_the_shared_set_in_use(harness):
    scheduler_node = harness.register_node("n1", cpu=100, zone="a")
    for index in range(50):
        harness.submit_container(node_selector={"zone": ["a", f"x{index}"]})

    [shared_set] = scheduler_node.observers

    assert len(shared_set.matchers) < 50
    assert harness.submit_container(cpu=50, node_selector={"zone": "a"}).state == "allocated"
