"""The reservation index, and the expiry timers that give a reservation its shadow time."""

from clew.events.units import SECOND
from tests.scheduling.pending.index_support import create_harness, get_index, submit_requests
from tests.scheduling.scheduler_harness import START

MAX_RUNTIME = 3600


def create_reservation():
    """Return a harness, and a container that has reserved its node behind a running one."""
    harness = create_harness(cpu=4)
    submit_requests(harness, 1, max_runtime=MAX_RUNTIME)
    [container] = submit_requests(harness, 4)
    harness.run_until_idle()
    harness.advance_time(600)
    return harness, container


def test_reservation_is_indexed_by_container_sequence_leaf_and_node():
    harness, container = create_reservation()
    index = get_index(harness)

    reservation = index.get_unit(container)

    assert index.reserved.by_sequence == {container.reservation.sequence: reservation}
    assert list(index.reserved.by_leaf[container.request.application.queue]) == [reservation]
    assert index.reserved.get_node_reservations(container.node) == [reservation]
    assert index.pending.find_unit(container.request) is None


def test_shadow_time_is_the_expiry_time_of_the_running_container():
    harness, _ = create_reservation()
    index, end_time = get_index(harness), START + MAX_RUNTIME * SECOND

    assert index.running.expiry_timers.next_deadline == end_time
    assert index.nodes.by_id["n1"].shadow_time == end_time


def test_allocation_removes_the_reservation_and_its_timers():
    harness, container = create_reservation()

    harness.advance_time(MAX_RUNTIME)

    index = get_index(harness)
    assert container.state == "allocated"
    assert index.reserved.by_sequence == index.reserved.by_container == index.reserved.by_leaf == {}
    assert index.timers.get_next_deadline() is None
