"""The pending index: when requests stay in a backlog, and how they are grouped into units."""

from clew.events.event_types import ContainerAllocated
from clew.events.units import SECOND
from clew.service.engine.commands.applications import CancelWorkload
from clew.service.scheduling.pending import pending_index
from clew.service.scheduling.pending.scheduling_unit import Gang
from tests.scheduling.pending.index_support import (
    create_harness,
    get_index,
    list_queued_units,
    submit_requests,
)
from tests.scheduling.scheduler_harness import ADMIN


def list_groups(harness):
    """Return the cores of each request of each queued unit."""
    return sorted(
        [request.requirement.resources["cpu"] for _, request in unit.requests]
        for unit in list_queued_units(harness)
    )


def test_distinct_requests_share_one_unit_and_are_allocated_in_order():
    harness = create_harness(cpu=10)
    containers = submit_requests(harness, 3, 1, 2)

    assert [unit.request for unit in list_queued_units(harness)] == [containers[0].request]
    harness.run_until_idle()

    events = [record.event for record in harness.records]
    allocations = [event.containers for event in events if isinstance(event, ContainerAllocated)]
    assert allocations == [[container.id] for container in containers]
    assert list_queued_units(harness) == []
    assert not get_index(harness).pending.requests


def test_each_priority_has_its_own_backlog():
    harness = create_harness(cpu=10)
    low, _ = submit_requests(harness, 1, 2, priority=-1)
    high, _ = submit_requests(harness, 1, 2)

    assert {unit.request for unit in list_queued_units(harness)} == {low.request, high.request}


def test_blocked_head_is_grouped_with_its_equivalents_and_does_not_block_others():
    harness = create_harness(cpu=4)
    containers = submit_requests(harness, 5, 1, 6, 5, 2)

    harness.run_until_idle()

    assert [c.state == "allocated" for c in containers] == [False, True, False, False, True]
    assert list_groups(harness) == [[5, 5], [6]]


def test_equivalent_of_the_head_groups_the_backlog():
    harness = create_harness(cpu=10)
    submit_requests(harness, 1, 2, 1)

    assert list_groups(harness) == [[1, 1], [2]]


def test_backlog_over_the_maximum_length_is_grouped(monkeypatch):
    monkeypatch.setattr(pending_index, "_MAX_BACKLOG_LENGTH", 2)
    harness = create_harness(cpu=10)
    submit_requests(harness, 1, 2, 3)

    assert list_groups(harness) == [[1], [2], [3]]


def test_queried_unit_has_all_equivalent_requests():
    harness = create_harness(cpu=10)
    _, second, _, fourth = submit_requests(harness, 1, 2, 3, 2)

    unit = get_index(harness).pending.get_unit(fourth.request)

    assert [request for _, request in unit.requests] == [second.request, fourth.request]


def test_leaf_units_include_backlogged_requests():
    harness = create_harness(cpu=10)
    containers = submit_requests(harness, 1, 2, 3)

    units = get_index(harness).get_leaf_units(containers[0].request.application.queue)

    assert {unit.request for unit in units} == {container.request for container in containers}


def test_cancelled_requests_leave_the_backlog():
    harness = create_harness(cpu=10)
    first, second, third = submit_requests(harness, 1, 2, 3)

    for container in (second, first):
        harness.core.execute(CancelWorkload(container.id), ADMIN, None, {})

    assert [unit.request for unit in list_queued_units(harness)] == [third.request]
    assert set(get_index(harness).pending.requests) == {third.request}


def test_gang_members_form_one_unit():
    harness = create_harness(cpu=10)
    small, large = submit_requests(harness, 1, 2, gang="g")

    [unit] = list_queued_units(harness)

    assert isinstance(unit, Gang)
    assert unit.get_members() == [large, small]


def test_constraints_are_counted_only_while_requests_are_pending():
    harness = create_harness(cpu=10)
    container, _ = submit_requests(harness, 1, 2, node_selector={"zone": "a"})
    counts = get_index(harness).pending.constraint_counts

    assert counts == {"admin": {container.request.options.constraints: 2}}
    harness.run_until_idle()
    assert counts == {}


def test_entity_knows_the_age_of_a_request_behind_the_head():
    harness = create_harness(cpu=10, policy="short-first")
    [old] = submit_requests(harness, 1, max_runtime=86400)
    harness.core.emitter.now += SECOND
    [short] = submit_requests(harness, 2, max_runtime=1)
    pending = get_index(harness).pending
    # Index them again in scheduling order, as a move between queues may.
    for container in (old, short):
        pending.dequeue_request(container.request)
    for container in (short, old):
        pending.sync_request(container.request)

    [unit] = list_queued_units(harness)

    assert unit.request is short.request
    assert unit.entity.earliest_since == old.request.ordering_time
