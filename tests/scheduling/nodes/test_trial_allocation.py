"""Trial allocations restore the nodes that they change, unless they are committed."""

import pytest

from clew.service.engine.commands.submit import DryRunSubmit
from clew.service.wire.requests import ApplicationSpec, RequestSpec


def test_dropped_trial_restores_resources_and_ports(harness):
    scheduler_node = harness.register_node("n1", cpu=4)
    container = harness.submit_container(ports=(80,))
    harness.release_container(container)
    expected = (scheduler_node.used, scheduler_node.available, scheduler_node.schedulable)

    for _ in range(2):
        with harness.nodes.begin_trial():
            assert harness.place_containers(container.request, 2) == ["n1"]

    assert (scheduler_node.used, scheduler_node.available, scheduler_node.schedulable) == expected


def test_exception_drops_the_trial(harness):
    scheduler_node = harness.register_node("n1", cpu=4)
    request = harness.submit_container().request

    with pytest.raises(ZeroDivisionError), harness.nodes.begin_trial():
        harness.place_containers(request, 3)
        raise ZeroDivisionError

    assert scheduler_node.used == request.requirement.vector


@pytest.mark.parametrize(("is_committed", "expected_count"), [(False, 3), (True, 1)])
def test_inner_trial_is_committed_only_to_the_enclosing_trial(
    harness, is_committed, expected_count
):
    scheduler_node = harness.register_node("n1", cpu=4)
    request = harness.submit_container().request

    with harness.nodes.begin_trial():
        with harness.nodes.begin_trial() as inner_trial:
            harness.place_containers(request, 2)
            if is_committed:
                inner_trial.commit()
        assert len(harness.place_containers(request, 9)) == expected_count

    assert scheduler_node.used == request.requirement.vector


def test_failed_search_in_a_trial_is_not_cached(harness):
    harness.register_node("n1", cpu=2)
    request = harness.submit_container().request
    with harness.nodes.begin_trial():
        assert harness.place_containers(request, 1) == ["n1"]
        assert harness.place_containers(request, 1) == []

    assert harness.submit_container().state == "allocated"


def test_dry_run_of_a_gang_counts_the_requests_before_it(harness):
    harness.register_node("n1", cpu=4)
    requests = [
        RequestSpec({"cpu": 2}),
        RequestSpec({"cpu": 1}, count=2, gang="workers"),
        RequestSpec({"cpu": 1}),
    ]

    [dry_run] = harness.run(DryRunSubmit([ApplicationSpec(requests=requests)]))

    assert [item.nodes for item in dry_run.requests] == [["n1"], ["n1", "n1"], []]
